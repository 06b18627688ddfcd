//! Runs one instruction: finds its operands and calls its kernel.

use bytemuck::{cast_slice, cast_slice_mut};
use jumar_graph::{Attention, Collective, Data, Result, Scatter, SequenceRows, Step};

use super::cache::Pools;
use crate::kernels::attention::{self, Operands, Run, latent};
use crate::kernels::experts;
use crate::kernels::kv::{self, NewRows, Tile};
use crate::kernels::recurrent::{self, Delta};
use crate::kernels::rows::{self, HeadRows};
use crate::kernels::segments::Segments;
use crate::kernels::{indexer, sample};
use crate::lower::{Instruction, Routine, Slot, Turned};
use crate::memory::Lender;
use crate::simd::{Simd, math};
use crate::thread_pool::ThreadPool;
use crate::weights::Weights;

pub struct Execution<'a, S> {
    pub s: S,
    pub step: &'a Step<'a>,
    pub routine: &'a Routine,
    pub weights: &'a Weights,
    pub lender: Lender<'a>,
}

/// The rows of an operand.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub all: &'a [f32],
    width: usize,
}

impl<'a> Operand<'a> {
    #[inline(always)]
    fn row(self, row: usize) -> &'a [f32] {
        &self.all[row * self.width..][..self.width]
    }

    #[inline(always)]
    pub fn index(self, row: usize, column: usize) -> usize {
        self.row(row)[column].to_bits() as usize
    }
}

/// Runs a block for each row of an instruction's result, with the vector instructions enabled.
macro_rules! each_row {
    ($this:ident, $pool:ident, |$row:ident, $out:ident, $scratch:pat_param| $body:expr) => {
        rows::each(
            $this.s,
            $pool,
            ($this.write($out), $out.width),
            #[inline(always)]
            |$row, $out, $scratch| $body,
        )
    };
}

