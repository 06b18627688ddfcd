//! Builds latent attention, the products on either side of it, and its indexer.

use std::ops::Range;

use super::{Projection, Scope};
use crate::{Indexer, Kind, LatentAttention, LatentInputs, Matrix, Op, Result, Shape, Value};

impl Scope<'_> {
    /// Each head of `x` times a matrix of its own; see [`Op::HeadLinear`]. The tensor has a `run` of
    /// rows for each of the `heads`, and a head's matrix is the rows `taken` of its run.
    pub fn head_linear(
        &self,
        x: Value,
        heads: usize,
        run: usize,
        taken: Range<usize>,
    ) -> Result<Value> {
        self.divides(heads, self.width(x))?;
        self.push_heads(x, self.head_matrices(heads, run, taken, self.width(x) / heads)?)
    }

    /// Like [`head_linear`](Self::head_linear), by the transpose of each matrix, in a tensor of so
    /// many `columns`.
    pub fn transposed_head_linear(
        &self,
        x: Value,
        run: usize,
        taken: Range<usize>,
        columns: usize,
    ) -> Result<Value> {
        self.divides(taken.len(), self.width(x))?;
        let stored = self.head_matrices(self.width(x) / taken.len(), run, taken, columns)?;
        self.push_heads(x, stored.iter().map(Matrix::transposed).collect())
    }

    /// Latent attention over a new layer of the cache; see [`LatentAttention`].
    pub fn latent_attention(&self, inputs: LatentInputs, scale: f64) -> Result<Value> {
        let LatentInputs { q_latent, q_rope, latent, k_rope, chosen } = inputs;
        let (shape, rank) = (self.float_shape("the queries", q_latent)?, self.width(latent));
        self.unsliced(q_latent)?;
        self.divides(rank, shape.width)?;
        let (heads, rope) = (shape.width / rank, self.width(k_rope));
        self.expect("the rotary queries", q_rope, Shape { width: heads * rope, ..shape })?;
        self.expect("the latent", latent, Shape { width: rank, ..shape })?;
        self.expect("the rotary key", k_rope, Shape { width: rope, ..shape })?;
        if let Some(chosen) = chosen {
            let Op::Indexer { indexer, .. } = self.graph.borrow().node(chosen).op else {
                return Err(self.error("only an indexer can choose its keys"));
            };
            let wanted = Shape { width: indexer.keys, kind: Kind::Index, ..shape };
            self.expect("the choice of keys", chosen, wanted)?;
        }
        let attention =
            LatentAttention { heads, first_head: 0, rank, rope, scale, interleave: None };
        self.push(Op::LatentAttention { inputs, attention, layer: self.entry_layer() }, shape)
    }

    /// Up to so many `keys` for each row, chosen over a new layer of the cache; see [`Indexer`].
    pub fn indexer(&self, q: Value, k: Value, weights: Value, keys: usize) -> Result<Value> {
        let shape = self.float_shape("k", k)?;
        self.unsliced(k)?;
        let indexer = Indexer { heads: self.width(weights), size: shape.width, keys };
        self.expect("q", q, Shape { width: indexer.heads * indexer.size, ..shape })?;
        self.expect("the weights", weights, Shape { width: indexer.heads, ..shape })?;
        let op = Op::Indexer { q, k, weights, indexer, layer: self.entry_layer() };
        self.push(op, Shape { width: keys, kind: Kind::Index, ..shape })
    }

    /// What the latest indexer chose, for a layer that has none of its own.
    pub fn latest_choice(&self) -> Result<Value> {
        let nodes = &self.graph.borrow().nodes;
        let latest = nodes.iter().rposition(|node| matches!(node.op, Op::Indexer { .. }));
        latest
            .map(Value)
            .ok_or_else(|| self.error("it has no indexer, nor has any layer before it"))
    }

    fn head_matrices(
        &self,
        heads: usize,
        run: usize,
        taken: Range<usize>,
        columns: usize,
    ) -> Result<Vec<Matrix>> {
        if taken.end > run {
            return Err(self.error(format!("the rows {taken:?} are not in a run of {run}")));
        }
        let rows = |head| head * run + taken.start..head * run + taken.end;
        (0..heads)
            .map(|head| self.matrix(columns, Projection::rows(rows(head), heads * run)))
            .collect()
    }

    fn push_heads(&self, x: Value, heads: Vec<Matrix>) -> Result<Value> {
        let width = heads.iter().map(Matrix::outputs).sum();
        self.push(Op::HeadLinear { x, heads }, Shape { width, ..self.float_shape("the input", x)? })
    }

    fn entry_layer(&self) -> usize {
        self.graph.borrow().next_entry_layer()
    }
}
