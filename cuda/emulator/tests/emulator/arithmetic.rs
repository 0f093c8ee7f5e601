//! One thread's instructions at their edges, against values worked out from the PTX manual.

use crate::harness::run;

#[track_caller]
fn check(cases: &[(&str, u32)]) {
    for &(body, expected) in cases {
        let actual = run(1, "", body).map(|words| format!("{:#x}", words[0]));
        assert_eq!(actual, Ok(format!("{expected:#x}")), "{body}");
    }
}

#[test]
fn integers() {
    check(&[
        ("add.sat.s32 x, 0x7fffffff, 1;", 0x7fff_ffff),
        ("mul.hi.s32 x, -2, 3;", u32::MAX),
        ("mul.hi.u32 x, -2, 3;", 2),
        ("mul.hi.u64 w0, -1, -1; cvt.u32.u64 x, w0;", 0xffff_fffe),
        ("mad.lo.s32 x, -3, 5, 20;", 5),
        ("mul.wide.s16 x, -300, 300;", -90_000i32 as u32),
        ("mad.wide.s32 w0, -1, 2, 1; mov.b64 {_, x}, w0;", u32::MAX),
        ("mul24.lo.s32 x, 0xffffff, 3;", -3i32 as u32),
        ("div.s32 x, -7, 2;", -3i32 as u32),
        ("rem.s32 x, -7, 2;", u32::MAX),
        ("min.s32 x, -1, 1;", u32::MAX),
        ("min.u32 x, -1, 1;", 1),
        ("abs.s16 h0, -5; cvt.u32.u16 x, h0;", 5),
        ("sad.s32 x, -3, 4, 1;", 8),
        ("add.cc.u32 r0, -1, 1; addc.u32 x, 1, 1;", 3),
        ("sub.cc.u32 r0, 0, 1; subc.u32 x, 5, 1;", 3),
        ("mad.lo.cc.u32 r0, -1, -1, -1; madc.hi.u32 x, -1, -1, 0;", u32::MAX),
        ("dp4a.s32.s32 x, 0x01ff0280, 0x0403ff01, 1000;", 1000 + 4 - 3 - 2 - 128),
        ("dp4a.u32.s32 x, 0x01ff0280, 0x0403ff01, 1000;", 1000 + 4 + 765 - 2 + 128),
        ("dp2a.lo.s32.s32 x, 0xffff0100, 0x040302ff, 1000;", 1000 - 2 - 256),
        ("dp2a.hi.s32.u32 x, 0xffff0100, 0xff030201, 1000;", 1000 - 255 + 768),
    ]);
}

#[test]
fn bits() {
    check(&[
        ("shl.b32 x, 1, 32;", 0),
        ("shr.s32 x, -8, 100;", u32::MAX),
        ("shr.u16 h0, -1, 4; cvt.u32.u16 x, h0;", 0x0fff),
        ("shf.l.wrap.b32 x, 0x12345678, 0x9abcdef0, 40;", 0xbcde_f012),
        ("shf.r.wrap.b32 x, 0x12345678, 0x9abcdef0, 8;", 0xf012_3456),
        ("shf.r.clamp.b32 x, 1, 2, 40;", 2),
        ("lop3.b32 x, 0xf0, 0xcc, 0xaa, 0x1a;", 0x1a),
        ("prmt.b32 x, 0x33221100, 0xf7665544, 0x9f41;", 0x00ff_4411),
        ("bfe.s32 x, 0xf0, 4, 4;", u32::MAX),
        ("bfe.u32 x, 0xf0000000, 28, 8;", 15),
        ("bfe.s32 x, 0x80000000, 28, 8;", -8i32 as u32),
        ("bfe.s32 x, -1, 4, 0;", 0),
        ("bfi.b32 x, 0xff5, 0x11111111, 8, 4;", 0x1111_1511),
        ("bfi.b64 w0, 7, 0, 32, 32; mov.b64 {r0, x}, w0;", 7),
        ("popc.b64 x, -1;", 64),
        ("clz.b32 x, 0;", 32),
        ("brev.b32 x, 1;", 1 << 31),
        ("bfind.s32 x, -5;", 2),
        ("bfind.shiftamt.u32 x, 4;", 29),
        ("bfind.u32 x, 0;", u32::MAX),
        ("cnot.b32 x, 0;", 1),
    ]);
}

