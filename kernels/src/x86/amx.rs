//! Intel's matrix unit, AMX. Rust's intrinsics for it are unstable, so these are assembly.

use std::arch::asm;
use std::arch::x86_64::*;
use std::sync::OnceLock;

use super::Avx512;
use super::avx512::{FIRST_BYTES, pinned};
use crate::simd::register_ops;
use crate::simd::tiles::{Config, Split, Tiles};

/// Proof that this CPU has AMX for bytes, and that the process may use it.
#[derive(Clone, Copy, Debug)]
pub struct Amx(());

impl Amx {
    /// A CPU with AVX-512 has the leaf of `cpuid` that tells.
    pub fn detect(_: Avx512) -> Option<Self> {
        const TILE_AND_INT8: u32 = 0b11 << 24;
        static USABLE: OnceLock<bool> = OnceLock::new();
        let usable =
            || __cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8 && ask_the_system();
        USABLE.get_or_init(usable).then_some(Self(()))
    }
}

/// Linux saves a thread's tiles only for a process that has asked it to.
fn ask_the_system() -> bool {
    const ARCH_PRCTL: i64 = 158;
    const REQUEST_PERMISSION: u64 = 0x1023;
    const TILE_DATA: u64 = 18;
    let mut result = -1;
    if cfg!(target_os = "linux") {
        // SAFETY: this system call takes no pointer, and changes only the registers named here.
        unsafe {
            asm!(
                "syscall", inlateout("rax") ARCH_PRCTL => result, in("rdi") REQUEST_PERMISSION,
                in("rsi") TILE_DATA, lateout("rcx") _, lateout("r11") _, options(nostack)
            );
        }
    }
    result == 0i64
}

impl Split for Avx512 {
    register_ops! {
        fn levels(codes: __m512i, bias: u8) -> __m512i { _mm512_sub_epi8(codes, _mm512_set1_epi8(bias as i8)) }
        fn split(codes: __m512i, bias: u8, scales: __m512i) -> [__m512i; 2] {
            const EVEN: u64 = 0x5555_5555_5555_5555;
            let mut products = [codes; 2];
            for (products, bytes) in products.iter_mut().zip([EVEN, !EVEN]) {
                // With every other scale zero, a sum of two products is just one of them.
                let scales = _mm512_maskz_shuffle_epi8(bytes, scales, FIRST_BYTES);
                let offset = if bias == 0 { _mm512_setzero_si512() } else { _mm512_maddubs_epi16(_mm512_set1_epi8(bias as i8), scales) };
                *products = _mm512_sub_epi16(_mm512_maddubs_epi16(codes, scales), offset);
            }
            let [even, odd] = products;
            // Knowing this order, the compiler would make three instructions of each shuffle.
            let swap = pinned(_mm512_broadcast_i32x4(_mm_setr_epi8(1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14)));
            [_mm512_mask_shuffle_epi8(even, !EVEN, odd, swap), _mm512_mask_shuffle_epi8(odd, EVEN, even, swap)]
        }
    }
}

/// The calling thread's tiles, for as long as they have one configuration.
pub struct Unit(Config);

impl Tiles for Unit {
    type Proof = Amx;

    #[inline(always)]
    fn configure(_: Amx, config: Config) -> Self {
        // SAFETY: the proof shows that the instruction exists, and it reads the 64 bytes of `config`.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) &config, options(readonly, nostack, preserves_flags))
        };
        Self(config)
    }

    #[inline(always)]
    fn zero<const T: usize>(&mut self) {
        // SAFETY: the tiles are configured, and the compiler keeps nothing in them.
        unsafe { asm!("tilezero tmm{}", const T, options(nomem, nostack, preserves_flags)) };
    }

    #[inline(always)]
    fn load<const T: usize>(&mut self, bytes: &[u8], stride: usize) {
        assert!(bytes.len() >= self.0.extent(T, stride));
        // SAFETY: as in `zero`, and the assertion covers every row.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {}]", const T, in(reg) bytes.as_ptr(), in(reg) stride,
                options(readonly, nostack, preserves_flags)
            );
        }
    }

    #[inline(always)]
    fn multiply<const C: usize, const A: usize, const B: usize>(&mut self, unsigned: bool) {
        // SAFETY: as in `zero`.
        unsafe {
            if unsigned {
                asm!("tdpbsud tmm{}, tmm{}, tmm{}", const C, const A, const B, options(nomem, nostack, preserves_flags));
            } else {
                asm!("tdpbssd tmm{}, tmm{}, tmm{}", const C, const A, const B, options(nomem, nostack, preserves_flags));
            }
        }
    }

    #[inline(always)]
    fn store<const T: usize>(&mut self, bytes: &mut [u8], stride: usize) {
        assert!(bytes.len() >= self.0.extent(T, stride));
        // SAFETY: as in `load`.
        unsafe {
            asm!(
                "tilestored [{} + {}], tmm{}", in(reg) bytes.as_mut_ptr(), in(reg) stride, const T,
                options(nostack, preserves_flags)
            );
        }
    }
}

/// Tiles that are in use make every switch of threads save 8 KiB more.
impl Drop for Unit {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: as in `zero`.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
    }
}
