//! Programmatic dependent launch. Launches still run one after another here, so this refuses each
//! access whose result would depend on that.

use super::{Access, Stores};
use crate::Result;
use crate::error::ensure;

pub struct Overlap<'a> {
    /// What the launches that may still be running write.
    earlier: &'a Stores,
    /// Each warp's lanes that have executed `griddepcontrol.wait`.
    waited: Vec<u32>,
}

impl<'a> Overlap<'a> {
    pub fn new(earlier: &'a Stores, warps: usize) -> Self {
        Self { earlier, waited: vec![0; warps] }
    }

    pub fn wait(&mut self, warp: usize, lanes: u32) {
        self.waited[warp] |= lanes;
    }

    /// A quick test for a whole warp's access, which may say yes wrongly.
    pub fn may_refuse(&self, access: Access, warp: usize, lanes: u32) -> bool {
        access == Access::ReadNonCoherent || lanes & !self.waited[warp] != 0
    }

    pub fn check(
        &self,
        access: Access,
        (warp, lane): (usize, usize),
        address: u64,
        size: usize,
    ) -> Result {
        let is_early = self.waited[warp] >> lane & 1 == 0;
        ensure!(
            !is_early || access != Access::Write,
            LaunchFailed,
            "lane {lane}: a write before the wait, when an earlier launch may still use {address:#x}"
        );
        let when = if is_early { "before the wait" } else { "through the read-only cache" };
        ensure!(
            !self.may_refuse(access, warp, 1 << lane) || !self.earlier.touch(address, size),
            LaunchFailed,
            "lane {lane}: a read {when} of {address:#x}, which an earlier launch may still be writing"
        );
        Ok(())
    }

    /// The next launch waits only for this one, and so counts on this one to wait for the others.
    pub fn end_warp(&mut self, warp: usize, threads: u32) -> Result {
        let missing = threads & !std::mem::take(&mut self.waited[warp]);
        ensure!(
            missing == 0,
            LaunchFailed,
            "lanes {missing:#010x} of a dependent launch never wait"
        );
        Ok(())
    }
}
