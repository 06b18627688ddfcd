//! One group's rows of a step.

use std::ops::Range;

use jumar_graph::{
    AdapterRows, Axis, BlockId, BlockTables, ByPool, Cache, CachePool, Data, Graph, Op, Result,
    SequenceRows, StateWrite, Step, Value,
};

pub struct OwnRows {
    /// For each dimension, the group that has each of its rows.
    pub owners: Vec<Vec<usize>>,
    /// Those of the whole step, and then the group's.
    spans: Vec<Range<usize>>,
    /// All else is as in the whole step, unless that is of the first stage.
    first_stage: Option<FirstStage>,
}

struct FirstStage {
    inputs: Vec<Input>,
    sequences: Vec<(Range<usize>, BlockTables)>,
    adapters: Vec<AdapterRows>,
}

enum Input {
    Floats(Vec<f32>),
    Indices(Vec<u32>),
}

impl OwnRows {
    /// For the rank whose share is `graph`, and whose group has a `cache` of this size.
    pub fn of(step: &Step, graph: &Graph, cache: Cache) -> Result<Self> {
        let (share, dims) = (graph.shared(), graph.extents().len());
        let (mesh, group) = (share.mesh, share.place(Axis::Rows).0);
        let all = |pool| mesh.data * (cache.blocks[pool] + cache.swap_blocks[pool]);
        step.check(graph, Cache { blocks: ByPool::from_fn(all), ..cache })?;
        let mut spans = [step.spans, &vec![0..0; dims]].concat();
        if step.stage > 0 {
            return Ok(Self { owners: Vec::new(), spans, first_stage: None });
        }

        // A sequence is with its blocks. Groups that all have it each take an equal run of the rows.
        let home = |it: &SequenceRows| {
            it.tables.full.first().map_or(0, |&block| cache.locate(CachePool::Full, block).0)
        };
        let tokens = graph.tokens().expect("its rows are dealt").index();
        let mut owners: Vec<_> = step.spans.iter().map(|span| vec![0; span.len()]).collect();
        let (count, mut rows) = (owners[tokens].len(), owners[tokens].iter_mut().enumerate());
        for sequence in step.sequences {
            for (row, owner) in rows.by_ref().take(sequence.positions.len()) {
                *owner = home(sequence) + row * mesh.context / count;
            }
        }
        // A row that names another, as a kept row names its token, is with that one.
        let dim = |value: Value| graph.node(value).shape.rows.dim.index();
        let supplied: Vec<_> =
            graph.inputs_of(0).map(|(value, _)| value).zip(step.inputs).collect();
        let mut named = vec![None; supplied.len()];
        for (_, node) in graph.nodes() {
            if let Op::Gather { x, rows } | Op::Scatter { x, rows, .. } = node.op
                && let Some(input) = supplied.iter().position(|&(value, _)| value == rows)
                && let Data::Indices(indices) = supplied[input].1
            {
                owners[dim(rows)] = indices.iter().map(|&it| owners[dim(x)][it as usize]).collect();
                named[input] = Some(dim(x));
            }
        }

        let own =
            |owners: &Vec<usize>| (0..owners.len()).filter(|&it| owners[it] == group).collect();
        let own: Vec<Vec<usize>> = owners.iter().map(own).collect();
        spans[dims..].iter_mut().zip(&own).for_each(|(span, rows)| span.end = rows.len());
        let renumber = |dim: usize, row: usize| own[dim].partition_point(|&other| other < row);
        let input = |(&(value, data), named): (&(Value, &Data), Option<usize>)| {
            let width = graph.node(value).shape.width;
            let elements = own[dim(value)].iter().flat_map(|row| row * width..(row + 1) * width);
            let index = |it: u32| named.map_or(it, |dim| renumber(dim, it as usize) as u32);
            match data {
                Data::Floats(all) => Input::Floats(elements.map(|at| all[at]).collect()),
                Data::Indices(all) => Input::Indices(elements.map(|at| index(all[at])).collect()),
            }
        };
        let adapted = |&AdapterRows { slot, dim, ref rows }: &AdapterRows| {
            let rows = renumber(dim, rows.start)..renumber(dim, rows.end);
            (!rows.is_empty()).then_some(AdapterRows { slot, dim: dims + dim, rows })
        };
        let sequences = step.sequences.iter().filter(|it| home(it) == group % mesh.data);
        let first_stage = Some(FirstStage {
            inputs: supplied.iter().zip(named).map(input).collect(),
            sequences: sequences
                .map(|it| (it.positions.clone(), local(it.tables, cache)))
                .collect(),
            adapters: step.adapters.iter().filter_map(adapted).collect(),
        });
        Ok(Self { owners, spans, first_stage })
    }

    /// Calls `run` with the group's part of the `whole` step.
    pub fn lend<T>(&self, whole: &Step, run: impl FnOnce(&Step) -> T) -> T {
        let step = Step { spans: &self.spans, ..*whole };
        let Some(FirstStage { inputs, sequences, adapters }) = &self.first_stage else {
            return run(&step);
        };
        let inputs = inputs.iter().map(|input| match input {
            Input::Floats(data) => Data::Floats(data),
            Input::Indices(data) => Data::Indices(data),
        });
        let sequences = (sequences.iter())
            .map(|(positions, tables)| SequenceRows { positions: positions.clone(), tables });
        let (inputs, sequences) = (&Vec::from_iter(inputs), &Vec::from_iter(sequences));
        run(&Step { inputs, sequences, adapters, ..step })
    }
}

/// The same tables, with the numbers that the blocks have in their group.
fn local(tables: &BlockTables, cache: Cache) -> BlockTables {
    let each = |pool| tables.blocks(pool).iter().map(move |&block| cache.locate(pool, block).1);
    let slot = |slot: BlockId| cache.locate(CachePool::State, slot).1;
    let write = |it: &StateWrite| StateWrite { slot: slot(it.slot), ..*it };
    BlockTables {
        full: each(CachePool::Full).collect(),
        window: each(CachePool::Window).collect(),
        state: tables.state.map(slot),
        state_writes: tables.state_writes.iter().map(write).collect(),
    }
}