impl<'a, S: Simd> Execution<'a, S> {
    pub fn run(
        &self,
        what: &Instruction,
        pool: &mut ThreadPool,
        cache: &mut Pools,
        shared: &mut [f32],
    ) -> Result<()> {
        let s = self.s;
        match *what {
            Instruction::AuditOnly(ref fused) => self.run(fused, pool, cache, shared)?,
            Instruction::Input { number, out } => {
                self.write(out).copy_from_slice(match self.step.inputs[number] {
                    Data::Floats(floats) => floats,
                    Data::Indices(indices) => cast_slice(indices),
                });
            }
            Instruction::Embed { ids, mix, table, first, out } => {
                let (ids, mix) = (self.read(ids), mix.map(|mix| self.read(mix)));
                let table = self.weights.matrix(table);
                each_row!(self, pool, |row, out, scratch| {
                    out.fill(0.0);
                    for column in 0..ids.width {
                        let share = mix.map_or(1.0, |mix| mix.row(row)[column]);
                        let entry = ids.index(row, column).wrapping_sub(first);
                        if entry < table.layout.outputs {
                            rows::add_share(share, table.row(s, entry, scratch), out);
                        }
                    }
                });
            }
            Instruction::Norm { x, norm, out } => {
                let (x, (norm, weights)) = (self.read(x), &self.weights.norms[norm]);
                each_row!(self, pool, |row, out, _| rows::norm(s, norm, weights, x.row(row), out));
            }
            Instruction::SplitNorm { x, norm, first, is_copy, squares, out } => {
                let (x, norm, squares) =
                    (self.read(x), &self.weights.norms[norm], self.write(squares));
                rows::each(
                    s,
                    pool,
                    (squares, 1),
                    #[inline(always)]
                    |row, sum, _| {
                        sum[0] = if is_copy { 0.0 } else { math::sum_of_squares(s, x.row(row)) }
                    },
                );
                self.peers()?.all_reduce(squares)?;
                each_row!(self, pool, |row, out, _| {
                    rows::split_norm(norm, first, squares[row], x.row(row), out);
                });
            }
            Instruction::Gate { gate, x, activation, out } => {
                let (gate, x) = (self.read(gate), self.read(x));
                each_row!(self, pool, |row, out, _| {
                    let factor = math::activate(s, activation, s.splat(gate.all[row]));
                    math::zip!(s, [x.row(row)], out, |[x]| s.mul(x, factor));
                });
            }
            Instruction::Add { a, b, out } => {
                let (a, b) = (self.read(a), self.read(b));
                each_row!(self, pool, |row, out, _| math::add_rows(s, a.row(row), b.row(row), out));
            }
            Instruction::Scale { x, factor, out } => {
                let x = self.read(x);
                each_row!(self, pool, |row, out, _| {
                    math::zip!(s, [x.row(row)], out, |[x]| s.mul(x, s.splat(factor)));
                });
            }
            Instruction::Slice { x, run, ref taken, out } => {
                let x = self.read(x);
                each_row!(self, pool, |row, out, _| {
                    for (x, out) in x.row(row).chunks(run).zip(out.chunks_mut(taken.len())) {
                        out.copy_from_slice(&x[taken.clone()]);
                    }
                });
            }
            Instruction::Activate { x, activation, out } => {
                let x = self.read(x);
                each_row!(self, pool, |row, out, _| {
                    math::activate_row(s, activation, x.row(row), out);
                });
            }
            Instruction::Glu { gate, up, activation, out } => {
                let (gate, up) = (self.read(gate), self.read(up));
                each_row!(self, pool, |row, out, _| {
                    math::gate_row(s, activation, gate.row(row), up.row(row), out);
                });
            }
            Instruction::Rope { x, angles, head, out } => {
                let (x, angles) = (self.read(x), self.read(angles));
                each_row!(self, pool, |row, out, _| {
                    rows::rope(s, x.row(row), angles.row(row), head, out);
                });
            }
            Instruction::MatMul(ref products) => self.multiply(pool, products),
            Instruction::PagedAttention { q, k, v, attention, layer, out } => {
                let ((layer, cache), sequences) = (cache.kv_layer(layer), self.step.sequences);
                let (k, v) = (self.heads(k), self.read(v).all);
                kv::write(s, pool, NewRows { k, v, sequences }, layer, cache);
                let operands = Operands {
                    q: self.heads(q),
                    scale: attention.scale,
                    layer,
                    cache,
                    weights: None,
                };
                let runs = causal_runs(sequences, attention);
                attention::attend(s, pool, operands, &runs, self.write(out), shared);
            }
            Instruction::HeadLinear { x, ref linear, staged, products, out } => {
                let (weights, written) =
                    (self.weights, [staged, products, out].map(|it| self.write(it)));
                linear.run(s, pool, &|number| weights.matrix(number), self.read(x).all, written);
            }
            Instruction::LatentAttention { q, new, chosen, attention, layer, out } => {
                let (layout, sequences) = (cache.latent(attention, layer), self.step.sequences);
                let (entries, cache) = cache.entries(layer);
                layout.write(s, new.map(|slot| self.read(slot).all), sequences, (entries, cache));
                let q = q.map(|slot| self.read(slot).all);
                let chosen = chosen.map(|slot| (cast_slice(self.read(slot).all), slot.width));
                let operands =
                    latent::Operands { layout, q, chosen, entries, cache, weights: None };
                latent::attend(s, pool, &operands, sequences, self.write(out), shared);
            }
            Instruction::Indexer { q, k, weights, indexer, layer, out } => {
                let ((entries, cache), sequences) = (cache.entries(layer), self.step.sequences);
                indexer::write(s, (self.read(k).all, k.width), sequences, (entries, cache));
                let (q, weights) = (self.read(q).all, self.read(weights).all);
                let operands = indexer::Operands { indexer, q, weights, entries, cache };
                indexer::choose(s, pool, &operands, sequences, self.write(out), shared);
            }
            Instruction::Convolution { x, kernel, layer, out } => {
                let states = cache.states(layer, self.step.sequences);
                let operands = (self.read(x).all, &self.weights.parameters[kernel][..]);
                recurrent::convolve(s, pool, &states, operands, (self.write(out), out.width));
            }
            Instruction::GatedDelta { inputs, heads, a_log, dt_bias, layer, prepared, out } => {
                let [a_log, dt_bias] = [a_log, dt_bias].map(|it| &self.weights.parameters[it][..]);
                let states = cache.states(layer, self.step.sequences);
                let inputs = inputs.map(|slot| self.read(slot).all);
                let written = [prepared, out].map(|slot| self.write(slot));
                Delta { heads, a_log, dt_bias }.run(s, pool, &states, inputs, written);
            }
            Instruction::StoreTiles { k, v, segments, tile, out } => {
                let segments = self.segments(segments, tile, out);
                let tiles = cast_slice_mut(self.lender.write(self.routine.arena.whole(out)));
                let (k, v, sequences) =
                    (self.heads(k.into()), self.read(v).all, &segments.sequences());
                kv::write(s, pool, NewRows { k, v, sequences }, segments.layer, tiles);
            }
            Instruction::SegmentAttention { q, tiles, segments, tile, out } => {
                let segments = self.segments(segments, tile, tiles);
                let cache = cast_slice(self.lender.read(self.routine.arena.whole(tiles)));
                let (scale, layer) = (Attention::from(tile.heads).scale, segments.layer);
                let operands =
                    Operands { q: self.heads(q.into()), scale, layer, cache, weights: None };
                attention::attend(s, pool, operands, &segments.runs(), self.write(out), shared);
            }
            Instruction::Gather { x, rows, out } => {
                let (x, rows) = (self.read(x), self.read(rows));
                each_row!(self, pool, |row, out, _| out.copy_from_slice(x.row(rows.index(row, 0))));
            }
            Instruction::Scatter { x, rows, source, mode, out } => {
                let (rows, source, out) = (self.read(rows), self.read(source), self.write(out));
                out.copy_from_slice(self.read(x).all);
                for row in 0..rows.all.len() {
                    let target = &mut out[rows.index(row, 0) * x.width..][..x.width];
                    match mode {
                        Scatter::Replace => target.copy_from_slice(source.row(row)),
                        Scatter::Add => rows::add_share(1.0, source.row(row), target),
                    }
                }
            }
            Instruction::Experts { x, logits, ref mixture, work, out } => {
                let (work, out) = (work.map(|slot| self.write(slot)), self.write(out));
                self.with_experts([x, logits], mixture, |it| mixture.run(s, pool, it, work, out));
            }
            Instruction::Exchange(ref what) => self.exchange(what, pool, cache, shared)?,
            Instruction::Sample { logits, out } => {
                let logits = (self.read(logits).all, logits.width);
                sample::sample(s, pool, logits, self.step.sampling, self.write(out));
            }
            Instruction::AllReduce { x, out } => {
                self.peers()?.all_reduce_into(
                    self.read(x).all,
                    self.write(out),
                    &mut |all, task| {
                        let len = rows::per_item(all.len(), 1, pool.threads());
                        pool.chunks(all, len, |item, run, _| task(item * len, run));
                    },
                )?;
            }
            Instruction::AllGather { x, first, out } => {
                let (own, width, out) = (first..first + x.width, out.width, self.write(out));
                for (row, x) in out.chunks_mut(width).zip(self.read(x).all.chunks(x.width)) {
                    row[own.clone()].copy_from_slice(x);
                }
                self.peers()?.all_gather(out, width, own)?;
            }
        }
        Ok(())
    }

