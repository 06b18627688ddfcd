//! Divides a graph among ranks. Builders know nothing of this, because the graph shows how.
//!
//! A *block* is some projections, then attention or an activation, then one more projection. Each
//! rank takes some of the heads or inner columns: those rows of the first projections, and those
//! columns of the last. The last then gives partial sums, which an all-reduce adds up. Embedding
//! tables and the head are divided by vocabulary. All else is small, and every rank repeats it, as
//! it does any block with fewer heads or columns than there are ranks.

use std::collections::HashMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Error, Experts, Graph, Heads, Matrix, Node, Op, Result, Value};

/// One rank's place among all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// Its number.
    pub rank: usize,
    /// How many there are.
    pub ranks: usize,
    /// The experts are dealt to this many equal groups of ranks, and a group's ranks each take a
    /// slice of its experts. So 1 splits by tensor, and `ranks` splits by expert.
    pub expert_groups: usize,
}

/// What a rank computes of a node's result.
#[derive(Clone)]
enum Part {
    /// These columns, for the next node of a block.
    Columns(Range<usize>),
    /// Attention by these query heads, over these KV heads.
    Heads(Range<usize>, Range<usize>),
    /// The terms of each sum that come from these columns of a product's input, or these rows of
    /// a table.
    Terms(Range<usize>),
    /// The terms from these experts, and from these of their inner columns.
    Experts(Range<usize>, Range<usize>),
    /// These columns, which are then gathered.
    Gathered(Range<usize>),
}

struct Division<'a> {
    graph: &'a Graph,
    share: Share,
    readers: Vec<usize>,
    parts: HashMap<Value, Part>,
}

impl Graph {
    /// One rank's graph. Its extents, stages, inputs and outputs are the same, in number and in
    /// content, though not as [`Value`]s. Its steps need [`peers`](crate::Step::peers).
    pub fn share(&self, share: Share) -> Result<Self> {
        let Share { rank, ranks, expert_groups } = share;
        if rank >= ranks || expert_groups == 0 || !ranks.is_multiple_of(expert_groups) {
            let problem = format!("it is not one of {ranks} ranks in {expert_groups} equal groups");
            return Err(Error::at(format!("rank {rank}"), problem));
        }
        let mut division =
            Division { graph: self, share, readers: self.readers(), parts: HashMap::new() };
        if ranks > 1 {
            self.nodes().for_each(|(value, node)| division.divide(value, node));
        }

        let mut own = Self { nodes: Vec::new(), ..self.clone() };
        let mut renamed: Vec<Value> = Vec::new();
        for (value, node) in self.nodes() {
            let mut node = node.clone();
            node.op.operands_mut().into_iter().for_each(|operand| *operand = renamed[operand.0]);
            own.push_part(node, division.parts.remove(&value));
            renamed.push(Value(own.nodes.len() - 1));
        }
        own.outputs.iter_mut().for_each(|output| *output = renamed[output.0]);
        Ok(own)
    }

    /// Adds `part` of a node, and the collective that makes it whole if it needs one.
    fn push_part(&mut self, mut node: Node, part: Option<Part>) {
        let (x, whole) = (Value(self.nodes.len()), node.shape);
        let collective = match part {
            None => None,
            Some(Part::Columns(own)) => {
                keep_columns(&mut node, &own);
                None
            }
            Some(Part::Gathered(own)) => {
                keep_columns(&mut node, &own);
                Some(Op::AllGather { x, own })
            }
            Some(Part::Heads(query, kv)) => {
                if let Op::PagedAttention { heads, .. } | Op::SegmentAttention { heads, .. } =
                    &mut node.op
                {
                    *heads = Heads { query: query.len(), kv: kv.len(), size: heads.size };
                    node.shape.width = heads.query * heads.size;
                }
                if let Op::PagedAttention { heads, layer, .. } = node.op {
                    self.kv_layers[layer].heads = heads;
                    self.kv_layers[layer].first_kv = kv.start;
                }
                None
            }
            Some(Part::Terms(own)) => {
                match &mut node.op {
                    Op::Linear { matrix, .. } => matrix.columns = own,
                    Op::Embed { table, .. } => keep_rows(table, &own),
                    _ => unreachable!("only products and look-ups are divided by terms"),
                }
                Some(Op::AllReduce { x })
            }
            Some(Part::Experts(numbers, inner)) => {
                if let Op::Experts { experts, .. } = &mut node.op {
                    keep_experts(experts, numbers, &inner);
                }
                Some(Op::AllReduce { x })
            }
        };
        let (name, stage) = (node.name.clone(), node.stage);
        self.nodes.push(node);
        self.nodes.extend(collective.map(|op| Node { name, op, shape: whole, stage }));
    }
}

