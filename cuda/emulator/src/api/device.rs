//! Initialisation, the device, its context and error strings.

use std::ffi::{CStr, c_char};

use super::{CURRENT_CONTEXT, Code, Driver, Out, PRIMARY_CONTEXT};
use super::{context_functions, put, with_driver};
use crate::driver::{Context, Handle, device_attribute, device_name, driver_version};
use crate::error::{ensure, error};
use crate::{Config, Result, Status};

fn config_of(driver: &Driver, device: i32) -> Result<&Config> {
    ensure!(device == 0, InvalidDevice, "there is no device {device}");
    driver.config()
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(flags: u32) -> Code {
    with_driver(|driver| {
        ensure!(flags == 0, InvalidValue, "cuInit takes no flags");
        if driver.config.is_none() {
            driver.config = Some(Config::from_variables(|name| std::env::var(name).ok())?);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Code {
    with_driver(|driver| put(version, driver_version(driver.config.as_ref())))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Code {
    with_driver(|driver| driver.config().and_then(|_| put(count, 1)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Code {
    with_driver(|driver| config_of(driver, ordinal).and_then(|_| put(device, ordinal)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetName(buffer: *mut c_char, capacity: i32, device: i32) -> Code {
    with_driver(|driver| {
        ensure!(!buffer.is_null() && capacity > 0, InvalidValue, "no room for the name");
        let mut name = device_name(config_of(driver, device)?).into_bytes();
        name.truncate(capacity as usize - 1);
        name.push(0);
        // SAFETY: the caller gave room for `capacity` bytes, and `name` has no more.
        unsafe { buffer.copy_from_nonoverlapping(name.as_ptr().cast(), name.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) -> Code {
    with_driver(|driver| put(value, device_attribute(config_of(driver, device)?, attribute)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) -> Code {
    with_driver(|driver| put(bytes, config_of(driver, device)?.memory))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) -> Code {
    with_driver(|driver| {
        let config = config_of(driver, device)?.clone();
        put(context, PRIMARY_CONTEXT)?;
        if driver.context.is_none() {
            driver.context = Some(Context::new(config)?);
        }
        driver.retained += 1;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Code {
    with_driver(|driver| {
        config_of(driver, device)?;
        ensure!(driver.retained > 0, InvalidContext, "the context is not retained");
        driver.retained -= 1;
        // Work that nobody waited for still runs, so that its faults are printed.
        let last = driver.context.take_if(|_| driver.retained == 0);
        if let Some(Err(fault)) = last.map(|mut context| context.finish_everything()) {
            driver.report(fault);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Code {
    with_driver(|driver| driver.config().and_then(|_| put(context, CURRENT_CONTEXT.get())))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: Handle) -> Code {
    with_driver(|driver| {
        driver.config()?;
        ensure!(matches!(context, 0 | PRIMARY_CONTEXT), InvalidContext, "an unknown context");
        CURRENT_CONTEXT.set(context);
        Ok(())
    })
}

context_functions! {
    cuCtxSynchronize(context) => context.synchronize();
    cuCtxGetDevice(_, device: Out<i32>) => put(device, 0);
    cuCtxSetFlags(_, _flags: u32) => Ok(());
    cuCtxGetStreamPriorityRange(_, least: Out<i32>, greatest: Out<i32>) =>
        put(least, 0).and(put(greatest, -5));
}

fn name_of(code: Code) -> Result<&'static CStr> {
    Status::name_of(code).ok_or_else(|| error!(InvalidValue, "the emulator has no error {code}"))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(code: Code, name: Out<*const c_char>) -> Code {
    with_driver(|_| put(name, name_of(code)?.as_ptr()))
}

/// Gives the whole message of the last error with this code.
#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(code: Code, message: Out<*const c_char>) -> Code {
    with_driver(|driver| {
        put(message, driver.messages.get(&code).copied().unwrap_or(name_of(code)?).as_ptr())
    })
}
