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
fn an_indexed_branch_sends_each_lane_its_own_way() {
    let body = "rem.u32 r0, t, 3; list: .branchtargets c, a, b; brx.idx r0, list;
        a: add.s32 x, x, 100; b: add.s32 x, x, 1000; c:";
    assert_gives(40, "", body, |t| t + [0, 1100, 1000][t as usize % 3]);
}

#[test]
fn shuffles_votes_and_reductions() {
    let check = |body, expected: fn(u32) -> u32| assert_gives(32, "", body, expected);
    check("shfl.sync.up.b32 x, x, 2, 0x1800, -1;", |t| if t % 8 < 2 { t } else { t - 2 });
    check("shfl.sync.down.b32 x, x, 2, 0x181f, -1;", |t| if t % 8 > 5 { t } else { t + 2 });
    check("shfl.sync.idx.b32 x, x, 11, 0x181f, -1;", |t| t / 8 * 8 + 3);
    check("shfl.sync.down.b32 r0|p, x, 30, 31, -1; selp.b32 x, 1, 0, p;", |t| (t < 2).into());
    check("setp.lt.u32 p, t, 4; vote.sync.ballot.b32 x, !p, -1;", |_| !15);
    check("setp.lt.u32 p, t, 4; vote.sync.all.pred q, p, -1; selp.b32 x, 1, 0, q;", |_| 0);
    check("setp.lt.u32 p, t, 4; @p activemask.b32 x;", |t| if t < 4 { 15 } else { t });
    check("setp.lt.u32 p, t, 4; selp.b32 r0, 15, -16, p; redux.sync.add.s32 x, x, r0;", |t| {
        if t < 4 { 6 } else { 490 }
    });
    check("mov.u32 x, %lanemask_lt;", |t| (1 << t) - 1);
    assert_gives(70, "", "setp.lt.u32 p, t, 50; bar.red.popc.u32 x, 0, p;", |_| 50);
}

#[test]
fn warps_share_memory_across_a_barrier() {
    let body = format!("{MIRROR} st.shared.u32 [r0], x; bar.sync 0; ld.shared.u32 x, [r1];");
    assert_gives(64, "", &body, |t| t ^ 63);
}

#[test]
fn generic_addresses_reach_every_space() {
    let table = ".const .align 4 .b8 table[8] = {1, 0, 0, 0, 2, 1};";
    let body = ".local .align 8 .b8 stack[8]; .shared .u32 word;
        mov.u64 w0, stack; cvta.local.u64 w1, w0; st.v2.u32 [w1], {7, t}; ld.local.u32 r0, [w0+4];
        mov.u64 w0, word; cvta.shared.u64 w1, w0; setp.eq.u32 p, t, 0; @p st.u32 [w1], 1000;
        bar.sync 0; ld.shared.u32 r1, [word];
        mov.u64 w0, table; cvta.const.u64 w1, w0; ld.u32 r2, [w1+4];
        add.s32 x, r0, r1; add.s32 x, x, r2;";
    assert_gives(40, table, body, |t| t + 1258);
}

#[test]
fn narrow_loads_extend_and_vectors_keep_their_order() {
    let check = |body: &str, expected| {
        let body =
            format!(".local .align 16 .b8 a[16]; st.local.v4.u8 [a], {{1, 2, 3, 0x80}}; {body}");
        assert_gives(1, "", &body, |_| expected);
    };
    check("ld.local.u32 x, [a];", 0x8003_0201);
    check("ld.local.s8 x, [a+3];", 0xffff_ff80);
    check("ld.local.v2.u16 {r0, x}, [a];", 0x8003);
    check("ld.local.s32 w0, [a]; mov.b64 {r0, x}, w0;", u32::MAX);
    check("st.local.v2.u64 [a], {1, 0x500000004}; ld.local.v4.u32 {r0, r1, r2, x}, [a];", 5);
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
fn atomics_show_the_order_of_blocks_and_warps() {
    let body =
        "mov.u32 r0, %ctaid.y; mad.lo.s32 r0, r0, 64, t; atom.global.exch.b32 r1, [data], r0;
        red.global.add.u32 [data+4], 1; atom.global.inc.u32 r1, [data+8], 99; ret;";
    for (reverse, last) in [(false, 191), (true, 31)] {
        let config = Config { reverse, ..Config::default() };
        let mut device = Device::new(config, &module(80, "", body), &[0; 64]).unwrap();
        let words = device.run(Shape { grid: [1, 3, 1], ..shape(1, 64) }).unwrap();
        assert_eq!(words[..3], [last, 192, 92]);
    }
}

#[test]
fn an_asynchronous_copy_lands_only_at_its_wait() {
    let check = |wait: &str, expected: fn(u32) -> u32| {
        let start = "cp.async.ca.shared.global [r0], [own], 4;";
        let body = format!("{MIRROR} st.shared.u32 [r0], 0; {start} {wait} ld.shared.u32 x, [r0];");
        assert_gives(64, "", &body, expected);
    };
    check("cp.async.wait_all;", |t| t);
    check("cp.async.commit_group; cp.async.wait_group 0;", |t| t);
    check("cp.async.commit_group; cp.async.wait_group 1;", |_| u32::MAX);
    check("cp.async.wait_group 0;", |_| u32::MAX);
}

#[test]
fn what_was_never_written_is_poison() {
    assert_gives(2, "", "mov.u32 x, r5;", |_| POISON);
    assert_gives(2, ".shared .u32 word;", "ld.shared.u32 x, [word];", |_| u32::MAX);
    assert_gives(2, "", ".local .u32 word; ld.local.u32 x, [word];", |_| u32::MAX);
    assert_gives(2, "", "shfl.sync.idx.b32 x, x, 7, 31, 3;", |_| POISON);

    let only_the_first_block_writes = "mov.u32 r0, %ctaid.x; setp.eq.u32 p, r0, 0;
        @p mov.u32 r1, 1; @p st.shared.u32 [word], 1; ld.shared.u32 r2, [word]; and.b32 x, r1, r2;";
    let text = module(80, ".shared .u32 word;", only_the_first_block_writes);
    let mut device = Device::new(Config::default(), &text, &[0]).unwrap();
    assert_eq!(device.run(shape(2, 1)), Ok(vec![POISON]));
    let fresh = device.context.allocate(3).unwrap();
    assert_eq!(device.context.download(0, fresh, 3), Ok(&[0xff; 3][..]));
}
