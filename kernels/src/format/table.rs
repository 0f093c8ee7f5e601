//! The one list of formats.
//!
//! A new row needs a block type, with its definition ([`Quantized`](super::Quantized)) and its
//! vectorized `Unpack`. The compiler asks for both, and for a decision on its quantizer.

/// Calls `$callback!` with its own arguments, and then a row for each format: its name, its
/// number in GGUF, its kind and its block type. New rows go last, as the order is public.
macro_rules! with_table {
    ($callback:ident! $arguments:tt) => {
        $crate::format::table::$callback! { $arguments
            F32 = 0, float, float::F32;
            F16 = 1, float, float::F16;
            BF16 = 30, float, float::Bf16;
            Q4_0 = 2, quantized, q4_0::Q4_0;
            Q4_1 = 3, quantized, q4_0::Q4_1;
            Q5_0 = 6, quantized, q5_0::Q5_0;
            Q5_1 = 7, quantized, q5_0::Q5_1;
            Q8_0 = 8, quantized, q8_0::Q8_0;
            IQ4_NL = 20, quantized, iq4::Iq4Nl;
            Q4_K = 12, quantized, q4_k::Q4K;
            Q5_K = 13, quantized, q5_k::Q5K;
            Q6_K = 14, quantized, q6_k::Q6K;
            IQ4_XS = 23, quantized, iq4::Iq4Xs;
            Q2_K = 10, quantized, q2_k::Q2K;
            Q3_K = 11, quantized, q3_k::Q3K;
            IQ3_S = 21, quantized, iq3::Iq3S;
            IQ3_XXS = 18, quantized, iq3::Iq3Xxs;
            IQ2_S = 22, quantized, iq2::Iq2S;
            IQ2_XS = 17, quantized, iq2::Iq2Xs;
            IQ2_XXS = 16, quantized, iq2::Iq2Xxs;
            IQ1_S = 19, quantized, iq1::Iq1S;
            IQ1_M = 29, quantized, iq1::Iq1M;
            MXFP4 = 39, quantized, fp4::Mxfp4;
            NVFP4 = 40, quantized, fp4::Nvfp4;
            Q2_0 = 42, quantized, q2_0::Q2_0;
        }
    };
}

macro_rules! declare {
    (() $($name:ident = $number:literal, $kind:ident, $block:ty;)*) => {
        /// A way to store weights, named as in GGUF.
        #[allow(non_camel_case_types, missing_docs)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Format {
            $($name,)*
        }

        impl Format {
            /// Every format.
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            /// The number by which a GGUF file names this format.
            pub const fn gguf_type(self) -> u32 {
                match self {
                    $(Self::$name => $number,)*
                }
            }
        }
    };
}

macro_rules! match_format {
    (($format:expr, $B:ident, $float:expr, $quantized:expr)
        $($name:ident = $number:literal, $kind:ident, $module:ident::$block:ident;)*) => {
        match $format {$(
            $crate::Format::$name => {
                type $B = $crate::format::$module::$block;
                $crate::format::table::by_kind!($kind, $float, $quantized)
            }
        )*}
    };
}

macro_rules! by_kind {
    (float, $float:expr, $quantized:expr) => {
        $float
    };
    (quantized, $float:expr, $quantized:expr) => {
        $quantized
    };
}

/// Evaluates an expression with `$B` naming the block type of `$format`.
macro_rules! with_block {
    ($format:expr, $B:ident => $any:expr) => {
        $crate::format::with_block!($format, $B => float: $any, quantized: $any)
    };
    ($format:expr, $B:ident => float: $float:expr, quantized: $quantized:expr) => {
        $crate::format::table::with_table!(match_format!($format, $B, $float, $quantized))
    };
}

pub(crate) use {by_kind, declare, match_format, with_block, with_table};

with_table!(declare!());
