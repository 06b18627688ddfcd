//! `BackendConfig`, and the keys of a model that say how it is split.

use std::collections::BTreeSet;

use jumar_graph::{Partition, Setting};
use serde_json::Value;

use super::section::{Section, whole};
use super::{Installation, model, schedule};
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
    parallelism(backend, &entry, config);
    super::links::hosts(backend, installation, config);
    schedule::read(&backend.section("ScheduleConfig"), &entry, config);
}

/// Each of `modelInstanceNumber` instances has `worldSize` devices, which `dp` divides further.
fn parallelism(backend: &Section, model: &Section, config: &mut Config) {
    let degree = |key| {
        let valid = |&degree: &i64| degree == -1 || (1..=512).contains(&degree);
        let allowed = "a whole number from 1 to 512, or -1";
        usize::try_from(model.get(key, allowed, |value| whole(value).filter(valid))?).ok()
    };
    for (key, what) in [("sp", "sequence"), ("cp", "context")] {
        let why = format!("{what} parallelism is not supported; leave it out, and split by tp");
        model.refuse(key, |value| matches!(whole(value), Some(1 | -1)), &why);
    }
    let cards = backend.get("npuDeviceIds", "lists of distinct numbers, as in [[0, 1]]", cards);
    let listed = cards.as_ref().map(|cards| (cards.len(), cards[0].len()));
    let instances = backend.number("modelInstanceNumber", 1..=10);
    let instances = instances.or(listed.map(|(instances, _)| instances)).unwrap_or(1);
    let (tp, dp) = (degree("tp"), degree("dp").unwrap_or(1));
    let world = model.number("worldSize", 1..=512).or(listed.map(|(_, world)| world));
    let pp = degree("pp").unwrap_or(1);
    let world = world.unwrap_or(tp.unwrap_or(1) * dp * pp);
    config.parallel.partition = Partition::Even(pp);
    config.origins.set(Setting::PipelineParallelSize, model.origin("pp"));
    let (moe_tp, moe_ep) = (degree("moe_tp"), degree("moe_ep").unwrap_or(1));
    if moe_ep > 1 && moe_tp.is_some_and(|moe_tp| moe_tp > 1) {
        model.reject("moe_tp", "experts split one way at a time, so it or moe_ep must be 1");
    }
    config.parallel.replicas = instances * dp;
    config.parallel.expert_parallel = moe_ep > 1;
    let replicated =
        if dp > 1 { model.origin("dp") } else { backend.origin("modelInstanceNumber") };
    config.origins.set(Setting::DataParallelSize, replicated);
    config.origins.set(Setting::EnableExpertParallel, model.origin("moe_ep"));
    // A rank table takes the place of both `worldSize` and `npuDeviceIds`.
    if backend.switch("multiNodesInferEnabled") == Some(true) {
        return;
    }

    if !world.is_multiple_of(dp * pp) || tp.is_some_and(|tp| tp * dp * pp != world) {
        let key = if tp.is_some() {
            "tp"
        } else if pp > 1 {
            "pp"
        } else {
            "dp"
        };
        let problem = format!("tp times dp times pp must be worldSize, which is {world}");
        return model.reject(key, problem);
    }
    if moe_ep > 1 && moe_tp.unwrap_or(1) * moe_ep * pp != world {
        let most = world / pp;
        model.reject("moe_ep", format_args!("it must be 1 or worldSize over pp, which is {most}"));
    }
    let cards = cards.unwrap_or_default();
    if listed.is_some() && (cards.len() != instances || cards.iter().any(|c| c.len() != world)) {
        let shape = format!("modelInstanceNumber ({instances}) lists of worldSize ({world}) ids");
        backend.reject("npuDeviceIds", format_args!("it must have {shape}"));
    }
    config.parallel.ranks = Some(world / dp / pp);
    config.compute.npu_ids = cards.concat().chunks(world / dp).map(<[_]>::to_vec).collect();
    let ranked = model.origin(if tp.is_some() { "tp" } else { "worldSize" });
    config.origins.set(Setting::TensorParallelSize, ranked);
}

fn cards(value: &Value) -> Option<Vec<Vec<usize>>> {
    let instance = |ids: &Value| {
        let ids = ids.as_array()?.iter().map(|id| whole(id)?.try_into().ok());
        let ids: Vec<usize> = ids.collect::<Option<_>>()?;
        (!ids.is_empty() && BTreeSet::from_iter(&ids).len() == ids.len()).then_some(ids)
    };
    value.as_array().filter(|lists| !lists.is_empty())?.iter().map(instance).collect()
}
