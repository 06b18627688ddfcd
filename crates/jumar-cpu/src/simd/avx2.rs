//! AVX2 with FMA and F16C: a vector is two registers.

#![expect(unsafe_code, reason = "intrinsics")]

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{LANES, Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx2(());

type V = [__m256; 2];

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }
}

/// Evaluates an expression on the first halves of the named vectors, then on the second.
macro_rules! halves {
    ($($v:ident),+ => $body:expr) => {
        [{ $(let $v = $v[0];)+ $body }, { $(let $v = $v[1];)+ $body }]
    };
}

impl Simd for Avx2 {
    type V = V;

    const ACCUMULATORS: usize = 6;
    const DECOMPRESSES: bool = true;
    const DOT_SHORTS: bool = true;
    // Zen 3 decodes 1% to 5% slower with twice the distance, and no faster with half.
    const STREAM_AHEAD: usize = 512;

    #[inline(always)]
    fn dot_shorts(self, w: V, x: V, sum: V) -> V {
        self.dot_int(w, x, sum)
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` exists only where `detect` found these instructions.
        unsafe { enabled(work) }
    }

    intrinsics! {
        fn splat(x: f32) -> V { [_mm256_set1_ps(x); 2] }
        fn add(a: V, b: V) -> V { halves!(a, b => _mm256_add_ps(a, b)) }
        fn sub(a: V, b: V) -> V { halves!(a, b => _mm256_sub_ps(a, b)) }
        fn mul(a: V, b: V) -> V { halves!(a, b => _mm256_mul_ps(a, b)) }
        fn div(a: V, b: V) -> V { halves!(a, b => _mm256_div_ps(a, b)) }
        fn mul_add(a: V, b: V, c: V) -> V { halves!(a, b, c => _mm256_fmadd_ps(a, b, c)) }
        fn max(a: V, b: V) -> V { halves!(a, b => _mm256_max_ps(a, b)) }
        fn min(a: V, b: V) -> V { halves!(a, b => _mm256_min_ps(a, b)) }
        fn where_at_least(x: V, floor: V, v: V) -> V {
            halves!(x, floor, v => _mm256_and_ps(_mm256_cmp_ps::<_CMP_GE_OQ>(x, floor), v))
        }
        fn exchange(v: V, distance: usize) -> V {
            match distance {
                1 => halves!(v => _mm256_permute_ps::<0b10_11_00_01>(v)),
                2 => halves!(v => _mm256_permute_ps::<0b01_00_11_10>(v)),
                4 => halves!(v => _mm256_permute2f128_ps::<1>(v, v)),
                _ => [v[1], v[0]],
            }
        }

        fn and(v: V, mask: u32) -> V { halves!(v => _mm256_and_ps(v, _mm256_set1_ps(cast(mask)))) }
        fn shift_left(v: V, bits: u32) -> V {
            halves!(v => cast(_mm256_sllv_epi32(cast(v), _mm256_set1_epi32(cast(bits)))))
        }
        fn shift_right(v: V, bits: u32) -> V {
            halves!(v => cast(_mm256_srlv_epi32(cast(v), _mm256_set1_epi32(cast(bits)))))
        }
        fn look_up(table: &[u8; 16], indices: V) -> V {
            let table = _mm256_broadcastsi128_si256(cast(*table));
            halves!(indices => cast(_mm256_shuffle_epi8(table, cast(indices))))
        }
        fn zip_bytes(low: V, high: V) -> [V; 2] {
            [
                halves!(low, high => cast(_mm256_unpacklo_epi8(cast(low), cast(high)))),
                halves!(low, high => cast(_mm256_unpackhi_epi8(cast(low), cast(high)))),
            ]
        }
        fn add_int(a: V, b: V) -> V { halves!(a, b => cast(_mm256_add_epi32(cast(a), cast(b)))) }
        fn int_to_float(v: V) -> V { halves!(v => _mm256_cvtepi32_ps(cast(v))) }

        fn widen_f16(bytes: &[u8; 2 * LANES]) -> V {
            let v: [__m128i; 2] = cast(*bytes);
            halves!(v => _mm256_cvtph_ps(v))
        }
        fn widen_i8(bytes: &[u8; LANES]) -> V {
            let v: [i64; 2] = cast(*bytes);
            halves!(v => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(v))))
        }

        fn widen_pairs(bytes: &[u8; 2 * LANES]) -> V {
            let v: [__m128i; 2] = cast(*bytes);
            halves!(v => cast(_mm256_cvtepi8_epi16(v)))
        }
        // `vpmaddubsw` would take four bytes at once, but it saturates, and the sign trick that
        // avoids this is wrong for -128 and no faster.
        fn dot_int(w: V, x: V, sum: V) -> V {
            halves!(w, x, sum => {
                cast(_mm256_add_epi32(cast(sum), _mm256_madd_epi16(cast(w), cast(x))))
            })
        }

        fn dot_small(w: V, x: V, sum: V) -> V {
            halves!(w, x, sum => {
                let pairs = _mm256_maddubs_epi16(cast(w), cast(x));
                cast(_mm256_add_epi32(cast(sum), _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
            })
        }

        fn settle(v: V) -> V { halves!(v => settle(v)) }
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        fn fence() -> () { _mm_sfence() }
    }

    #[inline(always)]
    unsafe fn stream(self, v: Self::V, to: &mut [f32; LANES]) {
        // SAFETY: `self` proves the instructions, and the caller the alignment and the fence.
        unsafe {
            _mm256_stream_ps(to.as_mut_ptr(), v[0]);
            _mm256_stream_ps(to[LANES / 2..].as_mut_ptr(), v[1]);
        }
    }
}

#[inline]
#[target_feature(enable = "avx")]
fn settle(mut v: __m256) -> __m256 {
    // SAFETY: it is empty.
    unsafe { asm!("/* {} */", inout(ymm_reg) v, options(nostack, preserves_flags)) };
    v
}
