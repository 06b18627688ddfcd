//! What a graph is made of.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A row count that is known only when a step runs, such as the number of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Extent {
    /// The most that one pass through the graph covers.
    pub most: usize,
    /// The most that one step covers. Below `most`, a pass takes several steps per stage.
    pub slice: usize,
}

/// A symbolic number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// `f32`.
    Float,
    /// `u32`: token ids and row numbers.
    Index,
}

/// Every value is a row-major matrix with a symbolic number of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// How many rows.
    pub rows: Rows,
    /// Elements in each.
    pub width: usize,
    /// Their type.
    pub kind: Kind,
}

/// The result of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Value(pub(crate) usize);

impl Value {
    /// The place of its node in [`Graph::nodes`].
    pub fn index(self) -> usize {
        self.0
    }
}

/// A linear layer or an embedding table: the tensor `{path}.weight`, or a part of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Matrix {
    /// The layer's name in the checkpoint.
    pub path: String,
    /// The rows used: all, unless the tensor fuses several projections or ranks share it.
    pub rows: Range<usize>,
    /// The rows that the tensor must have.
    pub stored_rows: usize,
    /// The columns used: all, unless ranks share them. Their products are then partial sums, and
    /// the biases belong to the part that has the first column.
    pub columns: Range<usize>,
    /// The columns that the tensor must have.
    pub stored_columns: usize,
    /// Whether a missing bias is an error. One that is present always applies, because
    /// quantizers add biases to layers that had none.
    pub needs_bias: bool,
}

impl Matrix {
    /// The width of its product.
    pub fn outputs(&self) -> usize {
        self.rows.len()
    }

    /// The width of what it multiplies.
    pub fn inputs(&self) -> usize {
        self.columns.len()
    }
}

/// Gated MLPs, of which each row goes through a few.
///
/// A row's router logits become probabilities by softmax. It takes the `chosen` likeliest experts,
/// the lower number winning a tie, and its result is the sum of theirs, weighted by probability.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Experts {
    /// How many each row takes.
    pub chosen: usize,
    /// Whether their probabilities are rescaled to add up to 1.
    pub normalise: bool,
    /// That of each gate.
    pub activation: Activation,
    /// The number of the first that is held.
    pub first: usize,
    /// All of them, unless ranks share them. One that is not held adds nothing.
    pub held: Vec<Expert>,
}

/// `down(activation(gate(x)) * up(x))`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the formula covers the fields")]
pub struct Expert<M = Matrix> {
    pub gate: M,
    pub up: M,
    pub down: M,
}

/// The two ways to normalise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NormKind {
    /// Divide by the root of the mean square.
    Rms,
    /// Subtract the mean first. Always has a bias.
    Layer,
}

/// A normalisation of each run of `width` elements: a whole row, or one head of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU by the error function.
    Gelu,
    /// GELU by its `tanh` approximation.
    GeluTanh,
}

/// How attention divides its rows. Query head `h` reads KV head `h / group()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KvLayer {
    /// The attention layer's name in the checkpoint.
    pub path: String,
    /// Its heads.
    pub heads: Heads,
    /// Which of the checkpoint's KV heads is its first: 0, unless ranks share them.
    pub first_kv: usize,
    /// The KV heads that the checkpoint has.
    pub stored_kv: usize,
}

impl KvLayer {
    /// Which of the checkpoint's key or value channels it has.
    pub fn channels(&self) -> Range<usize> {
        self.first_kv * self.heads.size..(self.first_kv + self.heads.kv) * self.heads.size
    }
}

/// What scattered rows do to the rows that they land on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's description covers its fields")]
pub enum Op {
    /// Supplied by the step.
    Input,
    /// The rows of `table` that `ids` name. With `mix`, each row of the result is the sum of
    /// several, weighted by it. Ids count the tensor's rows, and one outside `table.rows` gives
    /// zeros.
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
    /// A mixture of experts, with a router's `logits` for each row of `x`.
    Experts { x: Value, logits: Value, experts: Experts },
    /// The sum of every rank's `x`.
    AllReduce { x: Value },
    /// Every rank's `x` side by side. This rank's become the columns `own`.
    AllGather { x: Value, own: Range<usize> },
}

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
    pub(crate) reach: Option<Reach>,
}

