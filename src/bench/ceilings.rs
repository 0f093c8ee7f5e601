//! The most that this machine's memory and disk deliver.

use std::hint::black_box;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nibmul_kernels::Kernels;

use super::receipt::Limits;
use crate::device::Pool;
use crate::error::Result;
use crate::size::MIB;
use crate::sys::{self, Arena, Buffer, Pages};
use crate::weights::disk::{self, Disk, file_bytes};

/// Measures both, in at most `spare` bytes.
pub fn measure(shards: &[PathBuf], threads: usize, spare: u64) -> Result<Limits> {
    let sizes =
        shards.iter().map(|path| Ok((file_bytes(path)?, path))).collect::<Result<Vec<_>>>()?;
    let (bytes, largest) = sizes.into_iter().max().expect("a model has a file");
    let disk = Disk::open(largest)?;
    let buffer = spare.min(sys::available_memory().unwrap_or(u64::MAX) / 2).min(1024 * MIB);
    Ok(Limits {
        memory_bytes_per_second: memory(threads, buffer as usize)?,
        disk_bytes_per_second: scattered_reads(&disk, bytes, buffer)?,
        memory_test_bytes: buffer,
        direct_io: disk.is_direct(),
    })
}

/// The best of several passes over `bytes` of huge pages, in bytes a second.
fn memory(threads: usize, bytes: usize) -> Result<f64> {
    const CHUNK: usize = 4 << 20;
    let mut buffer: Buffer<u8> = Arena::allocate(Pages::Huge, |arena| arena.take(bytes))?;
    let mut pool = Pool::new(threads)?;
    // Pages that were never written would all be the same page of zeros.
    pool.for_each(buffer.chunks_mut(CHUNK), |chunk| chunk.fill(1));
    let pass = |_| {
        let started = Instant::now();
        pool.for_each(buffer.chunks(CHUNK), |chunk| _ = black_box(Kernels::best().stream(chunk)));
        bytes as f64 / started.elapsed().as_secs_f64()
    };
    Ok((0..12).map(pass).fold(0.0, f64::max))
}

/// The best rate of scattered reads of the file, over several queue depths and sizes, in
/// `memory` bytes of buffers.
fn scattered_reads(disk: &Disk, file_bytes: u64, memory: u64) -> Result<f64> {
    const TIME: Duration = Duration::from_millis(300);
    let mut best = 0.0f64;
    for (threads, size) in [(4, 4 << 20), (8, 1 << 20), (16, 512 << 10)] {
        let size = file_bytes.min(size).min(memory / threads);
        let buffers = |arena: &mut Arena| {
            (0..threads).map(|_| arena.take(disk::buffer_bytes(size as usize))).collect()
        };
        let mut buffers: Vec<Buffer<u8>> = Arena::allocate(Pages::Huge, buffers)?;
        buffers.iter_mut().for_each(|buffer| buffer.fill(0));
        let (reads, pieces, started) = (&AtomicU64::new(0), file_bytes / size, Instant::now());
        // A small file is done with long before the time is up.
        let more = move || started.elapsed() < TIME && reads.load(Relaxed) < 4 * pieces;
        std::thread::scope(|scope| {
            let reader = |mut buffer: Buffer<u8>| {
                scope.spawn(move || {
                    while more() {
                        let piece = reads.fetch_add(1, Relaxed).wrapping_mul(1_000_003) % pieces;
                        disk.read(&mut buffer, piece * size, size as usize)?;
                    }
                    Ok(())
                })
            };
            let readers: Vec<_> = buffers.into_iter().map(reader).collect();
            readers.into_iter().try_for_each(|reader| -> Result<()> {
                reader.join().expect("reading does not panic")
            })
        })?;
        best = best.max((reads.load(Relaxed) * size) as f64 / started.elapsed().as_secs_f64());
    }
    Ok(best)
}
