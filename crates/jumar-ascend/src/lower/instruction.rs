//! What a graph is lowered to.

use std::ops::Range;

use jumar_graph::{Indexer, Rows, Scatter, Value};

use super::{Delta, Interleaved};
use crate::columns::Columns;
use crate::device::{Attention, Operation, Type};
use crate::weights::Vector;

/// A buffer on the device, seen as rows of `width` elements.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub buffer: usize,
    pub rows: Rows,
    pub width: usize,
    pub ty: Type,
}

/// One or a few launches. It is skipped in a step that has none of its rows.
pub struct Instruction {
    /// The node or the layer, for errors and profiles.
    pub name: String,
    pub action: Action,
    pub reads: Vec<Slot>,
    /// Its result, and then any space that it works in.
    pub writes: Vec<Slot>,
}

/// Each variant lists what it reads, and writes one result unless it says otherwise.
pub enum Action {
    /// Nothing: it uploads what the host has.
    Feed(Source),
    /// The operation's inputs, of which the `constants` are the last.
    Launch { operation: Operation, constants: Vec<Vector> },
    /// `x`, for the norm of this number.
    Norm(usize),
    /// `x`, for the linear layer of this number. It writes the integers and each row's scale, and
    /// on the first 910 it may work in a copy of `x`.
    Quantize(usize),
    /// `x`, or what `Quantize` made of it, for the linear layer of this number.
    Linear(usize),
    /// `x` and an f32 sum, to which it adds the product of the float layer of this number.
    Accumulate(usize),
    /// `x` and an f32 sum, to which it adds `x`.
    AddWide,
    /// `x`, for the adapters' factor of this number. Rows that take no adapter become zeros.
    Adapter(usize),
    /// `x`, for the linear layer of this number, which has a member for each head. Where that is a
    /// batched product, it also writes the result with the heads first.
    HeadLinear(usize),
    /// `x`, of whose runs of `grain` columns it takes those at `indices`.
    Select { grain: usize, indices: Vector },
    /// Values of so many `runs` each. It puts their runs side by side, in the type of its result.
    Concatenate { runs: usize },
    /// `q`, `k`, the cosines, the sines and the row count. It writes `q` and `k`.
    Rope,
    /// `x` and the source.
    Scatter { rows: Value, mode: Scatter },
    /// `q`, `k` and `v`. The numbers are those of the routine's stores and reaches. There are
    /// `scales` only for an int8 cache, and then `k` and `v` are int8 too.
    PagedAttention { stores: [usize; 2], reach: usize, attention: Attention, scales: Vec<Vector> },
    /// The queries' int8 part, the int8 latents, the rotary keys, and the queries' rotary part.
    Int8Latents { stores: [usize; 2], reach: usize, attention: Attention, scales: [Vector; 2] },
    /// `q` and `k`, and perhaps an indexer's result.
    LatentAttention { store: usize, reach: usize, attention: Attention },
    /// `q`, `k` and the weights. It writes only the rows that have more keys than they may choose.
    Indexer { store: usize, reach: usize, indexer: Indexer },
    /// `x`. It writes each tap's terms, as [`SumTerms`](Self::SumTerms) reads them.
    Convolution { store: usize, kernel: Vector },
    /// The delta rule's `a`. It writes `rate * softplus(a + bias)` in f32.
    LogDecay { bias: Vector, rate: Vector },
    /// Normalised `q` and `k`, `v`, the strength of each update, and the log of each decay.
    GatedDelta(Delta),
    /// `q`, `k` and `v`, each of a whole pass. It also writes the lengths of its segments.
    SegmentAttention { segments: Value, attention: Attention },
    /// The last value that has a row for each token. It writes nothing. The rows that are `kept`
    /// of it go on to become logits.
    CheckChunks { kept: Option<Value> },
    /// The router's logits, for the experts of the node `value`. It writes a [`Routing`].
    Route { value: Value, logits: Columns },
    /// The rows in the order of their experts, then a routing's `ends` and `experts`, for the
    /// linear layer of this number. After its result it writes the rows' biases, or else what
    /// `Quantize` would.
    ExpertLinear(usize),
    /// This many terms for each row, the first of every row coming first. It overwrites them.
    SumTerms(usize),
    /// `x`.
    AllReduce,
    /// `x`, for the node `value`, with the layouts of `x` and of the result.
    Redistribute { value: Value, columns: [Columns; 2] },
    /// `x` and the router's logits, with their layouts, for the experts of the node `value`. It writes
    /// the rows that come to this rank, then a routing's `experts`, `ends` and `shares`.
    Dispatch { value: Value, columns: [Columns; 2] },
    /// The results of those rows. It writes the terms of this rank's rows, which have `chosen` each.
    Combine { chosen: usize, columns: Columns },
    /// `q`, and the new rows of each store. It works in all ranks' queries and their partial results.
    Interleaved(Interleaved),
    /// A value that the caller reads. It writes nothing.
    Output { value: Value, from: Gathering },
    /// The logits. It writes the indices of the likeliest, their values, and a copy of the logits.
    Sample { value: Value, from: Gathering, zero: Vector },
    /// Nothing. It begins a stage on a chip that saturates, whose results must be watched.
    OpenWatch,
    /// Nothing. It ends that stage, and fails if a result overflowed.
    CloseWatch,
    /// Nothing. It ends a step of a tower, which would else queue a whole picture ahead of any text.
    Wait,
}

