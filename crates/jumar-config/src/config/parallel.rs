//! How a model is spread over devices and hosts.

use std::path::PathBuf;

/// Ranks share one copy of a model, and replicas each have their own.
#[derive(Clone, Debug, PartialEq)]
pub struct Parallel {
    /// The ranks of one replica, if anything has said. Under `mpiexec` nothing needs to.
    pub ranks: Option<usize>,
    /// Give each rank whole experts, rather than a slice of every one.
    pub expert_parallel: bool,
    /// Engines behind the one port.
    pub replicas: usize,
    /// Set by `multiNodesInferEnabled`.
    pub hosts: Option<Hosts>,
    /// Whether ranks on different hosts may talk without encryption.
    pub allow_unencrypted: bool,
}

/// One model across several hosts, as MindIE describes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Hosts {
    /// `RANK_TABLE_FILE`.
    pub rank_table: Option<PathBuf>,
    /// `interNodeTLSEnabled`.
    pub encrypted: bool,
}

impl Default for Parallel {
    fn default() -> Self {
        Self {
            ranks: None,
            expert_parallel: false,
            replicas: 1,
            hosts: None,
            allow_unencrypted: false,
        }
    }
}
