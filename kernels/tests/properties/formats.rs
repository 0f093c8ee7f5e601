//! Blocks mean what the `gguf` Python package says.

use nibmul_kernels::Format;

/// Each format's number, and a digest of its weights. `checks/formats/digests.py` prints the rows.
const RECORDED: [(Format, u32, u64); Format::ALL.len()] = [
    (Format::F32, 0, 0x65961fb9d637ca2b),
    (Format::F16, 1, 0x319f276609c66000),
    (Format::BF16, 30, 0x40b1c09680290000),
    (Format::Q4_0, 2, 0x9201d24b3b332000),
    (Format::Q4_1, 3, 0x9a4646204b5380e6),
    (Format::Q5_0, 6, 0x3b5c18293e8dfe00),
    (Format::Q5_1, 7, 0xc7003d07e3bcf786),
    (Format::Q8_0, 8, 0x7fbe15a308e21a40),
    (Format::IQ4_NL, 20, 0x6ccd3a0c1e6a1e40),
    (Format::Q4_K, 12, 0x410bf419caf8f53b),
    (Format::Q5_K, 13, 0x13821b3cffadbe54),
    (Format::Q6_K, 14, 0x4a34c74636bcc394),
    (Format::IQ4_XS, 23, 0xfe596ab59b4b9666),
    (Format::Q2_K, 10, 0x6e3ba780a7cafd8d),
    (Format::Q3_K, 11, 0x62294c4c5dbc1b80),
    (Format::IQ3_S, 21, 0xccba57882220bc10),
    (Format::IQ3_XXS, 18, 0x93db25f18fb5b1c8),
    (Format::IQ2_S, 22, 0x95738c57f500ca4c),
    (Format::IQ2_XS, 17, 0x7f4768951649b110),
    (Format::IQ2_XXS, 16, 0xc421822c83411f48),
    (Format::IQ1_S, 19, 0xeb8ed264dafb47e0),
    (Format::IQ1_M, 29, 0x9c526da599e70420),
    (Format::MXFP4, 39, 0x5785ef9678a00000),
    (Format::NVFP4, 40, 0xab3d1cc4ef4c0000),
    (Format::Q2_0, 42, 0x84df59d869f7a000),
];

/// Enough to reach every entry of every grid, and every value of an eight-bit factor.
const BLOCKS: usize = 2048;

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
