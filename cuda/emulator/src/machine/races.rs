//! Finds accesses to shared memory that no barrier puts in order.
//!
//! Warps take turns between barriers, so it is enough to know what the running warp has touched
//! and what the warps before it did.

const CHUNK: usize = 16;
/// Where a chunk's record keeps one bit for each of its bytes.
const READ: u64 = 1;
const WRITTEN: u64 = 1 << 16;
const NO_LANE: u8 = u8::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// A read whose bytes go to other lanes too, as in `ldmatrix`.
    ReadForWarp,
    /// `ld.global.nc`.
    ReadNonCoherent,
    Write,
}

pub struct Races {
    this_warp: Vec<u64>,
    earlier_warps: Vec<u64>,
    /// The lane that wrote each byte since the warp last synchronised.
    writers: Vec<[u8; CHUNK]>,
    chunks_with_writers: Vec<usize>,
    touched: bool,
}

impl Races {
    pub fn new(bytes: usize) -> Self {
        let chunks = bytes.div_ceil(CHUNK);
        Self {
            this_warp: vec![0; chunks],
            earlier_warps: vec![0; chunks],
            writers: vec![[NO_LANE; CHUNK]; chunks],
            chunks_with_writers: Vec::new(),
            touched: false,
        }
    }

    /// Records an aligned access of at most 16 bytes, or says what it races with.
    #[inline(always)]
    pub fn record(
        &mut self,
        access: Access,
        lane: usize,
        position: usize,
        size: usize,
    ) -> Result<(), &'static str> {
        let (chunk, first) = (position / CHUNK, position % CHUNK);
        let bytes = ((1 << size) - 1) << first;
        let (mark, rivals) = match access {
            Access::Read | Access::ReadForWarp | Access::ReadNonCoherent => (READ, WRITTEN),
            Access::Write => (WRITTEN, READ | WRITTEN),
        };
        match self.earlier_warps[chunk] & (bytes * rivals) {
            0 => {}
            READ..WRITTEN => return Err("another warp read it, with no barrier between"),
            _ => return Err("another warp wrote it, with no barrier between"),
        }
        if access == Access::Write {
            if self.writers[chunk] == [NO_LANE; CHUNK] {
                self.chunks_with_writers.push(chunk);
            }
            self.writers[chunk][first..first + size].fill(lane as u8);
        } else if self.this_warp[chunk] & (bytes * WRITTEN) != 0 {
            let own = if access == Access::ReadForWarp { NO_LANE } else { lane as u8 };
            let writers = &self.writers[chunk][first..first + size];
            if writers.iter().any(|&writer| writer != NO_LANE && writer != own) {
                return Err("another lane wrote it, with no __syncwarp between");
            }
        }
        self.this_warp[chunk] |= bytes * mark;
        self.touched = true;
        Ok(())
    }

    pub fn synchronise_warp(&mut self) {
        for chunk in self.chunks_with_writers.drain(..) {
            self.writers[chunk] = [NO_LANE; CHUNK];
        }
    }

    pub fn switch_warp(&mut self) {
        self.synchronise_warp();
        if std::mem::take(&mut self.touched) {
            for (earlier, this) in self.earlier_warps.iter_mut().zip(&mut self.this_warp) {
                *earlier |= std::mem::take(this);
            }
        }
    }

    pub fn pass_barrier(&mut self) {
        self.earlier_warps.fill(0);
    }
}
