//! The small vector trait over which each kernel is written once.
//!
//! A vector is 16 lanes of 32 bits on every CPU: one AVX-512 register, two of AVX2 or four of
//! NEON. So sums are ordered in the same way everywhere, and data is laid out alike, but for int8
//! weights, which are grouped as the CPU's product takes them.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use bytemuck::Pod;

#[cfg(target_arch = "aarch64")]
pub use self::neon::{Neon, NeonBf16, NeonI8mm};
pub use self::portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use self::{
    avx2::Avx2,
    avx512::{Avx512, Avx512Bf16, Avx512Vnni},
};

/// Lanes in a vector.
pub const LANES: usize = 16;

/// What [`Simd::dot_int`] multiplies in each lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IntDot {
    /// Two `i16` by two.
    Pairs,
    /// Four signed bytes by four.
    #[cfg_attr(not(target_arch = "aarch64"), expect(dead_code, reason = "only NEON has it"))]
    SignedBytes,
    /// Four signed weights by four unsigned inputs.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only VNNI has it"))]
    UnsignedBytes,
}

impl IntDot {
    /// Inputs in a word.
    pub const fn inputs(self) -> usize {
        if matches!(self, Self::Pairs) { 2 } else { 4 }
    }

    /// What is added to each input to bring it into range.
    pub const fn excess(self) -> u8 {
        if matches!(self, Self::UnsignedBytes) { 128 } else { 0 }
    }
}

/// What the words of [`Simd::add_squares`] hold.
#[derive(Clone, Copy)]
pub enum Square {
    /// Four signed bytes, as for [`Simd::dot_int`].
    Bytes,
    /// Two bf16, as for [`Simd::dot_bf16`].
    Bf16,
}

