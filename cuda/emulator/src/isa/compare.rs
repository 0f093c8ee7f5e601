//! Comparisons and selections.

use super::decoder::{Decoder, unknown_form, with_integer, with_type};
use crate::Result;
use crate::machine::Action;
use crate::ptx::Type;

/// The outcomes for which a comparison holds.
#[derive(Clone, Copy)]
struct Relation {
    less: bool,
    equal: bool,
    greater: bool,
    unordered: bool,
}

impl Relation {
    fn named(name: &str) -> Option<Self> {
        let unordered = name.ends_with('u') || name == "nan";
        let (less, equal, greater) = match name {
            "eq" | "equ" => (false, true, false),
            "ne" | "neu" => (true, false, true),
            "lt" | "ltu" => (true, false, false),
            "le" | "leu" => (true, true, false),
            "gt" | "gtu" => (false, false, true),
            "ge" | "geu" => (false, true, true),
            "nan" => (false, false, false),
            _ => return None,
        };
        Some(Self { less, equal, greater, unordered })
    }

    #[inline(always)]
    fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        let (less, equal, greater) = (a < b, a == b, a > b);
        (less & self.less)
            | (equal & self.equal)
            | (greater & self.greater)
            | (!(less | equal | greater) & self.unordered)
    }
}

pub fn set_predicate(d: &mut Decoder) -> Result<Action> {
    let Some(relation) = d.modifier(Relation::named) else { return unknown_form() };
    match d.data_type()? {
        Type::F32 => d.map2(move |a: f32, b: f32| relation.holds(a, b)),
        compared => with_integer!(compared, T => d.map2(move |a: T, b: T| relation.holds(a, b))),
    }
}

pub fn select(d: &mut Decoder) -> Result<Action> {
    with_type!(d.data_type()?.bits(), T => d.map3(|a: T, b: T, first: bool| if first { a } else { b });
        16 => u16, 32 => u32, 64 => u64)
}
