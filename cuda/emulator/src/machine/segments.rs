//! The layout of shared and parameter variables. Their addresses lie far apart, so that
//! running off one never lands in the next.

use std::ops::Range;

use crate::Result;
use crate::error::{bail, ensure};

const SPACING_BITS: u32 = 20;
/// The widest access. An address and its place in storage agree modulo this.
const CHUNK: usize = 16;

#[derive(Clone)]
struct Segment {
    name: String,
    address: u64,
    storage: Range<usize>,
}

#[derive(Clone, Default)]
pub struct Segments {
    segments: Vec<Segment>,
    dynamic: Option<usize>,
    /// The bytes that the variables take when packed, as they are on a GPU.
    pub packed_size: usize,
    pub storage_size: usize,
}

impl Segments {
    /// Gives the variable an address that has the alignment it asks for and no more.
    pub fn add(&mut self, name: &str, alignment: usize, size: usize) -> Result<u64> {
        ensure!(size <= 1 << (SPACING_BITS - 1), InvalidPtx, "{name} is too large: {size} bytes");
        let address = (((self.segments.len() + 1) << SPACING_BITS) + alignment) as u64;
        let storage = self.reserve(alignment % CHUNK, size);
        self.segments.push(Segment { name: name.into(), address, storage });
        if size > 0 {
            self.packed_size = self.packed_size.next_multiple_of(alignment) + size;
        }
        Ok(address)
    }

    /// The address that every `extern __shared__` array stands for.
    pub fn dynamic_address(&mut self, alignment: usize) -> Result<u64> {
        if let Some(index) = self.dynamic {
            return Ok(self.segments[index].address);
        }
        self.dynamic = Some(self.segments.len());
        self.add("dynamic shared memory", alignment.max(CHUNK), 0)
    }

    pub fn with_dynamic_size(&self, size: usize) -> Self {
        let mut sized = self.clone();
        if let Some(index) = self.dynamic {
            sized.segments[index].storage = sized.reserve(0, size);
        }
        sized
    }

    fn reserve(&mut self, misalignment: usize, size: usize) -> Range<usize> {
        let start = self.storage_size.next_multiple_of(CHUNK) + misalignment;
        self.storage_size = start + size;
        start..self.storage_size
    }

    /// Where each variable is stored, in the order they were added.
    pub fn storage(&self) -> impl Iterator<Item = Range<usize>> {
        self.segments.iter().map(|segment| segment.storage.clone())
    }

    /// Where `length` bytes at `address` are stored, if one variable holds them all.
    pub fn locate(&self, address: u64, length: usize) -> Result<Range<usize>> {
        // Rounding blames an address just before a variable on that variable.
        let nearest = address.wrapping_add(1 << (SPACING_BITS - 2)) >> SPACING_BITS;
        let Some(segment) = self.segments.get((nearest as usize).wrapping_sub(1)) else {
            bail!(IllegalAddress, "{address:#x} is out of bounds of every variable in its space");
        };
        let offset = address.wrapping_sub(segment.address) as usize;
        let size = segment.storage.len();
        ensure!(
            offset <= size && length <= size - offset,
            IllegalAddress,
            "{length} bytes at offset {} are out of bounds of {}, which has {size}",
            offset as isize,
            segment.name
        );
        Ok(segment.storage.start + offset..segment.storage.start + offset + length)
    }

    /// Names the byte at `position` in storage.
    pub fn describe(&self, position: usize) -> String {
        let holder = self.segments.iter().find(|segment| segment.storage.contains(&position));
        holder.map_or_else(String::new, |segment| {
            format!("byte {} of {}", position - segment.storage.start, segment.name)
        })
    }
}
