//! The ops, and the weights that they name.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{CachePool, Value};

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

/// A small tensor that is read as f32 and is never quantized, or some of its rows.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Parameter {
    /// The tensor's whole name in the checkpoint.
    pub name: String,
    /// The rows used.
    pub rows: Range<usize>,
    /// The rows that the tensor must have.
    pub stored_rows: usize,
    /// The elements in each.
    pub width: usize,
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
    /// The activation of each expert's gate projection.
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
    /// Whether the checkpoint stores the gain less 1. Reading it adds the 1, so a backend need not
    /// look at this.
    pub zero_centered: bool,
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
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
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

/// The form of causal attention over the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    /// Its heads.
    pub heads: Heads,
    /// Multiplies each product of a query and a key.
    pub scale: f64,
    /// With a sliding window, the most keys that a query sees, its own among them.
    pub window: Option<usize>,
}

impl From<Heads> for Attention {
    /// The usual form: no window, and a scale of one over the root of a head's size.
    fn from(heads: Heads) -> Self {
        Self { heads, scale: (heads.size as f64).sqrt().recip(), window: None }
    }
}

impl Attention {
    /// The pool that holds its keys and values.
    pub fn pool(self) -> CachePool {
        CachePool::of_window(self.window)
    }

    /// The positions that the query at `position` sees.
    pub fn seen(self, position: usize) -> Range<usize> {
        (position + 1).saturating_sub(self.window.unwrap_or(usize::MAX))..position + 1
    }
}

/// How the gated delta rule divides its rows. Value head `h` reads the query and the key of head
/// `h / group()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeltaHeads {
    /// Heads of queries and keys.
    pub key: usize,
    /// Heads of values, each of which has a state.
    pub value: usize,
    /// Elements in a query or a key.
    pub key_size: usize,
    /// Elements in a value.
    pub value_size: usize,
}

impl DeltaHeads {
    /// Value heads per key head.
    pub fn group(self) -> usize {
        self.value / self.key
    }
}

/// The gated delta rule. Each value head has a state `S` of `[key_size, value_size]`, in f32, which
/// takes in the tokens one at a time, so that no cut between steps can change a result:
///
/// ```text
/// k = k / sqrt(k·k + EPSILON)
/// q = q / sqrt(q·q + EPSILON) / sqrt(key_size)
/// S = S * exp(-exp(a_log) * softplus(a + dt_bias))
/// S = S + k (sigmoid(b) * (v - Sᵀk))ᵀ
/// y = Sᵀq
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the formula covers the fields")]
pub struct DeltaRule {
    pub heads: DeltaHeads,
    pub a_log: Parameter,
    pub dt_bias: Parameter,
}

impl DeltaRule {
    /// Added to the squared length of a query or a key.
    pub const EPSILON: f32 = 1e-6;
}

/// One layer's share of the KV cache.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KvLayer {
    /// The attention layer's name in the checkpoint.
    pub path: String,
    /// Its heads.
    pub heads: Heads,
    /// See [`Attention::window`].
    pub window: Option<usize>,
    /// The rotary dimension: how many elements of a key RoPE rotates.
    pub turned: usize,
    /// The norm that a key went through before that, if any.
    pub key_norm: Option<Norm>,
    /// Which of the checkpoint's KV heads is its first: 0, unless ranks share them.
    pub first_kv: usize,
    /// The KV heads that the checkpoint has.
    pub stored_kv: usize,
}

impl KvLayer {
    /// The pool that it is in.
    pub fn pool(&self) -> CachePool {
        CachePool::of_window(self.window)
    }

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
/// Ops are coarse, so that a vendor's library can stand behind each. Apart from attention, the
/// recurrent ops, gather and scatter, a row of the result depends only on the same row of the operands.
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
    /// `x * factor`.
    Scale { x: Value, factor: f32 },
    /// The columns `taken` of each run of `run` columns.
    Slice { x: Value, run: usize, taken: Range<usize> },
    /// `activation(x)`.
    Activate { x: Value, activation: Activation },
    /// `activation(gate) * up`.
    Glu { gate: Value, up: Value, activation: Activation },
    /// A row of `angles` has `n` cosines and then `n` sines. In each run of `head` elements, it
    /// turns element `i` with element `i + n`, and leaves any beyond the first `2 * n` as they are.
    Rope { x: Value, angles: Value, head: usize },
    /// Writes `k` and `v` to layer `layer` of the cache, then attends causally over each
    /// sequence of the step.
    PagedAttention { q: Value, k: Value, v: Value, attention: Attention, layer: usize },
    /// The SiLU of a causal convolution along each sequence, column by column. A row of `kernel`
    /// has one column's weights, the oldest token's first. Its state is the rows of `x` that later
    /// tokens will need.
    Convolution { x: Value, kernel: Parameter, layer: usize },
    /// The gated delta rule along each sequence. `a` and `b` have a column for each value head.
    GatedDelta { q: Value, k: Value, v: Value, a: Value, b: Value, rule: DeltaRule, layer: usize },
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
    /// A [`Sampled`](crate::Sampled) token for each row of `logits`, chosen as the step's
    /// [`sampling`](crate::Step::sampling) says. It can only end a graph.
    Sample { logits: Value },
    /// The sum of every rank's `x`.
    AllReduce { x: Value },
    /// Every rank's `x` side by side. This rank's become the columns `own`.
    AllGather { x: Value, own: Range<usize> },
}

