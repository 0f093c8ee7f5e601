//! The angles of rotary position embedding.

/// Which two dimensions rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pairing {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + n/2`.
    Halves,
}

/// One position's rotation, as factors for [`Kernels::rotate`](crate::Kernels::rotate).
#[derive(Clone, Copy, Debug)]
pub struct Rope<'a> {
    pub(crate) pairing: Pairing,
    /// For each dimension, the factor of its own value.
    pub(crate) cosines: &'a [f32],
    /// For each dimension, the factor of its partner's value.
    pub(crate) sines: &'a [f32],
}

impl<'a> Rope<'a> {
    /// The radians that pair `pair` of `pairs` turns from one position to the next.
    pub fn frequency(base: f32, pair: usize, pairs: usize) -> f64 {
        libm::pow(base.into(), -(pair as f64) / pairs as f64)
    }

    /// Writes the table for `position`: four values for each frequency.
    ///
    /// The `libm` crate's sines, unlike the system's, are the same everywhere.
    pub fn fill(pairing: Pairing, frequencies: &[f64], position: usize, table: &mut [f32]) {
        let pairs = frequencies.len();
        assert_eq!(table.len(), 4 * pairs, "the table has the wrong length");
        let (cosines, sines) = table.split_at_mut(2 * pairs);
        for (pair, frequency) in frequencies.iter().enumerate() {
            let (sin, cos) = libm::sincos(position as f64 * frequency);
            let (first, second) = pairing.dimensions(pair, pairs);
            (cosines[first], cosines[second]) = (cos as f32, cos as f32);
            (sines[first], sines[second]) = (-sin as f32, sin as f32);
        }
    }

    /// Views a table that [`Rope::fill`] wrote.
    pub fn new(pairing: Pairing, table: &'a [f32]) -> Self {
        assert!(table.len().is_multiple_of(4), "the table has the wrong length");
        let (cosines, sines) = table.split_at(table.len() / 2);
        Self { pairing, cosines, sines }
    }
}

impl Pairing {
    #[inline(always)]
    pub(crate) fn dimensions(self, pair: usize, pairs: usize) -> (usize, usize) {
        match self {
            Self::Adjacent => (2 * pair, 2 * pair + 1),
            Self::Halves => (pair, pair + pairs),
        }
    }
}
