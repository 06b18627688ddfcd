//! A graph, and what can be asked of one.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use crate::op::plain_ops;
use crate::{AdapterSlots, CachePool, Extent, KvLayer, Matrix, Op, Shape, Share, Value};

/// An op, its result's shape and its name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    /// Its path in the checkpoint, for errors and profiles.
    pub name: String,
    /// What it computes.
    pub op: Op,
    /// The shape of its result.
    pub shape: Shape,
    /// See [`Graph::stages`].
    pub stage: usize,
}

/// A checked list of nodes, each using only earlier ones.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Graph {
    pub(crate) extents: Vec<Extent>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<Value>,
    pub(crate) kv_layers: Vec<KvLayer>,
    /// The numbers of its first layer of keys and values, and of its first that caches one entry
    /// for each position. They are not 0 if it was built [after](crate::Builder::after) another.
    pub(crate) first_kv_layer: usize,
    pub(crate) first_entry_layer: usize,
    /// For each layer of a decoder, how many nodes there are up to its end.
    pub(crate) layer_ends: Vec<usize>,
    pub(crate) bounds: Option<AttentionBounds>,
    pub(crate) adapters: Option<AdapterSlots>,
    pub(crate) share: Option<Share>,
    /// Stands for the nodes of a [spread](Self::spread) graph, which say more than decides its bits.
    pub(crate) digest: Option<u64>,
}

/// The most that a step's paged attention covers, for a backend whose workspace grows with it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AttentionBounds {
    /// Positions in a sequence.
    pub context: usize,
    /// Sequences in a step.
    pub sequences: usize,
}

