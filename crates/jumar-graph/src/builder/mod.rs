//! Builds a graph, checking each shape as its node is added.

mod experts;
mod latent;

use std::cell::RefCell;
use std::fmt::Display;
use std::ops::Range;

pub use self::experts::Mixture;
use crate::{
    Activation, Attention, DeltaHeads, DeltaRule, Dim, Error, Extent, Graph, Heads, Kind, KvLayer,
    Matrix, Neighbours, Node, Norm, NormKind, Op, Parameter, Result, Rows, Sampled, Scatter, Shape,
    Value, View,
};

/// A graph under construction. Nodes are added through its [`Scope`]s.
#[derive(Default)]
pub struct Builder {
    graph: RefCell<Graph>,
    /// What every path begins with.
    prefix: &'static str,
}

/// A path in the checkpoint, under which nodes are named and their weights are found.
pub struct Scope<'a> {
    graph: &'a RefCell<Graph>,
    path: String,
}

/// The outputs of a linear layer.
#[derive(Clone, Copy, Debug)]
pub struct Projection {
    width: usize,
    needs_bias: bool,
    /// Where they begin in their tensor, and how many that has.
    first: usize,
    stored: usize,
    /// Which of how many equal parts of the tensor's columns it reads.
    input_part: (usize, usize),
    view: View,
}

/// The operands of attention.
#[derive(Clone, Copy, Debug)]
pub struct Qkv {
    /// Queries.
    pub q: Value,
    /// Keys.
    pub k: Value,
    /// Values.
    pub v: Value,
}

/// The operands of the gated delta rule.
#[derive(Clone, Copy, Debug)]
pub struct DeltaInputs {
    /// Queries, keys and values.
    pub qkv: Qkv,
    /// Sets how fast each head's state decays.
    pub a: Value,
    /// Sets how strongly the token is written to it.
    pub b: Value,
}

impl Projection {
    /// A layer with `width` outputs.
    pub fn to(width: usize) -> Self {
        Self {
            width,
            needs_bias: false,
            first: 0,
            stored: width,
            input_part: (0, 1),
            view: View::Stored,
        }
    }

    /// This projection, with a bias that the checkpoint must have if `needs_bias`.
    pub fn biased(self, needs_bias: bool) -> Self {
        Self { needs_bias, ..self }
    }

    /// This projection, reordered if it has `neighbours` that RoPE is to pair.
    pub fn evens_first(self, neighbours: Option<Neighbours>) -> Self {
        Self { view: neighbours.map_or(View::Stored, View::EvensFirst), ..self }
    }

    /// This projection, stored as number `part` of `parts` equal layers that share one tensor.
    pub fn part(self, part: usize, parts: usize) -> Self {
        Self { first: part * self.width, stored: parts * self.width, ..self }
    }

    /// This projection, of number `part` of `parts` equal inputs that its tensor takes side by side.
    /// The products of all the parts add up to that of the whole.
    pub fn input_part(self, part: usize, parts: usize) -> Self {
        Self { input_part: (part, parts), ..self }
    }

    /// A layer that is the `rows` of a tensor with `stored` in all.
    pub fn rows(rows: Range<usize>, stored: usize) -> Self {
        Self { first: rows.start, stored, ..Self::to(rows.len()) }
    }
}

impl Builder {
    /// The builder of a graph whose layers of keys follow those of `earlier` in the cache. It must
    /// be the next graph that uses the cache, and can have no recurrent layer.
    pub fn after(earlier: &Graph) -> Self {
        let graph = Graph {
            first_kv_layer: earlier.next_kv_layer(),
            first_entry_layer: earlier.next_entry_layer(),
            ..Graph::default()
        };
        Self { graph: graph.into(), prefix: "" }
    }

    /// This builder, with `prefix` before every path.
    pub fn under(self, prefix: &'static str) -> Self {
        Self { prefix, ..self }
    }

