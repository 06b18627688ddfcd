//! Which quantizer made a checkpoint, and whether what it made can be run.

use std::path::{Path, PathBuf};

use jumar_graph::{Error, Result};

use super::Tensors;
use crate::json::Json;

const DESCRIPTION: &str = "quant_model_description";
const SPARSE_COMPRESSED: &str = "W8A8SC is not supported, because its compression is not \
    published; use the W8A8S folder that it was compressed from";
/// Tensors that call for a transformation at run time.
const TRANSFORMS: [&str; 3] = ["heads_rotation", "kronecker_rotation", "div.mul_scale"];

pub enum Scheme {
    Float,
    /// msModelSlim's description file, which labels each tensor.
    ModelSlim(Json),
    /// llm-compressor's format. A layer is quantized if its weight is int8.
    CompressedTensors {
        dynamic: bool,
        /// Whether its KV scales are for int8. Those for fp8 are of no use here.
        int8_cache: bool,
    },
}

/// What msModelSlim calls a layer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Label {
    Float,
    Static,
    Dynamic,
    WeightOnly,
}

impl Label {
    fn parse(label: &str) -> Option<Self> {
        match label {
            "FLOAT" => Some(Self::Float),
            "W8A8" | "W8A8S" => Some(Self::Static),
            // A mixed layer has both sets of scales. Which MindIE uses depends on the batch, so
            // only one can give the same bits every time, and this is the more accurate.
            "W8A8_DYNAMIC" | "W8A8_MIX" => Some(Self::Dynamic),
            "W8A16" => Some(Self::WeightOnly),
            _ => None,
        }
    }

    /// That of the layer whose weight is stored as `name`. Writers leave some float layers out.
    pub fn of(description: &Json, name: &str) -> Result<Self> {
        let label = description.get::<String>(name)?;
        Ok(label.and_then(|label| Self::parse(&label)).unwrap_or(Self::Float))
    }
}

impl Scheme {
    pub fn detect(folder: &Path, config: &Json) -> Result<Self> {
        refuse_sparse_compression(folder, config)?;
        if let Some(path) = find_description(folder, config)? {
            return modelslim(Json::read(&path)?);
        }
        let keys = ["quantization_config", "compression_config"];
        let Some(key) = keys.into_iter().find(|key| config.has(key)) else {
            return Ok(Self::Float);
        };
        let json = config.section(key);
        match json.need::<String>("quant_method")?.as_str() {
            "compressed-tensors" => compressed_tensors(&json),
            other => {
                let problem = format!("{other:?} is not supported; use a W8A8 or a float model");
                Err(json.error("quant_method", problem))
            }
        }
    }

    pub fn refuse_transforms(tensors: &Tensors) -> Result<()> {
        match tensors.iter().find(|t| TRANSFORMS.iter().any(|name| t.name.contains(name))) {
            Some(tensor) => Err(tensor.error("needs a run-time transform, which is not supported")),
            None => Ok(()),
        }
    }
}

/// W8A8SC is compressed by a closed tool, in a format that only the 310P's hardware decodes, and
/// comes in a folder for each rank.
fn refuse_sparse_compression(folder: &Path, config: &Json) -> Result<()> {
    let is_named =
        config.get::<String>("quantize")?.is_some_and(|it| it.eq_ignore_ascii_case("w8a8sc"));
    let mut entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    if is_named || entries.any(|entry| entry.file_name().to_string_lossy().starts_with("part0-of-"))
    {
        return Err(Error::at(folder.display(), SPARSE_COMPRESSED));
    }
    Ok(())
}

fn find_description(folder: &Path, config: &Json) -> Result<Option<PathBuf>> {
    let named = |suffix: &str| Some(folder.join(format!("{DESCRIPTION}{suffix}.json")));
    let existing = |path: &PathBuf| path.exists();
    if let Some(path) = named("").filter(existing) {
        return Ok(Some(path));
    }
    if let Some(kind) = config.get::<String>("quantize")? {
        let kind = kind.to_lowercase();
        let fallback = matches!(&*kind, "w8a8_dynamic" | "w8a8_pdmix").then(|| named("_w8a8"));
        let found = named(&format!("_{kind}")).into_iter().chain(fallback.flatten()).find(existing);
        let missing = || config.error("quantize", format!("{DESCRIPTION}_{kind}.json is missing"));
        return found.map(Some).ok_or_else(missing);
    }
    // The legacy writer leaves it to the user to add `quantize`, and one file needs no such hint.
    let entries = std::fs::read_dir(folder).map_err(|error| Error::at(folder.display(), error))?;
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut found = names.filter(|name| name.starts_with(DESCRIPTION) && name.ends_with(".json"));
    match (found.next(), found.next()) {
        (Some(one), Some(other)) => {
            Err(config.error("quantize", format!("it must choose between {one} and {other}")))
        }
        (only, _) => Ok(only.map(|name| folder.join(name))),
    }
}

fn modelslim(description: Json) -> Result<Scheme> {
    description.only("is_nzcasted", false)?;
    for (name, label) in description.entries().filter(|(name, _)| name.ends_with(".weight")) {
        if label == "W8A8SC" {
            return Err(description.error(name, SPARSE_COMPRESSED));
        }
        if label.as_str().and_then(Label::parse).is_none() {
            let known = "W8A8, W8A8S, W8A8_DYNAMIC, W8A8_MIX, W8A16 and FLOAT";
            return Err(description.error(name, format!("{label} is not supported, only {known}")));
        }
    }
    Ok(Scheme::ModelSlim(description))
}

fn compressed_tensors(json: &Json) -> Result<Scheme> {
    json.only("format", "int-quantized")?;
    if json.section("transform_config").entries().next().is_some() {
        return Err(json.error("transform_config", "run-time transforms are not supported"));
    }
    let (groups, mut any_dynamic) = (json.section("config_groups"), false);
    for (name, _) in groups.entries() {
        let group = groups.section(name);
        if !group.has("input_activations") || group.has("output_activations") {
            return Err(groups.error(name, "only weights and inputs in int8 (W8A8) are supported"));
        }
        let (weights, inputs) = (group.section("weights"), group.section("input_activations"));
        for side in [&weights, &inputs] {
            side.only("type", "int")?;
            side.only("num_bits", 8)?;
        }
        weights.only("symmetric", true)?;
        weights.only("strategy", "tensor").or_else(|_| weights.only("strategy", "channel"))?;
        let dynamic = inputs.or("dynamic", false)?;
        inputs.only("strategy", if dynamic { "token" } else { "tensor" })?;
        if dynamic {
            inputs.only("symmetric", true)?;
        }
        any_dynamic |= dynamic;
    }
    let int8_cache = json.section("kv_cache_scheme").get("type")? == Some("int".to_owned());
    Ok(Scheme::CompressedTensors { dynamic: any_dynamic, int8_cache })
}
