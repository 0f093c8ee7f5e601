//! Control flow, memory spaces and the instructions that span a warp.

use nibmul_cuda_emulator::{Config, Shape};

use crate::harness::{Device, POISON, assert_gives, module, shape};

/// Sets `r0` to the address of the thread's own word of `tile`, and `r1` to its mirror image's.
pub const MIRROR: &str = ".shared .align 16 .b8 tile[256]; mov.u32 r2, tile;
    mad.lo.s32 r0, t, 4, r2; xor.b32 r1, t, 63; mad.lo.s32 r1, r1, 4, r2;";

#[test]
fn lanes_part_in_a_loop_and_meet_after_it() {
    let body = "mov.u32 r0, 0; mov.u32 r1, 0;
        again: add.s32 r2, r0, r1; mov.u32 r0, r2; add.s32 r1, r1, 1; setp.le.s32 p, r1, t;
        add.s32 r3, r2, 100; @p bra again;
        shfl.sync.bfly.b32 x, r0, 1, 31, -1;";
    assert_gives(64, "", body, |t| (0..=t ^ 1).sum());
}

#[test]
fn a_shuffle_waits_for_lanes_that_jump_back_to_it() {
    let body = "setp.lt.s32 p, t, 5; @p bra aside;
        meet: shfl.sync.idx.b32 x, x, 2, 31, -1; bra.uni end;
        aside: add.s32 x, x, 100; bra.uni meet;
        end:";
    assert_gives(32, "", body, |_| 102);
}

#[test]
fn scopes_have_their_own_registers_and_labels() {
    let block = "{ .reg.b32 r0; mov.u32 r0, 5; bra skip; mov.u32 r0, 0; skip: add.s32 x, x, r0; }";
    assert_gives(3, "", &format!("mov.u32 r0, 1; {block} {block} add.s32 x, x, r0;"), |t| t + 11);
}

#[test]
fn shuffles_and_votes() {
    let check = |body, expected: fn(u32) -> u32| assert_gives(32, "", body, expected);
    check("shfl.sync.idx.b32 x, x, 11, 0x181f, -1;", |t| t / 8 * 8 + 3);
    check("setp.lt.u32 p, t, 4; vote.sync.ballot.b32 x, !p, -1;", |_| !15);
    for (voters, any) in [(0, 0), (50, 1)] {
        let body =
            format!("setp.lt.u32 p, t, {voters}; bar.red.or.pred q, 0, p; selp.b32 x, 1, 0, q;");
        assert_gives(70, "", &body, |_| any);
    }
}

#[test]
fn warps_share_memory_across_a_barrier() {
    let body = format!("{MIRROR} st.shared.u32 [r0], x; bar.sync 0; ld.shared.u32 x, [r1];");
    assert_gives(64, "", &body, |t| t ^ 63);
}

#[test]
fn narrow_loads_extend_and_vectors_keep_their_order() {
    let check = |body: &str, expected| {
        let body =
            format!(".shared .align 16 .b8 a[16]; st.shared.v4.u8 [a], {{1, 2, 3, 0x80}}; {body}");
        assert_gives(1, "", &body, |_| expected);
    };
    check("ld.shared.u32 x, [a];", 0x8003_0201);
    check("ld.shared.s8 x, [a+3];", 0xffff_ff80);
    check("ld.shared.v2.u16 {r0, x}, [a];", 0x8003);
    check("ld.shared.s32 w0, [a]; mov.b64 {r0, x}, w0;", u32::MAX);
    check("st.shared.v2.u64 [a], {1, 0x500000004}; ld.shared.v4.u32 {r0, r1, r2, x}, [a];", 5);
}

#[test]
fn a_struct_is_passed_by_value() {
    let text = ".version 8.1 .target sm_75 .address_size 64
        .entry test(.param .u8 tag, .param .align 8 .b8 job[16]) {
        .reg .b32 r; .reg .b64 w<2>;
        ld.param.u64 w0, [job]; mov.b64 w1, job; ld.param.u32 r, [w1+12]; st.global.u32 [w0], r; }";
    let mut device = Device::new(Config::default(), text, &[0]).unwrap();
    let job = [device.buffer.to_le_bytes(), [0, 0, 0, 0, 42, 0, 0, 0]].concat();
    device.context.launch(0, device.kernel, shape(1, 1), &[&[1], &job]).unwrap();
    assert_eq!(device.read(0), Ok(vec![42]));
}

#[test]
fn blocks_and_warps_run_in_either_order_and_count_themselves() {
    let body = "mov.u32 r0, %ctaid.y; mad.lo.s32 r0, r0, 64, t; st.global.u32 [data], r0;
        atom.global.inc.u32 r1, [data+4], 99; ret;";
    for (reverse, last) in [(false, 191), (true, 31)] {
        let config = Config { reverse, ..Config::default() };
        let mut device = Device::new(config, &module(80, "", body), &[0; 64]).unwrap();
        let words = device.run(Shape { grid: [1, 3, 1], ..shape(1, 64) }).unwrap();
        assert_eq!(words[..2], [last, 92]);
    }
}

#[test]
fn an_asynchronous_copy_lands_only_at_its_wait() {
    let check = |wait: &str, expected: u32| {
        let start = ".shared .align 16 .b8 a[16]; cp.async.cg.shared.global [a], [data], 16;";
        let body = format!("{start} {wait} ld.shared.u32 x, [a+4];");
        assert_eq!(Device::with_body(&body, &[0, 7, 0, 0]).run(shape(1, 1)).unwrap()[0], expected);
    };
    check("cp.async.wait_all;", 7);
    check("cp.async.commit_group; cp.async.wait_group 0;", 7);
    check("cp.async.commit_group; cp.async.wait_group 1;", u32::MAX);
    check("cp.async.wait_group 0;", u32::MAX);
}

#[test]
fn what_was_never_written_is_poison() {
    assert_gives(2, "", "mov.u32 x, r5;", |_| POISON);
    assert_gives(2, ".shared .u32 word;", "ld.shared.u32 x, [word];", |_| u32::MAX);
    assert_gives(2, "", "shfl.sync.idx.b32 x, x, 7, 31, 3;", |_| POISON);

    let only_the_first_block_writes = "mov.u32 r0, %ctaid.x; setp.eq.u32 p, r0, 0;
        @p mov.u32 r1, 1; @p st.shared.u32 [word], 1; ld.shared.u32 r2, [word]; and.b32 x, r1, r2;";
    let text = module(80, ".shared .u32 word;", only_the_first_block_writes);
    let mut device = Device::new(Config::default(), &text, &[0]).unwrap();
    assert_eq!(device.run(shape(2, 1)), Ok(vec![POISON]));
    let fresh = device.context.allocate(3).unwrap();
    assert_eq!(device.context.download(0, fresh, 3), Ok(&[0xff; 3][..]));
}