/// The most that a step's paged attention covers, for a backend whose workspace grows with it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reach {
    /// Positions in a sequence.
    pub context: usize,
    /// Sequences in a step.
    pub sequences: usize,
}

/// The operands of an op, borrowed in the way that the op is.
macro_rules! operands {
    ($op:expr) => {
        match $op {
            Op::Input => vec![],
            Op::Embed { ids, mix, .. } => std::iter::once(ids).chain(mix).collect(),
            Op::Linear { x, .. }
            | Op::Norm { x, .. }
            | Op::Activate { x, .. }
            | Op::Join { x }
            | Op::AllReduce { x }
            | Op::AllGather { x, .. } => vec![x],
            Op::Add { a, b } => vec![a, b],
            Op::Glu { gate, up, .. } => vec![gate, up],
            Op::Rope { x, angles } => vec![x, angles],
            Op::PagedAttention { q, k, v, .. } => vec![q, k, v],
            Op::SegmentAttention { q, k, v, segments, .. } => vec![q, k, v, segments],
            Op::Gather { x, rows } => vec![x, rows],
            Op::Scatter { x, rows, source, .. } => vec![x, rows, source],
            Op::Experts { x, logits, .. } => vec![x, logits],
        }
    };
}

impl Op {
    /// The values that it reads.
    pub fn operands(&self) -> Vec<Value> {
        let operands: Vec<&Value> = operands!(self);
        operands.into_iter().copied().collect()
    }

    pub(crate) fn operands_mut(&mut self) -> Vec<&mut Value> {
        operands!(self)
    }

    /// The matrices that it multiplies by or looks up.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Embed { table: matrix, .. } | Self::Linear { matrix, .. } => vec![matrix],
            Self::Experts { experts, .. } => experts.held.iter().flat_map(Expert::all).collect(),
            _ => vec![],
        }
    }
}

impl<M> Expert<M> {
    /// The gate, the up and the down projection.
    pub fn all(&self) -> [&M; 3] {
        [&self.gate, &self.up, &self.down]
    }

    /// The same expert, with each matrix in another form.
    pub fn map<N>(&self, convert: impl FnMut(&M) -> N) -> Expert<N> {
        let [gate, up, down] = self.all().map(convert);
        Expert { gate, up, down }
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

    /// The same graph, with a promise about its steps.
    pub fn with_reach(self, reach: Reach) -> Self {
        Self { reach: Some(reach), ..self }
    }

    /// That promise, if one was made.
    pub fn reach(&self) -> Option<Reach> {
        self.reach
    }

    /// For each value, how many nodes and outputs read it.
    pub fn readers(&self) -> Vec<usize> {
        let mut readers = vec![0; self.nodes.len()];
        let operands = self.nodes.iter().flat_map(|node| node.op.operands());
        operands.chain(self.outputs.iter().copied()).for_each(|value| readers[value.0] += 1);
        readers
    }

    /// The matrices whose products choose experts.
    pub fn routers(&self) -> impl Iterator<Item = &Matrix> {
        self.nodes.iter().flat_map(|node| match node.op {
            Op::Experts { logits, .. } => self.node(logits).op.matrices(),
            _ => vec![],
        })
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
            Op::Linear { matrix, .. } => matrix.inputs() * matrix.outputs(),
            Op::Experts { experts, .. } => {
                3 * experts.chosen * experts.held[0].gate.outputs() * node.shape.width
            }
            Op::PagedAttention { .. } | Op::SegmentAttention { .. } => 2 * keys * node.shape.width,
            _ => 0,
        };
        let nodes = self.nodes.iter().filter(|node| node.stage == stage);
        nodes.map(|node| per_row(node) as u64 * node.shape.rows.times as u64).sum()
    }
}
