//! What follows the sums of a product, in one pass: scales, the bias, and the op that is fused in.

#![expect(unsafe_code, reason = "threads write different columns of the same rows")]

use std::ops::Range;

use jumar_graph::Activation;

use super::division::{Item, PANELS};
use super::tile::Inputs;
use crate::memory::Disjoint;
use crate::simd::{LANES, Simd, math};

/// A result of this many floats cannot stay in cache, so it is written past it. With the logits of
/// a large batch, reading each line only to overwrite it took as long as a narrow head's product.
const STREAMED_FLOATS: usize = 4 << 20;
/// How many rows ahead the lines of a result are claimed. They are in a further cache or in another
/// core's, and stores alone ask for too few at a time.
const ROWS_AHEAD: usize = 16;

/// An item's sums for one row.
pub type Row = [[f32; LANES]; PANELS];

/// What becomes of a product, `y`, before it is stored.
#[derive(Clone, Copy, Debug)]
pub enum Finish<Term, Rows> {
    /// Nothing.
    Keep,
    /// `activation(y)`.
    Activate(Activation),
    /// `activation(gate) * y`.
    Gate(Activation, Term),
    /// `rows + y`.
    AddTo(Rows),
}

impl<T, R> Finish<T, R> {
    #[inline(always)]
    pub fn map<U, Q>(self, term: impl FnOnce(T) -> U, rows: impl FnOnce(R) -> Q) -> Finish<U, Q> {
        match self {
            Self::Keep => Finish::Keep,
            Self::Activate(activation) => Finish::Activate(activation),
            Self::Gate(activation, gate) => Finish::Gate(activation, term(gate)),
            Self::AddTo(added) => Finish::AddTo(rows(added)),
        }
    }
}

/// A vector for each of an item's panels, where it lies among the weights. None at all means that
/// there is no such term.
pub type Vectors<'a> = &'a [[u8; 4 * LANES]];

/// The sums of an item, and what makes a product of them: `sum * step * scale + bias`.
pub struct Unscaled<'a> {
    pub sums: &'a mut [Row],
    /// If the sums are integers, what is added to them first.
    pub offset: Vectors<'a>,
    /// If the rows have steps, those that end in them.
    pub steps: Option<Inputs<'a>>,
    pub scale: Vectors<'a>,
    pub bias: Vectors<'a>,
}

/// The vectors of an [`Unscaled`], loaded once for all its rows.
#[derive(Clone, Copy)]
struct Scales<V> {
    offset: Option<[V; PANELS]>,
    scale: [V; PANELS],
    bias: [V; PANELS],
}

impl<'a> Unscaled<'a> {
    /// Sums that need nothing.
    #[inline(always)]
    pub fn finished(sums: &'a mut [Row]) -> Self {
        Self { sums, offset: &[], steps: None, scale: &[], bias: &[] }
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, s: S) -> Scales<S::V> {
        Scales {
            offset: if self.offset.is_empty() { None } else { Some(load(s, self.offset, 0.0)) },
            scale: load(s, self.scale, 1.0),
            bias: load(s, self.bias, -0.0),
        }
    }

    #[inline(always)]
    fn row<S: Simd>(&self, s: S, scales: &Scales<S::V>, row: usize) -> [S::V; PANELS] {
        let step = self.steps.map_or(1.0, |x| x.words[(row + 1) * x.stride - 1]);
        let mut all = [s.splat(0.0); PANELS];
        for (panel, (y, sum)) in all.iter_mut().zip(&self.sums[row]).enumerate() {
            let sum = match &scales.offset {
                Some(offset) => s.int_to_float(s.add_int(s.load(sum), offset[panel])),
                None => s.load(sum),
            };
            *y = s.mul_add(s.mul(sum, s.splat(step)), scales.scale[panel], scales.bias[panel]);
        }
        all
    }

    /// Makes the sums the product.
    #[inline(always)]
    pub fn scaled<S: Simd>(self, s: S) -> Self {
        let scales = self.scales(s);
        for row in 0..self.sums.len() {
            self.sums[row] = bytemuck::cast(self.row(s, &scales, row));
        }
        Self::finished(self.sums)
    }
}

#[inline(always)]
fn load<S: Simd>(s: S, vectors: Vectors, missing: f32) -> [S::V; PANELS] {
    let mut all = [s.splat(missing); PANELS];
    for (panel, loaded) in all.iter_mut().enumerate() {
        if let Some(&vector) = vectors.get(panel) {
            *loaded = bytemuck::cast(vector);
        }
    }
    all
}

