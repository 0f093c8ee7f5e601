//! What a running kernel may not do.

use nibmul_cuda_emulator::Status::*;

use crate::harness::{Device, assert_fails, run, shape};
use crate::programs::MIRROR;

#[test]
fn global_accesses_stay_inside_their_allocation() {
    let place = "kernel test, block [0, 0, 0], warp 1: PTX line 12 (ld.global.u8): lane 0";
    assert!(run(33, "", "ld.global.u8 x, [own+3];").is_ok());
    let past_the_end = run(33, "", "ld.global.u8 x, [own+4];");
    assert_fails(past_the_end, IllegalAddress, &[place, "of 132"]);
    assert_fails(run(2, "", "st.global.u8 [own+-1], x;"), IllegalAddress, &["offset -1"]);
    assert_fails(run(1, "", "mov.u64 w0, 0; ld.global.u32 x, [w0];"), IllegalAddress, &["neither"]);
}

#[test]
fn freed_and_pageable_memory_is_out_of_reach() {
    let mut device = Device::with_body("", &[0]);
    device.context.release(device.buffer).unwrap();
    device.context.allocate(4).unwrap();
    device.launch(0, shape(1, 1)).unwrap();
    assert_fails(device.context.synchronize(), IllegalAddress, &["freed"]);

    let (mut device, host) = (Device::with_body("", &[0]), [0u32]);
    device.buffer = host.as_ptr() as u64;
    device.launch(0, shape(1, 1)).unwrap();
    assert_fails(device.context.synchronize(), IllegalAddress, &["neither device nor pinned"]);
}

#[test]
fn accesses_stay_inside_their_variable() {
    let shared = ".shared .u32 a[2]; .shared .u32 b[2]; .extern .shared .align 16 .b8 more[];";
    for (body, name) in [
        ("ld.shared.u32 x, [a+8]; ld.shared.u32 x, [b];", "of a,"),
        ("ld.shared.u8 x, [more];", "of dynamic shared memory,"),
        ("ld.param.u32 x, [buffer+8];", "of buffer,"),
    ] {
        assert_fails(run(1, shared, body), IllegalAddress, &["out of bounds", name]);
    }
}

#[test]
fn accesses_are_aligned() {
    let vector = "ld.global.v2.u32 {r0, r1}, [own];";
    assert_fails(run(4, "", vector), MisalignedAddress, &["line 12", "lane 1", "8 bytes"]);
    let under_declared = ".shared .align 4 .b8 a[32]; ld.shared.v4.u32 {r0, r1, r2, r3}, [a];";
    assert_fails(run(1, "", under_declared), MisalignedAddress, &["16 bytes"]);
}

#[test]
fn every_thread_reaches_a_barrier() {
    for body in [
        "setp.lt.u32 p, t, 5; @p bar.sync 0;",
        "setp.lt.u32 p, t, 5; @p ret; bar.sync 0;",
        "setp.lt.u32 p, t, 32; @p ret; bar.sync 0;",
        "setp.lt.u32 p, t, 32; @p bar.sync 0; @!p bar.sync 0;",
    ] {
        assert_fails(run(64, "", body), IllegalInstruction, &["divergent barrier", "line 12"]);
    }
}

#[test]
fn every_named_lane_reaches_a_warp_wide_instruction() {
    for instruction in [
        "shfl.sync.idx.b32 x, x, 1, 31, -1;",
        "vote.sync.ballot.b32 x, p, -1;",
        "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {r0, r1}, {x}, {x}, {0, 0};",
    ] {
        let body = format!("setp.eq.u32 p, t, 4; @p bra skip; {instruction} skip:");
        assert_fails(run(32, "", &body), IllegalInstruction, &["lanes 0x00000010"]);
    }
    assert_fails(run(2, "", "bar.warp.sync 1;"), IllegalInstruction, &["lane 1 is not in its own"]);
}

#[test]
fn races_in_shared_memory_are_found() {
    let race = |body: &str| run(64, "", &format!("{MIRROR} {body}"));
    let unordered = race("st.shared.u32 [r0], x; ld.shared.u32 x, [r1];");
    assert_fails(unordered, LaunchFailed, &["race on byte 128 of tile", "another warp read"]);
    assert_fails(race("st.shared.u8 [tile], x;"), LaunchFailed, &["another warp wrote"]);
    let neighbour = "st.shared.u32 [r0], x; xor.b32 r0, r0, 4;";
    let without_syncwarp = race(&format!("{neighbour} ld.shared.u32 x, [r0];"));
    assert_fails(without_syncwarp, LaunchFailed, &["__syncwarp"]);

    assert!(race(&format!("{neighbour} bar.warp.sync -1; ld.shared.u32 x, [r0];")).is_ok());
    assert!(race("ld.shared.u32 x, [tile];").is_ok());
    let bytes_of_one_word = "shr.u32 r0, t, 5; add.s32 r0, r0, r2; st.shared.u8 [r0], x;";
    assert!(race(bytes_of_one_word).is_ok());
}

#[test]
fn a_launch_does_not_read_its_own_stores_through_the_read_only_cache() {
    let load_after = |store| run(2, "", &format!("{store} ld.global.nc.u8 x, [data+5];"));
    assert!(load_after("st.global.u8 [own], x;").is_ok());
    for store in ["st.global.u16 [own], x;", "atom.global.inc.u32 r0, [own], 1;"] {
        assert_fails(load_after(store), LaunchFailed, &["ld.global.nc.u8", "stale"]);
    }
}

#[test]
fn an_endless_loop_is_stopped() {
    assert_fails(run(1, "", "again: bra again;"), LaunchTimeout, &["line 12"]);
}

#[test]
fn a_fault_comes_at_the_next_wait_and_stays() {
    let mut device = Device::with_body("st.global.u32 [own+4], x;", &[0]);
    device.launch(0, shape(1, 1)).unwrap();
    for _ in 0..2 {
        assert_fails(device.context.synchronize(), IllegalAddress, &["st.global"]);
    }
    assert_fails(device.launch(0, shape(1, 1)), IllegalAddress, &["st.global"]);
}
