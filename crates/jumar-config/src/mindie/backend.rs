//! `BackendConfig`.

use serde_json::Value;

use super::section::Section;
use super::{Installation, model, schedule, splits};
use crate::Config;

pub fn read(backend: &Section, installation: &Installation, config: &mut Config) {
    config.requests.tokenizers = backend.number("tokenizerProcessNumber", 1..=32).unwrap_or(8);
    let no_store = |pool: &Value| pool.get("backend").is_none_or(|name| name == "");
    let own = "an outside KV store is not supported; leave it out, and give --kv-offloading-size or \
        --kv-offloading-dir for jumar's own";
    backend.refuse("kvPoolConfig", no_store, own);
    backend.harmless(&["backendName", "interNodeKmcKsfMaster", "interNodeKmcKsfStandby"]);

    let deploy = backend.section("ModelDeployConfig");
    let models = deploy.get("ModelConfig", "a list of one or more models", |models| {
        let models = models.as_array().filter(|models| !models.is_empty())?;
        models.iter().map(Value::as_object).collect::<Option<Vec<_>>>()
    });
    let entry = deploy.within("ModelConfig[0]", models.as_ref().map(|models| models[0]));
    // If the list itself is wrong, that has been said.
    if models.is_some() || !deploy.has("ModelConfig") {
        model::identity(&entry, config);
    }
    for (index, other) in models.into_iter().flatten().enumerate().skip(1) {
        let other = deploy.within(&format!("ModelConfig[{index}]"), Some(other));
        config.pooling_models.push(model::pooling(&other));
    }
    model::lengths(&deploy, config);
    super::lora::read(&deploy, config);
    model::read(&entry, installation, config);
    splits::read(backend, &entry, config);
    splits::counts(&entry, installation, config);
    super::links::hosts(backend, installation, config);
    schedule::read(&backend.section("ScheduleConfig"), &entry, config);
}
