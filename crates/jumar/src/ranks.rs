//! Each replica's backend, from those of its ranks.

use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use jumar_graph::Backend;
use jumar_models::Model;

use crate::device::{self, Place};
use crate::settings::Settings;

/// One backend for each replica. A plan that does not fit calls this several times.
pub fn backends(settings: &Settings, model: &Model) -> Result<Vec<Box<dyn Backend>>> {
    let (split, compute) = (&settings.split, &settings.compute);
    let (ranks, replicas) = (split.ranks.unwrap_or(1), split.replicas);
    ensure!(ranks == 1, "--tensor-parallel-size: {ranks} is not supported, only 1");
    ensure!(replicas == 1, "--data-parallel-size: {replicas} is not supported, only 1");
    Ok(vec![device::backend(compute, Place::alone(compute), model)?])
}

/// `serve` calls this before it binds a port, and goes on only in the process that is to serve.
/// Any other follows that one here, and breaks when the job is over.
pub fn lead_or_follow(settings: &Settings) -> Result<ControlFlow<()>> {
    ensure!(settings.split.hosts.is_none(), "multiNodesInferEnabled: it is not supported");
    Ok(ControlFlow::Continue(()))
}
