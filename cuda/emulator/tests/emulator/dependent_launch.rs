//! What a launch may do while the ones before it are still running.

use nibmul_cuda_emulator::Status::*;
use nibmul_cuda_emulator::driver::DEFAULT_STREAM;
use nibmul_cuda_emulator::{Config, Result, Shape};

use crate::harness::{Device, assert_fails, shape};

const WAIT: &str = "griddepcontrol.wait;";
const WRITE_FIRST: &str = "st.global.u32 [data], 7;";
const READ_FIRST: &str = "ld.global.u32 x, [data];";
const DEPENDENT: bool = true;

fn module(body: &str) -> String {
    format!(
        ".version 8.1 .target sm_90 .address_size 64
        .entry test(.param .u64 buffer) {{ .reg .pred p; .reg .b32 x; .reg .b64 data;
        ld.param.u64 data, [buffer]; griddepcontrol.launch_dependents; {body} }}"
    )
}

/// Writes the first of three words, and then launches each body in turn.
fn after_a_write(launches: &[(&str, bool)]) -> Result<Vec<u32>> {
    let config = Config { capability: 90, ..Config::default() };
    let mut device = Device::new(config, &module(WRITE_FIRST), &[0, 5, 0])?;
    device.launch(DEFAULT_STREAM, shape(1, 1))?;
    for &(body, dependent) in launches {
        let loaded = device.context.load_module(&module(body))?;
        device.kernel = device.context.function(loaded, "test")?;
        device.launch(DEFAULT_STREAM, Shape { dependent, ..shape(2, 2) })?;
    }
    device.read(DEFAULT_STREAM)
}

#[test]
fn before_its_wait_a_launch_reads_only_what_no_earlier_one_writes() {
    let copy = |from: &str| format!("{from} st.global.u32 [data+8], x;");
    let early = copy(&format!("{READ_FIRST} {WAIT}"));
    assert_fails(after_a_write(&[(&early, DEPENDENT)]), LaunchFailed, &["a read before the wait"]);
    assert_eq!(after_a_write(&[(&early, false)]), Ok(vec![7, 5, 7]));
    let late = copy(&format!("{WAIT} {READ_FIRST}"));
    assert_eq!(after_a_write(&[(&late, DEPENDENT)]), Ok(vec![7, 5, 7]));
    let weights = copy(&format!("ld.global.nc.u32 x, [data+4]; {WAIT}"));
    assert_eq!(after_a_write(&[(&weights, DEPENDENT)]), Ok(vec![7, 5, 5]));

    // It can overtake a whole chain of dependent launches, but no other launch.
    let chained = after_a_write(&[(WAIT, DEPENDENT), (&early, DEPENDENT)]);
    assert_fails(chained, LaunchFailed, &["a read before the wait"]);
    assert_eq!(after_a_write(&[("", false), (&early, DEPENDENT)]), Ok(vec![7, 5, 7]));
}

#[test]
fn every_thread_waits_by_itself_and_before_it_writes() {
    let only = |special| format!("mov.u32 x, {special}; setp.eq.u32 p, x, 0; @p {WAIT}");
    for (body, cause) in [
        (format!("st.global.u32 [data+8], 1; {WAIT}"), "a write before the wait"),
        (format!("{WAIT} ld.global.nc.u32 x, [data];"), "read-only cache"),
        (format!("{} {READ_FIRST}", only("%tid.x")), "lane 1: a read before the wait"),
        (only("%ctaid.x"), "never wait"),
    ] {
        assert_fails(after_a_write(&[(&body, DEPENDENT)]), LaunchFailed, &[cause]);
    }
}

#[test]
fn older_gpus_have_none_of_it() {
    let text = module("").replace("sm_90", "sm_80");
    let loaded = Device::new(Config::default(), &text, &[0]).map(drop);
    assert_fails(loaded, InvalidPtx, &["needs sm_90"]);
    let launched = Device::with_body("", &[0]).run(Shape { dependent: true, ..shape(1, 1) });
    assert_fails(launched, NotSupported, &["sm_90"]);
}
