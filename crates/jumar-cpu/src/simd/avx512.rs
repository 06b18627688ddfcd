//! AVX-512, alone or with its dot products: VNNI for integers, and then that for bf16.

#![expect(unsafe_code, reason = "intrinsics")]

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{IntDot, LANES, Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx512<const VNNI: bool = false, const BF16: bool = false>(());

pub type Avx512Vnni = Avx512<true, false>;
pub type Avx512Bf16 = Avx512<true, true>;

impl<const VNNI: bool, const BF16: bool> Avx512<VNNI, BF16> {
    pub fn detect() -> Option<Self> {
        let base = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        let vnni = is_x86_feature_detected!("avx512vnni");
        // The bf16 product earns its rounding where it issues as often as an FMA does, which is
        // on AMD's cores. Only they have SSE4a.
        let bf16 = is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("sse4a");
        (base && (vnni || !VNNI) && (bf16 || !BF16)).then_some(Self(()))
    }
}

impl<const VNNI: bool, const BF16: bool> Simd for Avx512<VNNI, BF16> {
    type V = __m512;

    const ACCUMULATORS: usize = 24;
    const DECOMPRESSES: bool = true;
    const DOT_BF16: bool = BF16;
    const DOT_SHORTS: bool = true;
    const INT_DOT: IntDot = if VNNI { IntDot::UnsignedBytes } else { IntDot::Pairs };
    const SLOW_TO_WIDEN: bool = !BF16;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn plain<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn with_vnni<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")]
        fn with_bf16<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        const { assert!(VNNI || !BF16) };
        // SAFETY: `self` exists only where `detect` found these instructions.
        unsafe {
            if BF16 {
                with_bf16(work)
            } else if VNNI {
                with_vnni(work)
            } else {
                plain(work)
            }
        }
    }

    intrinsics! {
        fn splat(x: f32) -> __m512 { _mm512_set1_ps(x) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn where_at_least(x: __m512, floor: __m512, v: __m512) -> __m512 {
            _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_GE_OQ>(x, floor), v)
        }
        fn exchange(v: __m512, distance: usize) -> __m512 {
            match distance {
                1 => _mm512_permute_ps::<0b10_11_00_01>(v),
                2 => _mm512_permute_ps::<0b01_00_11_10>(v),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(v, v),
                _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(v, v),
            }
        }

        fn and(v: __m512, mask: u32) -> __m512 { _mm512_and_ps(v, _mm512_set1_ps(cast(mask))) }
        fn shift_left(v: __m512, bits: u32) -> __m512 {
            cast(_mm512_sllv_epi32(cast(v), _mm512_set1_epi32(cast(bits))))
        }
        fn shift_right(v: __m512, bits: u32) -> __m512 {
            cast(_mm512_srlv_epi32(cast(v), _mm512_set1_epi32(cast(bits))))
        }
        fn look_up(table: &[u8; 16], indices: __m512) -> __m512 {
            cast(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), cast(indices)))
        }
        fn zip_bytes(low: __m512, high: __m512) -> [__m512; 2] {
            let (low, high) = (cast(low), cast(high));
            cast([_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)])
        }
        fn add_int(a: __m512, b: __m512) -> __m512 { cast(_mm512_add_epi32(cast(a), cast(b))) }
        fn int_to_float(v: __m512) -> __m512 { _mm512_cvtepi32_ps(cast(v)) }

        fn widen_f16(bytes: &[u8; 2 * LANES]) -> __m512 { _mm512_cvtph_ps(cast(*bytes)) }
        fn widen_i8(bytes: &[u8; LANES]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(*bytes)))
        }

        fn widen_pairs(bytes: &[u8; 2 * LANES]) -> __m512 {
            cast(_mm512_cvtepi8_epi16(cast(*bytes)))
        }
        fn dot_int(w: __m512, x: __m512, sum: __m512) -> __m512 {
            if VNNI {
                cast(_mm512_dpbusd_epi32(cast(sum), cast(x), cast(w)))
            } else {
                add_pairs(sum, x, w)
            }
        }
        fn dot_small(w: __m512, x: __m512, sum: __m512) -> __m512 {
            if VNNI {
                cast(_mm512_dpbusd_epi32(cast(sum), cast(w), cast(x)))
            } else {
                add_pairs(sum, cast(_mm512_maddubs_epi16(cast(w), cast(x))), cast([1i16; 32]))
            }
        }
        fn dot_shorts(w: __m512, x: __m512, sum: __m512) -> __m512 {
            if VNNI { vpdpwssd(sum, x, w) } else { add_pairs(sum, x, w) }
        }
        fn dot_bf16(w: __m512, x: __m512, sum: __m512) -> __m512 {
            assert!(BF16);
            _mm512_dpbf16_ps(sum, cast(w), cast(x))
        }

        fn settle(v: __m512) -> __m512 { settle(v) }
        // Zen 5 gains up to 6% from the first-level cache.
        fn prefetch(address: *const u8) -> () {
            match BF16 {
                true => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
                false => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
            }
        }
        fn fence() -> () { _mm_sfence() }
    }

    #[inline(always)]
    unsafe fn stream(self, v: Self::V, to: &mut [f32; LANES]) {
        // SAFETY: `self` proves the instructions, and the caller the alignment and the fence.
        unsafe { _mm512_stream_ps(to.as_mut_ptr(), v) }
    }
}

/// What `vpdpwssd` does, in two instructions.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn add_pairs(sum: __m512, a: __m512, b: __m512) -> __m512 {
    cast(_mm512_add_epi32(cast(sum), _mm512_madd_epi16(cast(a), cast(b))))
}

/// LLVM turns the intrinsic into a product and a sum, which shortens a chain that is never the
/// limit here, and halves the speed.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn vpdpwssd(mut sum: __m512, a: __m512, b: __m512) -> __m512 {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[inline]
#[target_feature(enable = "avx512f")]
fn settle(mut v: __m512) -> __m512 {
    // SAFETY: it is empty.
    unsafe { asm!("/* {} */", inout(zmm_reg) v, options(nostack, preserves_flags)) };
    v
}