/// The operands of an op, borrowed in the way that the op is.
macro_rules! operands {
    ($op:expr) => {
        match $op {
            Op::Input => vec![],
            Op::Embed { ids, mix, .. } => std::iter::once(ids).chain(mix).collect(),
            Op::Linear { x, .. }
            | Op::Norm { x, .. }
            | Op::Scale { x, .. }
            | Op::Slice { x, .. }
            | Op::Convolution { x, .. }
            | Op::Activate { x, .. }
            | Op::Join { x }
            | Op::Sample { logits: x }
            | Op::AllReduce { x }
            | Op::AllGather { x, .. } => vec![x],
            Op::Add { a, b } => vec![a, b],
            Op::Glu { gate, up, .. } => vec![gate, up],
            Op::Rope { x, angles, .. } => vec![x, angles],
            Op::GatedDelta { q, k, v, a, b, .. } => vec![q, k, v, a, b],
            Op::PagedAttention { q, k, v, .. } => vec![q, k, v],
            Op::SegmentAttention { q, k, v, segments, .. } => vec![q, k, v, segments],
            Op::Gather { x, rows } => vec![x, rows],
            Op::Scatter { x, rows, source, .. } => vec![x, rows, source],
            Op::Experts { x, logits, .. } => vec![x, logits],
        }
    };
}

/// A pattern for the ops that have no matrix, no parameter and nothing in the cache. The matches that
/// use it have no default, so a new op must either be listed here or say what it has.
macro_rules! plain_ops {
    () => {
        Op::Input
            | Op::Norm { .. }
            | Op::Add { .. }
            | Op::Scale { .. }
            | Op::Slice { .. }
            | Op::Activate { .. }
            | Op::Glu { .. }
            | Op::Rope { .. }
            | Op::Gather { .. }
            | Op::Scatter { .. }
            | Op::Join { .. }
            | Op::Sample { .. }
            | Op::AllReduce { .. }
            | Op::AllGather { .. }
    };
}
pub(crate) use plain_ops;

impl Op {
    /// What profiles and reports call it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Embed { .. } => "embed",
            Self::Linear { .. } => "linear",
            Self::Norm { .. } => "norm",
            Self::Add { .. } => "add",
            Self::Activate { .. } => "activate",
            Self::Glu { .. } => "glu",
            Self::Scale { .. } => "scale",
            Self::Slice { .. } => "slice",
            Self::Rope { .. } => "rope",
            Self::Convolution { .. } => "convolution",
            Self::GatedDelta { .. } => "delta rule",
            Self::PagedAttention { .. } | Self::SegmentAttention { .. } => "attention",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::Join { .. } => "join",
            Self::Experts { .. } => "experts",
            Self::Sample { .. } => "sample",
            Self::AllReduce { .. } => "all-reduce",
            Self::AllGather { .. } => "all-gather",
        }
    }

    /// The values that it reads.
    pub fn operands(&self) -> Vec<Value> {
        let operands: Vec<&Value> = operands!(self);
        operands.into_iter().copied().collect()
    }

    pub(crate) fn operands_mut(&mut self) -> Vec<&mut Value> {
        operands!(self)
    }

    /// The pool of the cache that it uses, if it uses one.
    pub fn pool(&self) -> Option<CachePool> {
        match self {
            Self::PagedAttention { attention, .. } => Some(attention.pool()),
            Self::Convolution { .. } | Self::GatedDelta { .. } => Some(CachePool::State),
            Self::Embed { .. } | Self::Linear { .. } | Self::Experts { .. } => None,
            Self::SegmentAttention { .. } | plain_ops!() => None,
        }
    }

    /// The floats in its state, if it is recurrent. Such ops number their `layer`s in order.
    pub fn state_size(&self) -> Option<usize> {
        match self {
            Self::Convolution { kernel, .. } => Some(kernel.rows.len() * (kernel.width - 1)),
            Self::GatedDelta { rule: DeltaRule { heads, .. }, .. } => {
                Some(heads.value * heads.key_size * heads.value_size)
            }
            Self::Embed { .. } | Self::Linear { .. } | Self::Experts { .. } => None,
            Self::PagedAttention { .. } | Self::SegmentAttention { .. } | plain_ops!() => None,
        }
    }

    /// The small tensors that it reads, apart from those of a norm.
    pub fn parameters(&self) -> Vec<&Parameter> {
        match self {
            Self::Convolution { kernel, .. } => vec![kernel],
            Self::GatedDelta { rule, .. } => vec![&rule.a_log, &rule.dt_bias],
            Self::Embed { .. } | Self::Linear { .. } | Self::Experts { .. } => vec![],
            Self::PagedAttention { .. } | Self::SegmentAttention { .. } | plain_ops!() => vec![],
        }
    }

    /// The matrices that it multiplies by or looks up.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Embed { table: matrix, .. } | Self::Linear { matrix, .. } => vec![matrix],
            Self::Experts { experts, .. } => experts.held.iter().flat_map(Expert::all).collect(),
            Self::Convolution { .. } | Self::GatedDelta { .. } => vec![],
            Self::PagedAttention { .. } | Self::SegmentAttention { .. } | plain_ops!() => vec![],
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
