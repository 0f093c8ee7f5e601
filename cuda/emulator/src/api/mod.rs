//! The functions of `cuda.h` that the library exports.
//!
//! # Safety
//! Every function asks of its pointers what `cuda.h` asks. Those for results are [`Out`], which
//! may be null and which is otherwise trusted to be writable.

#![allow(clippy::missing_safety_doc, reason = "stated once, above")]

pub mod device;
pub mod kernels;
pub mod memory;
pub mod streams;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::io::Write;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

use crate::driver::{Context, Handle};
use crate::error::{ensure, error};
use crate::{Config, Error, Result, Status};

/// A `CUresult`.
pub type Code = u32;
/// Where C wants a result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// The device's primary context is the only one.
const PRIMARY_CONTEXT: Handle = 0x10;

struct Driver {
    config: Option<Config>,
    context: Option<Context>,
    retained: usize,
    /// The last message for each code. C may keep them, so they are never freed.
    messages: BTreeMap<Code, &'static CStr>,
}

static DRIVER: Mutex<Driver> =
    Mutex::new(Driver { config: None, context: None, retained: 0, messages: BTreeMap::new() });

thread_local! {
    static CURRENT_CONTEXT: Cell<Handle> = const { Cell::new(0) };
}

impl Driver {
    fn config(&self) -> Result<&Config> {
        self.config.as_ref().ok_or_else(|| error!(NotInitialized, "cuInit has not succeeded"))
    }

    /// Prints a message once, since a fault comes back from every later call.
    fn report(&mut self, error: Error) -> Code {
        let code = error.status as Code;
        let message = CString::new(error.message).unwrap_or_default();
        if self.messages.get(&code) != Some(&message.as_c_str()) {
            if error.status != Status::NotReady {
                _ = writeln!(std::io::stderr(), "CUDA emulator: {}", message.to_string_lossy());
            }
            self.messages.insert(code, Box::leak(message.into_boxed_c_str()));
        }
        code
    }
}

fn with_driver(call: impl FnOnce(&mut Driver) -> Result) -> Code {
    let mut driver = DRIVER.lock().unwrap_or_else(PoisonError::into_inner);
    let outcome = catch_unwind(AssertUnwindSafe(|| call(&mut driver)))
        .unwrap_or_else(|_| Err(error!(Unknown, "a bug in the emulator made it panic")));
    outcome.map_or_else(|error| driver.report(error), |()| 0)
}

fn with_context(call: impl FnOnce(&mut Context) -> Result) -> Code {
    with_driver(|driver| {
        driver.config()?;
        let context = driver.context.as_mut().filter(|_| CURRENT_CONTEXT.get() == PRIMARY_CONTEXT);
        let context =
            context.ok_or_else(|| error!(InvalidContext, "this thread has no context"))?;
        context.check_fault()?;
        call(context)
    })
}

fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or_else(|| error!(InvalidValue, "a null pointer for a result"))?.write(value);
    Ok(())
}

/// # Safety
/// `pointer` is null or points to a C string that outlives the result.
unsafe fn text<'a>(pointer: *const c_char) -> Result<&'a str> {
    ensure!(!pointer.is_null(), InvalidValue, "a null pointer for a string");
    // SAFETY: it is not null, so the caller promised a C string.
    let string = unsafe { CStr::from_ptr(pointer) };
    string.to_str().map_err(|_| error!(InvalidValue, "a name or a module is not text"))
}

/// Defines functions that run their body on the current context.
macro_rules! context_functions {
    ($($name:ident($context:pat_param $(, $argument:ident: $type:ty)*) => $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($($argument: $type),*) -> $crate::api::Code {
            $crate::api::with_context(|$context| $body)
        }
    )*};
}

use context_functions;
