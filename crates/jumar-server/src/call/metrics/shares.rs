//! Who is using the server, and how much of the planned memory requests hold.

use std::sync::Arc;

use jumar_frontend::{EngineClient, PoolUsage};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::series::{label, series};
use crate::tenants::{Tenant, Usage};
use crate::usage::Outcome;

pub fn register_memory(registry: &mut Registry, engine: &EngineClient) {
    let plan = engine.plan();
    let parts = plan.parts.iter().map(|it| (label("part", it.name), ConstGauge::new(it.bytes.0)));
    registry.register("jumar_planned_memory_bytes", "The parts of the plan", series(parts));

    // A model that reads only text has no memory for pictures.
    let pools = engine.pool_usage().into_iter().filter(|(_, pool)| pool.capacity > 0);
    let mut gauge = |name: &str, help: &str, value: fn(PoolUsage) -> u64| {
        let each =
            pools.clone().map(|(name, it)| (label("pool", name), ConstGauge::new(value(it))));
        registry.register(name, help, series(each));
    };
    gauge("jumar_request_memory_bytes", "Memory that requests have leased", |it| it.leased);
    gauge("jumar_request_memory_limit_bytes", "The plan's limit on that", |it| it.capacity);
    gauge("jumar_requests_waiting_for_memory", "Requests that wait for it", |it| it.waiting as u64);
}

pub fn register_tenants(registry: &mut Registry, tenants: &[Arc<Tenant>]) {
    let named = tenants.iter().filter_map(|it| Some((label("tenant", it.name.as_ref()?), it)));

    let in_progress = named.clone().map(|(name, it)| (name, ConstGauge::new(it.in_progress())));
    let help = "Requests that are being received, queued or answered";
    registry.register("jumar_tenant_requests_in_progress", help, series(in_progress));

    let requests = named.clone().flat_map(|(name, tenant)| {
        let labels = Outcome::ALL.map(|it| [name.clone(), label("outcome", it.name())].concat());
        labels.into_iter().zip(tenant.usage.requests.clone())
    });
    let help = "Requests for generation that have ended";
    registry.register("jumar_tenant_requests", help, series(requests));

    let mut counter = |name: &str, help: &str, field: fn(&Usage) -> &Counter| {
        let each = named.clone().map(|(name, tenant)| (name, field(&tenant.usage).clone()));
        registry.register(name, help, series(each));
    };
    counter("jumar_tenant_prompt_tokens", "Their prompt tokens", |it| &it.prompt_tokens);
    counter("jumar_tenant_cached_tokens", "Those found cached", |it| &it.cached_tokens);
    counter("jumar_tenant_generation_tokens", "Their generated tokens", |it| &it.generated_tokens);
}
