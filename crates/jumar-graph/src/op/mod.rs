//! The ops, and the weights that they name.

mod experts;
mod latent;
mod ranks;
mod weights;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::experts::{Exchanged, Expert, Experts, Routing, SigmoidRouting};
pub use self::latent::{Indexer, LatentAttention, LatentInputs};
pub use self::ranks::{Deal, Interleave, Redistribution};
pub use self::weights::{Matrix, Neighbours, Norm, NormKind, Parameter, View};
use crate::{CachePool, Value};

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
    /// Set if this rank holds only some positions. It then has one KV head, and no window.
    pub interleave: Option<Interleave>,
}

impl From<Heads> for Attention {
    /// The usual form: no window, and a scale of one over the root of a head's size.
    fn from(heads: Heads) -> Self {
        Self { heads, scale: (heads.size as f64).sqrt().recip(), window: None, interleave: None }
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
    /// See [`Attention::interleave`].
    pub interleave: Option<Interleave>,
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
/// indexer, the recurrent ops, gather and scatter, a row of the result depends only on the same row
/// of the operands.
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
    /// Each run of `x` through a linear layer of its own, with the results side by side. The
    /// matrices have one shape and one encoding.
    HeadLinear { x: Value, heads: Vec<Matrix> },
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
    /// `activation(gate) * x`, where `gate` has a single column.
    Gate { gate: Value, x: Value, activation: Activation },
    /// A row of `angles` has `n` cosines and then `n` sines. In each run of `head` elements, it
    /// turns element `i` with element `i + n`, and leaves any beyond the first `2 * n` as they are.
    Rope { x: Value, angles: Value, head: usize },
    /// Writes `k` and `v` to layer `layer` of the cache, then attends causally over each
    /// sequence of the step.
    PagedAttention { q: Value, k: Value, v: Value, attention: Attention, layer: usize },
    /// Writes a latent and a rotary key to the full pool, then attends causally over each sequence.
    LatentAttention { inputs: LatentInputs, attention: LatentAttention, layer: usize },
    /// Writes `k` to the full pool, then chooses the positions that each row is to attend to.
    Indexer { q: Value, k: Value, weights: Value, indexer: Indexer, layer: usize },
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
    /// The columns `own` of the RMS norm of a whole row, of which `x` has only those. The ranks
    /// all-reduce each row's sum of squares. One whose columns an earlier rank has too `is_copy`, and
    /// adds zero.
    SplitNorm { x: Value, norm: Norm, own: Range<usize>, is_copy: bool },
    /// This rank's part of a value that the ranks deal anew, given its part `x`.
    Redistribute { x: Value, how: Redistribution },
}

/// The operands of an op, borrowed in the way that the op is.
macro_rules! operands {
    ($op:expr) => {
        match $op {
            Op::Input => vec![],
            Op::Embed { ids, mix, .. } => std::iter::once(ids).chain(mix).collect(),
            Op::Linear { x, .. }
            | Op::HeadLinear { x, .. }
            | Op::SplitNorm { x, .. }
            | Op::Norm { x, .. }
            | Op::Scale { x, .. }
            | Op::Slice { x, .. }
            | Op::Convolution { x, .. }
            | Op::Activate { x, .. }
            | Op::Join { x }
            | Op::Sample { logits: x }
            | Op::AllReduce { x }
            | Op::Redistribute { x, .. }
            | Op::AllGather { x, .. } => vec![x],
            Op::Add { a, b } => vec![a, b],
            Op::Glu { gate, up: x, .. } | Op::Gate { gate, x, .. } => vec![gate, x],
            Op::Rope { x, angles, .. } => vec![x, angles],
            Op::GatedDelta { q, k, v, a, b, .. } => vec![q, k, v, a, b],
            Op::PagedAttention { q, k, v, .. } => vec![q, k, v],
            Op::LatentAttention { inputs, .. } => {
                let LatentInputs { q_latent, q_rope, latent, k_rope, chosen } = inputs;
                [q_latent, q_rope, latent, k_rope].into_iter().chain(chosen).collect()
            }
            Op::Indexer { q, k, weights, .. } => vec![q, k, weights],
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
            | Op::Gate { .. }
            | Op::Rope { .. }
            | Op::Gather { .. }
            | Op::Scatter { .. }
            | Op::Join { .. }
            | Op::Sample { .. }
            | Op::AllReduce { .. }
            | Op::AllGather { .. }
            | Op::SplitNorm { .. }
            | Op::Redistribute { .. }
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
            Self::HeadLinear { .. } => "head linear",
            Self::Norm { .. } => "norm",
            Self::SplitNorm { .. } => "split norm",
            Self::Gate { .. } => "gate",
            Self::LatentAttention { .. } => "latent attention",
            Self::Indexer { .. } => "indexer",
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
            Self::Redistribute { .. } => "all-to-all",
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
            Self::LatentAttention { .. } | Self::Indexer { .. } => Some(CachePool::Full),
            Self::Convolution { .. } | Self::GatedDelta { .. } => Some(CachePool::State),
            Self::Embed { .. } | Self::Linear { .. } | Self::HeadLinear { .. } => None,
            Self::Experts { .. } | Self::SegmentAttention { .. } | plain_ops!() => None,
        }
    }

    /// Which positions of its cache this rank holds, unless that is all.
    pub fn interleave(&self) -> Option<Interleave> {
        match self {
            Self::PagedAttention { attention, .. } => attention.interleave,
            Self::LatentAttention { attention, .. } => attention.interleave,
            _ => None,
        }
    }

    /// Whether it needs the step's [`Exchange`](crate::Exchange).
    pub fn exchanges(&self) -> bool {
        match self {
            Self::Redistribute { .. } => true,
            Self::Experts { experts, .. } => experts.exchanged.is_some(),
            _ => self.interleave().is_some(),
        }
    }

    /// The floats in its state, if it is recurrent. Such ops number their `layer`s in order.
    pub fn state_size(&self) -> Option<usize> {
        match self {
            Self::Convolution { kernel, .. } => Some(kernel.rows.len() * (kernel.width - 1)),
            Self::GatedDelta { rule: DeltaRule { heads, .. }, .. } => {
                Some(heads.value * heads.key_size * heads.value_size)
            }
            _ => None,
        }
    }

    /// The elements that it caches for each position, if those are one entry for all heads. Such ops
    /// number their `layer`s in order, apart from the [`kv_layers`](crate::Graph::kv_layers).
    pub fn entry_size(&self) -> Option<usize> {
        match self {
            Self::LatentAttention { attention, .. } => Some(attention.rank + attention.rope),
            Self::Indexer { indexer, .. } => Some(indexer.size),
            _ => None,
        }
    }

    /// The norm whose weights it reads.
    pub fn norm(&self) -> Option<&Norm> {
        match self {
            Self::Norm { norm, .. } | Self::SplitNorm { norm, .. } => Some(norm),
            _ => None,
        }
    }

    /// The small tensors that it reads, apart from those of a norm.
    pub fn parameters(&self) -> Vec<&Parameter> {
        match self {
            Self::Convolution { kernel, .. } => vec![kernel],
            Self::GatedDelta { rule, .. } => vec![&rule.a_log, &rule.dt_bias],
            Self::Experts { experts, .. } => match &experts.routing {
                Routing::Softmax => vec![],
                Routing::Sigmoid(routing) => vec![&routing.bias],
            },
            Self::Embed { .. } | Self::Linear { .. } | Self::HeadLinear { .. } => vec![],
            Self::LatentAttention { .. } | Self::Indexer { .. } => vec![],
            Self::PagedAttention { .. } | Self::SegmentAttention { .. } | plain_ops!() => vec![],
        }
    }

    /// The matrices that it multiplies by or looks up.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Embed { table: matrix, .. } | Self::Linear { matrix, .. } => vec![matrix],
            Self::HeadLinear { heads, .. } => heads.iter().collect(),
            Self::Experts { experts, .. } => experts.held.iter().flat_map(Expert::all).collect(),
            Self::Convolution { .. } | Self::GatedDelta { .. } => vec![],
            Self::LatentAttention { .. } | Self::Indexer { .. } => vec![],
            Self::PagedAttention { .. } | Self::SegmentAttention { .. } | plain_ops!() => vec![],
        }
    }
}
