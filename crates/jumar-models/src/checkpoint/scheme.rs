//! Which quantizer made a checkpoint, and whether what it made can be run.

use std::path::{Path, PathBuf};

use jumar_graph::{Encoding, Error, Int4, Result};

use super::Tensors;
use super::fields::Packing;
use crate::json::Json;

const DESCRIPTION: &str = "quant_model_description";
const SPARSE_COMPRESSED: &str = "W8A8SC is not supported, because its compression is not \
    published; use the W8A8S folder that it was compressed from";
/// Tensors that call for a transformation at run time.
const TRANSFORMS: [&str; 4] =
    ["heads_rotation", "kronecker_rotation", "div.mul_scale", ".act.scales"];
/// The size of a group that is a whole row.
const WHOLE_ROW: usize = usize::MAX;

pub enum Scheme {
    Float,
    /// msModelSlim's description file, which labels each tensor.
    ModelSlim(Json),
    /// llm-compressor's format. A layer's tensors tell how it is quantized.
    CompressedTensors(Compressed),
    Awq(Grouping),
    Gptq {
        grouping: Grouping,
        zeros: Packing,
    },
    /// With the outputs and the inputs of a block, unless scales are for rows or whole tensors.
    Fp8(Option<[usize; 2]>),
}

/// What the groups of a compressed-tensors config declare, taken together.
#[derive(Default)]
pub struct Compressed {
    /// Whether any int8 layers have a scale for each token.
    pub dynamic: bool,
    /// Whether its KV scales are for int8. Those for fp8 are of no use here.
    pub int8_cache: bool,
    pub four_bit: Option<Grouping>,
    /// As in [`Scheme::Fp8`], if any layers are FP8.
    pub fp8: Option<Option<[usize; 2]>>,
    /// Whether any group has int8 weights.
    pub has_eight_bits: bool,
}

/// What a checkpoint declares about its four-bit layers.
#[derive(Clone)]
pub struct Grouping {
    /// The sizes that their groups may have. There is at least one.
    pub sizes: Vec<usize>,
    /// Whether inputs are quantized for each token.
    pub per_token: bool,
    /// Whether a layer may have no zero points.
    pub is_symmetric: bool,
    /// Whether inputs were grouped by their importance, so that every layer must say how.
    pub is_scattered: bool,
}

impl Grouping {
    /// The likely encoding of a layer whose tensors are not there.
    pub fn assume(&self, inputs: usize) -> Encoding {
        let (has_offsets, per_token) = (!self.is_symmetric, self.per_token);
        Encoding::Int4(Int4 { has_offsets, per_token, ..Int4::new(self.sizes[0], inputs) })
    }
}

/// What msModelSlim calls a layer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Label {
    Float,
    Static,
    Dynamic,
    WeightOnly,
    W4a8,
    W4a16,
    /// Only other formats have these.
    Fp8,
}

impl Label {
    pub fn has_four_bits(self) -> bool {
        matches!(self, Self::W4a8 | Self::W4a16)
    }

    fn parse(label: &str) -> Option<Self> {
        match label {
            "FLOAT" => Some(Self::Float),
            "W8A8" | "W8A8S" => Some(Self::Static),
            // A mixed layer has both sets of scales. Which MindIE uses depends on the batch, so
            // only one can give the same bits every time, and this is the more accurate.
            "W8A8_DYNAMIC" | "W8A8_MIX" => Some(Self::Dynamic),
            "W8A16" => Some(Self::WeightOnly),
            "W4A8_DYNAMIC" => Some(Self::W4a8),
            "W4A16" => Some(Self::W4a16),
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
            "awq" => awq(&json),
            "gptq" => gptq(&json),
            "fp8" => {
                json.only("fmt", "float8_e4m3fn").or_else(|_| json.only("fmt", "e4m3"))?;
                Ok(Self::Fp8(block(&json, "weight_block_size")?))
            }
            other => {
                let known = "compressed-tensors, awq, gptq and fp8";
                Err(json.error("quant_method", format!("{other:?} is not supported, only {known}")))
            }
        }
    }

