//! What all kinds of attention share: how threads divide the pieces, and how pieces are merged.

#![expect(unsafe_code, reason = "threads merge different slots of the same scratch space")]

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::AcqRel;

use crate::memory::Disjoint;
use crate::simd::{LANES, Simd, enter, math};
use crate::thread_pool::ThreadPool;

/// Keys in a piece. Changing it changes the bits of every answer.
pub const PIECE: usize = 256;
/// Floats, for each thread, that hold the results of pieces shared among threads.
pub const SHARED_SCRATCH: usize = 1 << 16;
/// The fewest floats of each piece that are worth a thread of their own to merge.
const LEAST_MERGE: usize = 2048;

/// The largest score.
pub const TOP: usize = 0;
/// The sum of the softmax.
pub const TOTAL: usize = 1;
/// What one unit is worth, in the integers of a query or of its weights.
pub const STEP: usize = 2;

/// The log to base two of the sum of a softmax, from those `figures`.
#[inline(always)]
pub fn weight(figures: &[f32]) -> f32 {
    figures[TOP] + figures[TOTAL].log2()
}

/// Queries that take each piece from the cache together. No two have a result in the same place.
///
/// A query's *partial result*, over some keys, is its weighted sum of values in whole vectors, and
/// then one vector with the figures above.
pub trait Queries: Sync {
    /// Floats that hold the loaded queries, or their partial results.
    fn slot(&self) -> usize;

    /// Floats in one partial result.
    fn partial_len(&self) -> usize;

    /// The pieces that any of them sees. All see the first.
    fn pieces(&self) -> Range<usize>;

    /// Those that see any key of `piece`.
    fn seeing(&self, piece: usize) -> Range<usize>;

    /// Hints that this thread will soon read them, or write their results.
    fn prefetch<S: Simd>(&self, _: S, _out: &Disjoint<f32>) {}

    /// Copies the queries out, in the form that the keys multiply.
    fn load_queries<S: Simd>(&self, s: S, out: &mut [f32]);

    /// Computes the partial result over `piece` of each query that sees some of it.
    fn piece<S: Simd>(&self, s: S, piece: usize, q: &[f32], scratch: &mut [f32], out: &mut [f32]);

    /// Writes their results, given the partial results over all pieces.
    fn finish<S: Simd>(&self, s: S, merged: &[f32], out: &Disjoint<f32>);

    /// Folds the results of `piece` into those of the pieces before it. Both are those of some
    /// queries from number `first` on.
    fn merge<S: Simd>(
        &self,
        s: S,
        piece: usize,
        first: usize,
        partial: &[f32],
        merged: &mut [f32],
    ) {
        let (len, seeing) = (self.partial_len(), self.seeing(piece));
        let place = |query: usize| (query.saturating_sub(first) * len).min(merged.len());
        let (used, padded) = (place(seeing.start)..place(seeing.end), len - LANES);
        let (partial, merged) = (&partial[used.clone()], &mut merged[used]);

        enter!(s, {
            for (new, old) in partial.chunks_exact(len).zip(merged.chunks_exact_mut(len)) {
                let top = old[padded + TOP].max(new[padded + TOP]);
                let old_share = math::exp2(s, s.splat(old[padded + TOP] - top));
                let new_share = math::exp2(s, s.splat(new[padded + TOP] - top));
                // The sum of the weights is rescaled along with the values.
                for (new, old) in new.as_chunks().0.iter().zip(old.as_chunks_mut().0) {
                    let kept = s.mul(s.load(old), old_share);
                    *old = s.lanes(s.mul_add(s.load(new), new_share, kept));
                }
                old[padded + TOP] = top;
            }
        });
    }
}

