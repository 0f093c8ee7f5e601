//! The order of work on streams, and graphs.

use nibmul_cuda_emulator::Status::*;
use nibmul_cuda_emulator::driver::{CaptureMode, DEFAULT_STREAM, Handle};
use nibmul_cuda_emulator::{Config, Result, Status};

use crate::harness::{Device, assert_fails, module, shape};

const INCREMENT: &str = "add.s32 x, x, 1;";

fn device_with_stream() -> (Device, Handle) {
    let mut device = Device::with_body(INCREMENT, &[0]);
    let stream = device.context.create_stream(false);
    (device, stream)
}

#[test]
fn copies_of_pinned_memory_happen_at_the_wait() {
    let (mut device, stream) = device_with_stream();
    let pinned = device.context.allocate_pinned(8).unwrap().cast::<u32>();
    device.context.copy(stream, device.buffer, pinned as u64, 4).unwrap();
    device.launch(stream, shape(1, 1)).unwrap();
    device.context.copy(stream, pinned as u64 + 4, device.buffer, 4).unwrap();
    // SAFETY: two aligned words were allocated, and the device runs only inside the driver's calls.
    unsafe {
        pinned.write(10);
        assert_eq!(pinned.add(1).read(), u32::MAX);
        device.context.synchronize_stream(stream).unwrap();
        assert_eq!(pinned.add(1).read(), 11);
    }
}

#[test]
fn registered_memory_is_pinned_until_it_is_unregistered() {
    let (mut device, _) = device_with_stream();
    let mut words = [5u32, 0];
    let (start, context) = (words.as_mut_ptr().cast::<u8>(), &mut device.context);
    // SAFETY: `words` is left alone until it is unregistered.
    unsafe {
        context.register(start, 8).unwrap();
        assert_fails(context.register(start.add(7), 1), AlreadyRegistered, &[]);
    }
    let address = start as u64;
    context.copy(DEFAULT_STREAM, address + 4, address, 4).unwrap();
    assert_fails(context.release_pinned(address), InvalidValue, &[]);
    context.unregister(address).unwrap();
    assert_eq!((words, context.is_pinned(address)), ([5, 5], Ok(false)));
}

#[test]
fn only_an_event_orders_two_streams() {
    let (mut device, stream) = device_with_stream();
    let (other, event) = (device.context.create_stream(false), device.context.create_event(true));
    device.launch(other, shape(1, 1)).unwrap();
    device.context.record_event(event, other).unwrap();
    device.launch(other, shape(1, 1)).unwrap();
    assert_eq!(device.read(stream), Ok(vec![0]));
    assert_fails(device.context.time_between(event, event), NotReady, &[]);
    device.context.wait_for_event(stream, event).unwrap();
    assert_eq!(device.read(stream), Ok(vec![1]));
    assert_fails(device.context.query_stream(other), NotReady, &[]);
    assert_eq!(device.context.query_stream(other), Ok(()));
}

#[test]
fn the_default_stream_waits_for_blocking_streams_only() {
    let (mut device, independent) = device_with_stream();
    let blocking = device.context.create_stream(true);
    for stream in [independent, blocking] {
        device.launch(stream, shape(1, 1)).unwrap();
        device.context.destroy_stream(stream).unwrap();
    }
    assert_eq!(device.read(DEFAULT_STREAM), Ok(vec![1]));
    assert_fails(device.launch(independent, shape(1, 1)), InvalidHandle, &["stream"]);
    device.context.synchronize().unwrap();
    assert_eq!(device.read(DEFAULT_STREAM), Ok(vec![2]));
}

#[test]
fn a_graph_replays_what_was_captured_and_is_logged() {
    let log = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join(format!("launches-{}.log", std::process::id()));
    let config = Config { log: Some(log.clone()), ..Config::default() };
    let mut device = Device::new(config, &module(80, "", INCREMENT), &[0; 3]).unwrap();
    let (stream, buffer) = (device.context.create_stream(false), device.buffer);
    device.launch(stream, shape(2, 1)).unwrap();

    device.context.begin_capture(stream, CaptureMode::Global).unwrap();
    device.context.fill(stream, buffer + 4, &[1, 2], 2).unwrap();
    device.launch(stream, shape(1, 2)).unwrap();
    device.context.copy(stream, buffer + 8, buffer, 4).unwrap();
    let graph = device.context.end_capture(stream).unwrap();
    let executable = device.context.instantiate(graph).unwrap();
    device.context.destroy_graph(graph).unwrap();
    assert_eq!(device.read(stream), Ok(vec![2, 0, 0]));

    for _ in 0..2 {
        device.context.launch_graph(executable, stream).unwrap();
    }
    assert_eq!(device.read(stream), Ok(vec![4, 0x0201_0202, 4]));
    drop(device);
    let lines = std::fs::read_to_string(&log).unwrap();
    std::fs::remove_file(log).unwrap();
    assert_eq!(
        String::from_iter(
            lines
                .split_inclusive('\n')
                .filter(|line| line.contains("test") || line.contains("graph"))
        ),
        "launch test grid=2,1,1 block=1,1,1 shared=0\n\
         capture test grid=1,1,1 block=2,1,1 shared=0\n\
         graph kernels=1 transfers=2\n\
         graph kernels=1 transfers=2\n"
    );
}

#[test]
fn an_illegal_call_invalidates_a_capture() {
    type Call = fn(&mut Device, Handle, Handle) -> Result;
    let calls: [(Call, Status); 9] = [
        (|device, stream, _| device.context.synchronize_stream(stream), CaptureUnsupported),
        (|device, _, _| device.context.synchronize(), CaptureUnsupported),
        (|device, _, _| device.context.allocate(4).map(drop), CaptureUnsupported),
        (|device, _, _| device.context.release(device.buffer), CaptureUnsupported),
        (
            |device, stream, _| device.context.upload(stream, device.buffer, &[0]),
            CaptureUnsupported,
        ),
        (|device, stream, _| device.read(stream).map(drop), CaptureUnsupported),
        (|device, _, _| device.launch(DEFAULT_STREAM, shape(1, 1)), CaptureImplicit),
        (|device, stream, event| device.context.wait_for_event(stream, event), CaptureIsolation),
        (
            |device, stream, event| {
                device.context.record_event(event, stream)?;
                device.context.synchronize_event(event)
            },
            CapturedEvent,
        ),
    ];
    for (call, status) in calls {
        let mut device = Device::with_body(INCREMENT, &[0]);
        let (stream, event) =
            (device.context.create_stream(true), device.context.create_event(false));
        device.context.record_event(event, stream).unwrap();
        device.context.begin_capture(stream, CaptureMode::ThreadLocal).unwrap();
        assert_fails(call(&mut device, stream, event), status, &[]);
        assert_fails(device.context.end_capture(stream), CaptureInvalidated, &[]);
        assert_eq!(device.read(stream), Ok(vec![0]));
    }
}

#[test]
fn only_a_global_capture_binds_other_threads() {
    for mode in [CaptureMode::Global, CaptureMode::ThreadLocal] {
        let (mut device, stream) = device_with_stream();
        device.context.begin_capture(stream, mode).unwrap();
        let allocated =
            std::thread::scope(|scope| scope.spawn(|| device.context.allocate(4)).join().unwrap());
        assert_eq!(allocated.is_ok(), mode == CaptureMode::ThreadLocal);
    }
}
