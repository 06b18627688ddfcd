//! The input of the products of one job: rows that may need a norm, and then each form of them.
//!
//! Many rows are staged by a job of their own. A few are staged by every thread for itself, which
//! takes little longer than waiting for one thread to do it, and saves a barrier.

#![expect(unsafe_code, reason = "threads write different rows of each form")]

use jumar_graph::{Norm, NormWeights};

use super::panels::Packed;
use super::rows;
use super::staging::{self, Form};
use super::tile::TILE_ROWS;
use crate::memory::Disjoint;
use crate::simd::{LANES, Simd, enter};
use crate::thread_pool::ThreadPool;

/// The most floats in several rows that each thread stages for itself. That takes a few microseconds.
const OWN_FLOATS: usize = 32 << 10;

/// The most rows of this `width` that each thread stages for itself.
pub fn own_rows(width: usize) -> usize {
    (OWN_FLOATS / width).clamp(1, TILE_ROWS)
}

pub struct Input<'a> {
    pub x: &'a [f32],
    pub width: usize,
    pub norm: Option<&'a (Norm, NormWeights)>,
    /// Each with the words in one of its rows.
    pub forms: Vec<(Form, usize)>,
    pub matrix: &'a (dyn Fn(usize) -> Packed<'a> + Sync),
}

impl Input<'_> {
    pub fn rows(&self) -> usize {
        self.x.len() / self.width
    }

    /// Stages every row into `outs`, of which there is one for each form.
    pub fn stage_shared<S: Simd>(&self, s: S, pool: &mut ThreadPool, outs: &mut [&mut [f32]]) {
        let outs: Vec<_> = outs.iter_mut().map(|out| Disjoint::new(out)).collect();
        let each = rows::per_item(self.rows(), self.width, pool.threads());
        pool.run(self.rows().div_ceil(each), &|item, scratch| {
            for row in item * each..self.rows().min((item + 1) * each) {
                // SAFETY: no other item has this row.
                let part = |form: usize, stride| unsafe { outs[form].part(row * stride, stride) };
                self.stage(s, row, part, scratch);
            }
        });
    }

    /// Stages every row into `out`, where each form begins at its [`start`](Self::start).
    pub fn stage_own<S: Simd>(&self, s: S, out: &mut [f32], scratch: &mut [f32]) {
        let out = Disjoint::new(out);
        for row in 0..self.rows() {
            // SAFETY: the rows of the forms do not overlap.
            let part = |form, stride| unsafe { out.part(self.start(form) + row * stride, stride) };
            self.stage(s, row, part, scratch);
        }
    }

    /// The words of all the forms before number `form`.
    pub fn start(&self, form: usize) -> usize {
        self.rows() * self.forms[..form].iter().map(|&(_, stride)| stride).sum::<usize>()
    }

    fn stage<'o, S: Simd>(
        &self,
        s: S,
        row: usize,
        out: impl Fn(usize, usize) -> &'o mut [f32],
        scratch: &mut [f32],
    ) {
        let mut x = &self.x[row * self.width..][..self.width];
        let (normed, scratch) = scratch.split_at_mut(self.width.next_multiple_of(LANES));
        if let Some((norm, weights)) = self.norm {
            enter!(s, rows::norm(s, norm, weights, x, normed));
            x = &normed[..self.width];
        }
        for (number, &(form, stride)) in self.forms.iter().enumerate() {
            staging::stage(s, (form, self.matrix), x, out(number, stride), scratch);
        }
    }
}
