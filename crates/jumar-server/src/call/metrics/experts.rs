//! How many tokens each expert has had, and each rank that holds experts.

use jumar_frontend::EngineClient;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::registry::Registry;

use super::series::{label, series};

pub fn register(registry: &mut Registry, engine: &EngineClient) {
    let (mut experts, mut ranks, mut moves) = (Vec::new(), Vec::new(), Vec::new());
    for (replica, shared) in engine.expert_loads().iter().enumerate() {
        let (load, engine) = (shared.lock().clone(), label("engine", replica));
        for (number, layer) in load.layers.iter().enumerate() {
            let one = |name, at: usize, tokens: u64| {
                let own = [label("layer", number), label(name, at)];
                ([engine.clone(), own.concat()].concat(), ConstCounter::new(tokens))
            };
            experts.extend(layer.experts.iter().enumerate().map(|(at, &it)| one("expert", at, it)));
            ranks.extend((0..layer.layout.groups()).map(|at| one("rank", at, layer.of_group(at))));
        }
        moves.push((engine, ConstCounter::new(load.moves)));
    }
    if !moves.is_empty() {
        registry.register("jumar_expert_tokens", "Tokens routed to an expert", series(experts));
        registry.register("jumar_expert_rank_tokens", "Those that a rank computed", series(ranks));
        registry.register("jumar_expert_moves", "Experts copied to another rank", series(moves));
    }
}
