//! `cvt`.

use super::decoder::{Decoder, unknown_form, with_integer, with_type};
use super::halves;
use crate::Result;
use crate::machine::{Action, Lane};
use crate::ptx::Type;

/// A rounding is required exactly where something can be lost.
pub fn convert(d: &mut Decoder) -> Result<Action> {
    match (d.data_type()?, d.data_type()?, d.one_of(&["rn", "rni"])) {
        (to, from, None) if to.is_integer() => with_integer!(to, T => {
            with_type!(from, F => d.map1(|a: F| T::from_register(a.to_register()));
                Type::Unsigned(8) => u8, Type::Unsigned(16) => u16, Type::Unsigned(32) => u32,
                Type::Unsigned(64) => u64, Type::Signed(8) => i8, Type::Signed(16) => i16,
                Type::Signed(32) => i32, Type::Signed(64) => i64)
        }),
        (Type::F32, from, Some("rn")) => with_integer!(from, F => d.map1(|a: F| a as f32)),
        (Type::Signed(32), Type::F32, Some("rni")) => d.map1(|a: f32| a.round_ties_even() as i32),
        (Type::F32, Type::F16, None) => d.map1(halves::from_f16),
        (Type::F16, Type::F32, Some("rn")) => d.map1(halves::to_f16),
        (Type::Bf16, Type::F32, Some("rn")) => {
            d.needs_target(80)?;
            d.map1(halves::to_bf16)
        }
        _ => unknown_form(),
    }
}
