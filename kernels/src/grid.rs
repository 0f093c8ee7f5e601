//! A mutable rectangle of a token-major buffer.

use std::marker::PhantomData;

/// The same range of values from each of several tokens.
///
/// Cutting a grid gives pieces that share no value, so threads can fill one buffer in safe code.
#[derive(Debug)]
pub struct Grid<'a> {
    start: *mut f32,
    tokens: usize,
    width: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a grid is the only way to reach its values, as a `&mut [f32]` is.
unsafe impl Send for Grid<'_> {}

impl<'a> Grid<'a> {
    /// Views `values` as tokens of `width` values each.
    ///
    /// # Panics
    /// Panics unless `values` holds whole tokens.
    pub fn new(values: &'a mut [f32], width: usize) -> Self {
        assert!(width > 0 && values.len().is_multiple_of(width), "values are not whole tokens");
        let tokens = values.len() / width;
        Self { start: values.as_mut_ptr(), tokens, width, stride: width, borrow: PhantomData }
    }

    /// The number of tokens.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The number of values in each token.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The values from the start of one token to the start of the next.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    /// One token's values.
    #[inline]
    pub fn token(&mut self, index: usize) -> &mut [f32] {
        assert!(index < self.tokens, "no such token");
        // SAFETY: `new` borrowed `stride` values for each token, and cuts only shrink the grid.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(index * self.stride), self.width) }
    }

    /// The same values, for a shorter time.
    pub fn reborrow(&mut self) -> Grid<'_> {
        Grid { ..*self }
    }

    /// Cuts off and returns the first `count` values of every token.
    pub fn take_columns(&mut self, count: usize) -> Self {
        assert!(count <= self.width, "the grid is too narrow");
        let front = Self { width: count, ..*self };
        self.start = self.start.wrapping_add(count);
        self.width -= count;
        front
    }

    /// Cuts off and returns the first `count` tokens.
    pub fn take_tokens(&mut self, count: usize) -> Self {
        assert!(count <= self.tokens, "the grid has too few tokens");
        let front = Self { tokens: count, ..*self };
        self.start = self.start.wrapping_add(count * self.stride);
        self.tokens -= count;
        front
    }

    /// Cuts the grid into strips of `width` values. The last may be narrower.
    pub fn strips(mut self, width: usize) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            (self.width > 0).then(|| self.take_columns(width.min(self.width)))
        })
    }

    /// Cuts the grid into runs of `tokens` tokens. The last may be shorter.
    pub fn runs(mut self, tokens: usize) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            (self.tokens > 0).then(|| self.take_tokens(tokens.min(self.tokens)))
        })
    }
}
