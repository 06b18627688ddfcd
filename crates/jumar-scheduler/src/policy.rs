//! The choices that an operator can make about who goes first.

use std::time::Duration;

/// When prompts are read, and in what order sequences are served. None of it changes an answer.
/// The default starts each sequence as soon as there is room, in the order that they came.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// The most prompts that a step reads from.
    pub max_prefills: Option<usize>,
    /// How long the oldest in the queue waits for others to join it, unless a step is full sooner.
    pub queue_delay: Duration,
    /// Weigh starting prompts against holding up the sequences that are decoding.
    pub stage_weights: Option<StageWeights>,
    /// Who starts first, and whose prompt is read first.
    pub prefill_order: Order,
    /// Who decodes first, and is the last to be preempted.
    pub decode_order: Order,
}

/// What MindIE's `supportSelectBatch` weighs. Only their ratio matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StageWeights {
    /// What a prefill costs each sequence that it holds up.
    pub prefill: u32,
    /// What a decode step wastes on each place that stands empty.
    pub decode: u32,
}

/// A way to rank sequences. Equals go in the order that they came.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// All are equal.
    #[default]
    FirstCome,
    /// In decoding, those that were never preempted go first.
    State,
    /// By their priority.
    Priority,
    /// Multi-level feedback: those that have had the least service go first.
    Feedback,
}
