//! Loads PTX, and keeps its kernels' attributes.

use std::collections::HashMap;
use std::sync::Arc;

use super::attributes::{MAX_CONSTANT_BYTES, MAX_THREADS, NEWEST_PTX, SHARED_WITHOUT_OPT_IN};
use super::{Context, Handle};
use crate::error::{bail, ensure, error};
use crate::machine::Kernel;
use crate::ptx::{self, Space};
use crate::{Result, isa};

const OLDEST_TARGET: u32 = 75;

#[derive(Default)]
pub struct Module {
    functions: HashMap<String, Handle>,
    /// The address and size of each global and constant variable.
    variables: HashMap<String, (u64, usize)>,
}

pub struct Function {
    pub kernel: Arc<Kernel>,
    pub dynamic_shared_limit: usize,
}

impl Context {
    pub fn load_module(&mut self, text: &str) -> Result<Handle> {
        ensure!(self.config.compiles, NotSupported, "compiling PTX is disabled");
        let syntax = ptx::parse(text)?;
        self.check_header(&syntax)?;
        let mut module = Module::default();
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
        let constants = syntax.variables.iter().filter(|variable| variable.space == Space::Const);
        let bytes: usize = constants.filter_map(|variable| variable.size).sum();
        ensure!(bytes <= MAX_CONSTANT_BYTES, InvalidPtx, "{bytes} bytes of constants are too many");
        Ok(())
    }

    fn populate(&mut self, module: &mut Module, syntax: &ptx::Module) -> Result {
        let mut addresses = HashMap::new();
        for variable in syntax.variables.iter().filter(|variable| variable.space != Space::Shared) {
            let (size, writable) = (variable.size.unwrap_or(0), variable.space == Space::Global);
            let address = self.memory.allocate_variable(size, &variable.initial, writable)?;
            module.variables.insert(variable.name.into(), (address, size));
            addresses.insert(variable.name, address);
        }
        for entry in &syntax.entries {
            let function = isa::decode(syntax, entry, &addresses)
                .and_then(|kernel| Function::new(kernel, syntax.version))
                .map_err(|error| error.at(format!("kernel {}", entry.name)))?;
            module.functions.insert(entry.name.into(), self.functions.add(function));
        }
        Ok(())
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
        let function = self.modules.get(module)?.functions.get(name);
        function.copied().ok_or_else(|| error!(NotFound, "the module has no kernel {name}"))
    }

    /// The address and size of a global or constant variable.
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
            3 => kernel.local.packed_size as i32,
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
