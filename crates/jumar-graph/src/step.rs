//! One run of a graph, and the checks that make it safe for any backend.

use std::ops::Range;

use crate::{
    AdapterRows, BlockTables, Cache, CachePool, Collective, Error, Exchange, Graph, Kind, Op,
    Result, SamplingRow, Value,
};

/// The rows of an input.
#[derive(Clone, Copy, Debug)]
pub enum Data<'a> {
    /// For an input of [`Kind::Float`].
    Floats(&'a [f32]),
    /// For an input of [`Kind::Index`].
    Indices(&'a [u32]),
}

/// Consecutive rows of a step that continue one sequence.
#[derive(Clone, Debug)]
pub struct SequenceRows<'a> {
    /// Where those rows stand in the sequence. All earlier positions are in the cache.
    pub positions: Range<usize>,
    /// Where in the cache.
    pub tables: &'a BlockTables,
}

/// One run of one stage of a graph.
#[derive(Clone, Copy, Debug, Default)]
pub struct Step<'a> {
    /// Which of the compiled graphs.
    pub graph: usize,
    /// Which of its stages.
    pub stage: usize,
    /// The part of each dimension to compute. It starts at 0 unless the dimension is sliced.
    pub spans: &'a [Range<usize>],
    /// The spanned rows of each [input of that stage](Graph::inputs_of).
    pub inputs: &'a [Data<'a>],
    /// How the rows divide among sequences, for the ops that use the cache.
    pub sequences: &'a [SequenceRows<'a>],
    /// The rows that take an adapter, in order within each dimension.
    pub adapters: &'a [AdapterRows],
    /// How each row is sampled, if the stage samples. Of several ranks, only the first is told.
    pub sampling: &'a [SamplingRow<'a>],
    /// Fail at the first node whose result is not finite. This is slow; it is for finding the
    /// cause after a step has gone wrong.
    pub audit: bool,
    /// The other ranks, if the graph is a share.
    pub peers: Option<&'a dyn Collective>,
    /// How rows reach those ranks, if the graph has been [spread](Graph::spread).
    pub exchange: Option<&'a Exchange<'a>>,
}

