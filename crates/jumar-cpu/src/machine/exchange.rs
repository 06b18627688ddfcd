//! Runs the instructions that exchange rows or heads with other ranks.

use jumar_graph::{Exchange, Interleave, Result, SequenceRows};

use super::cache::Pools;
use super::execute::Execution;
use crate::kernels::attention::{self, Run, latent};
use crate::kernels::kv::{self, NewRows};
use crate::kernels::rows::HeadRows;
use crate::lower::{Attending, Exchanging, Interleaved, Slot};
use crate::memory::Disjoint;
use crate::simd::Simd;
use crate::thread_pool::ThreadPool;

impl<'a, S: Simd> Execution<'a, S> {
    pub fn exchange(
        &self,
        what: &Exchanging,
        pool: &mut ThreadPool,
        cache: &mut Pools,
        shared: &mut [f32],
    ) -> Result<()> {
        let exchange = self.step.exchange("exchange")?;
        match *what {
            Exchanging::Redistribute { x, ref how, out } => {
                exchange.redistribute(how, self.read(x).all, self.write(out))
            }
            Exchanging::Experts { x, logits, layer, ref mixture, work, out } => {
                let (work, out) = (work.map(|slot| self.write(slot)), self.write(out));
                self.with_experts([x, logits], mixture, |operands| {
                    mixture.run_exchanged((self.s, pool), (exchange, layer), operands, work, out)
                })
            }
            Exchanging::Attention(ref what) => {
                self.interleaved(exchange, what, pool, cache, shared)
            }
        }
    }

    fn interleaved(
        &self,
        exchange: &Exchange,
        what: &Interleaved,
        pool: &mut ThreadPool,
        cache: &mut Pools,
        shared: &mut [f32],
    ) -> Result<()> {
        let (s, &Interleaved { interleave, layer, heads, .. }) = (self.s, what);
        let gather = |&[q, room]: &[Slot; 2]| {
            let all = self.write(room);
            exchange.gather_queries(self.read(q).all, q.width, all).map(|()| &*all)
        };
        let q = what.queries.iter().map(gather).collect::<Result<Vec<_>>>()?;
        let new = what.entries.map(|[part, room]| self.held_rows(interleave, part, room));
        let own = &Vec::from_iter(self.step.sequences.iter().map(|it| interleave.own(it)));
        // A row that has no key here is given the first place of its block, and then no weight.
        let rows =
            self.step.sequences.iter().flat_map(|it| it.positions.clone().map(move |at| (at, it)));
        let seen = rows.map(|(position, it)| (interleave.before(position + 1), it.tables));

        let [partial, weights] = what.partial.map(|slot| self.write(slot));
        let written = Some(&Disjoint::new(&mut *weights));
        match what.form {
            Attending::Paged { scale } => {
                let plain = |x| HeadRows { x, norm: None, angles: None };
                let (mut layer, cache) = cache.kv_layer(layer);
                kv::write(
                    s,
                    pool,
                    NewRows { k: plain(new[0]), v: new[1], sequences: own },
                    layer,
                    cache,
                );
                layer.tile.heads.query *= interleave.ranks;
                let operands =
                    attention::Operands { q: plain(q[0]), scale, layer, cache, weights: written };
                let runs = runs(interleave, self.step.sequences);
                attention::attend(s, pool, operands, &runs, partial, shared);
            }
            Attending::Latent(mut attention) => {
                attention.heads *= interleave.ranks;
                let (layout, (entries, cache)) = (cache.latent(attention), cache.entries(layer));
                layout.write(s, new, own, (entries, cache));
                let decode = |(keys, tables): (usize, _)| SequenceRows {
                    positions: keys.max(1) - 1..keys.max(1),
                    tables,
                };
                let (q, decodes) = ([q[0], q[1]], Vec::from_iter(seen.clone().map(decode)));
                let operands =
                    latent::Operands { layout, q, chosen: None, entries, cache, weights: written };
                latent::attend(s, pool, &operands, &decodes, partial, shared);
            }
        }
        let rows = weights.chunks_mut(interleave.ranks * heads).zip(seen);
        rows.filter(|(_, (keys, _))| *keys == 0).for_each(|(row, _)| row.fill(f32::NEG_INFINITY));
        exchange.merge(heads, [partial, weights], self.write(what.out))
    }

    /// Copies the rows of `x` whose positions this rank holds to `room`.
    fn held_rows(&self, interleave: Interleave, x: Slot, room: Slot) -> &'a [f32] {
        let (room, positions) = (self.write(room), self.step.sequences.iter());
        let positions = positions.flat_map(|sequence| sequence.positions.clone());
        let rows = self.read(x).all.chunks(x.width).zip(positions);
        let held = rows.filter(|&(_, position)| interleave.holds(position));
        let copies =
            room.chunks_mut(x.width).zip(held).map(|(to, (row, _))| to.copy_from_slice(row));
        let count = copies.count();
        &room[..count * x.width]
    }
}

/// Rows see one key more each while they are at this rank's positions, and else all the same keys.
fn runs<'a>(interleave: Interleave, sequences: &[SequenceRows<'a>]) -> Vec<Run<'a>> {
    let mut runs: Vec<Run> = Vec::new();
    for SequenceRows { positions, tables } in sequences {
        for position in positions.clone() {
            let (causal, row) =
                (interleave.holds(position), runs.last().map_or(0, |it| it.rows.end));
            match runs.last_mut() {
                Some(run) if position > positions.start && run.causal == causal => {
                    run.rows.end += 1
                }
                _ => runs.push(Run {
                    rows: row..row + 1,
                    keys: 0..interleave.before(position + 1).max(1),
                    causal,
                    window: usize::MAX,
                    blocks: &tables.full,
                }),
            }
        }
    }
    runs
}
