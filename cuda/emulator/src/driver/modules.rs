//! Loads PTX, and keeps its kernels' attributes.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::attributes::{MAX_THREADS, NEWEST_PTX, SHARED_WITHOUT_OPT_IN};
use super::{Context, Handle, Table};
use crate::error::{bail, ensure, error};
use crate::machine::Kernel;
use crate::ptx::{self, Space};
use crate::{Result, isa};

const OLDEST_TARGET: u32 = 75;

#[derive(Default)]
pub struct Module {
    functions: HashMap<String, Handle>,
    /// The address and size of each global variable.
    variables: HashMap<String, (u64, usize)>,
    /// Under lazy loading, where the first kernel starts, and all the text.
    unread: Option<(usize, Arc<str>)>,
}

pub struct Function {
    pub kernel: Arc<Kernel>,
    pub dynamic_shared_limit: usize,
}

impl Module {
    fn add_kernels(&mut self, functions: &mut Table<Function>, syntax: &ptx::Module) -> Result {
        let addresses =
            self.variables.iter().map(|(name, place)| (name.as_str(), place.0)).collect();
        for entry in &syntax.entries {
            let function = isa::decode(syntax, entry, &addresses)
                .and_then(|kernel| Function::new(kernel, syntax.version))
                .map_err(|error| error.at(format!("kernel {}", entry.name)))?;
            self.functions.insert(entry.name.into(), functions.add(function));
        }
        Ok(())
    }
}

impl Context {
    pub fn load_module(&mut self, text: &str) -> Result<Handle> {
        ensure!(self.config.compiles, NotSupported, "compiling PTX is disabled");
        let broken = self.config.miscompiles.as_ref().and_then(|edit| miscompile(text, edit));
        let text = broken.as_deref().unwrap_or(text);
        let first_kernel = text.find(".entry ").filter(|_| self.config.loads_lazily);
        let syntax = ptx::parse(&text[..first_kernel.unwrap_or(text.len())])?;
        self.check_header(&syntax)?;
        let mut module =
            Module { unread: first_kernel.map(|at| (at, text.into())), ..Module::default() };
        match self.populate(&mut module, &syntax) {
            Ok(()) => Ok(self.modules.add(module)),
            Err(error) => self.discard(module).and(Err(error)),
        }
    }

    fn check_header(&self, syntax: &ptx::Module) -> Result {
        let ((major, minor), target) = (syntax.version, syntax.target);
        let capability = self.config.capability;
        ensure!(
            syntax.version <= NEWEST_PTX,
            UnsupportedPtxVersion,
            "PTX {major}.{minor} is newer than the driver"
        );
        ensure!(target <= capability, InvalidPtx, "sm_{target} is newer than sm_{capability}");
        ensure!(target >= OLDEST_TARGET, InvalidPtx, "sm_{target} is too old to be emulated");
        Ok(())
    }

    fn populate(&mut self, module: &mut Module, syntax: &ptx::Module) -> Result {
        for variable in syntax.variables.iter().filter(|variable| variable.space != Space::Shared) {
            let size = variable.size.unwrap_or(0);
            let address = self.memory.allocate_variable(size, &variable.initial)?;
            module.variables.insert(variable.name.into(), (address, size));
        }
        module.add_kernels(&mut self.functions, syntax)
    }

    pub fn unload_module(&mut self, module: Handle) -> Result {
        self.finish_everything()?;
        let module = self.modules.remove(module)?;
        self.discard(module)
    }

    fn discard(&mut self, module: Module) -> Result {
        for function in module.functions.into_values() {
            self.functions.remove(function)?;
        }
        module.variables.into_values().try_for_each(|(address, _)| self.memory.release(address))
    }

    pub fn function(&mut self, module: Handle, name: &str) -> Result<Handle> {
        let module = self.modules.get(module)?;
        if !module.functions.contains_key(name)
            && let Some((first_kernel, text)) = module.unread.clone()
            && let Some(kernel) = find_kernel(&text, name)
        {
            // Blank lines in place of the kernels before it keep the lines' numbers.
            let gap = "\n".repeat(text[first_kernel..kernel.start].matches('\n').count());
            let text = [&text[..first_kernel], &gap, &text[kernel]].concat();
            module.add_kernels(&mut self.functions, &ptx::parse(&text)?)?;
        }
        let function = module.functions.get(name);
        function.copied().ok_or_else(|| error!(NotFound, "the module has no kernel {name}"))
    }

    /// The address and size of a global variable.
    pub fn variable(&mut self, module: Handle, name: &str) -> Result<(u64, usize)> {
        let variable = self.modules.get(module)?.variables.get(name);
        variable.copied().ok_or_else(|| error!(NotFound, "the module has no variable {name}"))
    }

    /// `attribute` is a `CUfunction_attribute`.
    pub fn function_attribute(&mut self, function: Handle, attribute: u32) -> Result<i32> {
        let Function { kernel, dynamic_shared_limit } = self.functions.get(function)?;
        Ok(match attribute {
            0 => kernel.max_threads.unwrap_or(MAX_THREADS).min(MAX_THREADS) as i32,
            1 => kernel.shared.packed_size as i32,
            8 => *dynamic_shared_limit as i32,
            _ => bail!(NotSupported, "function attribute {attribute} is not emulated"),
        })
    }

    pub fn set_function_attribute(
        &mut self,
        function: Handle,
        attribute: u32,
        value: i32,
    ) -> Result {
        const MAX_DYNAMIC_SHARED: u32 = 8;
        const PREFERRED_CARVEOUT: u32 = 9;
        let function = self.functions.get(function)?;
        let room = self.config.shared_limit() - function.kernel.shared.packed_size;
        match attribute {
            MAX_DYNAMIC_SHARED => {
                ensure!(
                    (0..=room as i32).contains(&value),
                    InvalidValue,
                    "kernel {}: {value} bytes of dynamic shared memory, but sm_{} has room for {room}",
                    function.kernel.name,
                    self.config.capability
                );
                function.dynamic_shared_limit = value as usize;
            }
            PREFERRED_CARVEOUT if (-1..=100).contains(&value) => {}
            _ => bail!(InvalidValue, "function attribute {attribute} cannot be set to {value}"),
        }
        Ok(())
    }
}

fn find_kernel(text: &str, name: &str) -> Option<Range<usize>> {
    let start = text.find(&format!(".entry {name}("))?;
    Some(start..text[start + 1..].find(".entry ").map_or(text.len(), |len| start + 1 + len))
}

/// The text with one kernel edited, if it has that kernel.
fn miscompile(text: &str, [kernel, old, new]: &[String; 3]) -> Option<String> {
    let Range { start, end } = find_kernel(text, kernel)?;
    Some([&text[..start], &text[start..end].replace(old, new), &text[end..]].concat())
}

impl Function {
    fn new(kernel: Kernel, version: (u32, u32)) -> Result<Self> {
        let (parameters, shared) = (kernel.parameters.packed_size, kernel.shared.packed_size);
        let limit = if version >= (8, 1) { 32764 } else { 4096 };
        ensure!(parameters <= limit, InvalidPtx, "{parameters} bytes of parameters exceed {limit}");
        let Some(dynamic_shared_limit) = SHARED_WITHOUT_OPT_IN.checked_sub(shared) else {
            bail!(InvalidPtx, "{shared} bytes of static shared memory exceed 48 KiB");
        };
        Ok(Self { kernel: Arc::new(kernel), dynamic_shared_limit })
    }
}
