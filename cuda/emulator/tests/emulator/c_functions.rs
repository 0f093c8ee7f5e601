//! The exported functions. They share one context, so this is one test.

use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::ptr::null;

use nibmul_cuda_emulator::Status;
use nibmul_cuda_emulator::api::{Code, Out, device::*, kernels::*, memory::*};

use crate::harness::module;

#[track_caller]
fn result<T: Copy>(call: impl FnOnce(Out<T>) -> Code) -> T {
    let mut value = MaybeUninit::uninit();
    assert_eq!(call(Some(&mut value)), 0);
    // SAFETY: a call that succeeds writes its result.
    unsafe { value.assume_init() }
}

#[test]
fn a_program_runs_faults_and_starts_again() {
    assert_eq!(cuCtxSynchronize(), Status::NotInitialized as Code);
    assert_eq!(cuInit(0), 0);
    let context = result(|out| cuDevicePrimaryCtxRetain(out, 0));
    assert_eq!(cuCtxSynchronize(), Status::InvalidContext as Code);
    assert_eq!(cuCtxSetCurrent(context), 0);
    assert_eq!(cuMemAlloc_v2(None, 8), Status::InvalidValue as Code);

    let text = CString::new(module(75, "", "add.s32 x, x, t;")).unwrap();
    let buffer = result(|out| cuMemAlloc_v2(out, 8));
    let (mut name, mut words) = ([0; 64], [10u32, 20]);
    // SAFETY: every pointer is to a live value of the size that its call is given or expects.
    unsafe {
        assert_eq!(cuDeviceGetName(name.as_mut_ptr(), 64, 0), 0);
        assert!(CStr::from_ptr(name.as_ptr()).to_string_lossy().contains("emulator"));

        let module = result(|out| cuModuleLoadData(out, text.as_ptr()));
        let kernel = result(|out| cuModuleGetFunction(out, module, c"test".as_ptr()));
        let arguments = [(&raw const buffer).cast()];
        let launch = |threads| {
            let (grid, block) = ([1; 3], [threads, 1, 1]);
            let config = LaunchConfig {
                grid,
                block,
                shared: 0,
                stream: 0,
                attributes: null(),
                attribute_count: 0,
            };
            cuLaunchKernelEx(&config, kernel, arguments.as_ptr(), null())
        };
        assert_eq!(cuMemcpyHtoD_v2(buffer, words.as_ptr().cast(), 8), 0);
        assert_eq!(launch(2), 0);
        assert_eq!(cuMemcpyDtoH_v2(words.as_mut_ptr().cast(), buffer, 8), 0);
        assert_eq!(words, [10, 21]);

        assert_eq!(launch(3), 0);
        let fault = cuCtxSynchronize();
        assert_eq!([fault, cuMemsetD8_v2(buffer, 0, 1)], [Status::IllegalAddress as Code; 2]);
        let message = CStr::from_ptr(result(|out| cuGetErrorString(fault, out)));
        assert!(message.to_string_lossy().contains("PTX line 11"));
    }

    assert_eq!(cuDevicePrimaryCtxRelease_v2(0), 0);
    result(|out| cuDevicePrimaryCtxRetain(out, 0));
    assert_eq!(cuCtxSynchronize(), 0);
}
