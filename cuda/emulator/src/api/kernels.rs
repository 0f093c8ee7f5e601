//! Modules, functions and launches.

use std::ffi::{c_char, c_void};

use super::{Code, Out, context_functions, put, text, with_context};
use crate::Shape;
use crate::driver::Handle;
use crate::error::ensure;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) -> Code {
    // SAFETY: PTX is a C string, and a cubin, which is refused, has a zero in its header.
    with_context(|context| put(module, context.load_module(unsafe { text(image) }?)?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleGetFunction(
    function: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> Code {
    // SAFETY: the caller gives a C string.
    with_context(|context| put(function, context.function(module, unsafe { text(name) }?)?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleGetGlobal_v2(
    address: Out<u64>,
    size: Out<usize>,
    module: Handle,
    name: *const c_char,
) -> Code {
    with_context(|context| {
        // SAFETY: the caller gives a C string.
        let variable = context.variable(module, unsafe { text(name) }?)?;
        // Either result may be left out.
        put(address, variable.0).or(put(size, variable.1))
    })
}

context_functions! {
    cuModuleUnload(context, module: Handle) => context.unload_module(module);
    cuFuncGetAttribute(context, value: Out<i32>, attribute: u32, function: Handle) =>
        put(value, context.function_attribute(function, attribute)?);
    cuFuncSetAttribute(context, function: Handle, attribute: u32, value: i32) =>
        context.set_function_attribute(function, attribute, value);
    cuFuncSetCacheConfig(context, function: Handle, _preference: u32) =>
        context.parameter_sizes(function).map(drop);
}

/// A `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// A `CUlaunchAttribute`.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuLaunchKernelEx(
    config: &LaunchConfig,
    function: Handle,
    arguments: *const *const u8,
    extra: *const *const c_void,
) -> Code {
    with_context(|context| {
        let mut dependent = false;
        for index in 0..config.attribute_count as usize {
            // SAFETY: the caller gives as many attributes as it counts.
            let LaunchAttribute { id, value, .. } = unsafe { config.attributes.add(index).read() };
            let is_known = id == PROGRAMMATIC_STREAM_SERIALIZATION;
            ensure!(is_known, NotSupported, "launch attribute {id} is not emulated");
            dependent = value[0] != 0;
        }
        ensure!(extra.is_null(), NotSupported, "arguments in one buffer are not emulated");
        let mut values = Vec::new();
        for (index, size) in context.parameter_sizes(function)?.into_iter().enumerate() {
            ensure!(!arguments.is_null(), InvalidValue, "the kernel's arguments are missing");
            // SAFETY: the caller gives a pointer for each of the kernel's parameters.
            let argument = unsafe { arguments.add(index).read() };
            ensure!(!argument.is_null(), InvalidValue, "argument {index} is missing");
            // SAFETY: each pointer is to a value of its parameter's size.
            values.push(unsafe { std::slice::from_raw_parts(argument, size) });
        }
        let &LaunchConfig { grid, block, shared, stream, .. } = config;
        let shape = Shape { grid, block, shared: shared as usize, dependent };
        context.launch(stream, function, shape, &values)
    })
}
