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
        ("mul.hi.s32 x, -2, 3;", u32::MAX),
        ("mul.hi.u32 x, -2, 3;", 2),
        ("mad.lo.s32 x, -3, 5, 20;", 5),
        ("mul.wide.u16 x, -1, 300;", 65_535 * 300),
        ("mul.wide.s32 w0, -1, 2; mov.b64 {_, x}, w0;", u32::MAX),
        ("div.s32 x, -7, 2;", -3i32 as u32),
        ("rem.s32 x, -7, 2;", u32::MAX),
        ("min.s32 x, -1, 1;", u32::MAX),
        ("min.u32 x, -1, 1;", 1),
        ("dp4a.s32.s32 x, 0x01ff0280, 0x0403ff01, 1000;", 1000 + 4 - 3 - 2 - 128),
        ("dp2a.lo.s32.s32 x, 0xffff0100, 0x040302ff, 1000;", 1000 - 2 - 256),
        ("dp2a.hi.s32.s32 x, 0xffff0100, 0xff030201, 1000;", 1000 + 1 + 768),
    ]);
}

#[test]
fn bits() {
    check(&[
        ("shl.b32 x, 1, 32;", 0),
        ("shr.s32 x, -8, 100;", u32::MAX),
        ("shr.u16 h0, -1, 4; cvt.u32.u16 x, h0;", 0x0fff),
        ("prmt.b32 x, 0x33221100, 0xf7665544, 0x9f41;", 0x00ff_4411),
        ("bfi.b32 x, 0xff5, 0x11111111, 8, 4;", 0x1111_1511),
        ("bfi.b64 w0, 7, 0, 32, 32; mov.b64 {r0, x}, w0;", 7),
        ("popc.b32 x, -2;", 31),
    ]);
}

#[test]
fn floats() {
    let one = 1f32.to_bits();
    check(&[
        ("fma.rn.f32 x, 0f3f800001, 0f3f800001, 0fbf800002;", 2f32.powi(-46).to_bits()),
        ("add.rz.f32 x, 1.0, 0f80000001;", one - 1),
        ("add.rz.f32 x, 1.0, 0f33c00000;", one),
        ("add.rz.f32 x, 0f7f7fffff, 0f7f7fffff;", f32::MAX.to_bits()),
        ("div.rn.f32 x, 1.0, 3.0;", 0x3eaa_aaab),
        ("mul.rn.f32 x, 0f00800000, 0.5;", 0x0040_0000),
        ("sqrt.rn.f32 x, -1.0;", 0x7fff_ffff),
        ("max.f32 x, 0f7fc00000, 1.0;", one),
        ("max.f32 x, -0.0, 0.0;", 0),
        ("sub.rn.f16x2 x, 0x64ff6401, 0x64806480;", 0x57f0_d7f0),
        // The upper product overflows, and the lower is a tie between two subnormals.
        ("mul.rn.f16x2 x, 0x7bff0003, 0x40003800;", 0x7c00_0002),
    ]);
}

#[test]
fn conversions() {
    check(&[
        ("cvt.rni.s32.f32 x, 2.5;", 2),
        ("cvt.rni.s32.f32 x, 0f7fc00000;", 0),
        ("cvt.s32.s8 x, 0x180;", -128i32 as u32),
        ("cvt.s64.s32 w0, -1; mov.b64 {r0, x}, w0;", u32::MAX),
        ("cvt.u64.u32 w0, -1; mov.b64 {r0, x}, w0;", 0),
        ("cvt.rn.f32.s32 x, 0x7fffffff;", 0x4f00_0000),
        (
            "cvt.rn.f16.f32 h0, 65520.0; cvt.rn.f16.f32 h1, 65519.0; mov.b32 x, {h0, h1};",
            0x7bff_7c00,
        ),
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
    ]);
}
