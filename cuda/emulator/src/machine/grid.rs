//! Runs a launch: every block in turn, and its warps from barrier to barrier.

use super::overlap::Overlap;
use super::warp::{Stop, Warp};
use super::{
    ALL_LANES, Action, Kernel, LANES, Memory, Reduction, Registers, Spaces, Special, Stores,
};
use crate::Result;
use crate::error::error;

/// The size of a launch, and how it starts.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// Bytes of dynamic shared memory.
    pub shared: usize,
    /// Whether it may start before the launches ahead of it in its stream have ended.
    pub dependent: bool,
}

impl Shape {
    pub(crate) fn threads(self) -> usize {
        volume(self.block)
    }
}

/// `in_flight` has the stores of the launches that a dependent one could overtake, and gains this one's.
pub fn run(
    kernel: &Kernel,
    shape: Shape,
    parameters: &[u8],
    memory: &mut Memory,
    in_flight: &mut Stores,
    reverse: bool,
) -> Result {
    let overlap = shape.dependent.then(|| Overlap::new(in_flight, shape.threads().div_ceil(LANES)));
    let mut spaces = Spaces::new(kernel, shape, parameters, memory, overlap);
    let mut warps = new_warps(kernel, shape);
    for block in in_order(volume(shape.grid), reverse) {
        let block = coordinates(block, shape.grid);
        spaces.start_block();
        for warp in &mut warps {
            warp.start();
            warp.registers.poison(kernel.lasting_rows);
            for &(row, special) in &kernel.specials {
                if let Special::Block(axis) = special {
                    warp.registers.set_row(row, ALL_LANES, &[block[axis]; LANES]);
                }
            }
        }
        run_block(kernel, &mut warps, &mut spaces, reverse).map_err(|error| {
            error.at(format!("kernel {}, block {block:?}, warp {}", kernel.name, spaces.warp))
        })?;
    }
    let stores = spaces.stores;
    if shape.dependent {
        in_flight.add(stores);
    } else {
        *in_flight = stores;
    }
    Ok(())
}

fn new_warps(kernel: &Kernel, shape: Shape) -> Vec<Warp> {
    let new_warp = |first_thread: usize| {
        let mut registers = Registers::new(kernel.rows);
        for &(row, word) in &kernel.constants {
            registers.set_row(row, ALL_LANES, &[word; LANES]);
        }
        for &(row, special) in &kernel.specials {
            registers.write(row, ALL_LANES, |lane| match special {
                Special::Thread(axis) => coordinates(first_thread + lane, shape.block)[axis],
                Special::BlockSize(axis) => shape.block[axis],
                Special::Block(_) => 0,
                Special::GridSize(axis) => shape.grid[axis],
            });
        }
        let threads = (shape.threads() - first_thread).min(LANES);
        Warp::new(registers, ALL_LANES >> (LANES - threads))
    };
    (0..shape.threads()).step_by(LANES).map(new_warp).collect()
}

fn run_block(kernel: &Kernel, warps: &mut [Warp], spaces: &mut Spaces, reverse: bool) -> Result {
    loop {
        let mut agreed = None;
        for index in in_order(warps.len(), reverse) {
            spaces.warp = index;
            let stop = warps[index].run(kernel, spaces)?;
            spaces.races.switch_warp();
            if let (Stop::Finished, Some(overlap)) = (stop, &mut spaces.overlap) {
                overlap.end_warp(index, warps[index].threads)?;
            }
            let first = *agreed.get_or_insert(stop);
            if stop != first {
                let [here, there] = [stop, first].map(|stop| match stop {
                    Stop::Barrier(at) => format!("waits at {}", kernel.place(at)),
                    Stop::Finished => "has returned".into(),
                });
                return Err(error!(
                    IllegalInstruction,
                    "a divergent barrier: this warp {here}, and another {there}"
                ));
            }
        }
        spaces.races.pass_barrier();
        let Some(Stop::Barrier(at)) = agreed else { return Ok(()) };
        if let Action::Barrier(Some(reduction)) = kernel.instructions[at].action {
            reduce(warps, reduction);
        }
    }
}

fn reduce(warps: &mut [Warp], reduction: Reduction) {
    let in_favour = |warp: &Warp| warp.registers.lanes_where(reduction.vote) & warp.threads;
    let result = [warps.iter().any(|warp| in_favour(warp) != 0).into(); LANES];
    for warp in warps {
        warp.registers.set_row(reduction.destination, ALL_LANES, &result);
    }
}

fn in_order(count: usize, reverse: bool) -> impl Iterator<Item = usize> {
    (0..count).map(move |index| if reverse { count - 1 - index } else { index })
}

fn volume(extents: [u32; 3]) -> usize {
    extents.into_iter().fold(1, |volume, extent| volume.saturating_mul(extent as usize))
}

fn coordinates(index: usize, extents: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = extents.map(|extent| extent as usize);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}
