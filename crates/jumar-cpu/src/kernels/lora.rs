//! The two products of a LoRA adapter, for each run of rows that takes one.
//!
//! One job *shrinks* the input of a group of linear layers by `A`, for all their adapters. Each item
//! of the layers' own job then *expands* that by `B` onto its sums while they are in cache, and
//! before their finish. So adapters cost one more job, and one for a norm before them.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use jumar_graph::Float;

use super::tile::{self, Ahead, Inputs, Lines, Sums, TILE_ROWS};
use crate::simd::{LANES, Simd};
use crate::thread_pool::ThreadPool;

/// The rows in an item of the job that shrinks.
const ITEM_ROWS: usize = 8 * TILE_ROWS;
/// The panels that the inner loop takes at once.
const PANELS: usize = 4;

/// `A` or `B`, in panels of sixteen outputs with one line for each input.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    pub bytes: &'a [u8],
    /// f16 or f32.
    pub float: Float,
    pub inputs: usize,
}

/// What one adapter adds to some rows of a product.
pub struct Update<'a> {
    pub rows: Range<usize>,
    /// The input of those rows.
    pub x: &'a [f32],
    pub a: Factor<'a>,
    pub b: Factor<'a>,
    /// `A x` for those rows, each as wide as the panels of `A`.
    pub shrunk: &'a mut [f32],
}

impl Factor<'_> {
    /// The room that a factor takes, in whole cache lines.
    pub fn room(float: Float, [outputs, inputs]: [usize; 2]) -> usize {
        (outputs.next_multiple_of(LANES) * inputs * float.bytes()).next_multiple_of(4 * LANES)
    }

    /// Packs `rows` of so many `inputs` into `out`.
    pub fn pack(float: Float, rows: &[f32], inputs: usize, out: &mut [u8]) {
        let mut lines = vec![0.0; LANES * inputs];
        let panels = out.chunks_mut(lines.len() * float.bytes());
        for (rows, out) in rows.chunks(lines.len()).zip(panels) {
            lines.fill(0.0);
            for (lane, row) in rows.chunks(inputs).enumerate() {
                lines[lane..].iter_mut().step_by(LANES).zip(row).for_each(|(to, &x)| *to = x);
            }
            float.encode(&lines, out);
        }
    }

    fn panel_bytes(&self) -> usize {
        self.inputs * LANES * self.float.bytes()
    }

    /// Multiplies by a few `panels`, and prefetches what lies so many bytes `ahead` of them.
    fn multiply<S: Simd>(&self, s: S, x: Inputs, panels: Range<usize>, ahead: usize, sums: Sums) {
        let starts: [_; PANELS] = std::array::from_fn(|i| (panels.start + i) * self.panel_bytes());
        let (shape, ahead) =
            ([self.inputs, LANES * self.float.bytes()], Ahead::Shifted(ahead as isize));
        let lines = Lines::of(self.bytes, &starts[..panels.len()], shape, ahead);
        match self.float {
            Float::F32 => tile::multiply::<S, tile::F32>(s, x, &lines, sums),
            _ => tile::multiply::<S, tile::F16>(s, x, &lines, sums),
        }
    }
}

/// The floats in a row of `A x`.
pub fn shrunk_width(rank: usize) -> usize {
    rank.next_multiple_of(LANES)
}

/// Fills in `shrunk` for every update, in one job.
pub fn shrink<'u, 'a: 'u, S: Simd>(
    s: S,
    pool: &mut ThreadPool,
    updates: impl Iterator<Item = &'u mut Update<'a>>,
) {
    let mut items = Vec::new();
    for Update { x, a, b, shrunk, .. } in updates {
        let width = shrunk_width(b.inputs);
        let blocks = x.chunks(ITEM_ROWS * a.inputs).zip(shrunk.chunks_mut(ITEM_ROWS * width));
        items.extend(blocks.map(|(x, out)| (*a, x, width, Mutex::new(out))));
    }
    pool.run(items.len(), &|item, _| {
        let (a, words, width, ref out) = items[item];
        let x = Inputs { words, rows: words.len() / a.inputs, stride: a.inputs };
        let mut out = out.lock().unwrap_or_else(PoisonError::into_inner);
        for first in (0..width / LANES).step_by(PANELS) {
            let sums = Sums { values: &mut out[first * LANES..], stride: width, resume: false };
            a.multiply(s, x, first..(width / LANES).min(first + PANELS), S::STREAM_AHEAD, sums);
        }
    });
}

/// Adds `updates` to the `sums` of these `rows` and `panels` of a product, which are `stride` apart.
pub fn expand<S: Simd>(
    s: S,
    updates: &[Update],
    (rows, panels): (&Range<usize>, &Range<usize>),
    (sums, stride): (&mut [f32], usize),
) {
    for Update { rows: own, b, shrunk, .. } in updates {
        let (shared, width) =
            (own.start.max(rows.start)..own.end.min(rows.end), shrunk_width(b.inputs));
        if !shared.is_empty() {
            let words = &shrunk[(shared.start - own.start) * width..];
            let x = Inputs { words, rows: shared.len(), stride: width };
            let values = &mut sums[(shared.start - rows.start) * stride..];
            // The thread's next item is likely to need the panels after these.
            let ahead = panels.len() * b.panel_bytes();
            b.multiply(s, x, panels.clone(), ahead, Sums { values, stride, resume: true });
        }
    }
}