impl<'a> Step<'a> {
    /// The other ranks, for the collective op at `place`.
    pub fn peers(&self, place: &str) -> Result<&'a dyn Collective> {
        self.peers.ok_or_else(|| Error::at(place, "it needs other ranks, and the step has none"))
    }

    /// The exchange, for the op at `place`.
    pub fn exchange(&self, place: &str) -> Result<&'a Exchange<'a>> {
        self.exchange.ok_or_else(|| Error::at(place, "it exchanges rows, and the step cannot"))
    }

    /// Checks every length and index in the step, so that no kernel meets one out of range.
    pub fn check(&self, graph: &Graph, cache: Cache) -> Result<()> {
        let fits = |(span, extent): (&Range<usize>, &crate::Extent)| {
            span.start <= span.end && span.end <= extent.most && span.len() <= extent.slice
        };
        if self.stage >= graph.stages()
            || self.spans.len() != graph.extents.len()
            || !self.spans.iter().zip(&graph.extents).all(fits)
        {
            let problem = format!("stage {} over {:?} is out of range", self.stage, self.spans);
            return Err(Error::at("step", problem));
        }
        self.check_inputs(graph)?;
        // An index that this step does not supply was checked in the stage that did.
        self.check_indices(graph)?;
        self.check_sampling(graph)?;
        self.check_adapters(graph)?;
        self.check_sequences(graph, cache)
    }

    fn check_inputs(&self, graph: &Graph) -> Result<()> {
        let mut supplied = self.inputs.iter();
        for (_, node) in graph.inputs_of(self.stage) {
            let wanted = node.shape.rows.within(self.spans).len() * node.shape.width;
            let found = match (supplied.next(), node.shape.kind) {
                (Some(Data::Floats(data)), Kind::Float) => data.len(),
                (Some(Data::Indices(data)), Kind::Index) => data.len(),
                _ => return Err(Error::at(&node.name, "an input is missing")),
            };
            if found != wanted {
                let problem = format!("an input has {found} elements, not {wanted}");
                return Err(Error::at(&node.name, problem));
            }
        }
        Ok(())
    }

    fn check_indices(&self, graph: &Graph) -> Result<()> {
        let supplied: Vec<_> =
            graph.inputs_of(self.stage).map(|(value, _)| value).zip(self.inputs).collect();
        let indices = |wanted: Value| match supplied.iter().find(|(value, _)| *value == wanted) {
            Some((_, Data::Indices(data))) => *data,
            _ => &[],
        };
        let spanned = |value| graph.node(value).shape.rows.within(self.spans).len();
        for (_, node) in graph.nodes() {
            let (value, bound) = match &node.op {
                Op::Embed { ids, table, .. } => (*ids, table.stored_rows),
                Op::Gather { x, rows } | Op::Scatter { x, rows, .. } => (*rows, spanned(*x)),
                Op::SegmentAttention { segments, .. } => {
                    if indices(*segments).chunks(2).any(|segment| segment[0] >= segment[1]) {
                        return Err(Error::at(&node.name, "a segment is empty"));
                    }
                    let rows = node.shape.rows;
                    (*segments, graph.extents[rows.dim.0].most * rows.times + 1)
                }
                _ => continue,
            };
            if let Some(index) = indices(value).iter().find(|&&index| index as usize >= bound) {
                return Err(Error::at(&node.name, format!("index {index} is not below {bound}")));
            }
        }
        Ok(())
    }

    fn check_sampling(&self, graph: &Graph) -> Result<()> {
        let logits = graph.sampled_logits().map(|logits| graph.node(logits));
        let Some(node) = logits.filter(|_| self.stage + 1 == graph.stages()) else { return Ok(()) };
        let is_follower = self.peers.is_some() && self.sampling.is_empty();
        if !is_follower && self.sampling.len() != node.shape.rows.within(self.spans).len() {
            return Err(Error::at(&node.name, "the step does not say how to sample every row"));
        }
        if !self.sampling.iter().all(|row| row.fits(node.shape.width)) {
            return Err(Error::at(&node.name, "a row to be sampled does not fit the vocabulary"));
        }
        Ok(())
    }

    fn check_sequences(&self, graph: &Graph, cache: Cache) -> Result<()> {
        let rows: usize = self.sequences.iter().map(|sequence| sequence.positions.len()).sum();
        for pool in CachePool::ALL {
            let mut nodes = graph.nodes.iter().filter(|node| node.stage == self.stage);
            let Some(node) = nodes.find(|node| node.op.pool() == Some(pool)) else { continue };
            let problem = if rows != node.shape.rows.within(self.spans).len() {
                "the sequences do not add up to the step's rows"
            } else if !self.sequences.iter().all(|sequence| sequence.lies_in(pool, cache)) {
                "a sequence lies outside the cache"
            } else if pool == CachePool::State && self.has_clashing_slots() {
                "a state slot is written twice, or read and written, in one step"
            } else {
                continue;
            };
            return Err(Error::at(&node.name, problem));
        }
        Ok(())
    }

    fn has_clashing_slots(&self) -> bool {
        let tables = self.sequences.iter().map(|sequence| sequence.tables);
        let state_writes = tables.clone().flat_map(|tables| &tables.state_writes);
        let mut written: Vec<_> = state_writes.map(|save| save.slot).collect();
        written.sort_unstable();
        written.windows(2).any(|pair| pair[0] == pair[1])
            || tables
                .filter_map(|tables| tables.state)
                .any(|read| written.binary_search(&read).is_ok())
    }
}

