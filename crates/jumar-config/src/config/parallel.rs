//! How a model is spread over devices and hosts.

use jumar_graph::Partition;

/// Ranks share one copy of a model, and replicas each have their own.
#[derive(Clone, Debug, PartialEq)]
pub struct Parallel {
    /// The ranks of one stage, if anything has said. A launcher or a rank table can say instead.
    pub ranks: Option<usize>,
    /// Give each rank whole experts, rather than a slice of every one.
    pub expert_parallel: bool,
    /// Engines behind the one port.
    pub replicas: usize,
    /// The pipeline stages of one replica, and their layers.
    pub partition: Partition,
    /// Whether ranks on different hosts may talk without encryption.
    pub allow_unencrypted: bool,
}

impl Default for Parallel {
    fn default() -> Self {
        Self {
            ranks: None,
            expert_parallel: false,
            replicas: 1,
            partition: Partition::Even(1),
            allow_unencrypted: false,
        }
    }
}