/// An item's part of a result.
pub struct Destination<'a> {
    out: &'a Disjoint<'a, f32>,
    rows: Range<usize>,
    columns: Range<usize>,
    width: usize,
    is_streamed: bool,
}

impl<'a> Destination<'a> {
    /// `out` has so many `rows` of this `width`. It claims the first rows' lines at once, so that
    /// they arrive while the sums are computed.
    ///
    /// # Safety
    ///
    /// Nothing else may touch the item's part of `out`.
    #[inline(always)]
    pub unsafe fn new<S: Simd>(
        s: S,
        out: &'a Disjoint<'a, f32>,
        [rows, width]: [usize; 2],
        item: &Item,
    ) -> Self {
        let columns = item.panels.start * LANES..width.min(item.panels.end * LANES);
        let is_streamed = rows * width >= STREAMED_FLOATS && width.is_multiple_of(LANES);
        let this = Self { out, rows: item.rows.clone(), columns, width, is_streamed };
        (0..ROWS_AHEAD).for_each(|row| this.claim(s, row));
        this
    }

    #[inline(always)]
    fn start(&self, row: usize) -> usize {
        (self.rows.start + row) * self.width + self.columns.start
    }

    #[inline(always)]
    fn claim<S: Simd>(&self, s: S, row: usize) {
        if row < self.rows.len() && !self.is_streamed {
            let first = self.out.address(self.start(row));
            for column in (0..self.columns.len()).step_by(LANES) {
                s.claim(first.wrapping_add(column).cast());
            }
        }
    }

    #[inline(always)]
    pub fn fill<S: Simd>(&self, s: S, y: &Unscaled, finish: &Finish<Unscaled, &[f32]>) {
        // Each has a loop of its own, and the usual gate's has no choice of activation in it.
        use Finish::*;
        match *finish {
            Keep => self.fill_rows(s, y, Keep),
            Activate(activation) => self.fill_rows(s, y, Activate(activation)),
            Gate(Activation::Silu, ref gate) => self.fill_rows(s, y, Gate(Activation::Silu, gate)),
            Gate(activation, ref gate) => self.fill_rows(s, y, Gate(activation, gate)),
            AddTo(rows) => self.fill_rows(s, y, AddTo(rows)),
        }
        if self.is_streamed {
            s.fence();
        }
    }

    #[inline(always)]
    fn fill_rows<S: Simd>(&self, s: S, y: &Unscaled, finish: Finish<&Unscaled, &[f32]>) {
        let (count, scales) = (self.columns.len(), y.scales(s));
        let gate_scales = if let Finish::Gate(_, gate) = finish { gate.scales(s) } else { scales };
        for row in 0..self.rows.len() {
            self.claim(s, row + ROWS_AHEAD);
            let (start, mut y) = (self.start(row), y.row(s, &scales, row));
            match finish {
                Finish::Keep => {}
                Finish::Activate(activation) => {
                    for y in &mut y {
                        *y = math::activate(s, activation, *y);
                    }
                }
                Finish::Gate(activation, gate) => {
                    for (y, gate) in y.iter_mut().zip(gate.row(s, &gate_scales, row)) {
                        *y = s.mul(math::activate(s, activation, gate), *y);
                    }
                }
                Finish::AddTo(rows) => {
                    let added = &rows[start..][..count];
                    for (panel, y) in y.iter_mut().enumerate() {
                        let added = added.get(panel * LANES..).unwrap_or(&[]);
                        s.prefetch(added.as_ptr().wrapping_add(ROWS_AHEAD * self.width).cast());
                        if !added.is_empty() {
                            *y = s.add(s.load_part(added), *y);
                        }
                    }
                }
            }
            // SAFETY: the promise to `new`.
            let out = unsafe { self.out.part(start, count) };
            let streams = self.is_streamed && out.as_ptr().addr().is_multiple_of(4 * LANES);
            let (whole, rest) = out.as_chunks_mut();
            for (panel, y) in y.into_iter().enumerate() {
                let is_last = panel == whole.len();
                match whole.get_mut(panel) {
                    // SAFETY: it is aligned, only this item has it, and the fence follows.
                    Some(out) if streams => unsafe { s.stream(y, out) },
                    Some(out) => *out = s.lanes(y),
                    None if is_last && !rest.is_empty() => s.store_part(y, rest),
                    None => {}
                }
            }
        }
    }
}
