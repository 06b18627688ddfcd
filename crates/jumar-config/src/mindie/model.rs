//! `ModelDeployConfig`, and the entries of its `ModelConfig`.

use std::path::Path;
use std::time::Duration;

use jumar_engine::{Bytes, Speculation};
use jumar_frontend::Truncation;
use jumar_graph::Setting;
use jumar_models::DrafterSource;
use jumar_text::{ChatSettings, ReasoningParser};
use serde_json::{Map, Value};

use super::Installation;
use super::section::{Section, is_word, truth, whole};
use crate::{Config, Origin, PoolingModel, Source};

const ONLY_STANDARD: &str = "only \"Standard\" is supported";

pub fn identity(model: &Section, config: &mut Config) {
    let (name, folder) = name_and_folder(model);
    (config.server.model_names, config.source.model) = (vec![name], folder);
    config.origins.set(Setting::Model, model.origin("modelWeightPath"));
}

/// An entry after the first, which is an embedder or a reranker.
pub fn pooling(model: &Section) -> PoolingModel {
    let (name, folder) = name_and_folder(model);
    if model.has("modelWeightPath") && Path::new(&folder).join("lora_adapter.json").exists() {
        model.reject("modelWeightPath", "it has a lora_adapter.json, and takes no adapters");
    }
    model.refuse("worldSize", |size| whole(size) == Some(1), "only the first model can be divided");
    model.refuse("modelInstanceType", is_word(&["Standard"]), ONLY_STANDARD);
    model.harmless(&["backendType", "trustRemoteCode", "cpuMemSize", "npuMemSize"]);
    let (source, key) = (Source { model: folder, revision: None }, model.path("modelWeightPath"));
    PoolingModel { name, source, key: Some(key), ..PoolingModel::default() }
}

/// The two keys that have no default.
fn name_and_folder(model: &Section) -> (String, String) {
    let required = |key, what| {
        let named = |value: &Value| {
            let text = value.as_str()?.trim();
            (!text.is_empty() && !text.contains(char::is_control)).then(|| text.to_owned())
        };
        if !model.has(key) {
            model.reject(key, format_args!("it must be {what}"));
        }
        model.get(key, what, named).unwrap_or_default()
    };
    let name = required("modelName", "the name that requests use");
    let folder = required("modelWeightPath", "the model's folder");
    (name, folder)
}

pub fn lengths(deploy: &Section, config: &mut Config) {
    let Config { engine, requests, .. } = config;
    engine.max_model_len = Some(deploy.number("maxSeqLen", 1..=1 << 24).unwrap_or(2560));
    requests.max_input_tokens =
        Some(deploy.number("maxInputTokenLen", 1..=1 << 22).unwrap_or(2048));
    let truncation = deploy.get("truncation", "true, false, -1, 0 or 1", |value| {
        match (whole(value), truth(value)) {
            (Some(1), _) => Some(Truncation::KeepLast),
            (Some(-1), _) | (None, Some(true)) => Some(Truncation::KeepFirst),
            (Some(0), _) | (None, Some(false)) => Some(Truncation::Refuse),
            _ => None,
        }
    });
    requests.truncation = truncation.unwrap_or(Truncation::Refuse);
    config.origins.set(Setting::MaxModelLen, deploy.origin("maxSeqLen"));

    deploy.harmless(&["speculationGamma"]);
}

pub fn read(model: &Section, installation: &Installation, config: &mut Config) {
    model.refuse("modelInstanceType", is_word(&["Standard"]), ONLY_STANDARD);
    model.harmless(&[
        "backendType",
        "trustRemoteCode",
        "async_scheduler_wait_time",
        "kv_link_timeout",
    ]);
    // A time of 0 or less leaves the default.
    let timeout = model.get("kv_trans_timeout", "a whole number of seconds", whole);
    if let Some(seconds @ 1..) = timeout {
        config.engine.store.timeout = Duration::from_secs(seconds.min(3600) as u64);
    }
    let own_defaults = installation.switch(model, "REMOVE_GENERATION_CONFIG_DICT") != Some(true);
    config.requests.use_generation_config = own_defaults;
    memory(model, installation, config);
    families(model, config);
    let params = model.get("plugin_params", "a JSON object, or one in a string", object);
    plugins(&model.within("plugin_params", params.as_ref()), config);
}

