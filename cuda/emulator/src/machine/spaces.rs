//! Every state space that a block can address, behind one checked way in.

use super::races::Races;
use super::stores::Stores;
use super::{Access, Kernel, LANES, Memory, POISON_BYTE, Segments, Shape, each_lane};
use crate::Result;
use crate::error::{bail, ensure, error};
use crate::ptx::Space;

/// What turns an address in `space` into a generic one.
pub fn window(space: Space) -> u64 {
    match space {
        Space::Generic | Space::Global | Space::Const => 0,
        Space::Shared => 0x21 << 56,
        Space::Local => 0x22 << 56,
        Space::Param => 0x23 << 56,
    }
}

/// A lane's `cp.async` that has not been waited for.
pub struct AsyncCopy {
    pub lane: usize,
    /// How many groups the lane has committed since.
    pub age: u64,
    pub address: u64,
    pub size: usize,
    pub bytes: [u8; 16],
}

pub struct Spaces<'a> {
    kernel: &'a Kernel,
    global: &'a mut Memory,
    stores: Stores,
    parameters: Vec<u8>,
    shared_layout: Segments,
    shared: Vec<u8>,
    local: Vec<u8>,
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
    ) -> Self {
        let shared_layout = kernel.shared.with_dynamic_size(shape.shared);
        let warps = shape.threads().div_ceil(LANES);
        Self {
            kernel,
            global,
            stores: Stores::default(),
            parameters: parameters.to_vec(),
            shared: vec![0; shared_layout.storage_size],
            local: vec![0; kernel.local.storage_size * shape.threads()],
            copies: (0..warps).map(|_| Vec::new()).collect(),
            races: Races::new(shared_layout.storage_size),
            shared_layout,
            warp: 0,
        }
    }

    pub fn start_block(&mut self) {
        self.shared.fill(POISON_BYTE);
        self.local.fill(POISON_BYTE);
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
        let (actual, start) = resolve(space, lowest);
        let length = ((highest - lowest) as usize).saturating_add(SIZE);
        let offset = |lane: usize| (addresses[lane] - lowest) as usize;
        let mut visit_all = |bytes: &mut [u8]| {
            for lane in each_lane(lanes) {
                if let Some(bytes) = bytes[offset(lane)..].first_chunk_mut() {
                    visit(lane, bytes);
                }
            }
        };
        if bits.is_multiple_of(SIZE as u64) && actual != Space::Local {
            if actual != Space::Shared {
                if let Ok(bytes) = self.bytes(actual, access, 0, start, length) {
                    visit_all(bytes);
                    let may_be_stale =
                        access == Access::ReadNonCoherent && self.stores.may_touch(lowest, highest);
                    if may_be_stale || access == Access::Write {
                        for lane in each_lane(lanes) {
                            self.track_global(access, lane, addresses[lane], SIZE)?;
                        }
                    }
                    return Ok(());
                }
            } else if let Ok(span) = self.shared_layout.locate(start, length) {
                for lane in each_lane(lanes) {
                    self.record(access, lane, span.start + offset(lane), SIZE)
                        .map_err(|error| error.at(format!("lane {lane}")))?;
                }
                visit_all(&mut self.shared[span]);
                return Ok(());
            }
        }
        for lane in each_lane(lanes) {
            let bytes = self.access_lane(space, access, lane, addresses[lane], SIZE, SIZE)?;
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
        alignment: usize,
    ) -> Result<&mut [u8]> {
        ensure!(
            address.is_multiple_of(alignment as u64),
            MisalignedAddress,
            "lane {lane}: {address:#x} is misaligned for an access of {alignment} bytes"
        );
        let (space, address) = resolve(space, address);
        if space == Space::Global {
            self.track_global(access, lane, address, size)?;
        }
        self.bytes(space, access, lane, address, size)
            .map_err(|error| error.at(format!("lane {lane}")))
    }

    fn track_global(&mut self, access: Access, lane: usize, address: u64, size: usize) -> Result {
        match access {
            Access::Write | Access::Atomic => self.stores.record(address, size),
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
        let writing = matches!(access, Access::Write | Access::Atomic);
        match space {
            Space::Generic | Space::Global | Space::Const => {
                self.global.bytes(address, length, writing)
            }
            Space::Shared => {
                let span = self.shared_layout.locate(address, length)?;
                self.record(access, lane, span.start, length)?;
                Ok(&mut self.shared[span])
            }
            Space::Local => {
                let frame = (self.warp * LANES + lane) * self.kernel.local.storage_size;
                Ok(&mut self.local[frame..][self.kernel.local.locate(address, length)?])
            }
            Space::Param if writing => bail!(IllegalAddress, "a store to a kernel's parameter"),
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

fn resolve(space: Space, address: u64) -> (Space, u64) {
    if space != Space::Generic {
        return (space, address);
    }
    let actual = [Space::Shared, Space::Local, Space::Param]
        .into_iter()
        .find(|&space| address >> 56 == window(space) >> 56)
        .unwrap_or(Space::Global);
    (actual, address - window(actual))
}