    /// A dimension of up to `most` that each step covers whole.
    pub fn dim(&self, most: usize) -> Dim {
        self.sliced_dim(Extent { most, slice: most })
    }

    /// A dimension that is covered in slices.
    pub fn sliced_dim(&self, extent: Extent) -> Dim {
        let extents = &mut self.graph.borrow_mut().extents;
        extents.push(Extent { slice: extent.slice.min(extent.most), ..extent });
        Dim(extents.len() - 1)
    }

    /// The scope at `path`.
    pub fn at(&self, path: impl Display) -> Scope<'_> {
        Scope { graph: &self.graph, path: format!("{}{path}", self.prefix) }
    }

    /// The finished graph, with the values that can be read from it.
    pub fn finish(self, outputs: &[Value]) -> Graph {
        Graph { outputs: outputs.to_vec(), ..self.graph.into_inner() }
    }
}

impl<'a> Scope<'a> {
    /// The scope one level down.
    pub fn at(&self, name: impl Display) -> Scope<'a> {
        Scope { graph: self.graph, path: format!("{}.{name}", self.path) }
    }

    /// The elements in a row of `value`.
    pub fn width(&self, value: Value) -> usize {
        self.shape(value).width
    }

    /// Numbers that the step supplies.
    pub fn floats(&self, rows: impl Into<Rows>, width: usize) -> Result<Value> {
        self.input(Shape { rows: rows.into(), width, kind: Kind::Float })
    }

    /// Token ids or row numbers that the step supplies.
    pub fn indices(&self, rows: impl Into<Rows>, width: usize) -> Result<Value> {
        self.input(Shape { rows: rows.into(), width, kind: Kind::Index })
    }

    /// Looks `ids` up in a table of `entries` rows.
    pub fn embed(&self, ids: Value, entries: usize, width: usize) -> Result<Value> {
        let rows = self.shape(ids).rows;
        self.expect("ids", ids, Shape { rows, width: 1, kind: Kind::Index })?;
        let table = self.matrix(width, Projection::to(entries))?;
        self.push(Op::Embed { ids, mix: None, table }, Shape { rows, width, kind: Kind::Float })
    }

    /// Looks several `ids` up for each row, and adds the results in the proportions of `mix`.
    pub fn blend(&self, ids: Value, mix: Value, entries: usize, width: usize) -> Result<Value> {
        let shape = self.float_shape("mix", mix)?;
        self.expect("ids", ids, Shape { kind: Kind::Index, ..shape })?;
        let table = self.matrix(width, Projection::to(entries))?;
        self.push(Op::Embed { ids, mix: Some(mix), table }, Shape { width, ..shape })
    }

    /// A linear layer.
    pub fn linear(&self, x: Value, to: Projection) -> Result<Value> {
        let shape = self.float_shape("the input", x)?;
        let matrix = self.matrix(shape.width, to)?;
        self.push(Op::Linear { x, matrix }, Shape { width: to.width, ..shape })
    }

    /// RMS normalisation of each row.
    pub fn rms_norm(&self, x: Value, epsilon: f32) -> Result<Value> {
        self.norm(x, NormKind::Rms, self.width(x), epsilon)
    }

    /// Layer normalisation of each row.
    pub fn layer_norm(&self, x: Value, epsilon: f32) -> Result<Value> {
        self.norm(x, NormKind::Layer, self.width(x), epsilon)
    }

    /// Normalisation of each run of `width` elements, all with the same weight.
    pub fn norm(&self, x: Value, kind: NormKind, width: usize, epsilon: f32) -> Result<Value> {
        self.push_norm(x, self.plain_norm(kind, width, epsilon))
    }

    /// Layer normalisation of each row of a [reordered](Projection::evens_first) projection.
    pub fn reordered_layer_norm(
        &self,
        x: Value,
        epsilon: f32,
        evens_first: Option<Neighbours>,
    ) -> Result<Value> {
        evens_first.map_or(Ok(()), |neighbours| self.pairs_fit(neighbours, self.width(x)))?;
        let plain = self.plain_norm(NormKind::Layer, self.width(x), epsilon);
        self.push_norm(x, Norm { evens_first, ..plain })
    }

    /// RMS normalisation of each run of `width` elements, with a gain of 1 plus the weight.
    pub fn zero_centered_norm(&self, x: Value, width: usize, epsilon: f32) -> Result<Value> {
        let plain = self.plain_norm(NormKind::Rms, width, epsilon);
        self.push_norm(x, Norm { zero_centered: true, ..plain })
    }

    /// `x * factor`.
    pub fn scale(&self, x: Value, factor: f32) -> Result<Value> {
        self.push(Op::Scale { x, factor }, self.float_shape("the input", x)?)
    }

    /// The columns `taken` of each run of `run` columns.
    pub fn slice(&self, x: Value, run: usize, taken: Range<usize>) -> Result<Value> {
        let shape = self.float_shape("the input", x)?;
        self.divides(run, shape.width)?;
        if taken.end > run {
            return Err(self.error(format!("the columns {taken:?} are not in a run of {run}")));
        }
        let width = shape.width / run * taken.len();
        self.push(Op::Slice { x, run, taken }, Shape { width, ..shape })
    }

    /// `a + b`.
    pub fn add(&self, a: Value, b: Value) -> Result<Value> {
        let shape = self.float_shape("the first term", a)?;
        self.expect("the second term", b, shape)?;
        self.push(Op::Add { a, b }, shape)
    }

    /// `activation(x)`.
    pub fn activate(&self, activation: Activation, x: Value) -> Result<Value> {
        self.push(Op::Activate { x, activation }, self.float_shape("the input", x)?)
    }

    /// `activation(gate) * up`.
    pub fn glu(&self, activation: Activation, gate: Value, up: Value) -> Result<Value> {
        let shape = self.float_shape("the gate", gate)?;
        self.expect("the gated value", up, shape)?;
        self.push(Op::Glu { gate, up, activation }, shape)
    }

    /// `activation(gate) * x`, for a gate of one column.
    pub fn gate(&self, activation: Activation, gate: Value, x: Value) -> Result<Value> {
        let shape = self.float_shape("the gated value", x)?;
        self.expect("the gate", gate, Shape { width: 1, ..shape })?;
        self.push(Op::Gate { gate, x, activation }, shape)
    }

    /// Rotary position embedding of whole heads; see [`Op::Rope`].
    pub fn rope(&self, x: Value, angles: Value) -> Result<Value> {
        self.partial_rope(x, angles, self.width(angles))
    }

    /// Rotary position embedding of the start of each run of `head` elements.
    pub fn partial_rope(&self, x: Value, angles: Value, head: usize) -> Result<Value> {
        let (shape, turned) = (self.float_shape("the input", x)?, self.width(angles));
        self.expect("the angles", angles, Shape { width: turned.min(head), ..shape })?;
        self.divides(2, turned)?;
        self.divides(head, shape.width)?;
        self.push(Op::Rope { x, angles, head }, shape)
    }

    /// Causal attention over a new layer of the KV cache.
    pub fn paged_attention(&self, qkv: Qkv, attention: impl Into<Attention>) -> Result<Value> {
        let attention @ Attention { heads, window, .. } = attention.into();
        let shape = self.attention_shape(qkv, heads)?;
        self.unsliced(qkv.q)?;
        if window == Some(0) {
            return Err(self.error("its window is empty"));
        }
        let (layer, path) = (self.graph.borrow().next_kv_layer(), self.path.clone());
        let source = |value| self.graph.borrow().node(value).op.clone();
        let (unturned, turned) = match source(qkv.k) {
            Op::Rope { x, angles, .. } => (x, self.width(angles)),
            _ => (qkv.k, 0),
        };
        let key_norm = if let Op::Norm { norm, .. } = source(unturned) { Some(norm) } else { None };
        let cached = KvLayer {
            path,
            heads,
            window,
            turned,
            key_norm,
            first_kv: 0,
            stored_kv: heads.kv,
            interleave: None,
        };
        self.graph.borrow_mut().kv_layers.push(cached);
        let Qkv { q, k, v } = qkv;
        self.push(Op::PagedAttention { q, k, v, attention, layer }, shape)
    }

    /// A causal convolution over `taps` tokens; see [`Op::Convolution`]. The columns of `x` take
    /// the rows of the weight from `first` on, of `stored` in all.
    pub fn convolution(&self, x: Value, taps: usize, first: usize, stored: usize) -> Result<Value> {
        let shape = self.float_shape("the input", x)?;
        self.unsliced(x)?;
        let rows = first..first + shape.width;
        if taps == 0 || rows.end > stored {
            return Err(self.error("its weight does not cover its input"));
        }
        let kernel = Parameter { rows, ..self.parameter("weight", stored, taps) };
        self.push(Op::Convolution { x, kernel, layer: self.state_layer() }, shape)
    }

    /// The gated delta rule, with the parameters `A_log` and `dt_bias`; see [`DeltaRule`].
    pub fn gated_delta(&self, inputs: DeltaInputs, heads: DeltaHeads) -> Result<Value> {
        let DeltaInputs { qkv: Qkv { q, k, v }, a, b } = inputs;
        self.divides(heads.key, heads.value)?;
        self.unsliced(v)?;
        let shape = Shape { width: heads.value * heads.value_size, ..self.float_shape("v", v)? };
        let (keys, gates) = (heads.key * heads.key_size, heads.value);
        for (role, value, width) in [
            ("q", q, keys),
            ("k", k, keys),
            ("v", v, shape.width),
            ("a", a, gates),
            ("b", b, gates),
        ] {
            self.expect(role, value, Shape { width, ..shape })?;
        }
        let [a_log, dt_bias] = ["A_log", "dt_bias"].map(|name| self.parameter(name, gates, 1));
        let (rule, layer) = (DeltaRule { heads, a_log, dt_bias }, self.state_layer());
        self.push(Op::GatedDelta { q, k, v, a, b, rule, layer }, shape)
    }

    /// Attention within the ranges of rows that `segments` gives. It begins a stage.
    pub fn segment_attention(&self, qkv: Qkv, heads: Heads, segments: Value) -> Result<Value> {
        let shape = self.attention_shape(qkv, heads)?;
        self.expect("the segments", segments, Shape { width: 2, kind: Kind::Index, ..shape })?;
        let Qkv { q, k, v } = qkv;
        self.push(Op::SegmentAttention { q, k, v, heads, segments }, shape)
    }

    /// The rows of `x` that `rows` name.
    pub fn gather(&self, x: Value, rows: Value) -> Result<Value> {
        let shape = self.picked_shape(x, rows)?;
        self.push(Op::Gather { x, rows }, shape)
    }

    /// Begins a stage, each step of which works on some of the rows of `x`. Those stay with the
    /// backend, and the step's one input names up to `rows` of them.
    pub fn select(&self, x: Value, rows: Dim) -> Result<Value> {
        let names =
            self.push(Op::Input, Shape { rows: rows.into(), width: 1, kind: Kind::Index })?;
        self.graph.borrow_mut().nodes[names.0].stage += 1;
        self.gather(x, names)
    }

    /// A token for each row of `logits`; see [`Op::Sample`].
    pub fn sample(&self, logits: Value) -> Result<Value> {
        let rows = self.float_shape("the logits", logits)?.rows;
        self.push(Op::Sample { logits }, Shape { rows, width: Sampled::WORDS, kind: Kind::Index })
    }

    /// `x`, with each row of `source` put where `rows` says.
    pub fn scatter(&self, x: Value, rows: Value, source: Value, mode: Scatter) -> Result<Value> {
        self.expect("the source", source, self.picked_shape(x, rows)?)?;
        self.push(Op::Scatter { x, rows, source, mode }, self.shape(x))
    }

    /// Reads each `count` consecutive rows as one.
    pub fn join(&self, x: Value, count: usize) -> Result<Value> {
        let Shape { rows, width, kind } = self.float_shape("the input", x)?;
        self.divides(count, rows.times)?;
        let rows = rows.dim.times(rows.times / count);
        self.push(Op::Join { x }, Shape { rows, width: width * count, kind })
    }

    /// Marks the end of a decoder's layer, which is where a pipeline may be [cut](Graph::cut).
    pub fn end_layer(&self) {
        let graph = &mut *self.graph.borrow_mut();
        graph.layer_ends.push(graph.nodes.len());
    }

    /// The whole of the small tensor `name`.
    pub fn parameter(&self, name: &str, rows: usize, width: usize) -> Parameter {
        Parameter { name: format!("{}.{name}", self.path), rows: 0..rows, stored_rows: rows, width }
    }

    fn plain_norm(&self, kind: NormKind, width: usize, epsilon: f32) -> Norm {
        let path = self.path.clone();
        Norm { path, kind, width, epsilon, zero_centered: false, evens_first: None }
    }

    fn push_norm(&self, x: Value, norm: Norm) -> Result<Value> {
        let shape = self.float_shape("the input", x)?;
        self.divides(norm.width, shape.width)?;
        self.push(Op::Norm { x, norm }, shape)
    }

    /// The number of the next recurrent layer.
    fn state_layer(&self) -> usize {
        self.graph.borrow().nodes.iter().filter(|node| node.op.state_size().is_some()).count()
    }

    fn input(&self, shape: Shape) -> Result<Value> {
        if self.graph.borrow().stages() > 1 {
            return Err(self.error("an input must be declared in the first stage"));
        }
        self.push(Op::Input, shape)
    }

    fn push(&self, op: Op, shape: Shape) -> Result<Value> {
        if shape.width == 0 {
            return Err(self.error("its width is 0"));
        }
        let mut graph = self.graph.borrow_mut();
        if graph.sampled_logits().is_some() {
            return Err(self.error("no node can follow the one that samples"));
        }
        let stage = graph.stages() - 1 + usize::from(matches!(op, Op::SegmentAttention { .. }));
        graph.nodes.push(Node { name: self.path.clone(), op, shape, stage });
        Ok(Value(graph.nodes.len() - 1))
    }

    fn matrix(&self, inputs: usize, to: Projection) -> Result<Matrix> {
        if to.width == 0 || to.first + to.width > to.stored {
            return Err(self.error("its weight has no rows"));
        }
        if let View::EvensFirst(neighbours) = to.view {
            self.pairs_fit(neighbours, to.stored)?;
        }
        let (part, parts) = to.input_part;
        Ok(Matrix {
            path: self.path.clone(),
            rows: to.first..to.first + to.width,
            stored_rows: to.stored,
            columns: part * inputs..(part + 1) * inputs,
            stored_columns: parts * inputs,
            needs_bias: to.needs_bias,
            view: to.view,
        })
    }

    fn pairs_fit(&self, Neighbours { run, first, count }: Neighbours, all: usize) -> Result<()> {
        if first + count > run {
            return Err(self.error(format!("a run of {run} has no {count} elements to turn")));
        }
        self.divides(2, count).and(self.divides(run, all))
    }

    fn shape(&self, value: Value) -> Shape {
        self.graph.borrow().node(value).shape
    }

    fn float_shape(&self, role: &str, value: Value) -> Result<Shape> {
        let shape = Shape { kind: Kind::Float, ..self.shape(value) };
        self.expect(role, value, shape).map(|()| shape)
    }

    fn attention_shape(&self, Qkv { q, k, v }: Qkv, heads: Heads) -> Result<Shape> {
        self.divides(heads.kv, heads.query)?;
        let shape = Shape { width: heads.query * heads.size, ..self.float_shape("q", q)? };
        self.expect("q", q, shape)?;
        for (role, value) in [("k", k), ("v", v)] {
            self.expect(role, value, Shape { width: heads.kv * heads.size, ..shape })?;
        }
        Ok(shape)
    }

    /// The shape of the rows of `x` that `rows` name.
    fn picked_shape(&self, x: Value, rows: Value) -> Result<Shape> {
        self.unsliced(x)?;
        let picked = self.shape(rows).rows;
        self.expect("the row numbers", rows, Shape { rows: picked, width: 1, kind: Kind::Index })?;
        Ok(Shape { rows: picked, ..self.float_shape("the input", x)? })
    }

    fn unsliced(&self, value: Value) -> Result<()> {
        let extent = self.graph.borrow().extents[self.shape(value).rows.dim.0];
        if extent.slice < extent.most {
            return Err(self.error("it mixes rows, so it cannot run in slices"));
        }
        Ok(())
    }

    fn expect(&self, role: &str, value: Value, wanted: Shape) -> Result<()> {
        let found = self.shape(value);
        let problem = if found.kind != wanted.kind {
            format!("{role} is of kind {:?}, not {:?}", found.kind, wanted.kind)
        } else if found.width != wanted.width {
            format!("{role} is {} wide, not {}", found.width, wanted.width)
        } else if found.rows != wanted.rows {
            format!("{role} has a different number of rows")
        } else {
            return Ok(());
        };
        Err(self.error(problem))
    }

    fn divides(&self, part: usize, whole: usize) -> Result<()> {
        if part == 0 || !whole.is_multiple_of(part) {
            return Err(self.error(format!("{whole} is not a multiple of {part}")));
        }
        Ok(())
    }

    fn error(&self, problem: impl ToString) -> Error {
        Error::at(&self.path, problem)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_shape_names_its_node() -> Result<()> {
        let builder = Builder::default();
        let layer = builder.at("model").at("layers").at(3);
        let x = layer.floats(builder.dim(8), 48)?;
        let y = layer.at("up").linear(x, Projection::to(40))?;
        let refusal = |result: Result<Value>| result.unwrap_err().to_string();

        assert_eq!(refusal(layer.add(x, y)), "model.layers.3: the second term is 40 wide, not 48");
        assert_eq!(refusal(layer.rope(x, y)), "model.layers.3: 48 is not a multiple of 40");
        let heads = Heads { query: 3, kv: 2, size: 16 };
        let attention = layer.paged_attention(Qkv { q: x, k: y, v: y }, heads);
        assert_eq!(refusal(attention), "model.layers.3: 3 is not a multiple of 2");
        Ok(())
    }

    #[test]
    fn segment_attention_begins_a_stage() -> Result<()> {
        let builder = Builder::default();
        let rows = builder.sliced_dim(Extent { most: 100, slice: 10 });
        let g = builder.at("tower");
        let (x, segments) = (g.floats(rows, 8)?, g.indices(rows, 2)?);
        let heads = Heads { query: 1, kv: 1, size: 8 };
        let mixed = g.segment_attention(Qkv { q: x, k: x, v: x }, heads, segments)?;
        let y = g.linear(mixed, Projection::to(5))?;
        assert!(g.floats(rows, 1).is_err());
        assert!(g.paged_attention(Qkv { q: x, k: x, v: x }, heads).is_err());

        let graph = builder.finish(&[y]);
        assert_eq!(graph.stages(), 2);
        assert_eq!((graph.cost(0, 100), graph.cost(1, 100)), (0, 2 * 100 * 8 + 8 * 5));
        Ok(())
    }
}
