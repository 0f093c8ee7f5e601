//! The global memory that a launch has written. `ld.global.nc` goes through a cache that does not
//! see those stores, so on a GPU it may give the old bytes.

use std::collections::BTreeMap;

const LINE: u64 = 64;

/// A bit for each written byte, by line.
#[derive(Default)]
pub struct Stores(BTreeMap<u64, u64>);

/// An access is aligned and at most 16 bytes, so it lies in one line.
fn bits(address: u64, size: usize) -> u64 {
    ((1 << size) - 1) << (address % LINE)
}

impl Stores {
    pub fn record(&mut self, address: u64, size: usize) {
        *self.0.entry(address / LINE).or_default() |= bits(address, size);
    }

    pub fn add(&mut self, other: Self) {
        other.0.into_iter().for_each(|(line, bits)| *self.0.entry(line).or_default() |= bits);
    }

    /// A quick test for a whole warp, which may say yes wrongly.
    pub fn may_touch(&self, lowest: u64, highest: u64) -> bool {
        self.0.range(lowest / LINE..=highest / LINE).next().is_some()
    }

    pub fn touch(&self, address: u64, size: usize) -> bool {
        self.0.get(&(address / LINE)).is_some_and(|written| written & bits(address, size) != 0)
    }
}
