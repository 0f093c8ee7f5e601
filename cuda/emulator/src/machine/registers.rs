//! A warp's registers, as rows of one word for each lane so that loops over lanes vectorise.

use std::array::from_fn;

use crate::ptx::Type;

pub const LANES: usize = 32;
pub const ALL_LANES: u32 = u32::MAX;

pub type Row = [u32; LANES];

/// The lanes of a mask, in order.
pub fn each_lane(mut lanes: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = lanes.trailing_zeros() as usize;
        lanes &= lanes.checked_sub(1)?;
        Some(lane % LANES)
    })
}

/// A value that one lane holds. One of 64 bits takes two rows, the low words first.
pub trait Lane: Copy + Send + Sync + 'static {
    const TYPE: Type;
    fn from_register(bits: u64) -> Self;
    fn to_register(self) -> u64;
}

macro_rules! integer_lanes {
    ($($integer:ty: $kind:ident),*) => {$(
        impl Lane for $integer {
            const TYPE: Type = Type::$kind(<$integer>::BITS);

            fn from_register(bits: u64) -> Self {
                bits as Self
            }

            fn to_register(self) -> u64 {
                self as u64
            }
        }
    )*};
}

integer_lanes!(u8: Unsigned, u16: Unsigned, u32: Unsigned, u64: Unsigned);
integer_lanes!(i8: Signed, i16: Signed, i32: Signed, i64: Signed);

impl Lane for bool {
    const TYPE: Type = Type::Predicate;

    fn from_register(bits: u64) -> Self {
        bits & 1 != 0
    }

    fn to_register(self) -> u64 {
        self.into()
    }
}

impl Lane for f32 {
    const TYPE: Type = Type::F32;

    fn from_register(bits: u64) -> Self {
        Self::from_bits(bits as u32)
    }

    /// The GPU's arithmetic has one NaN, whatever payload the host's would keep.
    fn to_register(self) -> u64 {
        if self.is_nan() { 0x7fff_ffff } else { self.to_bits().into() }
    }
}

#[derive(Clone, Copy)]
pub struct Predicate {
    pub row: usize,
    pub negated: bool,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Aligned(Row);

#[derive(Clone)]
pub struct Registers(Vec<Aligned>);

impl Registers {
    pub fn new(rows: usize) -> Self {
        Self(vec![Aligned([super::POISON_WORD; LANES]); rows])
    }

    pub fn poison(&mut self, rows: usize) {
        self.0[..rows].fill(Aligned([super::POISON_WORD; LANES]));
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &Row {
        &self.0[row].0
    }

    #[inline(always)]
    pub fn set_row(&mut self, row: usize, lanes: u32, words: &Row) {
        if lanes == ALL_LANES {
            self.0[row].0 = *words;
        } else {
            self.blend_row(row, lanes, words);
        }
    }

    #[inline(never)]
    fn blend_row(&mut self, row: usize, lanes: u32, words: &Row) {
        for (lane, (old, new)) in self.0[row].0.iter_mut().zip(words).enumerate() {
            let chosen = (lanes >> lane & 1).wrapping_neg();
            *old = *old & !chosen | new & chosen;
        }
    }

    /// A function from a lane to its value of the register at `row`.
    #[inline(always)]
    pub fn reader<T: Lane>(&self, row: usize) -> impl Fn(usize) -> T {
        let low = self.row(row);
        let high = if T::TYPE.bits() == 64 { self.row(row + 1) } else { &[0; LANES] };
        move |lane| T::from_register(u64::from(low[lane]) | u64::from(high[lane]) << 32)
    }

    pub fn read<T: Lane>(&self, row: usize) -> [T; LANES] {
        from_fn(self.reader(row))
    }

    pub fn write<T: Lane>(&mut self, row: usize, lanes: u32, value: impl Fn(usize) -> T) {
        self.store::<T>(row, lanes, &Self::evaluate(value));
    }

    /// The low and high words of `value` in every lane.
    #[inline(always)]
    pub fn evaluate<T: Lane>(value: impl Fn(usize) -> T) -> [Row; 2] {
        let [mut low, mut high] = [[0; LANES]; 2];
        for lane in 0..LANES {
            let bits = value(lane).to_register();
            low[lane] = bits as u32;
            if T::TYPE.bits() == 64 {
                high[lane] = (bits >> 32) as u32;
            }
        }
        [low, high]
    }

    #[inline(always)]
    pub fn store<T: Lane>(&mut self, row: usize, lanes: u32, [low, high]: &[Row; 2]) {
        self.set_row(row, lanes, low);
        if T::TYPE.bits() == 64 {
            self.set_row(row + 1, lanes, high);
        }
    }

    /// The lanes in which `predicate` holds.
    pub fn lanes_where(&self, predicate: Predicate) -> u32 {
        let words = self.row(predicate.row).iter().enumerate();
        let lanes = words.fold(0, |lanes, (lane, word)| lanes | (word & 1) << lane);
        if predicate.negated { !lanes } else { lanes }
    }
}
