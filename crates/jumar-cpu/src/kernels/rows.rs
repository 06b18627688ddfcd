//! Ops that work on one row at a time. Their plain loops are vectorised by the compiler.

use std::ops::{Range, RangeInclusive};

use jumar_graph::{Norm, NormKind, NormWeights};

use crate::simd::{Simd, enter, math};
use crate::thread_pool::ThreadPool;

/// Elements in an item: the fewest that are worth handing to another thread, and the most.
const GRAIN: RangeInclusive<usize> = 2048..=8192;

/// How many of so many `rows` of this `width` make an item.
pub fn per_item(rows: usize, width: usize, threads: usize) -> usize {
    rows.div_ceil(threads).clamp(GRAIN.start().div_ceil(width), GRAIN.end().div_ceil(width))
}

/// Calls `op` with the number of each row of `out`, the row, and scratch space.
pub fn each<S: Simd>(
    s: S,
    pool: &mut ThreadPool,
    (out, width): (&mut [f32], usize),
    op: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
) {
    let rows = per_item(out.len() / width, width, pool.threads());
    pool.chunks(out, rows * width, |item, out, scratch| {
        enter!(s, {
            for (row, out) in (item * rows..).zip(out.chunks_exact_mut(width)) {
                op(row, out, scratch);
            }
        });
    });
}

#[inline(always)]
pub fn norm<S: Simd>(s: S, norm: &Norm, weights: &NormWeights, x: &[f32], out: &mut [f32]) {
    let count = norm.width as f32;
    for (x, out) in x.chunks_exact(norm.width).zip(out.chunks_exact_mut(norm.width)) {
        let (gain, bias) = (&weights.gain[..], &weights.bias[..]);
        if norm.kind == NormKind::Layer {
            let mean = s.splat(math::sum(s, x) / count);
            math::zip!(s, [x], out, |[x]| s.sub(x, mean));
            let scale = inverse_root(norm, math::sum_of_squares(s, out));
            for (out, (gain, bias)) in out.iter_mut().zip(gain.iter().zip(bias)) {
                *out = *out * scale * gain + bias;
            }
        } else {
            let scale = s.splat(inverse_root(norm, math::sum_of_squares(s, x)));
            math::zip!(s, [x, gain, bias], out, |[x, gain, bias]| s
                .add(s.mul(s.mul(x, scale), gain), bias));
        }
    }
}

/// Rows of heads, each of which takes any norm and RoPE as it is read.
#[derive(Clone, Copy)]
pub struct HeadRows<'a> {
    pub x: &'a [f32],
    pub norm: Option<&'a (Norm, NormWeights)>,
    /// With the width of a row.
    pub angles: Option<(&'a [f32], usize)>,
}

impl HeadRows<'_> {
    /// The head at `place`, which is in row `row`. `room` holds two heads.
    #[inline(always)]
    pub fn head<'r, S: Simd>(
        &'r self,
        s: S,
        (row, place): (usize, Range<usize>),
        room: &'r mut [f32],
    ) -> &'r [f32] {
        let mut x = &self.x[place];
        let (normed, turned) = room[..2 * x.len()].split_at_mut(x.len());
        if let Some((kind, weights)) = self.norm {
            norm(s, kind, weights, x, normed);
            x = normed;
        }
        if let Some((angles, width)) = self.angles {
            rope(s, x, &angles[row * width..][..width], x.len(), turned);
            x = turned;
        }
        x
    }
}

/// The columns from `first` on of an RMS norm, given the sum of the whole row's `squares`.
#[inline(always)]
pub fn split_norm(
    (norm, weights): &(Norm, NormWeights),
    first: usize,
    squares: f32,
    x: &[f32],
    out: &mut [f32],
) {
    let scale = inverse_root(norm, squares);
    let weights = weights.gain[first..].iter().zip(&weights.bias[first..]);
    for ((out, x), (gain, bias)) in out.iter_mut().zip(x).zip(weights) {
        *out = x * scale * gain + bias;
    }
}

#[inline(always)]
fn inverse_root(norm: &Norm, squares: f32) -> f32 {
    let root = (squares / norm.width as f32 + norm.epsilon).sqrt();
    // Squares that overflow would otherwise turn the row into plausible zeros.
    if root.is_finite() { root.recip() } else { f32::NAN }
}

#[inline(always)]
pub fn rope<S: Simd>(s: S, x: &[f32], angles: &[f32], head: usize, out: &mut [f32]) {
    let (cos, sin) = angles.split_at(angles.len() / 2);
    for (x, out) in x.chunks_exact(head).zip(out.chunks_exact_mut(head)) {
        let ((x, rest), (out, unturned)) =
            (x.split_at(angles.len()), out.split_at_mut(angles.len()));
        math::copy_row(s, rest, unturned);
        let ((a, b), (first, second)) = (x.split_at(cos.len()), out.split_at_mut(cos.len()));
        math::zip!(s, [a, b, cos, sin], first, |[a, b, cos, sin]| s
            .sub(s.mul(a, cos), s.mul(b, sin)));
        math::zip!(s, [a, b, cos, sin], second, |[a, b, cos, sin]| s
            .add(s.mul(b, cos), s.mul(a, sin)));
    }
}

/// `out += share * x`.
#[inline(always)]
pub fn add_share(share: f32, x: &[f32], out: &mut [f32]) {
    for (out, x) in out.iter_mut().zip(x) {
        *out += share * x;
    }
}
