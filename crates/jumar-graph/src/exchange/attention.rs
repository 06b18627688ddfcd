//! The two ends of attention over an [interleaved](crate::Interleave) cache.

use std::iter::repeat_n;

use super::{Buffers, Exchange, parts};
use crate::{Axis, Deal, Redistribution, Result};

impl Exchange<'_> {
    /// Gives each row of `out` the queries of every rank side by side. Those of `q` are `width` wide.
    pub fn gather_queries(&self, q: &[f32], width: usize, out: &mut [f32]) -> Result<()> {
        let (axis, ranks) = (Axis::Sequence, self.share.mesh.sequence);
        let from = Deal::Columns((0..ranks).map(|it| it * width..(it + 1) * width).collect());
        let to = Deal::Columns(vec![0..ranks * width; ranks]);
        self.redistribute(&Redistribution { axis, width: ranks * width, from, to }, q, out)
    }

    /// Fills `out` with the results of this rank's so many `heads`, given the `partial` results of all
    /// those queries over its own keys. Each has a `weight`: the log to base two of the sum of its
    /// softmax, or minus infinity if it saw no key. They are added in rank order.
    pub fn merge(
        &self,
        heads: usize,
        [partial, weights]: [&[f32]; 2],
        out: &mut [f32],
    ) -> Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let (ranks, size) = (self.share.mesh.sequence, partial.len() / weights.len());
        let Buffers { outgoing, incoming, .. } = &mut *self.buffers.borrow_mut();
        outgoing.clear();
        for rank in 0..ranks {
            let theirs = (0..weights.len()).filter(|query| query / heads % ranks == rank);
            for query in theirs {
                outgoing.push(weights[query]);
                outgoing.extend(&partial[query * size..][..size]);
            }
        }
        let len = outgoing.len() / ranks;
        let (sent, mut received) =
            (Vec::from_iter(outgoing.chunks(len)), parts(incoming, repeat_n(len, ranks)));
        self.peers.along(Axis::Sequence).all_to_all(&sent, &mut received)?;

        for (query, out) in out.chunks_mut(size).enumerate() {
            let terms = received.iter().map(|all| &all[query * (1 + size)..][..1 + size]);
            let terms = terms.filter(|term| term[0] != f32::NEG_INFINITY);
            let top = terms.clone().fold(f32::NEG_INFINITY, |top, term| top.max(term[0]));
            let mut total = 0.0;
            out.fill(0.0);
            for term in terms {
                let share = (term[0] - top).exp2();
                out.iter_mut().zip(&term[1..]).for_each(|(sum, x)| *sum += share * x);
                total += share;
            }
            out.iter_mut().for_each(|sum| *sum /= total);
        }
        Ok(())
    }
}
