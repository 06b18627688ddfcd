//! What a graph is made of.

use std::ops::Range;

/// A row count that is known only when a step runs, such as the number of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dim(pub(crate) usize);

impl Dim {
    /// Its place in [`Graph::extents`] and [`Step::spans`](crate::Step::spans).
    pub fn index(self) -> usize {
        self.0
    }

    /// `times` rows for each unit of this dimension.
    pub fn times(self, times: usize) -> Rows {
        Rows { dim: self, times }
    }
}

/// The limits of a [`Dim`], from which all buffers are sized.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// The most that one pass through the graph covers.
    pub most: usize,
    /// The most that one step covers. Below `most`, a pass takes several steps per stage.
    pub slice: usize,
}

/// A symbolic number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// The dimension counted.
    pub dim: Dim,
    /// Rows per unit of it.
    pub times: usize,
}

impl From<Dim> for Rows {
    fn from(dim: Dim) -> Self {
        dim.times(1)
    }
}

impl Rows {
    /// The rows that a step covers, given its span of every dimension.
    pub fn within(self, spans: &[Range<usize>]) -> Range<usize> {
        let span = &spans[self.dim.0];
        span.start * self.times..span.end * self.times
    }
}

/// The type of a value's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `f32`.
    Float,
    /// `u32`: token ids and row numbers.
    Index,
}

/// Every value is a row-major matrix with a symbolic number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// How many rows.
    pub rows: Rows,
    /// Elements in each.
    pub width: usize,
    /// Their type.
    pub kind: Kind,
}

/// The result of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub(crate) usize);

impl Value {
    /// The place of its node in [`Graph::nodes`].
    pub fn index(self) -> usize {
        self.0
    }
}

/// A linear layer or an embedding table: some rows of the tensor `{path}.weight`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// The layer's name in the checkpoint.
    pub path: String,
    /// The rows used: all of them, unless the tensor fuses several projections.
    pub rows: Range<usize>,
    /// The rows that the tensor must have.
    pub stored_rows: usize,
    /// The length of a row.
    pub inputs: usize,
    /// Whether a missing bias is an error. One that is present always applies, because
    /// quantizers add biases to layers that had none.
    pub needs_bias: bool,
}

impl Matrix {
    /// The width of its product.
    pub fn outputs(&self) -> usize {
        self.rows.len()
    }
}

/// The two ways to normalise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// Divide by the root of the mean square.
    Rms,
    /// Subtract the mean first. Always has a bias.
    Layer,
}

/// A normalisation of each run of `width` elements: a whole row, or one head of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    /// The layer's name in the checkpoint.
    pub path: String,
    /// Which formula.
    pub kind: NormKind,
    /// The length of a run, and of the weight.
    pub width: usize,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// A function applied to each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU by the error function.
    Gelu,
    /// GELU by its `tanh` approximation.
    GeluTanh,
}

/// How attention divides its rows. Query head `h` reads KV head `h / group()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// Query heads.
    pub query: usize,
    /// Key and value heads.
    pub kv: usize,
    /// Elements in each.
    pub size: usize,
}

impl Heads {
    /// Query heads per KV head.
    pub fn group(self) -> usize {
        self.query / self.kv
    }
}

/// One layer's share of the KV cache.
#[derive(Clone, Debug)]
pub struct KvLayer {
    /// The attention layer's name in the checkpoint.
    pub path: String,
    /// Its heads.
    pub heads: Heads,
}

/// What scattered rows do to the rows that they land on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scatter {
    /// Take their place.
    Replace,
    /// Add to them.
    Add,
}

