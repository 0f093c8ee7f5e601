//! Quantizing pieces of tensors on several threads, and collecting them in order.

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use nibmul_kernels::Format;

use super::Limits;
use super::source::{Source, SourceTensor};
use crate::error::{Error, Result, fail};
use crate::gguf::TensorInfo;
use crate::transfer::CACHED_BYTES;

/// Whole blocks of every format, and few enough to stay in a core's cache.
const PIECE_WEIGHTS: usize = 1 << 17;
const PIECE_BYTES: usize = PIECE_WEIGHTS * size_of::<f32>();
/// Pieces given to a thread ahead of time, so that it has work while the output is written.
const QUEUE_LEN: usize = 4;
/// The stored weights, the same as floats, and the queue's results.
pub const BUFFER_BYTES_PER_THREAD: u64 = ((2 + QUEUE_LEN) * PIECE_BYTES) as u64;

struct Piece<'a> {
    tensor: &'a SourceTensor,
    format: Format,
    start: u64,
    len: usize,
}

/// The ends of a thread's queue. A buffer goes in with each piece, and comes back full.
struct Worker<'a> {
    pieces: SyncSender<(Piece<'a>, Vec<u8>)>,
    results: Receiver<Result<Vec<u8>>>,
}

/// Passes the bytes of `tensors`, which are those of `source` in new formats, to `write`.
pub fn run(
    source: &Source,
    tensors: &[TensorInfo],
    limits: &Limits,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let formats = tensors.iter().map(TensorInfo::format).collect::<Result<Vec<_>>>()?;
    let mut pieces = source.tensors.iter().zip(formats).flat_map(|(tensor, format)| {
        let weights: u64 = tensor.shape.iter().product();
        (0..weights).step_by(PIECE_WEIGHTS).map(move |start| {
            let len = (weights - start).min(PIECE_WEIGHTS as u64) as usize;
            Piece { tensor, format, start, len }
        })
    });
    let pieces_per_drop = CACHED_BYTES as usize / PIECE_BYTES;
    let result = thread::scope(|scope| {
        let workers =
            (0..source.threads).map(|_| spawn(scope, source)).collect::<Result<Vec<_>>>()?;
        // Piece `i` goes to thread `i % threads`, so taking results in turn keeps their order.
        let (mut sent, mut received, mut buffer) = (0, 0, Vec::new());
        loop {
            while sent - received < QUEUE_LEN * workers.len()
                && let Some(piece) = pieces.next()
            {
                let (mut bytes, len) = (std::mem::take(&mut buffer), piece.format.bytes(piece.len));
                bytes.reserve_exact(len.saturating_sub(bytes.len()));
                bytes.resize(len, 0);
                let queue = &workers[sent % workers.len()].pieces;
                queue.send((piece, bytes)).expect("a worker runs until its queue closes");
                sent += 1;
            }
            if received == sent {
                return Ok(());
            }
            let results = &workers[received % workers.len()].results;
            buffer = results.recv().expect("a worker answers every piece")?;
            write(&buffer)?;
            received += 1;
            if limits.memory.is_some() && received.is_multiple_of(pieces_per_drop) {
                source.drop_cached();
            }
        }
    });
    if limits.memory.is_some() {
        source.drop_cached();
    }
    result
}

fn spawn<'scope, 'a>(
    scope: &'scope thread::Scope<'scope, 'a>,
    source: &'a Source,
) -> Result<Worker<'a>> {
    let (pieces, queue) = mpsc::sync_channel::<(Piece, Vec<u8>)>(QUEUE_LEN);
    let (done, results) = mpsc::sync_channel(QUEUE_LEN);
    // Allocated here, because what a thread frees can stay behind in an arena of its own.
    let (mut values, mut scratch) = (vec![0.0; PIECE_WEIGHTS], vec![0; PIECE_BYTES]);
    let work = move || {
        for (piece, mut bytes) in queue {
            let values = &mut values[..piece.len];
            let result = source
                .read(piece.tensor, piece.start, values, &mut scratch)
                .and_then(|()| check_range(&piece, values))
                .map(|()| piece.format.quantize(values, &mut bytes));
            if done.send(result.map(|()| bytes)).is_err() {
                break;
            }
        }
    };
    match thread::Builder::new().spawn_scoped(scope, work) {
        Ok(_) => Ok(Worker { pieces, results }),
        Err(cause) => Err(Error::thread(cause)),
    }
}

fn check_range(piece: &Piece, values: &[f32]) -> Result<()> {
    let (name, format) = (&piece.tensor.name, piece.format);
    // As integers, magnitudes keep their order, NaN is above them all, and the loop vectorizes.
    let largest = f32::from_bits(values.iter().fold(0, |most, v| most.max(v.abs().to_bits())));
    if !largest.is_finite() {
        fail!(
            InvalidModel,
            "tensor {name:?} holds a weight that is infinite or NaN: the model is damaged; \
             download it again"
        );
    }
    if largest > format.largest_weight() {
        fail!(
            Unsupported,
            "tensor {name:?} holds a weight of size {largest:e}, too large for {format}: \
             the model is probably damaged; download it again"
        );
    }
    Ok(())
}
