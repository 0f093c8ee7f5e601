//! Checks a launch against the device's limits and queues it.

use std::sync::Arc;

use super::attributes::{MAX_BLOCK, MAX_GRID, MAX_THREADS};
use super::modules::Function;
use super::streams::Work;
use super::{Context, Handle};
use crate::error::ensure;
use crate::{Result, Shape};

impl Context {
    /// The size of each of a kernel's parameters.
    pub fn parameter_sizes(&mut self, function: Handle) -> Result<Vec<usize>> {
        let parameters = &self.functions.get(function)?.kernel.parameters;
        Ok(parameters.storage().map(|place| place.len()).collect())
    }

    pub fn launch(
        &mut self,
        stream: Handle,
        handle: Handle,
        shape: Shape,
        arguments: &[&[u8]],
    ) -> Result {
        ensure!(
            !shape.dependent || self.config.capability >= 90,
            NotSupported,
            "a dependent launch needs sm_90"
        );
        let function = self.functions.get(handle)?;
        let kernel = Arc::clone(&function.kernel);
        check(function, shape, arguments)
            .map_err(|error| error.at(format!("kernel {}", kernel.name)))?;
        let mut parameters = vec![0; kernel.parameters.storage_size];
        for (place, argument) in kernel.parameters.storage().zip(arguments) {
            parameters[place].copy_from_slice(argument);
        }
        self.submit(
            stream,
            Work::Launch { function: handle, shape, parameters: parameters.into() },
        )?;
        let verb = if self.is_capturing(stream)? { "capture" } else { "launch" };
        let [grid, block] = [shape.grid, shape.block].map(|[x, y, z]| format!("{x},{y},{z}"));
        self.log(|| {
            let (name, start) = (&kernel.name, if shape.dependent { " dependent" } else { "" });
            format!("{verb} {name} grid={grid} block={block} shared={}{start}", shape.shared)
        })
    }
}

fn check(function: &Function, shape: Shape, arguments: &[&[u8]]) -> Result {
    let Function { kernel, dynamic_shared_limit } = function;
    let Shape { grid, block, shared, .. } = shape;
    for (what, extents, limits) in [("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)] {
        let fits = (0..3).all(|axis| (1..=limits[axis]).contains(&extents[axis]));
        ensure!(fits, InvalidValue, "a {what} of {extents:?} is empty or beyond {limits:?}");
    }
    let threads = shape.threads() as u32;
    ensure!(threads <= MAX_THREADS, InvalidValue, "{threads} threads exceed {MAX_THREADS}");
    if let Some(limit) = kernel.max_threads {
        ensure!(threads <= limit, InvalidValue, "{threads} threads exceed its .maxntid of {limit}");
    }
    if let Some(required) = kernel.required_block {
        ensure!(block == required, InvalidValue, "{block:?} is not its .reqntid of {required:?}");
    }
    ensure!(
        shared <= *dynamic_shared_limit,
        InvalidValue,
        "{shared} bytes of dynamic shared memory exceed its limit of {dynamic_shared_limit}"
    );
    let sizes = kernel.parameters.storage().map(|place| place.len());
    let matches = sizes.eq(arguments.iter().map(|argument| argument.len()));
    ensure!(matches, InvalidValue, "the arguments do not match its parameters");
    Ok(())
}
