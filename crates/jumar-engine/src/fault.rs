//! How a request that has started can fail.

use std::time::Duration;

/// Why the server could not finish a request. It ends all the request's choices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// Running this request failed. Others are not affected.
    #[error("{0}")]
    Failed(String),
    /// The request's grammar proved too costly to follow, or led nowhere.
    #[error("{field}: {problem}")]
    Grammar {
        /// The field that gave it.
        field: String,
        /// What went wrong.
        problem: String,
    },
    /// A step has been running for longer than the limit.
    #[error("the engine has made no progress for {} s (--step-timeout)", .0.as_secs_f32())]
    Stalled(Duration),
    /// The engine's thread has ended.
    #[error("the engine has stopped")]
    Stopped,
    /// A device or a rank is gone for good, and the engine has stopped for that reason.
    #[error("{0}")]
    Lost(String),
}

impl Fault {
    /// Whether the engine will never serve again.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Stopped | Self::Lost(_))
    }
}