impl SequenceRows<'_> {
    /// Whether `pool` has all that it reads and writes there.
    fn lies_in(&self, pool: CachePool, cache: Cache) -> bool {
        let Self { positions, tables } = self;
        let (blocks, state_writes) = (tables.blocks(pool), &tables.state_writes);
        let is_covered = if pool == CachePool::State {
            let is_inside = |tokens| positions.start < tokens && tokens <= positions.end;
            tables.state.is_some() == (positions.start > 0)
                && state_writes.is_sorted_by(|a, b| a.tokens < b.tokens)
                && state_writes
                    .iter()
                    .all(|it| is_inside(it.tokens) && it.slot.index() < cache.blocks.state)
        } else {
            positions.end <= blocks.len() * cache.block_size
        };
        is_covered && blocks.iter().all(|block| block.index() < cache.blocks[pool])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BlockId, Builder, Heads, Qkv, SamplingParams, StateWrite, TokenId};

    #[test]
    fn nothing_out_of_range_reaches_a_kernel() -> Result<()> {
        let builder = Builder::default();
        let ids = builder.at("ids").indices(builder.dim(4), 1)?;
        let x = builder.at("embed").embed(ids, 10, 8)?;
        let heads = Heads { query: 1, kv: 1, size: 8 };
        let y = builder.at("attention").paged_attention(Qkv { q: x, k: x, v: x }, heads)?;
        let graph = builder.finish(&[y]);

        let verdict = |rows: usize, ids: &[u32], positions: Range<usize>, blocks: &[u32]| {
            let step = Step {
                spans: std::slice::from_ref(&(0..rows)),
                inputs: &[Data::Indices(ids)],
                sequences: &[SequenceRows { positions, tables: &BlockTables::of(blocks.to_vec()) }],
                ..Step::default()
            }
            .check(&graph, Cache::of(2, 16));
            step.map_err(|error| error.place)
        };
        assert_eq!(verdict(2, &[0, 9], 15..17, &[1, 0]), Ok(()));
        assert_eq!(verdict(5, &[0; 5], 0..5, &[0]), Err("step".into()));
        assert_eq!(verdict(2, &[0], 0..2, &[0]), Err("ids".into()));
        assert_eq!(verdict(2, &[0, 10], 0..2, &[0]), Err("embed".into()));
        assert_eq!(verdict(2, &[0, 9], 0..3, &[0]), Err("attention".into()));
        assert_eq!(verdict(2, &[0, 9], 15..17, &[1]), Err("attention".into()));
        assert_eq!(verdict(2, &[0, 9], 0..2, &[2]), Err("attention".into()));
        Ok(())
    }

    #[test]
    fn no_slot_is_both_read_and_written() -> Result<()> {
        let builder = Builder::default();
        let g = builder.at("conv");
        let y = g.convolution(g.floats(builder.dim(4), 1)?, 2, 0, 1)?;
        let graph = builder.finish(&[y]);

        let passes = |start: usize, state: Option<u32>, state_writes: &[(usize, u32)]| {
            let save = |&(tokens, slot)| StateWrite { tokens, slot: BlockId(slot) };
            let (state, state_writes) =
                (state.map(BlockId), state_writes.iter().map(save).collect());
            let tables = &BlockTables { state, state_writes, ..BlockTables::default() };
            let step = Step {
                spans: std::slice::from_ref(&(0..3)),
                inputs: &[Data::Floats(&[0.0; 3])],
                sequences: &[SequenceRows { positions: start..start + 3, tables }],
                ..Step::default()
            };
            step.check(&graph, Cache::of(3, 16)).is_ok()
        };
        assert!(passes(0, None, &[]) && passes(5, Some(0), &[(6, 2), (8, 1)]));
        assert!(!passes(5, None, &[]) && !passes(0, Some(0), &[]) && !passes(5, Some(3), &[]));
        for state_writes in
            [&[(8, 0)][..], &[(8, 3)], &[(5, 1)], &[(9, 1)], &[(6, 1), (7, 1)], &[(7, 1), (6, 2)]]
        {
            assert!(!passes(5, Some(0), state_writes), "{state_writes:?}");
        }
        Ok(())
    }

    #[test]
    fn nothing_out_of_range_reaches_the_sampler() -> Result<()> {
        let builder = Builder::default();
        let g = builder.at("head");
        let logits = g.select(g.floats(builder.dim(4), 40)?, builder.dim(2))?;
        let tokens = g.sample(logits)?;
        let graph = builder.finish(&[tokens]);

        let passes = |selected: u32, sampling: &[SamplingRow]| {
            let (spans, inputs) = (&[0..3, 0..1], &[Data::Indices(&[selected])]);
            let step = Step { stage: 1, spans, inputs, sampling, ..Step::default() };
            step.check(&graph, Cache::default()).is_ok()
        };
        let params = SamplingParams { presence_penalty: 1.0, ..SamplingParams::default() };
        let biased = SamplingParams { logit_bias: vec![(40, 1.0)], ..params.clone() };
        let (row, outside) = (SamplingRow::new(&params, 0), &[TokenId(40)]);
        assert!(passes(2, &[SamplingRow { answer: &[TokenId(39)], mask: Some(&[1, 1]), ..row }]));
        assert!(!passes(3, &[row]) && !passes(0, &[]) && !passes(0, &[row, row]));
        for bad in [
            SamplingRow { params: &biased, ..row },
            SamplingRow { prompt: outside, ..row },
            SamplingRow { answer: outside, ..row },
            SamplingRow { banned: outside, ..row },
            SamplingRow { forced: Some(outside[0]), ..row },
            SamplingRow { mask: Some(&[1]), ..row },
            SamplingRow { logprobs: Some(21), ..row },
        ] {
            assert!(!passes(0, &[bad]), "{bad:?}");
        }
        Ok(())
    }
}
