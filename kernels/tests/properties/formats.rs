//! Blocks mean what the `gguf` Python package says.

use nibmul_kernels::Format;

/// Each format's number, and a digest of its weights. `checks/formats/record.py` prints the rows.
const RECORDED: [(Format, u32, u64); Format::ALL.len()] = [
    (Format::F32, 0, 0x5c4caf2fc13b5d27),
    (Format::F16, 1, 0xbaca183e5c07a000),
    (Format::BF16, 30, 0xcff4eabfd5570000),
    (Format::Q4_0, 2, 0x9b14649f2ceec000),
    (Format::Q4_1, 3, 0xf61acddd230eb12d),
    (Format::Q5_0, 6, 0xe5f3be44f6f76000),
    (Format::Q5_1, 7, 0xcc6f3d0976d80e23),
    (Format::Q8_0, 8, 0x153f6bbd57958d80),
    (Format::IQ4_NL, 20, 0xa2e3ab3adeee8b00),
    (Format::Q4_K, 12, 0x8b6c17ad47f517e5),
    (Format::Q5_K, 13, 0xc9ec2d1cc62574de),
    (Format::Q6_K, 14, 0x3cf72081c5685ede),
    (Format::IQ4_XS, 23, 0x1c2aa7c9617a23d0),
    (Format::Q2_K, 10, 0x69924e100bcc04f2),
    (Format::Q3_K, 11, 0xedf8eb092517b480),
    (Format::IQ3_S, 21, 0xbce2ec9dac608150),
    (Format::IQ3_XXS, 18, 0xa3e7d093a80a4670),
    (Format::IQ2_S, 22, 0x129349c03b4255f8),
    (Format::IQ2_XS, 17, 0xaf58eec01b1b21fc),
    (Format::IQ2_XXS, 16, 0x98256b5f50a006ac),
    (Format::IQ1_S, 19, 0x4c05f885a557ece0),
    (Format::IQ1_M, 29, 0x27e9af9747d268c0),
    (Format::MXFP4, 39, 0x9aff1038e0200000),
    (Format::NVFP4, 40, 0xad9253463e640000),
    (Format::Q2_0, 42, 0xa5e71c2d20e6c000),
];

/// Enough to reach every entry of every grid, and every value of an eight-bit factor.
const BLOCKS: usize = 1024;

fn noise(len: usize) -> Vec<u8> {
    let mut state = 1u64;
    let next = |_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 56) as u8
    };
    (0..len).map(next).collect()
}

#[test]
fn blocks_mean_what_the_gguf_package_says() {
    assert_eq!(RECORDED.map(|(format, ..)| format), Format::ALL);
    for (format, number, expected) in RECORDED {
        let mut values = vec![0.0; BLOCKS * format.block_len()];
        format.dequantize(&noise(BLOCKS * format.block_bytes()), &mut values);
        // The sign of a zero, and the kind of an invalid number, depend on the order of operations.
        let bits = values.iter().map(|w| if w.is_finite() && *w != 0.0 { w.to_bits() } else { 0 });
        let digest =
            bits.fold(0u64, |sum, bits| sum.wrapping_mul(1_000_003).wrapping_add(bits.into()));
        assert_eq!((format.gguf_type(), digest), (number, expected), "{format}");
    }
}
