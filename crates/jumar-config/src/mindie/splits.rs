//! The keys that say how a model is split over its devices, and where its experts go.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use jumar_graph::{Partition, Rebalancing, Setting};
use serde_json::Value;

use super::Installation;
use super::section::{Section, is_false, whole};
use crate::config::splits::read_map;
use crate::{Config, Origin};

/// Each of `modelInstanceNumber` instances has `worldSize` devices. `dp` divides those into groups of
/// one model if its experts span them, and otherwise into replicas.
pub fn read(backend: &Section, model: &Section, config: &mut Config) {
    let degree = |key| {
        let valid = |&degree: &i64| degree == -1 || (1..=512).contains(&degree);
        let allowed = "a whole number from 1 to 512, or -1";
        usize::try_from(model.get(key, allowed, |value| whole(value).filter(valid))?).ok()
    };
    let cards = backend.get("npuDeviceIds", "lists of distinct numbers, as in [[0, 1]]", cards);
    let listed = cards.as_ref().map(|cards| (cards.len(), cards[0].len()));
    let instances = backend.number("modelInstanceNumber", 1..=10);
    let instances = instances.or(listed.map(|(instances, _)| instances)).unwrap_or(1);
    let (tp, moe_tp) = (degree("tp"), degree("moe_tp"));
    let [dp, pp, cp, sp, moe_ep] =
        ["dp", "pp", "cp", "sp", "moe_ep"].map(|key| degree(key).unwrap_or(1));
    let world = model.number("worldSize", 1..=512).or(listed.map(|(_, world)| world));
    let world = world.unwrap_or(tp.unwrap_or(1) * dp * pp * cp);
    let stage = world / pp;

    // A rank table takes the place of both `worldSize` and `npuDeviceIds`.
    let has_table = backend.switch("multiNodesInferEnabled") == Some(true);
    let tensor = tp.unwrap_or(stage / (dp * cp));
    // `moe_tp` is `tp` by default, which adds up only if each group has its own run of the experts.
    let is_by_group = moe_ep > 1 && moe_ep == dp * cp && (tp.is_some() || !has_table);
    let slices = moe_tp.unwrap_or(if is_by_group { tensor.max(1) } else { 1 });
    let shares_experts = moe_ep > 1 || dp * cp > 1 && slices > tensor;
    let (data, copies) = if shares_experts { (dp, 1) } else { (1, dp) };
    let parallel = &mut config.parallel;
    (parallel.replicas, parallel.expert_parallel) = (instances * copies, shares_experts);
    parallel.partition = Partition::Even(pp);
    let splits = &mut parallel.splits;
    (splits.data, splits.context, splits.sequence) = (data, cp, sp);
    splits.expert_slices = if shares_experts { slices } else { 1 };
    let replicated =
        if dp > 1 { model.origin("dp") } else { backend.origin("modelInstanceNumber") };
    config.origins.set(Setting::DataParallelSize, replicated);
    config.origins.set(Setting::PipelineParallelSize, model.origin("pp"));
    config.origins.set(Setting::EnableExpertParallel, model.origin("moe_ep"));
    config.origins.set(Setting::DecodeContextParallelSize, model.origin("sp"));
    config.origins.set(Setting::PrefillContextParallelSize, model.origin("cp"));
    if has_table {
        let by_tp = tp.map(|tp| tp * data * cp);
        let by_experts = shares_experts.then_some(slices * moe_ep);
        if by_tp.zip(by_experts).is_some_and(|(by_tp, by_experts)| by_tp != by_experts) {
            model.reject("moe_ep", "moe_tp times moe_ep must be tp times dp times cp");
        }
        config.parallel.ranks = by_tp.or(by_experts);
        let ranked = model.origin(if tp.is_some() { "tp" } else { "moe_ep" });
        return config.origins.set(Setting::TensorParallelSize, ranked);
    }

    let must_be_world = |key, product: &str| {
        let by_pp = if pp > 1 { " times pp" } else { "" };
        model.reject(key, format_args!("{product}{by_pp} must be worldSize, which is {world}"));
    };
    if !world.is_multiple_of(dp * pp * cp) || tp.is_some_and(|tp| tp * dp * cp != stage) {
        return match (tp, pp, cp) {
            (_, _, 2..) => must_be_world("cp", "tp times dp times cp"),
            (Some(_), ..) => must_be_world("tp", "tp times dp"),
            (_, 2.., _) => must_be_world("pp", "tp times dp"),
            _ => must_be_world("dp", "tp times dp"),
        };
    }
    if shares_experts && slices * moe_ep != stage {
        must_be_world("moe_ep", "moe_tp times moe_ep");
    }
    let cards = cards.unwrap_or_default();
    if listed.is_some() && (cards.len() != instances || cards.iter().any(|c| c.len() != world)) {
        let shape = format!("modelInstanceNumber ({instances}) lists of worldSize ({world}) ids");
        backend.reject("npuDeviceIds", format_args!("it must have {shape}"));
    }
    config.parallel.ranks = Some(stage / copies);
    config.compute.npu_ids = cards.concat().chunks(world / copies).map(<[_]>::to_vec).collect();
    let ranked = model.origin(if tp.is_some() { "tp" } else { "worldSize" });
    config.origins.set(Setting::TensorParallelSize, ranked);
}