/// An operation. [`reference`](mod@crate::reference) defines each one.
///
/// Ops are coarse, so that a vendor's library can stand behind each. Apart from attention,
/// gather and scatter, a row of the result depends only on the same row of the operands.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each variant's description covers its fields")]
pub enum Op {
    /// Supplied by the step.
    Input,
    /// The rows of `table` that `ids` name. With `mix`, each row of the result is the sum of
    /// several, weighted by it.
    Embed { ids: Value, mix: Option<Value>, table: Matrix },
    /// `x * matrixᵀ + bias`.
    Linear { x: Value, matrix: Matrix },
    /// RMS or layer normalisation.
    Norm { x: Value, norm: Norm },
    /// `a + b`.
    Add { a: Value, b: Value },
    /// `activation(x)`.
    Activate { x: Value, activation: Activation },
    /// `activation(gate) * up`.
    Glu { gate: Value, up: Value, activation: Activation },
    /// Turns element `i` of each head with element `i + size / 2`. A row of `angles` is as wide
    /// as a head: all the cosines, then all the sines.
    Rope { x: Value, angles: Value },
    /// Writes `k` and `v` to layer `layer` of the cache, then attends causally over each
    /// sequence of the step.
    PagedAttention { q: Value, k: Value, v: Value, heads: Heads, layer: usize },
    /// Each row attends to the rows `start..end` given by its row of `segments`.
    SegmentAttention { q: Value, k: Value, v: Value, heads: Heads, segments: Value },
    /// The rows of `x` that `rows` name.
    Gather { x: Value, rows: Value },
    /// `x`, with row `i` of `source` put at `rows[i]`.
    Scatter { x: Value, rows: Value, source: Value, mode: Scatter },
    /// The same elements, with several consecutive rows read as one.
    Join { x: Value },
}

/// An op, its result's shape and its name.
#[derive(Clone, Debug)]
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
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub(crate) extents: Vec<Extent>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<Value>,
    pub(crate) kv_layers: Vec<KvLayer>,
}

impl Op {
    /// The values that it reads.
    pub fn operands(&self) -> Vec<Value> {
        match *self {
            Self::Input => vec![],
            Self::Embed { ids, mix, .. } => [Some(ids), mix].into_iter().flatten().collect(),
            Self::Linear { x, .. }
            | Self::Norm { x, .. }
            | Self::Activate { x, .. }
            | Self::Join { x } => vec![x],
            Self::Add { a, b } => vec![a, b],
            Self::Glu { gate, up, .. } => vec![gate, up],
            Self::Rope { x, angles } => vec![x, angles],
            Self::PagedAttention { q, k, v, .. } => vec![q, k, v],
            Self::SegmentAttention { q, k, v, segments, .. } => vec![q, k, v, segments],
            Self::Gather { x, rows } => vec![x, rows],
            Self::Scatter { x, rows, source, .. } => vec![x, rows, source],
        }
    }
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

    /// The node that computes `value`.
    pub fn node(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }

    /// The inputs, in the order that a step supplies them.
    pub fn inputs(&self) -> impl Iterator<Item = (Value, &Node)> {
        self.nodes().filter(|(_, node)| matches!(node.op, Op::Input))
    }

    /// The values that can be read after a step of their stage.
    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }

    /// The layers that it keeps in the KV cache.
    pub fn kv_layers(&self) -> &[KvLayer] {
        &self.kv_layers
    }

    /// How many stages a pass has. Each segment attention begins one.
    ///
    /// That op needs the keys of rows other than its own, while all that follows it, up to the
    /// next, works row by row. So a stage can run in slices of rows, as long as it finishes
    /// before the next begins. This makes a vision tower resumable, and lets the values that
    /// stay inside a stage live in buffers the size of a slice.
    pub fn stages(&self) -> usize {
        self.nodes.last().map_or(1, |node| node.stage + 1)
    }

    /// The multiplications in `stage` for one unit of a dimension, if each row attends to `keys`.
    pub fn cost(&self, stage: usize, keys: usize) -> u64 {
        let per_row = |node: &Node| match &node.op {
            Op::Linear { matrix, .. } => matrix.inputs * matrix.outputs(),
            Op::PagedAttention { .. } | Op::SegmentAttention { .. } => 2 * keys * node.shape.width,
            _ => 0,
        };
        let nodes = self.nodes.iter().filter(|node| node.stage == stage);
        nodes.map(|node| per_row(node) as u64 * node.shape.rows.times as u64).sum()
    }
}
