//! Every state space that a block can address, behind one checked way in.

use super::overlap::Overlap;
use super::races::Races;
use super::stores::Stores;
use super::{Access, Kernel, LANES, Memory, POISON_BYTE, Segments, Shape, each_lane};
use crate::Result;
use crate::error::{bail, ensure, error};
use crate::ptx::Space;

/// A lane's `cp.async` that has not been waited for.
pub struct AsyncCopy {
    pub lane: usize,
    /// How many groups the lane has committed since.
    pub age: u64,
    pub address: u64,
    pub bytes: [u8; 16],
}

pub struct Spaces<'a> {
    kernel: &'a Kernel,
    global: &'a mut Memory,
    pub stores: Stores,
    /// Only a dependent launch has this.
    pub overlap: Option<Overlap<'a>>,
    parameters: Vec<u8>,
    shared_layout: Segments,
    shared: Vec<u8>,
    copies: Vec<Vec<AsyncCopy>>,
    pub races: Races,
    /// The warp that is running.
    pub warp: usize,
}

impl<'a> Spaces<'a> {
    pub fn new(
        kernel: &'a Kernel,
        shape: Shape,
        parameters: &[u8],
        global: &'a mut Memory,
        overlap: Option<Overlap<'a>>,
    ) -> Self {
        let shared_layout = kernel.shared.with_dynamic_size(shape.shared);
        let warps = shape.threads().div_ceil(LANES);
        Self {
            kernel,
            global,
            stores: Stores::default(),
            overlap,
            parameters: parameters.to_vec(),
            shared: vec![0; shared_layout.storage_size],
            copies: (0..warps).map(|_| Vec::new()).collect(),
            races: Races::new(shared_layout.storage_size),
            shared_layout,
            warp: 0,
        }
    }

    pub fn start_block(&mut self) {
        self.shared.fill(POISON_BYTE);
        self.copies.iter_mut().for_each(Vec::clear);
    }

    pub fn copies_in_flight(&mut self) -> &mut Vec<AsyncCopy> {
        &mut self.copies[self.warp]
    }

    /// Calls `visit` with the `SIZE` bytes that each lane addresses.
    pub fn access<const SIZE: usize>(
        &mut self,
        space: Space,
        access: Access,
        addresses: &[u64; LANES],
        lanes: u32,
        mut visit: impl FnMut(usize, &mut [u8; SIZE]),
    ) -> Result {
        // Nearly always one allocation holds what the whole warp touches, and one check will do.
        let (lowest, highest, bits) = extent(addresses, lanes);
        let length = ((highest - lowest) as usize).saturating_add(SIZE);
        let offset = |lane: usize| (addresses[lane] - lowest) as usize;
        let mut visit_all = |bytes: &mut [u8]| {
            for lane in each_lane(lanes) {
                if let Some(bytes) = bytes[offset(lane)..].first_chunk_mut() {
                    visit(lane, bytes);
                }
            }
        };
        if bits.is_multiple_of(SIZE as u64) {
            if space != Space::Shared {
                if let Ok(bytes) = self.bytes(space, access, 0, lowest, length) {
                    visit_all(bytes);
                    let may_be_stale =
                        access == Access::ReadNonCoherent && self.stores.may_touch(lowest, highest);
                    let may_be_early = space == Space::Global
                        && self
                            .overlap
                            .as_ref()
                            .is_some_and(|it| it.may_refuse(access, self.warp, lanes));
                    if may_be_stale || may_be_early || access == Access::Write {
                        for lane in each_lane(lanes) {
                            self.track_global(access, lane, addresses[lane], SIZE)?;
                        }
                    }
                    return Ok(());
                }
            } else if let Ok(span) = self.shared_layout.locate(lowest, length) {
                for lane in each_lane(lanes) {
                    self.record(access, lane, span.start + offset(lane), SIZE)
                        .map_err(|error| error.at(format!("lane {lane}")))?;
                }
                visit_all(&mut self.shared[span]);
                return Ok(());
            }
        }
        for lane in each_lane(lanes) {
            let bytes = self.access_lane(space, access, lane, addresses[lane], SIZE)?;
            if let Some(bytes) = bytes.first_chunk_mut() {
                visit(lane, bytes);
            }
        }
        Ok(())
    }

    /// The `size` bytes that one lane addresses.
    pub fn access_lane(
        &mut self,
        space: Space,
        access: Access,
        lane: usize,
        address: u64,
        size: usize,
    ) -> Result<&mut [u8]> {
        ensure!(
            address.is_multiple_of(size as u64),
            MisalignedAddress,
            "lane {lane}: {address:#x} is misaligned for an access of {size} bytes"
        );
        if space == Space::Global {
            self.track_global(access, lane, address, size)?;
        }
        self.bytes(space, access, lane, address, size)
            .map_err(|error| error.at(format!("lane {lane}")))
    }

    fn track_global(&mut self, access: Access, lane: usize, address: u64, size: usize) -> Result {
        if let Some(overlap) = &self.overlap {
            overlap.check(access, (self.warp, lane), address, size)?;
        }
        match access {
            Access::Write => self.stores.record(address, size),
            Access::ReadNonCoherent if self.stores.touch(address, size) => {
                bail!(
                    LaunchFailed,
                    "lane {lane}: this launch wrote {address:#x}, so it may be stale"
                );
            }
            _ => {}
        }
        Ok(())
    }

    fn bytes(
        &mut self,
        space: Space,
        access: Access,
        lane: usize,
        address: u64,
        length: usize,
    ) -> Result<&mut [u8]> {
        match space {
            Space::Global => self.global.bytes(address, length),
            Space::Shared => {
                let span = self.shared_layout.locate(address, length)?;
                self.record(access, lane, span.start, length)?;
                Ok(&mut self.shared[span])
            }
            Space::Param => {
                Ok(&mut self.parameters[self.kernel.parameters.locate(address, length)?])
            }
        }
    }

    #[inline(always)]
    fn record(&mut self, access: Access, lane: usize, position: usize, size: usize) -> Result {
        self.races.record(access, lane, position, size).map_err(|rival| {
            error!(LaunchFailed, "a race on {}: {rival}", self.shared_layout.describe(position))
        })
    }
}

/// The lowest and highest of the lanes' addresses, and all their bits together.
fn extent(addresses: &[u64; LANES], lanes: u32) -> (u64, u64, u64) {
    let any = addresses[lanes.trailing_zeros() as usize % LANES];
    let (mut lowest, mut highest, mut bits) = (any, any, 0);
    for (lane, &address) in addresses.iter().enumerate() {
        let address = if lanes >> lane & 1 != 0 { address } else { any };
        (lowest, highest, bits) = (lowest.min(address), highest.max(address), bits | address);
    }
    (lowest, highest, bits)
}
