//! Allocation, copies and fills.

use super::{Code, Out, context_functions, put, with_context};
use crate::driver::{DEFAULT_STREAM, Handle};
use crate::error::ensure;

context_functions! {
    cuMemGetInfo_v2(context, free: Out<usize>, total: Out<usize>) =>
        put(free, context.memory_info().0).and(put(total, context.memory_info().1));
    cuMemAlloc_v2(context, address: Out<u64>, size: usize) => put(address, context.allocate(size)?);
    cuMemAllocAsync(context, address: Out<u64>, size: usize, stream: Handle) =>
        put(address, context.allocate_on(stream, size)?);
    cuMemFree_v2(context, address: u64) => context.release(address);
    cuMemFreeAsync(context, address: u64, stream: Handle) => context.release_on(stream, address);

    cuMemHostAlloc(context, pointer: Out<*mut u8>, size: usize, _flags: u32) =>
        put(pointer, context.allocate_pinned(size)?);
    cuMemAllocHost_v2(context, pointer: Out<*mut u8>, size: usize) =>
        put(pointer, context.allocate_pinned(size)?);
    cuMemFreeHost(context, pointer: usize) => context.release_pinned(pointer as u64);
    cuMemHostUnregister(context, pointer: usize) => context.unregister(pointer as u64);
    cuMemHostGetDevicePointer_v2(context, address: Out<u64>, pointer: usize, _flags: u32) => {
        ensure!(context.is_pinned(pointer as u64)?, InvalidValue, "{pointer:#x} is not pinned");
        put(address, pointer as u64)
    };

    // Without `Async` these too return before the device has done them.
    cuMemcpyDtoD_v2(context, to: u64, from: u64, length: usize) =>
        context.copy(DEFAULT_STREAM, to, from, length);
    cuMemsetD8_v2(context, to: u64, value: u8, count: usize) =>
        context.fill(DEFAULT_STREAM, to, &[value], count);
    cuMemsetD32_v2(context, to: u64, value: u32, count: usize) =>
        context.fill(DEFAULT_STREAM, to, &value.to_le_bytes(), count);
    cuMemcpyDtoDAsync_v2(context, to: u64, from: u64, length: usize, stream: Handle) =>
        context.copy(stream, to, from, length);
    cuMemsetD8Async(context, to: u64, value: u8, count: usize, stream: Handle) =>
        context.fill(stream, to, &[value], count);
    cuMemsetD16Async(context, to: u64, value: u16, count: usize, stream: Handle) =>
        context.fill(stream, to, &value.to_le_bytes(), count);
    cuMemsetD32Async(context, to: u64, value: u32, count: usize, stream: Handle) =>
        context.fill(stream, to, &value.to_le_bytes(), count);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemHostRegister_v2(start: *mut u8, size: usize, _flags: u32) -> Code {
    // SAFETY: the caller keeps the memory valid while it is registered.
    with_context(|context| unsafe { context.register(start, size) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: u64,
    from: *const u8,
    length: usize,
    stream: Handle,
) -> Code {
    with_context(|context| {
        if length == 0 || context.is_pinned(from as u64)? {
            return context.copy(stream, to, from as u64, length);
        }
        // SAFETY: the caller gives `length` readable bytes, and `is_pinned` refused null.
        context.upload(stream, to, unsafe { std::slice::from_raw_parts(from, length) })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    to: *mut u8,
    from: u64,
    length: usize,
    stream: Handle,
) -> Code {
    with_context(|context| {
        if length == 0 || context.is_pinned(to as u64)? {
            return context.copy(stream, to as u64, from, length);
        }
        let bytes = context.download(stream, from, length)?;
        // SAFETY: the caller gives room for `length` bytes, which is not the emulator's memory.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), length) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, length: usize) -> Code {
    // SAFETY: the caller makes the same promises.
    then_wait(unsafe { cuMemcpyHtoDAsync_v2(to, from, length, DEFAULT_STREAM) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, length: usize) -> Code {
    // SAFETY: the caller makes the same promises.
    then_wait(unsafe { cuMemcpyDtoHAsync_v2(to, from, length, DEFAULT_STREAM) })
}

fn then_wait(code: Code) -> Code {
    if code == 0 {
        with_context(|context| context.synchronize_stream(DEFAULT_STREAM))
    } else {
        code
    }
}
