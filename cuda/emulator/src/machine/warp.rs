//! Runs one warp. Lanes that part at a branch take turns, earliest instruction first, and join
//! again where they meet.

use super::{Action, Kernel, Registers, Spaces, each_lane};
use crate::Result;
use crate::error::{ensure, error};

/// Blocks run one after another, so one that spins on another's flag would never end.
const MAX_BRANCHES_BETWEEN_BARRIERS: u32 = 1 << 24;

#[derive(Clone, Copy)]
struct Path {
    next: usize,
    lanes: u32,
    /// The lanes for which the next instruction waits.
    missing: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Barrier(usize),
    Finished,
}

pub struct Warp {
    pub registers: Registers,
    /// The lanes that have a thread: all but in the last warp of some blocks.
    pub threads: u32,
    paths: Vec<Path>,
}

impl Warp {
    pub fn new(registers: Registers, threads: u32) -> Self {
        Self { registers, threads, paths: Vec::new() }
    }

    pub fn start(&mut self) {
        self.join(0, self.threads, 0);
    }

    pub fn run(&mut self, kernel: &Kernel, spaces: &mut Spaces) -> Result<Stop> {
        let mut branches = 0;
        while let Some(ready) = self.paths.iter().position(|path| path.missing == 0) {
            let mut path = self.paths.remove(ready);
            let stop = self.follow(&mut path, kernel, spaces, &mut branches);
            if let Some(stop) = stop.map_err(|error| error.at(kernel.place(path.next)))? {
                return Ok(stop);
            }
        }
        match self.paths.first() {
            Some(path) => Err(divergence(kernel, path).at(kernel.place(path.next))),
            None => Ok(Stop::Finished),
        }
    }

    /// Runs `path` until it parts, waits, ends or catches up with another.
    fn follow(
        &mut self,
        path: &mut Path,
        kernel: &Kernel,
        spaces: &mut Spaces,
        branches: &mut u32,
    ) -> Result<Option<Stop>> {
        while let Some(instruction) = kernel.instructions.get(path.next) {
            let guard = instruction.guard.map(|guard| self.registers.lanes_where(guard));
            let lanes = path.lanes & guard.unwrap_or(path.lanes);
            let mut next = path.next + 1;
            if lanes != 0 {
                path.missing = !lanes
                    & match (&instruction.action, instruction.members) {
                        (Action::Barrier(_), _) => self.threads,
                        (_, Some(members)) => self.named_lanes(members, lanes)?,
                        (_, None) => 0,
                    };
                if path.missing != 0 {
                    self.join(path.next, path.lanes, path.missing);
                    return Ok(None);
                }
                match &instruction.action {
                    Action::Compute(compute) => compute(&mut self.registers, lanes),
                    Action::Effect(effect) => effect(&mut self.registers, spaces, lanes)?,
                    &Action::Branch(target) => {
                        count_branch(branches)?;
                        if lanes != path.lanes {
                            self.join(target, lanes, 0);
                            self.join(next, path.lanes & !lanes, 0);
                            return Ok(None);
                        }
                        next = target;
                    }
                    Action::Barrier(_) => {
                        self.join(next, lanes, 0);
                        return Ok(Some(Stop::Barrier(path.next)));
                    }
                    Action::Exit => {
                        self.join(next, path.lanes & !lanes, 0);
                        return Ok(None);
                    }
                }
            }
            let yields =
                |other: &Path| other.next == next || other.next < next && other.missing == 0;
            if self.paths.iter().any(yields) {
                self.join(next, path.lanes, 0);
                return Ok(None);
            }
            path.next = next;
        }
        Ok(None)
    }

    /// The lanes that the executing `lanes` name in their member masks.
    fn named_lanes(&self, members: usize, lanes: u32) -> Result<u32> {
        let masks = self.registers.row(members);
        if masks.iter().all(|&mask| mask == super::ALL_LANES) {
            return Ok(super::ALL_LANES);
        }
        each_lane(lanes).try_fold(0, |named, lane| {
            let mask = masks[lane];
            let included = mask >> lane & 1 != 0;
            ensure!(
                included,
                IllegalInstruction,
                "lane {lane} is not in its own mask {mask:#010x}"
            );
            Ok(named | mask)
        })
    }

    /// Keeps the paths in order, with one for each instruction.
    fn join(&mut self, next: usize, lanes: u32, missing: u32) {
        match self.paths.binary_search_by_key(&next, |path| path.next) {
            _ if lanes == 0 => {}
            Ok(index) => {
                self.paths[index] =
                    Path { next, lanes: self.paths[index].lanes | lanes, missing: 0 };
            }
            Err(index) => self.paths.insert(index, Path { next, lanes, missing }),
        }
    }
}

fn count_branch(branches: &mut u32) -> Result {
    *branches += 1;
    ensure!(*branches < MAX_BRANCHES_BETWEEN_BARRIERS, LaunchTimeout, "a loop that does not end");
    Ok(())
}

fn divergence(kernel: &Kernel, path: &Path) -> crate::Error {
    let what = match kernel.instructions[path.next].action {
        Action::Barrier(_) => "barrier",
        _ => "warp-wide instruction",
    };
    error!(IllegalInstruction, "a divergent {what}: lanes {:#010x} never execute it", path.missing)
}