    pub fn with_experts<T>(
        &self,
        [x, logits]: [Slot; 2],
        mixture: &experts::Mixture,
        run: impl FnOnce(experts::Operands) -> T,
    ) -> T {
        let weights = self.weights;
        run(experts::Operands {
            x: self.read(x).all,
            logits: (self.read(logits).all, logits.width),
            bias: mixture.router.sigmoid.map_or(&[], |it| &weights.parameters[it.bias]),
            matrix: &|number| weights.matrix(number),
        })
    }

    fn segments(&self, bounds: Slot, tile: Tile, tiles: Slot) -> Segments {
        let (Routine { graph, arena, .. }, first) =
            (self.routine, bounds.rows.within(self.step.spans).start);
        Segments::new(
            graph,
            cast_slice(self.read(bounds).all),
            first,
            tile,
            4 * arena.whole(tiles).len(),
        )
    }

    fn peers(&self) -> Result<&'a dyn Collective> {
        self.step.peers("collective")
    }

    fn heads(&self, Turned { x, norm, angles }: Turned) -> HeadRows<'a> {
        HeadRows {
            x: self.read(x).all,
            norm: norm.map(|norm| &self.weights.norms[norm]),
            angles: angles.map(|angles| (self.read(angles).all, angles.width)),
        }
    }

    pub fn read(&self, slot: Slot) -> Operand<'a> {
        let all = self.lender.read(self.routine.arena.spanned(slot, self.step.spans));
        Operand { all, width: slot.width }
    }

    pub fn write(&self, slot: Slot) -> &'a mut [f32] {
        self.lender.write(self.routine.arena.spanned(slot, self.step.spans))
    }
}

fn causal_runs<'a>(sequences: &[SequenceRows<'a>], attention: Attention) -> Vec<Run<'a>> {
    let mut rows = 0..0;
    let run = |SequenceRows { positions, tables }: &SequenceRows<'a>| {
        rows = rows.end..rows.end + positions.len();
        Run {
            rows: rows.clone(),
            keys: attention.seen(positions.start),
            causal: true,
            window: attention.window.unwrap_or(usize::MAX),
            blocks: tables.blocks(attention.pool()),
        }
    };
    sequences.iter().map(run).collect()
}