/// Has all `bundles` write their results to `out`. `shared` is scratch space for all threads.
pub fn attend<S: Simd, Q: Queries>(
    s: S,
    pool: &mut ThreadPool,
    bundles: &[Q],
    out: &mut [f32],
    shared: &mut [f32],
) {
    let (slot, out) = (bundles.iter().map(Q::slot).max().unwrap_or(0), Disjoint::new(out));

    // One long decode has too few heads to keep the threads busy, so they share out its pieces.
    let scarce = pool.threads() > 1 && bundles.len() < 8 * pool.threads();
    let long = || bundles.iter().any(|bundle| bundle.pieces().len() > 1);
    if scarce && long() && pool.threads() * slot < shared.len() {
        return share_pieces(s, pool, bundles, slot, shared, &out);
    }
    pool.run(bundles.len(), &|item, scratch| {
        let (bundle, (partial, rest)) = (&bundles[item], scratch.split_at_mut(slot));
        let (merged, rest) = rest.split_at_mut(slot);
        let (queries, scores) = rest.split_at_mut(slot);
        bundle.load_queries(s, queries);
        if let Some(next) = bundles.get(item + 1) {
            next.prefetch(s, &out);
        }
        bundle.piece(s, bundle.pieces().start, queries, scores, merged);
        for piece in bundle.pieces().skip(1) {
            bundle.piece(s, piece, queries, scores, partial);
            bundle.merge(s, piece, 0, partial, merged);
        }
        bundle.finish(s, merged, &out);
    });
}

/// Gives each piece a `slot` of floats in `shared`, and any thread. Pieces go in waves that fit
/// there. Waves overlap by one piece, whose slot carries over all that its bundle has merged.
fn share_pieces<S: Simd, Q: Queries>(
    s: S,
    pool: &mut ThreadPool,
    bundles: &[Q],
    slot: usize,
    shared: &mut [f32],
    out: &Disjoint<f32>,
) {
    let tasks: Vec<_> = bundles.iter().flat_map(|b| b.pieces().map(move |at| (b, at))).collect();
    let room = shared.len() / slot;
    for start in (0..tasks.len() - 1).step_by(room - 1) {
        let (wave, carried) = (&tasks[start..tasks.len().min(start + room)], start.min(1));
        // Each bundle merges into the first of its slots.
        let begins = |&at: &usize| at == 0 || wave[at].1 == wave[at].0.pieces().start;
        let firsts: Vec<_> = (0..wave.len()).filter(begins).collect();
        let own = |at: usize| firsts[at]..firsts.get(at + 1).map_or(wave.len(), |&next| next);
        let slots = Disjoint::new(shared);
        // Latent attention has few bundles with large results, so threads divide their queries.
        let parts = (pool.threads() / firsts.len()).min(slot / LEAST_MERGE).max(1);
        let merge = |at: usize, part: usize| {
            let (bundle, piece) = wave[firsts[at]];
            let [first, end] = [part, part + 1].map(|part| bundle.seeing(piece).end * part / parts);
            let len = bundle.partial_len();
            // SAFETY: it is called once for each part, after all the bundle's pieces are done.
            let results =
                |task: usize| unsafe { slots.part(task * slot + first * len, (end - first) * len) };
            let merged = results(firsts[at]);
            for task in own(at).skip(1) {
                bundle.merge(s, wave[task].1, first, results(task), merged);
            }
        };
        let finish = |at: usize| {
            let (bundle, last) = wave[own(at).end - 1];
            if last + 1 == bundle.pieces().end {
                // SAFETY: it is called once all the bundle's queries have been merged.
                bundle.finish(s, unsafe { slots.shared_part(firsts[at] * slot, slot) }, out);
            }
        };

        let left = |at: usize| AtomicUsize::new(own(at).end - own(at).start.max(carried));
        let left: Vec<_> = (0..firsts.len()).map(left).collect();
        // A thread's scratch space begins with the number of the bundle whose queries it holds.
        pool.run_after(&|scratch| scratch[0] = -1.0, wave.len() - carried, &|item, scratch| {
            let (task, (held, scratch)) = (carried + item, scratch.split_at_mut(LANES));
            let at = firsts.partition_point(|&first| first <= task) - 1;
            let ((bundle, piece), (queries, scores)) = (wave[task], scratch.split_at_mut(slot));
            if std::mem::replace(&mut held[0], at as f32) != at as f32 {
                bundle.load_queries(s, queries);
            }
            // SAFETY: each task is one item.
            bundle.piece(s, piece, queries, scores, unsafe { slots.part(task * slot, slot) });
            // The thread that ends a bundle's last piece merges it, which saves a barrier.
            if parts == 1 && left[at].fetch_sub(1, AcqRel) == 1 {
                bundle.prefetch(s, out);
                merge(at, 0);
                finish(at);
            }
        });
        if parts > 1 {
            pool.run(firsts.len() * parts, &|item, _| merge(item / parts, item % parts));
            pool.run(firsts.len(), &|at, _| finish(at));
        }
        let open = firsts[firsts.len() - 1] * slot;
        shared.copy_within(open..open + slot, 0);
    }
}