/// What the host uploads for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// An input, a slice of one, or an embedding.
    Floats(Value, Columns),
    /// An input in f32, as the residual from the stage before in a pipeline.
    Wide(Value, Columns),
    /// An input of row numbers.
    Indices(Value),
    /// The cosines of these angles, for both halves of a head of this padded size.
    Cosines(Value, usize),
    Sines(Value, usize),
    /// Only the number of rows that these angles have in a step of this stage.
    RowCount(Value, usize),
}

/// How rows on the device become whole rows on the host.
#[derive(Clone, Debug)]
pub struct Gathering {
    pub columns: Columns,
    /// Which of the whole row's columns they are: all, unless ranks share them.
    pub own: Range<usize>,
    pub width: usize,
}

/// Where the pairs of a row and one of its experts go.
#[derive(Clone, Copy)]
pub struct Routing<T> {
    /// The row of each pair, in the order of their experts. Pairs whose expert is on another rank
    /// come last.
    pub rows: T,
    /// The expert of each pair, in the same order.
    pub experts: T,
    /// For each expert, where its pairs end.
    pub ends: T,
    /// The place in that order of each row's first choice, then of each row's second, and so on.
    pub places: T,
    /// The weight of each of those choices.
    pub shares: T,
}

impl Instruction {
    /// What it writes that can be beyond the range of what it reads.
    pub fn may_overflow(&self) -> &[Slot] {
        match self.action {
            Action::Rope => &self.writes,
            Action::Launch {
                operation: Operation::Add | Operation::Multiply | Operation::SwiGlu,
                ..
            }
            | Action::Norm(_)
            | Action::Linear(_)
            | Action::HeadLinear(_)
            | Action::Adapter(_)
            | Action::ExpertLinear(_)
            | Action::Scatter { .. }
            | Action::Convolution { .. }
            | Action::GatedDelta(_)
            | Action::SumTerms(_)
            | Action::Combine { .. }
            | Action::AllReduce => &self.writes[..1],
            _ => &[],
        }
    }
}

impl Action {
    /// Whether other ranks wait for it, even in a step in which this one has no rows.
    pub fn is_awaited(&self) -> bool {
        matches!(self, Self::Redistribute { .. } | Self::Dispatch { .. } | Self::Combine { .. })
    }

    /// What a profile calls it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Feed(_) => "input",
            Self::Launch { operation: Operation::Gather { .. }, .. } => "gather",
            Self::Launch { .. } | Self::SumTerms(_) | Self::AddWide => "pointwise",
            Self::Norm(_) => "norm",
            Self::Quantize(_) => "quantize",
            Self::Linear(_) | Self::Accumulate(_) | Self::HeadLinear(_) => "linear",
            Self::Select { .. } | Self::Concatenate { .. } => "slice",
            Self::Adapter(_) => "adapter",
            Self::Rope => "rope",
            Self::Scatter { .. } => "scatter",
            Self::PagedAttention { .. } | Self::SegmentAttention { .. } => "attention",
            Self::LatentAttention { .. } | Self::Int8Latents { .. } | Self::Interleaved(_) => {
                "attention"
            }
            Self::Indexer { .. } => "indexer",
            Self::Convolution { .. } => "convolution",
            Self::LogDecay { .. } | Self::GatedDelta(_) => "delta rule",
            Self::Route { .. } | Self::ExpertLinear(_) => "experts",
            Self::AllReduce => "all-reduce",
            Self::Redistribute { .. } | Self::Dispatch { .. } | Self::Combine { .. } => {
                "all-to-all"
            }
            Self::CheckChunks { .. } | Self::Output { .. } => "output",
            Self::OpenWatch | Self::CloseWatch | Self::Wait => "output",
            Self::Sample { .. } => "sample",
        }
    }
}