/// A set of vector instructions. Holding one proves that the CPU has them.
///
/// Its methods are fast only when inlined into [`enter`](Self::enter), so every function and
/// closure between the two is `#[inline(always)]`.
pub trait Simd: Copy + Send + Sync + 'static {
    /// Sixteen `f32` or `i32`, as each method says.
    type V: Pod;

    /// How many vectors a product can accumulate in registers.
    const ACCUMULATORS: usize;
    /// Whether [`dot_bf16`](Self::dot_bf16) exists.
    const DOT_BF16: bool = false;
    /// Whether [`dot_shorts`](Self::dot_shorts) exists.
    const DOT_SHORTS: bool = false;
    /// Whether [`zip_words`](Self::zip_words) and [`add_squares`](Self::add_squares) exist.
    const SQUARES: bool = false;
    const INT_DOT: IntDot = IntDot::Pairs;
    /// Whether converting a weight takes the turn of a product, as on the two ports that Intel's
    /// cores have for AVX-512.
    const SLOW_TO_WIDEN: bool = false;
    /// Whether [`zip_bytes`](Self::zip_bytes) exists, and a core restores compressed weights well
    /// faster than memory gives them.
    const DECOMPRESSES: bool = false;
    /// How many bytes ahead to prefetch weights that are read only once.
    const STREAM_AHEAD: usize = 1024;

    /// Runs `work`, compiled with these instructions.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, x: f32) -> Self::V;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`.
    fn mul_add(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// The larger, and NaN if `b` is.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// The smaller, and NaN if `b` is.
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    /// `v` in the lanes where `x >= floor`, and 0 in the others.
    fn where_at_least(self, x: Self::V, floor: Self::V, v: Self::V) -> Self::V;
    /// Gives lane `i` the value of lane `i ^ distance`, for a distance of 1, 2, 4 or 8.
    fn exchange(self, v: Self::V, distance: usize) -> Self::V;

    /// Keeps the bits of `mask` in each lane.
    fn and(self, v: Self::V, mask: u32) -> Self::V;
    fn shift_left(self, v: Self::V, bits: u32) -> Self::V;
    fn shift_right(self, v: Self::V, bits: u32) -> Self::V;
    /// The entry of `table` for each byte of `indices`, all of which are below 16.
    fn look_up(self, table: &[u8; 16], indices: Self::V) -> Self::V;
    /// Pairs each byte of `low` with that of `high`. The first vector gets the first eight pairs of
    /// every sixteen, and the second the others.
    fn zip_bytes(self, _low: Self::V, _high: Self::V) -> [Self::V; 2] {
        unreachable!("only called where DECOMPRESSES holds")
    }
    /// A wrapping sum of `i32`.
    fn add_int(self, a: Self::V, b: Self::V) -> Self::V;
    fn int_to_float(self, v: Self::V) -> Self::V;

    fn widen_f16(self, bytes: &[u8; 2 * LANES]) -> Self::V;
    /// Signed bytes as `f32`.
    fn widen_i8(self, bytes: &[u8; LANES]) -> Self::V;

    /// Signed bytes as `i16`.
    fn widen_pairs(self, _bytes: &[u8; 2 * LANES]) -> Self::V {
        unreachable!("only called for IntDot::Pairs")
    }
    /// Adds to `sum` the exact products within each lane.
    fn dot_int(self, w: Self::V, x: Self::V, sum: Self::V) -> Self::V;
    /// Adds to `sum` the exact products of four weights from 0 to 127 by four signed bytes.
    fn dot_small(self, w: Self::V, x: Self::V, sum: Self::V) -> Self::V;
    /// Adds to `sum` the exact products of the pairs of `i16` within each lane.
    fn dot_shorts(self, _w: Self::V, _x: Self::V, _sum: Self::V) -> Self::V {
        unreachable!("only called where DOT_SHORTS holds")
    }
    /// Adds to `sum` the products of the pairs of bf16 within each lane.
    fn dot_bf16(self, _w: Self::V, _x: Self::V, _sum: Self::V) -> Self::V {
        unreachable!("only called where DOT_BF16 holds")
    }
    /// Each lane of `first`, followed by that of `second`.
    fn zip_words(self, _first: Self::V, _second: Self::V) -> [Self::V; 2] {
        unreachable!("only called where SQUARES holds")
    }
    /// Multiplies two words of each of two rows, `x`, by two words of each of eight outputs, `w`.
    /// Each four lanes of `sum` are a square of two rows by two outputs, row by row.
    fn add_squares(self, _: Square, _w: Self::V, _x: [[f32; 2]; 2], _sum: Self::V) -> Self::V {
        unreachable!("only called where SQUARES holds")
    }

    /// Hints that `address`, which need not be valid, will be read soon.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// Hints that `address`, which need not be valid, will be written soon.
    #[inline(always)]
    fn claim(self, address: *const u8) {
        #[cfg(target_arch = "x86_64")]
        #[expect(unsafe_code, reason = "Rust has no stable target feature for this instruction")]
        // SAFETY: it cannot fault, and a CPU without it takes it for a no-op.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
        #[cfg(not(target_arch = "x86_64"))]
        self.prefetch(address);
    }

    /// Stores `v` past the caches, if the CPU can, so that the line need not be read first.
    ///
    /// # Safety
    ///
    /// `to` is aligned to its size, and nothing touches it before this thread's next
    /// [`fence`](Self::fence).
    #[inline(always)]
    #[expect(unsafe_code, reason = "non-temporal stores are not ordered")]
    unsafe fn stream(self, v: Self::V, to: &mut [f32; LANES]) {
        *to = self.lanes(v);
    }

    /// Waits for this thread's [`stream`](Self::stream)s.
    #[inline(always)]
    fn fence(self) {}

    /// Asks the compiler to finish `v` before it loads anything more. Left free, it loads far ahead
    /// in a loop that has no register to spare, and spills; `tools/bench/spills.py` checks.
    ///
    /// It is an empty `asm!` that must be neither `pure` nor `nomem`, or loads could cross it.
    #[inline(always)]
    fn settle(self, v: Self::V) -> Self::V {
        v
    }

    #[inline(always)]
    fn load(self, from: &[f32; LANES]) -> Self::V {
        bytemuck::cast(*from)
    }

    #[inline(always)]
    fn lanes(self, v: Self::V) -> [f32; LANES] {
        bytemuck::cast(v)
    }

    /// At most a vector's worth, then zeros.
    #[inline(always)]
    fn load_part(self, from: &[f32]) -> Self::V {
        if let Some(whole) = from.first_chunk() {
            return self.load(whole);
        }
        let mut lanes = [0.0; LANES];
        lanes[..from.len()].copy_from_slice(from);
        self.load(&lanes)
    }

    /// As many of the first lanes as `to` holds.
    #[inline(always)]
    fn store_part(self, v: Self::V, to: &mut [f32]) {
        to.copy_from_slice(&self.lanes(v)[..to.len()]);
    }

    #[inline(always)]
    fn abs(self, v: Self::V) -> Self::V {
        self.and(v, 0x7fff_ffff)
    }

    /// The sum of the lanes, always in the same order.
    #[inline(always)]
    fn total(self, mut v: Self::V) -> f32 {
        for distance in [8, 4, 2, 1] {
            v = self.add(v, self.exchange(v, distance));
        }
        self.lanes(v)[0]
    }

    #[inline(always)]
    fn greatest(self, mut v: Self::V) -> f32 {
        for distance in [8, 4, 2, 1] {
            v = self.max(v, self.exchange(v, distance));
        }
        self.lanes(v)[0]
    }
}

/// Evaluates an expression with the instructions of a [`Simd`].
macro_rules! enter {
    ($simd:expr, $work:expr) => {
        $simd.enter(
            #[inline(always)]
            || $work,
        )
    };
}
pub(crate) use enter;

/// Defines methods of [`Simd`] whose bodies use that set's intrinsics and touch no memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $out:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $out {
            // SAFETY: `self` exists only where `detect` found these instructions.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
