//! The store of KV blocks.

use jumar_frontend::{StoreStats, Tier};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::series::{label, series};

pub fn register(registry: &mut Registry, stats: StoreStats) {
    let StoreStats { memory_bytes, disk_bytes, loaded_blocks, saved_blocks, failures } = stats;
    let tiers = || Tier::NAMES.map(|name| label("tier", name)).into_iter();
    let held = tiers().zip([memory_bytes, disk_bytes].map(ConstGauge::new));
    registry.register("jumar_kv_store_bytes", "KV blocks outside the device", series(held));
    let loaded = series(tiers().zip(loaded_blocks.map(ConstCounter::new)));
    registry.register("jumar_kv_loaded_blocks", "Blocks read in place of computing them", loaded);
    let (saved, failures) = (ConstCounter::new(saved_blocks), ConstCounter::new(failures));
    registry.register("jumar_kv_saved_blocks", "Blocks copied from the device", saved);
    registry.register("jumar_kv_load_failures", "Prompts computed because a load failed", failures);
}
