//! How a rank's program reaches the other ranks.

use std::fmt::Debug;
use std::ops::Range;

use crate::{Axis, Result};

/// Cuts some floats into runs, and has a rank's threads call a task with each and with where it starts.
pub type Workers<'a> = dyn FnMut(&mut [f32], &(dyn Fn(usize, &mut [f32]) + Sync)) + 'a;

/// A group of the ranks of a [shared](crate::Graph::share) graph, as one of them sees it. All in the
/// group make the same calls in the same order, and all end with the same bits. A program calls it
/// from the thread that called [`Program::run`](crate::Program::run), and ends the step at its first
/// error. A call fails only if some rank has ended its step without joining it.
///
/// A [step's](crate::Step::peers) is the group along [`Axis::Tensor`].
pub trait Collective: Debug {
    /// This rank's group along `axis`.
    fn along(&self, axis: Axis) -> Box<dyn Collective + '_>;

    /// This rank's number in the group, and how many ranks that has.
    fn place(&self) -> (usize, usize);

    /// Replaces `values` by their sum over the ranks, added in rank order.
    fn all_reduce(&self, values: &mut [f32]) -> Result<()>;

    /// Fills `out` with the same sum of `terms`. Where ranks share memory, `workers` share the work.
    fn all_reduce_into(
        &self,
        terms: &[f32],
        out: &mut [f32],
        _workers: &mut Workers,
    ) -> Result<()> {
        out.copy_from_slice(terms);
        self.all_reduce(out)
    }

    /// Completes `rows`, each of `width` elements, of which this rank has filled the columns `own`.
    /// The ranks' columns follow one another in rank order. Where no node reads the result, as with
    /// logits, it may be completed on rank 0 alone.
    fn all_gather(&self, rows: &mut [f32], width: usize, own: Range<usize>) -> Result<()>;

    /// Gives each rank its slice of `sent`, and fills each slice of `received` from its rank. Both
    /// have one for every rank, this one too, and both ends know each length. No bit is changed.
    fn all_to_all(&self, sent: &[&[f32]], received: &mut [&mut [f32]]) -> Result<()>;
}
