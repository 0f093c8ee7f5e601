//! Streams, events and graphs.

use super::{Out, context_functions, put};
use crate::Result;
use crate::driver::{CaptureMode, Handle};
use crate::error::bail;

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;

fn capture_mode(mode: u32) -> Result<CaptureMode> {
    match mode {
        0 => Ok(CaptureMode::Global),
        1 => Ok(CaptureMode::ThreadLocal),
        2 => Ok(CaptureMode::Relaxed),
        _ => bail!(InvalidValue, "unknown capture mode {mode}"),
    }
}

context_functions! {
    cuStreamCreate(context, stream: Out<Handle>, flags: u32) =>
        put(stream, context.create_stream(flags & STREAM_NON_BLOCKING == 0));
    cuStreamCreateWithPriority(context, stream: Out<Handle>, flags: u32, _priority: i32) =>
        put(stream, context.create_stream(flags & STREAM_NON_BLOCKING == 0));
    cuStreamDestroy_v2(context, stream: Handle) => context.destroy_stream(stream);
    cuStreamSynchronize(context, stream: Handle) => context.synchronize_stream(stream);
    cuStreamQuery(context, stream: Handle) => context.query_stream(stream);
    cuStreamWaitEvent(context, stream: Handle, event: Handle, _flags: u32) =>
        context.wait_for_event(stream, event);

    cuEventCreate(context, event: Out<Handle>, flags: u32) =>
        put(event, context.create_event(flags & EVENT_DISABLE_TIMING == 0));
    cuEventDestroy_v2(context, event: Handle) => context.destroy_event(event);
    cuEventRecord(context, event: Handle, stream: Handle) => context.record_event(event, stream);
    cuEventSynchronize(context, event: Handle) => context.synchronize_event(event);
    cuEventQuery(context, event: Handle) => context.query_event(event);
    cuEventElapsedTime(context, milliseconds: Out<f32>, start: Handle, end: Handle) =>
        put(milliseconds, context.time_between(start, end)?.as_secs_f32() * 1e3);

    cuStreamBeginCapture_v2(context, stream: Handle, mode: u32) =>
        context.begin_capture(stream, capture_mode(mode)?);
    cuStreamEndCapture(context, stream: Handle, graph: Out<Handle>) =>
        put(graph, context.end_capture(stream)?);
    cuStreamIsCapturing(context, stream: Handle, status: Out<u32>) =>
        put(status, context.capture_status(stream)?);
    cuGraphInstantiateWithFlags(context, executable: Out<Handle>, graph: Handle, _flags: u64) =>
        put(executable, context.instantiate(graph)?);
    cuGraphUpload(context, graph: Handle, stream: Handle) => context.upload_graph(graph, stream);
    cuGraphLaunch(context, graph: Handle, stream: Handle) => context.launch_graph(graph, stream);
    cuGraphDestroy(context, graph: Handle) => context.destroy_graph(graph);
    cuGraphExecDestroy(context, graph: Handle) => context.destroy_executable_graph(graph);
}
