//! `ModelDeployConfig`, and its one `ModelConfig`.

use std::path::Path;

use jumar_engine::{Bytes, Speculation, Truncation};
use jumar_text::{ChatSettings, ReasoningParser};
use serde_json::{Map, Value};

use super::Site;
use super::section::{Section, is_word, truth, whole};
use crate::settings::Settings;

const NO_ADAPTERS: &str = "LoRA is not supported; merge the adapter into the weights";

/// The two keys that have no default.
pub fn identity(model: &Section, settings: &mut Settings) {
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
    settings.server.model_names = vec![required("modelName", "the name that requests use")];
    settings.source.model = required("modelWeightPath", "the model's folder");
    settings.keys.insert("--model", model.path("modelWeightPath"));
    let adapters = Path::new(&settings.source.model).join("lora_adapter.json");
    if model.has("modelWeightPath") && adapters.exists() {
        model.reject("modelWeightPath", format_args!("it has a lora_adapter.json: {NO_ADAPTERS}"));
    }
}

pub fn lengths(deploy: &Section, settings: &mut Settings) {
    let engine = &mut settings.engine;
    engine.max_model_len = Some(deploy.number("maxSeqLen", 1..=1 << 24).unwrap_or(2560));
    engine.max_input_tokens = Some(deploy.number("maxInputTokenLen", 1..=1 << 22).unwrap_or(2048));
    let truncation = deploy.get("truncation", "true, false, -1, 0 or 1", |value| {
        match (whole(value), truth(value)) {
            (Some(1), _) => Some(Truncation::KeepLast),
            (Some(-1), _) | (None, Some(true)) => Some(Truncation::KeepFirst),
            (Some(0), _) | (None, Some(false)) => Some(Truncation::Refuse),
            _ => None,
        }
    });
    engine.truncation = truncation.unwrap_or(Truncation::Refuse);
    settings.keys.insert("--max-model-len", deploy.path("maxSeqLen"));
    settings.keys.insert("--max-input-tokens", deploy.path("maxInputTokenLen"));

    deploy.refuse("LoraModules", |list| list.as_array().is_some_and(Vec::is_empty), NO_ADAPTERS);
    deploy.refuse("maxLoras", |count| whole(count) == Some(0), NO_ADAPTERS);
    deploy.harmless(&["maxLoraRank", "speculationGamma"]);
}

pub fn read(model: &Section, site: &Site, settings: &mut Settings) {
    model.refuse("modelInstanceType", is_word(&["Standard"]), "only \"Standard\" is supported");
    model.harmless(&[
        "backendType",
        "trustRemoteCode",
        "async_scheduler_wait_time",
        "kv_trans_timeout",
        "kv_link_timeout",
    ]);
    let own_defaults = site.switch(model, "REMOVE_GENERATION_CONFIG_DICT") != Some(true);
    settings.engine.use_generation_config = own_defaults;
    memory(model, site, settings);
    families(model, settings);
    let params = model.get("plugin_params", "a JSON object, or one in a string", object);
    plugins(&model.within("plugin_params", params.as_ref()), settings);
}

fn memory(model: &Section, site: &Site, settings: &mut Settings) {
    let valid = |&size: &i64| size == -1 || (1..=1 << 20).contains(&size);
    let size = model.get("npuMemSize", "-1, or a whole number of GB", |v| whole(v).filter(valid));
    settings.keys.insert("--kv-cache-memory-bytes", model.path("npuMemSize"));
    match size.and_then(|size| u64::try_from(size).ok()) {
        Some(size) => settings.memory.cache = Some(Bytes(size << 30)),
        None => {
            let share = |text: &str| text.parse().ok().filter(|&n: &f64| n > 0.0 && n <= 1.0);
            let allowed = ("NPU_MEMORY_FRACTION", "above 0 and at most 1");
            settings.memory.share = Some(site.variable(model, allowed, share).unwrap_or(0.8));
        }
    }
}

/// `models`. MindIE leaves the thinking in a reply's text unless it is told otherwise.
fn families(model: &Section, settings: &mut Settings) {
    settings.chat.usual.reasoning = ReasoningParser::Off;
    let families = model.section("models");
    for name in families.keys() {
        let family = families.section(name);
        family.harmless(&["kv_cache_options", "ep_level"]);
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
        settings.chat.by_family.insert(name.into(), chat);
    }
}

fn object(value: &Value) -> Option<Map<String, Value>> {
    match value.as_str().map(str::trim) {
        Some("") => Some(Map::new()),
        Some(text) => serde_json::from_str(text).ok(),
        None => value.as_object().cloned(),
    }
}

/// Both ways of guessing tokens become ours, with guesses of the same length.
fn plugins(params: &Section, settings: &mut Settings) {
    let guessing = |tokens| Some(Speculation { tokens, shortest_match: 3, longest_match: 5 });
    let remembered = params.number("decoding_length", 1..=16).unwrap_or(16);
    let ahead = params.number("level", 3..=16).unwrap_or(4usize) - 1;
    params.harmless(&["dynamic_algo", "window", "guess_set_size", "num_speculative_tokens"]);

    let engine = &mut settings.engine;
    engine.enable_prefix_caching = false;
    for name in params.text("plugin_type").into_iter().flat_map(|names| names.split(',')) {
        match name.trim() {
            "prefix_cache" => engine.enable_prefix_caching = true,
            "memory_decoding" => engine.speculation = guessing(remembered),
            "la" => engine.speculation = guessing(ahead),
            // Prompts are always read in chunks, beside the decodes.
            "splitfuse" | "" => {}
            "mtp" => params.ignore("the mtp plugin"),
            other => params.reject(
                "plugin_type",
                format_args!("{other} is not prefix_cache, splitfuse, memory_decoding, la or mtp"),
            ),
        }
    }
}
