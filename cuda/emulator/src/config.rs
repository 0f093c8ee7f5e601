//! Which GPU to pretend to be.

use std::path::PathBuf;

use crate::Result;
use crate::error::error;

#[derive(Clone, Debug)]
pub struct Config {
    /// The compute capability without its point: 89 for 8.9.
    pub capability: u32,
    /// Bytes of device memory.
    pub memory: usize,
    /// Few by default, so that grids which are sized to fill the device stay quick.
    pub multiprocessors: usize,
    /// Runs blocks and warps last to first, to expose results that depend on their order.
    pub reverse: bool,
    /// A file that gains a line for each launch, copy and wait.
    pub log: Option<PathBuf>,
    /// Whether it says that its memory is the host's.
    pub integrated: bool,
    /// The piece of work, counted from 1, that a stream refuses.
    pub failing_work: Option<usize>,
    /// Whether PTX may be compiled. A real driver takes that from the same variable.
    pub compiles: bool,
    /// Whether a kernel is read only when it is first asked for. A real driver has the same variable.
    pub loads_lazily: bool,
    /// A kernel's name, some of its PTX, and what takes the place of that when it is loaded.
    pub miscompiles: Option<[String; 3]>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            capability: 89,
            memory: 8 << 30,
            multiprocessors: 4,
            reverse: false,
            log: None,
            integrated: false,
            failing_work: None,
            compiles: true,
            loads_lazily: false,
            miscompiles: None,
        }
    }
}

impl Config {
    /// Reads the `NIBMUL_EMULATOR_` variables through `variable`.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let compiles = variable("CUDA_DISABLE_PTX_JIT").is_none_or(|value| value != "1");
        let loads_lazily = variable("CUDA_MODULE_LOADING").is_none_or(|value| value != "EAGER");
        let mut config = Self { compiles, loads_lazily, ..Self::default() };
        for setting in [
            "CAPABILITY",
            "MEMORY",
            "MULTIPROCESSORS",
            "ORDER",
            "INTEGRATED",
            "FAIL",
            "MISCOMPILE",
            "LOG",
        ] {
            let name = format!("NIBMUL_EMULATOR_{setting}");
            let Some(value) = variable(&name).filter(|value| !value.is_empty()) else { continue };
            let expected = |what| error!(InvalidValue, "{name} is `{value}`, but must be {what}");
            match (setting, value.as_str()) {
                ("CAPABILITY", "7.5") => config.capability = 75,
                ("CAPABILITY", "8.0") => config.capability = 80,
                ("CAPABILITY", "8.9") => config.capability = 89,
                ("CAPABILITY", "9.0") => config.capability = 90,
                ("CAPABILITY", _) => return Err(expected("7.5, 8.0, 8.9 or 9.0")),
                ("MEMORY", size) => {
                    config.memory = parse_size(size).ok_or_else(|| expected("a size like 512M"))?;
                }
                ("MULTIPROCESSORS", count) => {
                    let count = count.parse().ok().filter(|count| (1..=1024).contains(count));
                    config.multiprocessors = count.ok_or_else(|| expected("from 1 to 1024"))?;
                }
                ("ORDER", "forward" | "reverse") => config.reverse = value == "reverse",
                ("ORDER", _) => return Err(expected("forward or reverse")),
                ("INTEGRATED", flag) => config.integrated = flag == "1",
                ("FAIL", number) => {
                    config.failing_work = Some(number.parse().map_err(|_| expected("a number"))?)
                }
                ("MISCOMPILE", edit) => {
                    let parts = Vec::from_iter(edit.split(':').map(String::from)).try_into();
                    config.miscompiles = Some(parts.map_err(|_| expected("KERNEL:OLD:NEW"))?);
                }
                (_, path) => config.log = Some(path.into()),
            }
        }
        Ok(config)
    }

    /// The most shared memory that a block can opt in to.
    pub(crate) fn shared_limit(&self) -> usize {
        1024 * match self.capability {
            75 => 64,
            80 => 163,
            90 => 227,
            _ => 99,
        }
    }
}

fn parse_size(text: &str) -> Option<usize> {
    let (digits, unit) = [('K', 1 << 10), ('M', 1 << 20), ('G', 1 << 30)]
        .into_iter()
        .find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)))
        .unwrap_or((text, 1));
    digits.parse::<usize>().ok()?.checked_mul(unit)
}
