//! How a rank's program reaches the other ranks.

use std::fmt::Debug;
use std::ops::Range;

use crate::Result;

/// The other ranks of a [shared](crate::Graph::share) graph, as one of them sees them. All make the same
/// calls in the same order, and all end with the same bits. A program calls it from the thread
/// that called [`Program::run`](crate::Program::run), and ends the step at its first error.
pub trait Collective: Debug {
    /// This rank's number, and how many ranks there are.
    fn place(&self) -> (usize, usize);

    /// Replaces `values` by their sum over the ranks, added in rank order.
    fn all_reduce(&self, values: &mut [f32]) -> Result<()>;

    /// Completes `rows`, each of `width` elements, of which this rank has filled the columns `own`.
    /// The ranks' columns follow one another in rank order. Where no node reads the result, as with
    /// logits, it may be completed on rank 0 alone.
    fn all_gather(&self, rows: &mut [f32], width: usize, own: Range<usize>) -> Result<()>;
}
