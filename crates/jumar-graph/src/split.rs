//! How each op can be divided among ranks. [`Graph::share`] puts these rules together.

use std::ops::Range;

use crate::op::plain_ops;
use crate::{Graph, LatentAttention, Matrix, Node, NormKind, Op, Parameter, Value};

/// The way to divide one op.
pub enum Split<'a> {
    /// It is cheap, or mixes its columns, and every rank computes all of it.
    Whole,
    /// A look-up, in which each rank holds some rows of the table.
    Table(&'a Matrix),
    /// A product, which is divided by its outputs or by its inputs.
    Product(Value, &'a Matrix),
    /// A mixture, which is divided by its experts and by their inner columns.
    Experts(&'a crate::Experts),
    /// A norm of whole rows. If a block needs only some of its columns, ranks share sums of squares.
    RowNorm(Value),
    /// It is linear in these operands, so it can be applied to partial sums before they are added up.
    Linear(Vec<Value>),
    /// Its result is equal runs of columns, of which a rank can compute any that it is asked for.
    Runs(Runs),
    /// Like `Runs`, where the runs are query heads and the number counts KV heads. The heads decide
    /// how the projections before and after are sharded.
    Heads(Runs, usize),
}

/// The runs of a result, and of the operands that it is computed from.
pub struct Runs {
    pub count: usize,
    /// Each with the number of its runs. A run of the result reads the one at the same place, which
    /// it shares with its neighbours if there are fewer.
    pub operands: Vec<(Value, usize)>,
}

impl Graph {
    /// The rule for `value`'s op. It has no default, so that a new op must state its own.
    pub(crate) fn split(&self, value: Value) -> Split<'_> {
        let Node { op, shape, .. } = self.node(value);
        let runs_of = |run: usize, operands: &[Value]| {
            let count = shape.width / run;
            Split::Runs(Runs { count, operands: operands.iter().map(|&x| (x, count)).collect() })
        };
        let attention = |[q, k, v]: [Value; 3], crate::Heads { query, kv, .. }| {
            Split::Heads(Runs { count: query, operands: vec![(q, query), (k, kv), (v, kv)] }, kv)
        };
        match *op {
            Op::Embed { mix: None, ref table, .. } => Split::Table(table),
            Op::Linear { x, ref matrix } => Split::Product(x, matrix),
            Op::Experts { ref experts, .. } => Split::Experts(experts),
            Op::Activate { x, .. } | Op::Scale { x, .. } | Op::Convolution { x, .. } => {
                runs_of(1, &[x])
            }
            Op::Glu { gate, up, .. } => runs_of(1, &[gate, up]),
            Op::Norm { x, ref norm } if norm.kind == NormKind::Rms && norm.width == shape.width => {
                Split::RowNorm(x)
            }
            Op::Add { a, b } => Split::Linear(vec![a, b]),
            Op::Gate { x, .. } => Split::Linear(vec![x]),
            Op::HeadLinear { x, ref heads } => runs_of(heads[0].outputs(), &[x]),
            Op::LatentAttention { inputs, attention: LatentAttention { heads, .. }, .. } => {
                // Every rank holds the whole cache, so any head can go to any of them.
                let operands = vec![(inputs.q_latent, heads), (inputs.q_rope, heads)];
                Split::Heads(Runs { count: heads, operands }, heads)
            }
            Op::Norm { x, ref norm } => runs_of(norm.width, &[x]),
            Op::Rope { x, head, .. } => runs_of(head, &[x]),
            Op::Slice { x, ref taken, .. } => runs_of(taken.len(), &[x]),
            Op::PagedAttention { q, k, v, attention: form, .. } => attention([q, k, v], form.heads),
            Op::SegmentAttention { q, k, v, heads, .. } => attention([q, k, v], heads),
            Op::GatedDelta { q, k, v, a, b, ref rule, .. } => {
                let (keys, count) = (rule.heads.key, rule.heads.value);
                let operands = vec![(q, keys), (k, keys), (v, count), (a, count), (b, count)];
                Split::Heads(Runs { count, operands }, keys)
            }
            Op::Input
            | Op::Embed { mix: Some(_), .. }
            | Op::Indexer { .. }
            | Op::Gather { .. }
            | Op::Scatter { .. }
            | Op::Join { .. }
            | Op::Sample { .. }
            | Op::AllReduce { .. }
            | Op::SplitNorm { .. }
            | Op::Redistribute { .. }
            | Op::AllGather { .. } => Split::Whole,
        }
    }

    /// Makes `node` compute only the columns `own`, with only the weights and the cache for those.
    pub(crate) fn keep_columns(&mut self, node: &mut Node, own: &Range<usize>) {
        node.shape.width = own.len();
        // The heads among those columns, and the groups that they are in.
        let heads_and_groups = |size: usize, group: usize| {
            let heads = own.start / size..own.end / size;
            (heads.clone(), heads.start / group..heads.end.div_ceil(group))
        };
        let keep_heads = |heads: &mut crate::Heads| {
            let (query, kv) = heads_and_groups(heads.size, heads.group());
            (heads.query, heads.kv) = (query.len(), kv.len());
            kv.start
        };
        match &mut node.op {
            Op::Linear { matrix, .. } => keep_rows(&mut matrix.rows, own),
            Op::Convolution { kernel, .. } => keep_rows(&mut kernel.rows, own),
            Op::HeadLinear { heads, .. } => {
                *heads = heads[heads_and_groups(heads[0].outputs(), 1).0].to_vec();
            }
            Op::LatentAttention { attention, .. } => {
                attention.first_head += own.start / attention.rank;
                attention.heads = own.len() / attention.rank;
            }
            Op::SegmentAttention { heads, .. } => _ = keep_heads(heads),
            Op::PagedAttention { attention, layer, .. } => {
                let cached = &mut self.kv_layers[*layer - self.first_kv_layer];
                cached.first_kv += keep_heads(&mut attention.heads);
                cached.heads = attention.heads;
            }
            Op::GatedDelta { rule, .. } => {
                let (values, keys) = heads_and_groups(rule.heads.value_size, rule.heads.group());
                (rule.heads.key, rule.heads.value) = (keys.len(), values.len());
                for Parameter { rows, .. } in [&mut rule.a_log, &mut rule.dt_bias] {
                    keep_rows(rows, &values);
                }
            }
            Op::Embed { .. } | Op::Experts { .. } | Op::Indexer { .. } => {
                unreachable!("they are not divided by columns")
            }
            // These have no weights, or the same ones for every run.
            plain_ops!() => {}
        }
    }
}

/// Narrows `rows` to those that are number `own` among them.
pub fn keep_rows(rows: &mut Range<usize>, own: &Range<usize>) {
    *rows = rows.start + own.start..rows.start + own.end;
}