fn memory(model: &Section, installation: &Installation, config: &mut Config) {
    let valid = |&size: &i64| size == -1 || (1..=1 << 20).contains(&size);
    let size = model.get("npuMemSize", "-1, or a whole number of GB", |v| whole(v).filter(valid));
    config.origins.set(Setting::KvCacheMemoryBytes, model.origin("npuMemSize"));
    match size.and_then(|size| u64::try_from(size).ok()) {
        Some(size) => config.memory.cache = Some(Bytes(size << 30)),
        None => {
            let share = |text: &str| text.parse().ok().filter(|&n: &f64| n > 0.0 && n <= 1.0);
            let variable = "NPU_MEMORY_FRACTION";
            let share = installation.variable(model, (variable, "above 0 and at most 1"), share);
            if share.is_some() {
                config.origins.set(Setting::GpuMemoryUtilization, Origin::Variable(variable));
            }
            config.memory.share = Some(share.unwrap_or(0.8));
        }
    }
}

/// `models`. MindIE leaves the thinking in a reply's text unless it is told otherwise.
fn families(model: &Section, config: &mut Config) {
    config.chat.usual.reasoning = ReasoningParser::Off;
    let families = model.section("models");
    for name in families.keys() {
        let family = families.section(name);
        family.harmless(&["kv_cache_options"]);
        super::splits::experts(name, &family, config);
        let reasoning = match family.switch("enable_reasoning") {
            Some(true) => ReasoningParser::Auto,
            _ => ReasoningParser::Off,
        };
        let options = family.section("tool_call_options");
        let tool_calls = options.text("tool_call_parser").and_then(|parser| {
            parser.parse().map_err(|error| options.reject("tool_call_parser", error)).ok()
        });
        let template = family.text("chat_template").map(Into::into);
        let chat = ChatSettings { template, reasoning, tool_calls, ..ChatSettings::default() };
        config.chat.by_family.insert(name.into(), chat);
    }
}

fn object(value: &Value) -> Option<Map<String, Value>> {
    match value.as_str().map(str::trim) {
        Some("") => Some(Map::new()),
        Some(text) => serde_json::from_str(text).ok(),
        None => value.as_object().cloned(),
    }
}

/// MindIE's `memory_decoding` and `la` both become prompt lookup, with drafts of the same length.
fn plugins(params: &Section, config: &mut Config) {
    let lookup = |tokens| Some((Speculation::ngram(tokens, 3..=5), None));
    let remembered = params.number("decoding_length", 1..=16).unwrap_or(16);
    let ahead = params.number("level", 3..=16).unwrap_or(4usize) - 1;
    let predicted = params.number("num_speculative_tokens", 0..=64).unwrap_or(1usize).max(1);
    params.harmless(&["dynamic_algo", "window", "guess_set_size"]);

    let (engine, mut guessing) = (&mut config.engine, None);
    engine.enable_prefix_caching = false;
    for name in params.text("plugin_type").into_iter().flat_map(|names| names.split(',')) {
        match name.trim() {
            "prefix_cache" => engine.enable_prefix_caching = true,
            "memory_decoding" => guessing = lookup(remembered),
            "la" => guessing = lookup(ahead),
            // Prompts are always read in chunks, beside the decodes.
            "splitfuse" | "" => {}
            "mtp" => {
                let layer = Some(DrafterSource::PredictionLayer);
                guessing = Some((Speculation::drafting(predicted), layer));
            }
            other => params.reject(
                "plugin_type",
                format_args!("{other} is not prefix_cache, splitfuse, memory_decoding, la or mtp"),
            ),
        }
    }
    if let Some((speculation, drafter)) = guessing {
        (engine.speculation, config.drafter) = (Some(speculation), drafter);
        config.speculates_by_default = false;
    }
    config.origins.set(Setting::SpeculativeConfig, params.origin("plugin_type"));
}
