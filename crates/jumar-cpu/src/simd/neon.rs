//! NEON with the dot-product extension, alone or with the matrix products for int8, and then those
//! for bf16. A vector is four registers.

#![expect(unsafe_code, reason = "intrinsics")]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::{IntDot, LANES, Simd, Square, intrinsics};

#[derive(Clone, Copy)]
pub struct Neon<const I8MM: bool = false, const BF16: bool = false>(());

pub type NeonI8mm = Neon<true, false>;
pub type NeonBf16 = Neon<true, true>;

type V = [float32x4_t; 4];

impl<const I8MM: bool, const BF16: bool> Neon<I8MM, BF16> {
    pub fn detect() -> Option<Self> {
        let base = is_aarch64_feature_detected!("dotprod");
        let (i8mm, bf16) =
            (is_aarch64_feature_detected!("i8mm"), is_aarch64_feature_detected!("bf16"));
        (base && (i8mm || !I8MM) && (bf16 || !BF16)).then_some(Self(()))
    }
}

/// Evaluates an expression on each quarter of the named vectors.
macro_rules! quarters {
    ($($v:ident),+ => $body:expr) => {[
        { $(let $v = $v[0];)+ $body },
        { $(let $v = $v[1];)+ $body },
        { $(let $v = $v[2];)+ $body },
        { $(let $v = $v[3];)+ $body },
    ]};
}

/// Defines instructions that add to `sum` the products of `a` and `b`, whose lanes are as given.
/// Stable Rust has no intrinsics for them.
macro_rules! products {
    ($($name:ident: $feature:literal, $lanes:literal;)*) => {$(
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
            // SAFETY: it touches only these registers, and the function requires the extension.
            unsafe {
                asm!(
                    concat!(stringify!($name), " {0:v}.4s, {1:v}.", $lanes, ", {2:v}.", $lanes),
                    inout(vreg) sum,
                    in(vreg) a,
                    in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sum
        }
    )*};
}

products! {
    sdot: "dotprod", "16b";
    smmla: "i8mm", "16b";
    bfdot: "bf16", "8h";
    bfmmla: "bf16", "8h";
}

impl<const I8MM: bool, const BF16: bool> Simd for Neon<I8MM, BF16> {
    type V = V;

    const ACCUMULATORS: usize = 6;
    const DOT_BF16: bool = BF16;
    const SQUARES: bool = I8MM;
    const INT_DOT: IntDot = IntDot::SignedBytes;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn plain<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "dotprod,i8mm")]
        fn with_i8mm<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "dotprod,i8mm,bf16")]
        fn with_bf16<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        const { assert!(I8MM || !BF16) };
        // SAFETY: `self` exists only where `detect` found these instructions.
        unsafe {
            if BF16 {
                with_bf16(work)
            } else if I8MM {
                with_i8mm(work)
            } else {
                plain(work)
            }
        }
    }

    intrinsics! {
        fn splat(x: f32) -> V { [vdupq_n_f32(x); 4] }
        fn add(a: V, b: V) -> V { quarters!(a, b => vaddq_f32(a, b)) }
        fn sub(a: V, b: V) -> V { quarters!(a, b => vsubq_f32(a, b)) }
        fn mul(a: V, b: V) -> V { quarters!(a, b => vmulq_f32(a, b)) }
        fn div(a: V, b: V) -> V { quarters!(a, b => vdivq_f32(a, b)) }
        fn mul_add(a: V, b: V, c: V) -> V { quarters!(a, b, c => vfmaq_f32(c, a, b)) }
        fn max(a: V, b: V) -> V { quarters!(a, b => vmaxq_f32(a, b)) }
        fn min(a: V, b: V) -> V { quarters!(a, b => vminq_f32(a, b)) }
        fn where_at_least(x: V, floor: V, v: V) -> V {
            quarters!(x, floor, v => cast(vandq_u32(vcgeq_f32(x, floor), cast(v))))
        }
        fn exchange(v: V, distance: usize) -> V {
            match distance {
                1 => quarters!(v => vrev64q_f32(v)),
                2 => quarters!(v => vextq_f32::<2>(v, v)),
                4 => [v[1], v[0], v[3], v[2]],
                _ => [v[2], v[3], v[0], v[1]],
            }
        }

        fn and(v: V, mask: u32) -> V { quarters!(v => cast(vandq_u32(cast(v), vdupq_n_u32(mask)))) }
        fn shift_left(v: V, bits: u32) -> V {
            quarters!(v => cast(vshlq_u32(cast(v), vdupq_n_s32(cast(bits)))))
        }
        fn shift_right(v: V, bits: u32) -> V {
            quarters!(v => cast(vshlq_u32(cast(v), vdupq_n_s32(-bits.cast_signed()))))
        }
        fn look_up(table: &[u8; 16], indices: V) -> V {
            quarters!(indices => cast(vqtbl1q_u8(cast(*table), cast(indices))))
        }
        fn add_int(a: V, b: V) -> V { quarters!(a, b => cast(vaddq_s32(cast(a), cast(b)))) }
        fn int_to_float(v: V) -> V { quarters!(v => vcvtq_f32_s32(cast(v))) }

        // Not the intrinsics, which ask for half-precision arithmetic as well.
        fn widen_f16(bytes: &[u8; 2 * LANES]) -> V {
            let v: [uint16x4_t; 4] = cast(*bytes);
            quarters!(v => {
                let wide: float32x4_t;
                asm!(
                    "fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) wide, in(vreg) v,
                    options(pure, nomem, nostack),
                );
                wide
            })
        }
        fn widen_i8(bytes: &[u8; LANES]) -> V {
            let [low, high]: [int8x8_t; 2] = cast(*bytes);
            let v: [int16x4_t; 4] = cast([vmovl_s8(low), vmovl_s8(high)]);
            quarters!(v => vcvtq_f32_s32(vmovl_s16(v)))
        }

        fn dot_int(w: V, x: V, sum: V) -> V { quarters!(w, x, sum => sdot(sum, w, x)) }
        fn dot_small(w: V, x: V, sum: V) -> V { quarters!(w, x, sum => sdot(sum, w, x)) }
        fn dot_bf16(w: V, x: V, sum: V) -> V {
            assert!(BF16);
            quarters!(w, x, sum => bfdot(sum, x, w))
        }
        fn zip_words(a: V, b: V) -> [V; 2] {
            cast(quarters!(a, b => [vzip1q_f32(a, b), vzip2q_f32(a, b)]))
        }
        fn add_squares(square: Square, w: V, x: [[f32; 2]; 2], sum: V) -> V {
            let x = vcombine_f32(cast(x[0]), cast(x[1]));
            match square {
                Square::Bytes if I8MM => quarters!(w, sum => smmla(sum, x, w)),
                Square::Bf16 if BF16 => quarters!(w, sum => bfmmla(sum, x, w)),
                _ => unreachable!("this set lacks that extension"),
            }
        }

        fn settle(v: V) -> V {
            quarters!(v => {
                let mut v = v;
                asm!("/* {:v} */", inout(vreg) v, options(nostack, preserves_flags));
                v
            })
        }
        fn prefetch(address: *const u8) -> () {
            asm!("prfm pldl2keep, [{0}]", in(reg) address, options(readonly, nostack))
        }
    }
}