impl Division<'_> {
    fn divide(&mut self, value: Value, node: &Node) {
        let Share { rank, ranks, expert_groups } = self.share;
        let part = match &node.op {
            Op::Embed { mix: None, table, .. } => {
                cut(table.outputs(), rank, ranks).map(Part::Terms)
            }
            Op::Linear { x, matrix } => self.block(*x).map(Part::Terms).or_else(|| {
                let is_head = self.graph.outputs.contains(&value)
                    || self.graph.sampled_logits() == Some(value);
                cut(matrix.outputs(), rank, ranks).filter(|_| is_head).map(Part::Gathered)
            }),
            Op::Experts { experts, .. } => {
                let (group, width) = (ranks / expert_groups, experts.held[0].up.outputs());
                let numbers = deal(experts.held.len(), rank / group, expert_groups);
                numbers.zip(cut(width, rank % group, group)).map(|(n, i)| Part::Experts(n, i))
            }
            _ => None,
        };
        self.parts.extend(part.map(|part| (value, part)));
    }

    /// If `middle` is the middle of a block, divides all up to there and gives this rank's columns.
    fn block(&mut self, middle: Value) -> Option<Range<usize>> {
        let (node, mut parts) = (self.graph.node(middle), Vec::new());
        let own = match node.op {
            Op::PagedAttention { q, k, v, heads, .. }
            | Op::SegmentAttention { q, k, v, heads, .. }
                if self.readers[middle.0] == 1 =>
            {
                let (query, kv) = share_heads(heads, self.share)?;
                let columns = |of: &Range<usize>| of.start * heads.size..of.end * heads.size;
                for (value, own) in [(q, &query), (k, &kv), (v, &kv)] {
                    self.trace(value, &columns(own), heads.size, &mut parts)?;
                }
                parts.push((middle, Part::Heads(query.clone(), kv)));
                columns(&query)
            }
            Op::Activate { .. } | Op::Glu { .. } => {
                let own = cut(node.shape.width, self.share.rank, self.share.ranks)?;
                self.trace(middle, &own, 1, &mut parts)?;
                own
            }
            _ => return None,
        };
        self.parts.extend(parts);
        Some(own)
    }

    /// Follows the columns `own` of `value`, which are whole runs of `run`, back to projections.
    /// It fails if anything on the way needs the other columns.
    fn trace(
        &self,
        value: Value,
        own: &Range<usize>,
        run: usize,
        parts: &mut Vec<(Value, Part)>,
    ) -> Option<()> {
        if self.readers[value.0] != 1 || self.parts.contains_key(&value) {
            return None;
        }
        let width = |value| self.graph.node(value).shape.width;
        let sources = match self.graph.node(value).op {
            Op::Linear { .. } => vec![],
            Op::Activate { x, .. } => vec![x],
            Op::Glu { gate, up, .. } => vec![gate, up],
            Op::Rope { x, angles } if run.is_multiple_of(width(angles)) => vec![x],
            Op::Norm { x, ref norm } if run.is_multiple_of(norm.width) => vec![x],
            _ => return None,
        };
        parts.push((value, Part::Columns(own.clone())));
        sources.into_iter().try_for_each(|source| self.trace(source, own, run, parts))
    }
}

/// Number `part` of `parts` runs of `0..count` that differ by at most one, if none is empty.
fn deal(count: usize, part: usize, parts: usize) -> Option<Range<usize>> {
    (count >= parts).then(|| (part * count).div_ceil(parts)..((part + 1) * count).div_ceil(parts))
}

/// The same, cut at the roundest numbers that leave the runs nearly equal. Kernels work in runs of
/// 16 or 64 columns, and weights are quantized in groups of up to 128.
fn cut(width: usize, part: usize, parts: usize) -> Option<Range<usize>> {
    let suits = |&unit: &usize| width.is_multiple_of(unit * parts) || width >= 16 * unit * parts;
    let unit = [128, 64, 16].into_iter().find(suits).unwrap_or(1);
    let units = deal(width.div_ceil(unit), part, parts)?;
    Some(units.start * unit..width.min(units.end * unit))
}

/// A rank's query heads and KV heads. It takes whole groups if there are enough. Otherwise several
/// ranks each keep a copy of one KV head, and divide its group.
fn share_heads(heads: Heads, share: Share) -> Option<(Range<usize>, Range<usize>)> {
    let (Share { rank, ranks, .. }, group) = (share, heads.group());
    if let Some(kv) = deal(heads.kv, rank, ranks) {
        return Some((kv.start * group..kv.end * group, kv));
    }
    let kv = rank * heads.kv / ranks;
    let keepers = deal(ranks, kv, heads.kv).filter(|_| ranks.div_ceil(heads.kv) <= group)?;
    let query = deal(group, rank - keepers.start, keepers.len())?;
    Some((kv * group + query.start..kv * group + query.end, kv..kv + 1))
}

fn keep_columns(node: &mut Node, own: &Range<usize>) {
    node.shape.width = own.len();
    if let Op::Linear { matrix, .. } = &mut node.op {
        keep_rows(matrix, own);
    }
}

fn keep_rows(matrix: &mut Matrix, own: &Range<usize>) {
    matrix.rows = matrix.rows.start + own.start..matrix.rows.start + own.end;
}

fn keep_experts(experts: &mut Experts, numbers: Range<usize>, inner: &Range<usize>) {
    experts.first = numbers.start;
    experts.held = experts.held[numbers].to_vec();
    for expert in &mut experts.held {
        keep_rows(&mut expert.gate, inner);
        keep_rows(&mut expert.up, inner);
        expert.down.columns = inner.clone();
    }
}
