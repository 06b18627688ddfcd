//! Runs the instructions that exchange rows or heads with other ranks.

use bytemuck::{cast_slice, cast_slice_mut};
use jumar_graph::{Exchange, Indexer, Interleave, Result, SequenceRows};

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
        let lists = what.chosen.map(|[lists, room]| self.held_choices(interleave, lists, room));
        // A row that has no key here gets some result, and then no weight.
        let rows = Vec::from_iter(
            self.step
                .sequences
                .iter()
                .flat_map(|it| it.positions.clone().map(move |at| (at, it.tables))),
        );
        let keys = |row: usize| {
            lists.as_ref().map_or(interleave.before(rows[row].0 + 1), |lists| lists[row].len())
        };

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
                let (layout, (entries, cache)) =
                    (cache.latent(attention, layer), cache.entries(layer));
                layout.write(s, new, own, (entries, cache));
                let q = [q[0], q[1]];
                let operands =
                    latent::Operands { layout, q, chosen: None, entries, cache, weights: written };
                let tables = rows.iter().map(|&(_, tables)| tables);
                if let Some(lists) = &lists {
                    let rows = lists.iter().copied().zip(tables.map(|it| &it.full[..]));
                    latent::attend_listed(s, pool, &operands, rows, partial, shared);
                } else {
                    let decode = |(row, tables)| {
                        let end = keys(row).max(1);
                        SequenceRows { positions: end - 1..end, tables }
                    };
                    let decodes = Vec::from_iter(tables.enumerate().map(decode));
                    latent::attend(s, pool, &operands, &decodes, partial, shared);
                }
            }
        }
        let rows = weights.chunks_mut(interleave.ranks * heads).enumerate();
        rows.filter(|&(row, _)| keys(row) == 0).for_each(|(_, it)| it.fill(f32::NEG_INFINITY));
        exchange.merge(heads, [partial, weights], self.write(what.out))
    }

    /// For each of an indexer's `lists`, where this rank keeps the positions that it holds of those.
    fn held_choices(&self, interleave: Interleave, lists: Slot, room: Slot) -> Vec<&'a [u32]> {
        let rooms = cast_slice_mut::<f32, u32>(self.write(room)).chunks_mut(room.width);
        let held = |(list, room): (&[u32], &'a mut [u32])| {
            let listed = list.iter().take_while(|&&it| it != Indexer::NONE).map(|&it| it as usize);
            let places = listed.filter(|&it| interleave.holds(it)).map(|it| interleave.before(it));
            let count = room.iter_mut().zip(places).map(|(to, place)| *to = place as u32).count();
            &room[..count]
        };
        cast_slice(self.read(lists).all).chunks(lists.width).zip(rooms).map(held).collect()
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