    /// What it declares about the four-bit layer whose weight is stored as `name`.
    pub fn grouping(&self, name: &str) -> Result<Grouping> {
        match self {
            Self::Awq(grouping)
            | Self::Gptq { grouping, .. }
            | Self::CompressedTensors(Compressed { four_bit: Some(grouping), .. }) => {
                Ok(grouping.clone())
            }
            Self::ModelSlim(description) => {
                let per_token = Label::of(description, name)? == Label::W4a8;
                // The description has one size, for those layers that have groups at all.
                let mut sizes = vec![group_size(description, WHOLE_ROW)?, WHOLE_ROW];
                sizes.dedup();
                Ok(Grouping { sizes, per_token, is_symmetric: per_token, is_scattered: false })
            }
            _ => Err(Error::at(name, "no file says how it was quantized")),
        }
    }

    /// As in [`Self::Fp8`], if it may have FP8 layers.
    pub fn fp8(&self) -> Option<Option<[usize; 2]>> {
        match *self {
            Self::Fp8(block) => Some(block),
            Self::CompressedTensors(Compressed { fp8, .. }) => fp8,
            _ => None,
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
            let known = "W8A8, W8A8S, W8A8_DYNAMIC, W8A8_MIX, W8A16, W4A8_DYNAMIC, W4A16 and FLOAT";
            return Err(description.error(name, format!("{label} is not supported, only {known}")));
        }
    }
    Ok(Scheme::ModelSlim(description))
}

/// Its `group_size`, where -1 and 0 mean a whole row.
fn group_size(json: &Json, default: usize) -> Result<usize> {
    match json.get::<i64>("group_size")? {
        None => Ok(default),
        Some(-1 | 0) => Ok(WHOLE_ROW),
        Some(_) => json.size("group_size"),
    }
}

fn block(json: &Json, key: &str) -> Result<Option<[usize; 2]>> {
    match json.get::<[usize; 2]>(key)? {
        Some(block) if block.contains(&0) => Err(json.error(key, "a block cannot be empty")),
        block => Ok(block),
    }
}

