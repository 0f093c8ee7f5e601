//! What the IQ2 and IQ3 formats share: a sign bit for each magnitude, and odd scales.

/// Eight signs from the low seven bits. The eighth makes the number of negative weights even.
pub(super) fn with_parity(bits: u32) -> u8 {
    let seven = bits as u8 & 127;
    seven | (seven.count_ones() as u8 & 1) << 7
}

/// Negates each of eight magnitudes whose bit is set.
pub(super) fn apply_signs(magnitudes: &[i8], signs: u8, codes: &mut [i8]) {
    for (i, (code, &magnitude)) in codes.iter_mut().zip(magnitudes).enumerate() {
        *code = if signs >> i & 1 == 1 { -magnitude } else { magnitude };
    }
}

/// The scale that the low four bits stand for.
pub(super) fn odd_scale(bits: u8) -> i8 {
    2 * (bits & 15) as i8 + 1
}
