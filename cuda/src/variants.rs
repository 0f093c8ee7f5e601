//! Choosing other kernels than the default ones: plain ones to bisect with, and fast ones to time.

use std::str::FromStr;

use crate::{Error, Result};

/// One departure from the default kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    PlainProducts,
    PlainAttention,
    PlainRecurrence,
    /// Every launch is made singly, and none is replayed in a graph.
    PlainLaunches,
    /// One token's products share each row between warps.
    SplitK,
    /// A launch starts while the one before it is still running.
    DependentLaunch,
    /// A few tokens take the kernel for one token, or else that for a whole batch.
    Dp4a,
    /// A batch's weights pass through stages of shared memory too.
    DeepPipeline,
    /// Attention takes 16 queries at a time, however long the prompt is.
    ShortTiles,
    /// F16 and BF16 matrices take the tensor cores, which round the activations.
    FloatMma,
}

use Variant::*;

impl Variant {
    pub const ALL: [Self; 10] = [
        PlainProducts,
        PlainAttention,
        PlainRecurrence,
        PlainLaunches,
        SplitK,
        DependentLaunch,
        Dp4a,
        DeepPipeline,
        ShortTiles,
        FloatMma,
    ];

    pub fn name(self) -> &'static str {
        match self {
            PlainProducts => "plain-products",
            PlainAttention => "plain-attention",
            PlainRecurrence => "plain-recurrence",
            PlainLaunches => "plain-launches",
            SplitK => "split-k",
            DependentLaunch => "dependent-launch",
            Dp4a => "dp4a",
            DeepPipeline => "deep-pipeline",
            ShortTiles => "short-tiles",
            FloatMma => "float-mma",
        }
    }
}

/// A set of variants. Where a plain one and a fast one meet, the plain one wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Variants(u16);

impl Variants {
    /// The environment variable that lists them.
    pub const VARIABLE: &str = "NIBMUL_CUDA_KERNELS";

    pub fn from_environment() -> Result<Self> {
        std::env::var_os(Self::VARIABLE).unwrap_or_default().to_string_lossy().parse()
    }

    pub fn has(self, variant: Variant) -> bool {
        self.0 >> variant as u16 & 1 != 0
    }

    pub fn with(self, variant: Variant) -> Self {
        Self(self.0 | 1 << variant as u16)
    }

    /// Whether any has its kernels in `kernels/variants`.
    pub(crate) fn needs_module(self) -> bool {
        [PlainProducts, PlainAttention, PlainRecurrence, SplitK, DeepPipeline, FloatMma]
            .into_iter()
            .any(|variant| self.has(variant))
    }
}

/// Reads names with commas between them. `plain` stands for all the plain ones, and `default` for none.
impl FromStr for Variants {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        let mut variants = Self::default();
        let names = list.split(',').map(str::trim).filter(|name| !["", "default"].contains(name));
        for name in names {
            let is_meant = |it: &Variant| {
                it.name() == name || (name == "plain" && it.name().starts_with("plain-"))
            };
            if !Variant::ALL.iter().any(is_meant) {
                return Err(Error::new(format!(
                    "{} names `{name}`, but the choices are default, plain, {}",
                    Self::VARIABLE,
                    Variant::ALL.map(Variant::name).join(", ")
                )));
            }
            variants = Variant::ALL.into_iter().filter(is_meant).fold(variants, Self::with);
        }
        Ok(variants)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_names_its_variants_and_no_others() {
        let named = |list: &str| {
            let variants: Variants = list.parse().unwrap();
            Vec::from_iter(Variant::ALL.into_iter().filter(|&it| variants.has(it)))
        };
        assert_eq!([named(""), named("default")], [[]; 2]);
        assert_eq!(named("float-mma, split-k,"), [SplitK, FloatMma]);
        assert_eq!(named("plain"), [PlainProducts, PlainAttention, PlainRecurrence, PlainLaunches]);
        let error = "dp4a,fast".parse::<Variants>().unwrap_err().to_string();
        assert!(error.contains("`fast`") && error.contains("short-tiles"), "{error}");
    }
}