#[test]
fn floats() {
    let one = 1f32.to_bits();
    check(&[
        ("fma.rn.f32 x, 0f3f800001, 0f3f800001, 0fbf800002;", 2f32.powi(-46).to_bits()),
        ("add.rp.f32 x, 1.0, 0f00000001;", one + 1),
        ("sub.rz.f32 x, 1.0, 0f00000001;", one - 1),
        ("fma.rm.f32 x, 1.0, 1.0, -1.0;", 1 << 31),
        ("div.rn.f32 x, 1.0, 3.0;", 0x3eaa_aaab),
        ("div.rz.f32 x, 1.0, 3.0;", 0x3eaa_aaaa),
        ("div.approx.f32 x, 0f7f000000, 0f7f000000;", 0),
        ("mul.f32 x, 0f00800000, 0.5;", 0x0040_0000),
        ("mul.ftz.f32 x, 0f00800000, 0.5;", 0),
        ("add.sat.f32 x, 1.0, 1.0;", one),
        ("sqrt.rn.f32 x, -1.0;", 0x7fff_ffff),
        ("max.f32 x, 0f7fc00000, 1.0;", one),
        ("min.f32 x, 0.0, -0.0;", 1 << 31),
        ("max.f32 x, -0.0, 0.0;", 0),
        ("copysign.f32 x, -5.0, 1.0;", (-1f32).to_bits()),
        ("ex2.approx.ftz.f32 x, 3.0;", 8f32.to_bits()),
        ("rsqrt.approx.f32 x, 4.0;", 0.5f32.to_bits()),
        ("fma.rn.f64 w0, 1.5, 2.0, 0.25; cvt.rn.f32.f64 x, w0;", 3.25f32.to_bits()),
        ("add.f16x2 x, 0x3c004000, 0x3c00c400;", 0x4000_c000),
        ("fma.rn.f16x2 x, 0x3c013c01, 0x3c013c01, 0xbc020000;", 0x0010_3c02),
        ("mul.f16 h0, 0x7bff, 0x4000; cvt.u32.u16 x, h0;", 0x7c00),
    ]);
}

#[test]
fn conversions() {
    check(&[
        ("cvt.rni.s32.f32 x, 2.5;", 2),
        ("cvt.rmi.s32.f32 x, -2.5;", -3i32 as u32),
        ("cvt.rzi.u32.f32 x, -2.5;", 0),
        ("cvt.rzi.s32.f32 x, 0f7fc00000;", 0),
        ("cvt.rni.s8.f32 x, -300.0;", -128i32 as u32),
        ("cvt.rpi.f32.f32 x, 2.1;", 3f32.to_bits()),
        ("cvt.sat.f32.f32 x, -2.0;", 0),
        ("cvt.s32.s8 x, 0x180;", -128i32 as u32),
        ("cvt.sat.u8.s32 x, 300;", 255),
        ("cvt.s64.s32 w0, -1; mov.b64 {r0, x}, w0;", u32::MAX),
        ("cvt.u64.u32 w0, -1; mov.b64 {r0, x}, w0;", 0),
        ("cvt.rn.f32.u32 x, -1;", 0x4f80_0000),
        ("cvt.rz.f32.u64 x, -1;", 0x5f7f_ffff),
        (
            "cvt.rn.f16.f32 h0, 65520.0; cvt.rz.f16.f32 h1, 65536.0; mov.b32 x, {h0, h1};",
            0x7bff_7c00,
        ),
        ("cvt.rn.f16x2.f32 x, 1.0, 2.0;", 0x3c00_4000),
        ("cvt.rn.bf16.f32 h0, 0f3f818000; cvt.u32.u16 x, h0;", 0x3f82),
        ("mov.b16 h0, 1; cvt.f32.f16 x, h0;", 2f32.powi(-24).to_bits()),
    ]);
}

#[test]
fn comparisons() {
    check(&[
        ("setp.lt.s32 p, -1, 0; selp.b32 x, 1, 2, p;", 1),
        ("setp.lt.u32 p, -1, 0; selp.b32 x, 1, 2, p;", 2),
        ("setp.ne.f32 p, 0f7fc00000, 0.0; selp.b32 x, 1, 2, p;", 2),
        ("setp.geu.f32 p, 0f7fc00000, 0.0; selp.b32 x, 1, 2, p;", 1),
        ("mov.pred p, 0; setp.eq.and.s32 p|q, 1, 2, !p; selp.b32 x, 1, 2, q;", 1),
        ("set.gt.f32.s64 x, 0x100000000, 1;", 1f32.to_bits()),
        ("set.gt.f16x2.f16x2 x, 0x4000bc00, 0x3c000000;", 0x3c00_0000),
        ("slct.b32.f32 x, 1, 2, -0.0;", 1),
        ("testp.finite.f32 p, 0f7f800000; selp.b32 x, 1, 2, p;", 2),
    ]);
}
