//! Fragment layouts. The emulator follows the PTX manual's formulas; these tests use the extents
//! and strides that CUTLASS's `mma_traits_sm80.hpp` and `copy_traits_sm75.hpp` give instead.

use half::f16;

use crate::harness::{Device, shape};

/// Extents and strides, from `lane + 32 * element` to a place in a column-major matrix.
type Layout = &'static [(usize, usize)];

const ROWS_8_BY_8: Layout = &[(4, 16), (8, 1), (2, 8)];
const ROWS_8_BY_16: Layout = &[(4, 32), (8, 1), (4, 8)];
const ROWS_16_BY_8: Layout = &[(4, 32), (8, 1), (2, 16), (2, 8)];

fn place(layout: Layout, mut index: usize) -> usize {
    let mut place = 0;
    for &(extent, stride) in layout {
        place += index % extent * stride;
        index /= extent;
    }
    place
}

fn encode(value: i32, element: &str) -> (u32, usize) {
    match element {
        "s8" => (value as u32 & 0xff, 8),
        "f16" => (f16::from_f32(value as f32).to_bits().into(), 16),
        "bf16" => ((value as f32).to_bits() >> 16, 16),
        "f32" => ((value as f32).to_bits(), 32),
        _ => (value as u32, 32),
    }
}

/// A matrix as registers of 32 words each.
fn fragments(matrix: &[i32], layout: Layout, element: &str) -> Vec<u32> {
    let bits = encode(0, element).1;
    let mut words = vec![0; matrix.len() * bits / 32];
    for index in 0..matrix.len() {
        let (lane, bit) = (index % 32, index / 32 * bits);
        words[bit / 32 * 32 + lane] |=
            encode(matrix[place(layout, index)], element).0 << (bit % 32);
    }
    words
}

fn scattered(count: usize, seed: u32, element: &str) -> Vec<i32> {
    let hash = |index: u32| (index + seed).wrapping_mul(0x9e37_79b9).wrapping_pow(3) as i32;
    let value = |index| match element {
        "s8" => hash(index) >> 24,
        // Small enough that every sum is exact in a half.
        _ => hash(index) >> 28,
    };
    (0..count as u32).map(value).collect()
}

fn check(m: usize, k: usize, [sum, a_type, b_type]: [&str; 3], layouts: [Layout; 3]) {
    let (a, b, c) =
        (scattered(m * k, 1, a_type), scattered(8 * k, 999, b_type), scattered(m * 8, 7, sum));
    let dot =
        |row: usize, column: usize| (0..k).map(|i| a[row + m * i] * b[column + 8 * i]).sum::<i32>();
    let d: Vec<i32> = (0..m * 8).map(|index| c[index] + dot(index % m, index / m)).collect();

    let parts = [
        fragments(&c, layouts[2], sum),
        fragments(&a, layouts[0], a_type),
        fragments(&b, layouts[1], b_type),
    ];
    let mut registers = (0..).map(|register| format!("r{register}"));
    let [c, a, b] = parts
        .each_ref()
        .map(|part| registers.by_ref().take(part.len() / 32).collect::<Vec<_>>().join(", "));
    let (words, expected) = (parts.concat(), fragments(&d, layouts[2], sum));
    let mma = format!("mma.sync.aligned.m{m}n8k{k}.row.col.{sum}.{a_type}.{b_type}.{sum}");
    let body = format!("{} {mma} {{{c}}}, {{{a}}}, {{{b}}}, {{{c}}};", loads(words.len() / 32));
    assert_eq!(results(&body, &words, expected.len() / 32), expected, "{mma}");
}

fn loads(count: usize) -> String {
    (0..count).map(|r| format!("ld.global.u32 r{r}, [own+{}];", 128 * r)).collect()
}

/// The first `count` registers after a warp has run `body`.
fn results(body: &str, words: &[u32], count: usize) -> Vec<u32> {
    let stores: String =
        (0..count).map(|r| format!("st.global.u32 [own+{}], r{r};", 128 * r)).collect();
    let mut device = Device::with_body(&format!("{body} {stores} ret;"), words);
    device.run(shape(1, 32)).unwrap()[..32 * count].to_vec()
}

#[test]
fn products_of_bytes() {
    let types = ["s32", "s8", "s8"];
    check(8, 16, types, [ROWS_8_BY_16, ROWS_8_BY_16, ROWS_8_BY_8]);
    check(16, 16, types, [&[(4, 64), (8, 1), (4, 16), (2, 8)], ROWS_8_BY_16, ROWS_16_BY_8]);
    let a = &[(4, 64), (8, 1), (4, 16), (2, 8), (2, 256)];
    check(16, 32, types, [a, &[(4, 32), (8, 1), (4, 8), (2, 128)], ROWS_16_BY_8]);
}

#[test]
fn products_of_halves() {
    check(16, 8, ["f32", "f16", "f16"], [ROWS_16_BY_8, ROWS_8_BY_8, ROWS_16_BY_8]);
    for types in [["f32", "f16", "f16"], ["f32", "bf16", "bf16"]] {
        let a = &[(4, 32), (8, 1), (2, 16), (2, 8), (2, 128)];
        check(16, 16, types, [a, &[(4, 16), (8, 1), (2, 8), (2, 64)], ROWS_16_BY_8]);
    }
}

#[test]
fn matrix_loads() {
    // These count halves, of which the row that lane `i` names holds `8 * i` and the next seven.
    let layout: Layout = &[(32, 2), (2, 1), (4, 64)];
    let halves: Vec<i32> = (0..256).collect();
    let rows = fragments(&halves, &[(32, 8), (8, 1)], "f16");
    let body = format!(
        "{} .shared .align 16 .b8 tile[512]; mov.u32 r4, tile; xor.b32 r5, t, 21;
        mad.lo.s32 r4, r5, 16, r4; st.shared.v4.u32 [r4], {{r0, r1, r2, r3}};
        bar.warp.sync -1;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{r0, r1, r2, r3}}, [r4];",
        loads(4)
    );
    assert_eq!(results(&body, &rows, 4), fragments(&halves, layout, "f16"));
}