impl Graph {
    /// The limits of each dimension.
    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }

    /// All nodes with their results, in the order that they run.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = (Value, &Node)> {
        self.nodes.iter().enumerate().map(|(index, node)| (Value(index), node))
    }

    /// Tells apart sets of `graphs` that compute differently, within one build. It does not depend
    /// on how many rows they have room for, on how many groups share a model, or on where exchanged
    /// experts are.
    pub fn fingerprint<'a>(graphs: impl IntoIterator<Item = &'a Self>) -> u64 {
        digest_of(graphs.into_iter().map(Self::digest))
    }

    pub(crate) fn digest(&self) -> u64 {
        self.digest.unwrap_or_else(|| digest_of(self.nodes.iter().map(|it| format!("{it:?}"))))
    }

    /// The node that computes `value`.
    pub fn node(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }

    /// The inputs of all stages.
    pub fn inputs(&self) -> impl Iterator<Item = (Value, &Node)> {
        self.nodes().filter(|(_, node)| matches!(node.op, Op::Input))
    }

    /// The inputs that a step of `stage` supplies, in order.
    pub fn inputs_of(&self, stage: usize) -> impl Iterator<Item = (Value, &Node)> {
        self.inputs().filter(move |(_, node)| node.stage == stage)
    }

    /// The logits that it samples from, if it samples.
    pub fn sampled_logits(&self) -> Option<Value> {
        if let Op::Sample { logits } = self.nodes.last()?.op { Some(logits) } else { None }
    }

    /// The values that can be read after a step of their stage.
    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }

    /// Records the longest sequence and the most sequences that any step will have.
    pub fn with_bounds(self, bounds: AttentionBounds) -> Self {
        Self { bounds: Some(bounds), ..self }
    }

    /// The same graph, with other values to read from it.
    pub fn with_outputs(self, outputs: Vec<Value>) -> Self {
        Self { outputs, ..self }
    }

    /// The bounds given to [`with_bounds`](Self::with_bounds), if any.
    pub fn bounds(&self) -> Option<AttentionBounds> {
        self.bounds
    }

    /// The rank whose [share](Self::share) it is.
    pub fn shared(&self) -> Share {
        self.share.unwrap_or(Share::ALONE)
    }

    /// A copy to which the nodes are yet to be added.
    pub(crate) fn without_nodes(&self) -> Self {
        Self {
            extents: self.extents.clone(),
            nodes: Vec::new(),
            outputs: self.outputs.clone(),
            kv_layers: self.kv_layers.clone(),
            adapters: self.adapters.clone(),
            layer_ends: Vec::new(),
            digest: None,
            ..*self
        }
    }

    /// For each value, how many nodes and outputs read it.
    pub fn readers(&self) -> Vec<usize> {
        let mut readers = vec![0; self.nodes.len()];
        let operands = self.nodes.iter().flat_map(|node| node.op.operands());
        operands.chain(self.outputs.iter().copied()).for_each(|value| readers[value.0] += 1);
        readers
    }

    /// The matrices that are never quantized while loading or exporting. They are small, and the
    /// least error in one can send a token to another expert or key, or compound in a state. Those of
    /// single heads are multiplied by vectors that no calibration has seen.
    pub fn float_matrices(&self) -> impl Iterator<Item = &Matrix> {
        let making = |value| self.matrices_making(value);
        self.nodes.iter().flat_map(move |node| match node.op {
            Op::Experts { logits: x, .. } | Op::Gate { gate: x, .. } => making(x),
            Op::GatedDelta { a, b, .. } | Op::Indexer { weights: a, k: b, .. } => {
                [making(a), making(b)].concat()
            }
            Op::HeadLinear { .. } => node.op.matrices(),
            _ => vec![],
        })
    }

    /// Whether it attends within whole inputs, as a vision tower or BERT does.
    pub fn is_encoder(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, Op::SegmentAttention { .. }))
    }

    /// Those of the last product on the way to `value`.
    fn matrices_making(&self, value: Value) -> Vec<&Matrix> {
        match self.node(value).op {
            Op::Slice { x, .. } | Op::Norm { x, .. } | Op::Rope { x, .. } => {
                self.matrices_making(x)
            }
            ref op => op.matrices(),
        }
    }

    /// The layers of [`Op::PagedAttention`]. Other ops use the cache too; see [`uses`](Self::uses).
    pub fn kv_layers(&self) -> &[KvLayer] {
        &self.kv_layers
    }

    /// The one that an [`Op::PagedAttention`] names by its `layer`.
    pub fn kv_layer(&self, layer: usize) -> &KvLayer {
        &self.kv_layers[layer - self.first_kv_layer]
    }

    pub(crate) fn next_kv_layer(&self) -> usize {
        self.first_kv_layer + self.kv_layers.len()
    }

    pub(crate) fn next_entry_layer(&self) -> usize {
        self.first_entry_layer + self.nodes.iter().filter_map(|node| node.op.entry_size()).count()
    }

    /// Whether any of its layers keeps something in `pool`.
    pub fn uses(&self, pool: CachePool) -> bool {
        self.nodes.iter().any(|node| node.op.pool() == Some(pool))
    }

    /// The longest of its sliding windows, if it has any.
    pub fn window(&self) -> Option<usize> {
        self.kv_layers.iter().filter_map(|layer| layer.window).max()
    }

    /// How many stages a pass has. Each segment attention begins one, and so does each
    /// [selection](crate::Scope::select).
    ///
    /// Segment attention needs the keys of rows other than its own, while all that follows it, up to the
    /// next, works row by row. So a stage can run in slices of rows, as long as it finishes
    /// before the next begins. This makes a vision tower resumable, and lets the values that
    /// stay inside a stage live in buffers the size of a slice.
    pub fn stages(&self) -> usize {
        self.nodes.last().map_or(1, |node| node.stage + 1)
    }

    /// The multiplications in `stage` for one unit of a dimension, if each row attends to `keys`.
    pub fn cost(&self, stage: usize, keys: usize) -> u64 {
        let per_row = |node: &Node| match &node.op {
            Op::Linear { matrix, .. } => matrix.inputs() * matrix.outputs(),
            Op::HeadLinear { heads, .. } => heads[0].inputs() * node.shape.width,
            Op::LatentAttention { inputs, attention, .. } => {
                let most = inputs.chosen.map_or(keys, |chosen| self.node(chosen).shape.width);
                keys.min(most) * attention.heads * (2 * attention.rank + attention.rope)
            }
            Op::Indexer { indexer, .. } => keys * indexer.heads * indexer.size,
            Op::Experts { experts, .. } => {
                3 * experts.chosen * experts.held[0].gate.outputs() * node.shape.width
            }
            Op::PagedAttention { attention, .. } => {
                2 * keys.min(attention.window.unwrap_or(keys)) * node.shape.width
            }
            Op::SegmentAttention { .. } => 2 * keys * node.shape.width,
            Op::GatedDelta { rule, .. } => 4 * rule.heads.key_size * node.shape.width,
            Op::Convolution { kernel, .. } => kernel.width * node.shape.width,
            Op::Embed { .. } | plain_ops!() => 0,
        };
        let nodes = self.nodes.iter().filter(|node| node.stage == stage);
        nodes.map(|node| per_row(node) as u64 * node.shape.rows.times as u64).sum()
    }
}

pub(crate) fn digest_of(parts: impl IntoIterator<Item: Hash>) -> u64 {
    let mut hasher = DefaultHasher::new();
    parts.into_iter().for_each(|part| part.hash(&mut hasher));
    hasher.finish()
}
