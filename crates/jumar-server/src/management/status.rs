//! The load, as MindIE reports it to balancers. They take a 503 to mean "send nothing here".

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::Response;
use jumar_frontend::Stats;
use serde_json::{Value, json};

use super::report;
use crate::app::{App, PathName};
use crate::error::ApiError;
use crate::openapi::{Routes, about};

pub fn routes() -> Routes {
    Routes::new()
        .get("/v2/models/{name}/getSlotCount", slots, about("Free places in the batch and cache"))
        .get("/v1/status", status, about("The queues and the cache"))
        .get("/v2/status", status_by_replica, about("The same, and each replica's free room"))
        .get("/metrics-json", figures, about("Recent latency, the queues and the cache"))
}

fn load(app: &App) -> Result<Stats, ApiError> {
    app.check_ready().map(|()| app.engine.stats())
}

fn free_blocks(stats: &Stats) -> u64 {
    stats.blocks.saturating_sub(stats.used_blocks)
}

async fn slots(State(app): State<Arc<App>>, model: PathName) -> Result<Response, ApiError> {
    app.model_in_path(model)?;
    let stats = load(&app)?;
    report(json!({
        "total_slots": stats.max_sequences,
        "free_slots": stats.free_sequences,
        "available_tokens_length": free_blocks(&stats) * stats.block_size,
    }))
}

fn describe(stats: &Stats) -> Value {
    json!({
        "service": {"roleStatus": "RoleReady", "currentRole": "none"},
        "linkStatus": {"peers": []},
        "resource": {
            "availSlotsNum": stats.free_sequences,
            "availBlockNum": free_blocks(stats),
            "waitingRequestNum": stats.waiting,
            "runningRequestNum": stats.running,
            "swappedRequestNum": stats.swapped,
            "freeNpuBlockNums": free_blocks(stats),
            "freeCpuBlockNums": stats.swap_blocks.saturating_sub(stats.used_swap_blocks),
            "totalNpuBlockNums": stats.blocks,
            "totalCpuBlockNums": stats.swap_blocks,
        },
    })
}

async fn status(State(app): State<Arc<App>>) -> Result<Response, ApiError> {
    report(describe(&load(&app)?))
}

async fn status_by_replica(State(app): State<Arc<App>>) -> Result<Response, ApiError> {
    let (stats, replicas) = (load(&app)?, app.engine.replica_stats());
    let room = |(index, own): (usize, &Stats)| {
        json!({
            "dpInstId": index,
            "availSlotsNum": own.free_sequences,
            "availBlockNum": free_blocks(own),
        })
    };
    let mut facts = describe(&stats);
    let resource = &mut facts["resource"];
    resource["totalAvailNpuSlotsNum"] = stats.free_sequences.into();
    resource["totalAvailNpuBlockNum"] = free_blocks(&stats).into();
    resource["maxAvailNpuBlockNum"] = replicas.iter().map(free_blocks).max().into();
    resource["dpInstMap"] = replicas.iter().enumerate().map(room).collect();
    report(facts)
}

/// In the shape of an answer from Prometheus, whose values are strings.
async fn figures(State(app): State<Arc<App>>, headers: HeaderMap) -> Result<Response, ApiError> {
    let stats = load(&app)?;
    let instance = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    let [first_token, next_token] = app.metrics.mindie.recent_millis();
    let result = [
        ("TTFT", first_token),
        ("TBT", next_token),
        ("waitingInferRequestNum", stats.waiting),
        ("processingInferRequestNum", stats.running),
        ("remainBlocks", free_blocks(&stats)),
    ]
    .map(|(name, value)| {
        let labels = json!({"__name__": name, "job": "node", "instance": instance});
        json!({"metric": [labels], "value": value.to_string()})
    });
    report(json!({"resultType": "vector", "result": result}))
}
