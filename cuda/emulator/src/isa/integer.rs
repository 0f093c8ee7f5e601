//! Integer arithmetic.

use super::decoder::{Decoder, unknown_form, with_integer};
use crate::Result;
use crate::machine::Action;
use crate::ptx::Type;

pub fn arithmetic(d: &mut Decoder, data_type: Type) -> Result<Action> {
    with_integer!(data_type, T => match (d.opcode, d.one_of(&["lo", "hi", "wide"])) {
        ("add", None) => d.map2(T::wrapping_add),
        ("sub", None) => d.map2(T::wrapping_sub),
        ("neg", None) => d.map1(T::wrapping_neg),
        ("min", None) => d.map2(T::min),
        ("max", None) => d.map2(T::max),
        // Dividing by zero does not fault on a GPU.
        ("div", None) => d.map2(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_div(b) }),
        ("rem", None) => d.map2(|a: T, b: T| if b == 0 { !0 } else { a.wrapping_rem(b) }),
        ("mad", Some("lo")) => d.map3(|a: T, b: T, c: T| a.wrapping_mul(b).wrapping_add(c)),
        ("mul", Some("lo")) => d.map2(T::wrapping_mul),
        ("mul", Some("hi")) => {
            d.map2(|a: T, b: T| (i128::from(a).wrapping_mul(b.into()) >> T::BITS) as T)
        }
        ("mul", Some(_)) => multiply_wide(d, data_type),
        _ => unknown_form(),
    })
}

fn multiply_wide(d: &mut Decoder, data_type: Type) -> Result<Action> {
    match data_type {
        Type::Unsigned(16) => d.map2(|a: u16, b: u16| u32::from(a) * u32::from(b)),
        Type::Unsigned(32) => d.map2(|a: u32, b: u32| u64::from(a) * u64::from(b)),
        Type::Signed(32) => d.map2(|a: i32, b: i32| i64::from(a) * i64::from(b)),
        _ => unknown_form(),
    }
}

/// Element `index` of a word of signed `BITS`-bit elements.
#[inline(always)]
pub fn element<const BITS: u32>(word: u32, index: u32) -> i32 {
    (word << (32 - BITS * (index + 1))) as i32 >> (32 - BITS)
}

pub fn dot_product(d: &mut Decoder) -> Result<Action> {
    d.all(&["s32", "s32"])?;
    if d.opcode == "dp4a" {
        return d.map3(move |a: u32, b: u32, c: i32| {
            let term = |i| element::<8>(a, i) * element::<8>(b, i);
            c.wrapping_add(term(0) + term(1) + term(2) + term(3))
        });
    }
    let first = if d.required(&["lo", "hi"])? == "hi" { 2 } else { 0 };
    d.map3(move |a: u32, b: u32, c: i32| {
        let term = |i| element::<16>(a, i) * element::<8>(b, first + i);
        c.wrapping_add(term(0) + term(1))
    })
}