/// The keys of the entry of `models` that has this `name`.
pub fn experts(name: &str, family: &Section, config: &mut Config) {
    let splits = &mut config.parallel.splits;
    let exchanges = family.number::<u8>("ep_level", 1..=2) == Some(2);
    // Buffers have room for every row, and each rank has its tensor group's part of every matrix.
    family.harmless(&[
        "parallel_options",
        "stream_options",
        "topk_scaling_factor",
        "enable_init_routing_cutoff",
        "alltoall_ep_buffer_scale_factors",
    ]);
    let why = "the shared expert is split by tp beside attention; leave it out";
    family.refuse("num_dangling_shared_experts", |value| matches!(whole(value), Some(0 | -1)), why);
    family.refuse("mix_shared_routing", is_false, why);

    let eplb = family.section("eplb");
    let (level, file) = (eplb.number("level", 0..=3).unwrap_or(0), eplb.text("expert_map_file"));
    let redundant = eplb.number("num_redundant_experts", 0..=1 << 16).unwrap_or(0);
    let steps = eplb.number("aggregate_threshold", 1..=1 << 30).unwrap_or(128);
    eplb.harmless(&["num_expert_update_ready_countdown", "buffer_expert_layer_num"]);
    splits.exchanges |= exchanges;
    splits.families.extend((exchanges || level > 0).then(|| name.to_owned()));
    match (level, file) {
        (0, _) => return,
        (3, _) => {
            return eplb.reject("level", "it fakes even routing, so every answer would be wrong");
        }
        (1, None) => return eplb.reject("expert_map_file", "level 1 needs a map"),
        (_, Some(file)) => {
            let map = read_map(Path::new(file));
            splits.balancing.map = map.map_err(|error| eplb.reject("expert_map_file", error)).ok();
        }
        _ => {}
    }
    if level == 2 {
        splits.balancing.redundant = redundant;
        splits.balancing.rebalancing = Some(Rebalancing { interval: steps, window: steps });
    }
    config.origins.set(Setting::EplbConfig, Origin::Key(family.path("eplb")));
}

/// The variables that ask for the experts' counts in files.
pub fn counts(model: &Section, installation: &Installation, config: &mut Config) {
    const FOLDER: &str = "MINDIE_EXPERT_HOTPOT_DUMP_PATH";
    if installation.switch(model, "MINDIE_ENABLE_EXPERT_HOTPOT_GATHER") == Some(true) {
        config.parallel.splits.counts_folder = installation.value(FOLDER).map(PathBuf::from);
        if config.parallel.splits.counts_folder.is_none() {
            model.complain(format_args!(
                "MINDIE_ENABLE_EXPERT_HOTPOT_GATHER needs a folder in {FOLDER}"
            ));
        }
    }
}

fn cards(value: &Value) -> Option<Vec<Vec<usize>>> {
    let instance = |ids: &Value| {
        let ids = ids.as_array()?.iter().map(|id| whole(id)?.try_into().ok());
        let ids: Vec<usize> = ids.collect::<Option<_>>()?;
        (!ids.is_empty() && BTreeSet::from_iter(&ids).len() == ids.len()).then_some(ids)
    };
    value.as_array().filter(|lists| !lists.is_empty())?.iter().map(instance).collect()
}
