//! Choosing an instruction set at run time.

#[cfg(target_arch = "aarch64")]
use crate::arm::{Dotprod, I8mm, Neon};
#[cfg(target_arch = "x86_64")]
use crate::x86::{Amx, Avx2, Avx512, AvxVnni};

/// The kernels of one instruction set. Holding a value proves that this CPU can run them.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(pub(crate) Set);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Set {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    /// This and `Amx` differ from the set before them only in their quantized products.
    AvxVnni(Avx2, AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Amx(Avx512, Amx),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    #[cfg(target_arch = "aarch64")]
    Dotprod(Dotprod),
    #[cfg(target_arch = "aarch64")]
    I8mm(I8mm),
}

impl Kernels {
    /// The plain code that defines every result.
    pub const SCALAR: Self = Self(Set::Scalar);

    /// Every set that this CPU can run, slowest first.
    ///
    /// Coming to `amx` asks Linux for the use of it. From then on, the process's signal stacks must
    /// have room for the tiles. Naming another set does not ask.
    pub fn supported() -> impl Iterator<Item = Self> {
        let sets = [
            Some(Set::Scalar),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Set::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().and_then(|isa| Some(Set::AvxVnni(isa, isa.detect_vnni()?))),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Set::Avx512),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Set::Neon),
            #[cfg(target_arch = "aarch64")]
            Dotprod::detect().map(Set::Dotprod),
            #[cfg(target_arch = "aarch64")]
            I8mm::detect().map(Set::I8mm),
        ];
        let sets = sets.into_iter();
        #[cfg(target_arch = "x86_64")]
        let sets = sets.chain(std::iter::once_with(|| {
            Avx512::detect().and_then(|isa| Some(Set::Amx(isa, Amx::detect(isa)?)))
        }));
        sets.flatten().map(Self)
    }

    /// The fastest set that this CPU can run.
    pub fn best() -> Self {
        Self::supported().last().unwrap_or(Self::SCALAR)
    }

    /// The set with this name, if this CPU can run it.
    pub fn named(name: &str) -> Option<Self> {
        Self::supported().find(|kernels| kernels.name() == name)
    }

    /// The set's name, such as `avx2`.
    pub fn name(self) -> &'static str {
        match self.0 {
            Set::Scalar => "scalar",
            #[cfg(target_arch = "x86_64")]
            Set::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Set::AvxVnni(..) => "avx-vnni",
            #[cfg(target_arch = "x86_64")]
            Set::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Set::Amx(..) => "amx",
            #[cfg(target_arch = "aarch64")]
            Set::Neon(_) => "neon",
            #[cfg(target_arch = "aarch64")]
            Set::Dotprod(_) => "neon-dotprod",
            #[cfg(target_arch = "aarch64")]
            Set::I8mm(_) => "neon-i8mm",
        }
    }
}

/// Calls `scalar::module::function`, or its mirror in `simd` compiled for the chosen set.
macro_rules! dispatch {
    ($kernels:expr, $module:ident::$function:ident $(::<$block:ty>)? ($($argument:expr),*)) => {{
        #[allow(unused_macros)]
        macro_rules! vectorized {
            ($isa:expr) => {
                $crate::simd::Simd::enter($isa, #[inline(always)] move || {
                    $crate::simd::$module::$function$(::<$block>)?($isa, $($argument),*)
                })
            };
        }
        match $kernels.0 {
            $crate::set::Set::Scalar => {
                $crate::scalar::$module::$function$(::<$block>)?($($argument),*)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::set::Set::Avx2(isa) | $crate::set::Set::AvxVnni(isa, _) => vectorized!(isa),
            #[cfg(target_arch = "x86_64")]
            $crate::set::Set::Avx512(isa) | $crate::set::Set::Amx(isa, _) => vectorized!(isa),
            #[cfg(target_arch = "aarch64")]
            $crate::set::Set::Neon(isa) => vectorized!(isa),
            #[cfg(target_arch = "aarch64")]
            $crate::set::Set::Dotprod(isa) => vectorized!(isa),
            #[cfg(target_arch = "aarch64")]
            $crate::set::Set::I8mm(isa) => vectorized!(isa),
        }
    }};
}
pub(crate) use dispatch;
