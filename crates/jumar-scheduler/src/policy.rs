//! The choices that an operator can make about who goes first.

use std::time::Duration;

use crate::Sequence;

/// A sequence rises a level for each this many requests that arrive after it. So only so many can
/// ever pass it, however busy the server is.
const AGING_ARRIVALS: u64 = 256;
/// The tokens that the top level of the feedback queue allows. Each further level allows twice as
/// many as the one before.
const QUANTUM: usize = 32;
const FEEDBACK_LEVELS: u32 = 8;

/// When prompts are read, and in what order sequences are served. None of it changes an answer.
/// The default starts each sequence as soon as there is room, in the order that they came.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// The most prompts that a group reads from in a step.
    pub max_prefills: Option<usize>,
    /// How long the oldest in the queue waits for others to join it, unless enough come sooner.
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
    /// MindIE's policy 1: in decoding, sequences that were never preempted go first.
    PreemptedLast,
    /// By their priority.
    Priority,
    /// Multi-level feedback: those that have had the least service go first.
    Feedback,
}

/// Which of a policy's two orders is meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Prefill,
    Decode,
}

impl Policy {
    /// The level of a sequence that `newer` requests have arrived after. The lowest goes first.
    pub(crate) fn level(&self, stage: Stage, sequence: &Sequence, newer: u64) -> u64 {
        let (order, service) = match stage {
            // A preempted sequence may be mid-answer, so it resumes at the top feedback level.
            Stage::Prefill if sequence.was_preempted => (self.prefill_order, 0),
            // A prompt's length is known, so it starts at the level that it would sink to.
            Stage::Prefill => (self.prefill_order, sequence.tokens().len()),
            Stage::Decode => (self.decode_order, sequence.generated()),
        };
        let level = match order {
            Order::FirstCome => 0,
            Order::PreemptedLast => u32::from(stage == Stage::Decode && sequence.was_preempted),
            Order::Priority => sequence.prompt.priority.saturating_sub(1).into(),
            Order::Feedback => (1 + service / QUANTUM).ilog2().min(FEEDBACK_LEVELS - 1),
        };
        u64::from(level).saturating_sub(newer / AGING_ARRIVALS)
    }

    /// When the queue may start, given when its oldest arrived, how many are `waiting`, and the
    /// `places` that there are in all.
    pub(crate) fn gathered_at(&self, oldest: Duration, waiting: usize, places: usize) -> Duration {
        let full = waiting >= self.max_prefills.unwrap_or(places).min(places);
        if full { oldest } else { oldest + self.queue_delay }
    }
}

impl StageWeights {
    /// Adds a step's empty places to the `waste` since a sequence last started, and tells whether
    /// that outweighs holding up those that are `running`. With none running, it always does.
    pub(crate) fn favour_prefill(self, waste: &mut u64, running: usize, places: usize) -> bool {
        *waste += u64::from(self.decode) * (places - running) as u64;
        u64::from(self.prefill) * running as u64 <= *waste
    }
}