/// The layout of AWQ's or GPTQ's tensors, which each library puts under another key. It must be one
/// of `known`, and is the first by default.
fn layout(json: &Json, keys: &[&str], known: &[&'static str]) -> Result<&'static str> {
    json.only("bits", 4)?;
    // GPTQModel's rotation goes on at run time.
    json.absent("rotation")?;
    let Some(key) = keys.iter().find(|key| json.has(key)) else { return Ok(known[0]) };
    let named = json.need::<String>(key)?;
    let unknown =
        || json.error(key, format!("{named:?} is not supported, only {}", known.join(" and ")));
    known.iter().copied().find(|it| it.eq_ignore_ascii_case(&named)).ok_or_else(unknown)
}

/// The groups of AWQ or GPTQ. GPTQModel lets some layers have other sizes.
fn weight_only(json: &Json) -> Result<Grouping> {
    let (mut sizes, exceptions) = (vec![group_size(json, 128)?], json.section("dynamic"));
    let mut is_symmetric = json.or("sym", false)?;
    for (pattern, _) in exceptions.entries() {
        is_symmetric &= exceptions.section(pattern).or("sym", true)?;
        exceptions.section(pattern).only("bits", 4)?;
        sizes.push(group_size(&exceptions.section(pattern), sizes[0])?);
    }
    Ok(Grouping { sizes, per_token: false, is_symmetric, is_scattered: false })
}

fn awq(json: &Json) -> Result<Scheme> {
    layout(json, &["version", "checkpoint_format", "format"], &["gemm"])?;
    Ok(Scheme::Awq(Grouping { is_symmetric: false, ..weight_only(json)? }))
}

fn gptq(json: &Json) -> Result<Scheme> {
    json.only("is_marlin_format", false)?;
    let zeros = match layout(json, &["checkpoint_format", "format"], &["gptq", "gptq_v2"])? {
        "gptq" => Packing::GPTQ_ZEROS,
        _ => Packing::GPTQ_V2_ZEROS,
    };
    let grouping = weight_only(json)?;
    let is_scattered = json.or("desc_act", false)? && grouping.sizes != [WHOLE_ROW];
    Ok(Scheme::Gptq { grouping: Grouping { is_scattered, ..grouping }, zeros })
}

fn compressed_tensors(json: &Json) -> Result<Scheme> {
    let known = [
        "int-quantized",
        "pack-quantized",
        "float-quantized",
        "naive-quantized",
        "mixed-precision",
    ];
    if let Some(format) = json.get::<String>("format")?.filter(|it| !known.contains(&&**it)) {
        return Err(
            json.error("format", format!("{format:?} is not supported, only {}", known.join(", ")))
        );
    }
    if json.section("transform_config").entries().next().is_some() {
        return Err(json.error("transform_config", "run-time transforms are not supported"));
    }
    let int8_cache = json.section("kv_cache_scheme").get("type")? == Some("int".to_owned());
    let mut all = Compressed { int8_cache, ..Compressed::default() };
    let groups = json.section("config_groups");
    for (name, _) in groups.entries() {
        let group = groups.section(name);
        group.absent("output_activations")?;
        let weights = group.section("weights");
        weights.only("type", "float").or_else(|_| weights.only("type", "int"))?;
        if weights.get("type")? == Some("float".to_owned()) {
            weights.only("num_bits", 8)?;
            all.fp8 = Some(block(&weights, "block_structure")?.or(all.fp8.flatten()));
        } else if weights.get("num_bits")? == Some(4) {
            all.add_four_bits(&group)?;
        } else if group.has("input_activations") {
            weights.only("num_bits", 8)?;
            weights.only("symmetric", true)?;
            weights.only("strategy", "tensor").or_else(|_| weights.only("strategy", "channel"))?;
            all.dynamic |= int8_inputs(&group)?;
            all.has_eight_bits = true;
        } else {
            return Err(groups.error(name, "integer weights with float inputs must have four bits"));
        }
    }
    Ok(Scheme::CompressedTensors(all))
}

impl Compressed {
    fn add_four_bits(&mut self, group: &Json) -> Result<()> {
        let weights = group.section("weights");
        weights.only("strategy", "channel").or_else(|_| weights.only("strategy", "group"))?;
        // Inputs in FP8 stay float, as they do beside FP8 weights.
        let inputs = group.section("input_activations");
        let per_token =
            group.has("input_activations") && inputs.or("type", "int".to_owned())? == "int";
        if per_token {
            inputs.only("dynamic", true)?;
            int8_inputs(group)?;
        }
        let (size, is_symmetric) =
            (group_size(&weights, WHOLE_ROW)?, weights.or("symmetric", true)?);
        let order = weights.get::<serde_json::Value>("actorder")?;
        let is_scattered = order.is_some_and(|it| it == true || it == "group" || it == "dynamic");
        let first = Grouping { sizes: Vec::new(), per_token, is_symmetric, is_scattered };
        let all = self.four_bit.get_or_insert(first);
        all.is_scattered &= is_scattered;
        all.sizes.push(size);
        // Tensors do not tell which group a layer is in, and float inputs are the more exact.
        all.per_token &= per_token;
        all.is_symmetric |= is_symmetric;
        // Unpacked with a scale for each row, and among int8 layers, they are read as int8.
        self.dynamic |= per_token;
        Ok(())
    }
}

/// Checks the int8 inputs of a group, and says whether each token has its own scale.
fn int8_inputs(group: &Json) -> Result<bool> {
    let inputs = group.section("input_activations");
    inputs.only("type", "int")?;
    inputs.only("num_bits", 8)?;
    let dynamic = inputs.or("dynamic", false)?;
    inputs.only("strategy", if dynamic { "token" } else { "tensor" })?;
    if dynamic {
        inputs.only("symmetric", true)?;
    }
    Ok(dynamic)
}
