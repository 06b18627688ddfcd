//! Writes a float model as a compressed-tensors checkpoint, in W8A8 or W4A8.
//!
//! The linear layers that a [`Recipe`] names are quantized, and so are their inputs, for each
//! token. Embeddings, the head, routers and any tower stay float, as in llm-compressor's own recipe.

mod calibration;
mod recipe;
mod rounding;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use jumar_graph::{Bits, Error, Float, Result};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Value, json};

pub use self::calibration::Calibration;
pub use self::recipe::{Coverage, Recipe};
use self::rounding::Squares;
use crate::Model;
use crate::checkpoint::{INDEX, Tensor, Weights};
use crate::json::Json;

const SHARD_BYTES: usize = 5_000_000_000;
/// About how much is read and written at a time.
const PIECE_BYTES: usize = 4 << 20;
/// The files beside the weights that belong to a model.
const COPIED: [&str; 5] = ["json", "jinja", "txt", "model", "md"];
const CONFIG: &str = "config.json";

/// A folder that has everything but its `config.json`, without which nothing takes it for a model.
pub struct Exported {
    /// The decoder's linear layers that were quantized.
    pub quantized_layers: usize,
    /// The decoder's linear layers that stayed float.
    pub float_layers: usize,
    /// The size of all tensors.
    pub bytes: u64,
    squares: Squares,
    folder: PathBuf,
    config: Value,
    /// What the source's f32 matrices become in memory.
    narrow: Float,
}

impl Exported {
    /// The RMS of the rounding errors, relative to that of the weights.
    pub fn weight_error(&self) -> f64 {
        self.squares.relative_error()
    }

    /// Opens the tensors that were written.
    pub fn weights(&self) -> Result<Weights> {
        Weights::exported(&self.folder, &Json::of(CONFIG, self.config.clone()), self.narrow)
    }

    /// Completes the folder.
    pub fn write_config(&self) -> Result<()> {
        write_json(&self.folder.join(CONFIG), &self.config)
    }
}

/// A tensor of the source, and its format if it is to be quantized.
type Item<'a> = (&'a Tensor, Option<Float>);

struct Writer<'a> {
    recipe: &'a Recipe,
    /// Told of each further byte of the source.
    progress: &'a dyn Fn(u64),
    bytes: u64,
    squares: Squares,
}

/// Fills the empty folder `out`.
pub fn export(
    model: &Model,
    recipe: &Recipe,
    out: &Path,
    progress: &dyn Fn(u64),
) -> Result<Exported> {
    let weights = &model.weights;
    if recipe.quantized.is_empty() {
        let problem = format!(
            "none of its layers can be quantized; at four bits, {} must divide their inputs",
            Bits::GROUP
        );
        return Err(Error::at(weights.folder.display(), problem));
    }
    let (mut shards, mut filled) = (Vec::<Vec<Item>>::new(), SHARD_BYTES);
    for tensor in weights.tensors().iter() {
        let layer = tensor.name.strip_suffix(".weight");
        let float =
            tensor.float().filter(|_| layer.is_some_and(|it| recipe.quantized.contains(it)));
        if filled >= SHARD_BYTES {
            shards.push(Vec::new());
            filled = 0;
        }
        filled += entries((tensor, float), recipe.bits).iter().map(entry_bytes).sum::<usize>();
        shards.last_mut().expect("one was just added").push((tensor, float));
    }

    let mut writer = Writer { recipe, progress, bytes: 0, squares: Squares::default() };
    let mut weight_map = BTreeMap::new();
    for (index, items) in shards.iter().enumerate() {
        let name = match shards.len() {
            1 => "model.safetensors".into(),
            count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
        };
        let tensors = writer.shard(items, &out.join(&name))?;
        weight_map.extend(tensors.into_iter().map(|tensor| (tensor, name.clone())));
    }
    copy_companions(&weights.folder, out)?;
    if shards.len() > 1 {
        let metadata = json!({ "total_size": writer.bytes });
        write_json(&out.join(INDEX), &json!({ "metadata": metadata, "weight_map": weight_map }))?;
    }
    let config = Json::read(&weights.folder.join(CONFIG))?;
    let mut config: Value = config.entries().map(|(key, value)| (key, value.clone())).collect();
    config["quantization_config"] = quantization_config(model, recipe);
    Ok(Exported {
        quantized_layers: recipe.quantized.len(),
        float_layers: recipe.float.len(),
        bytes: writer.bytes,
        squares: writer.squares,
        folder: out.to_owned(),
        config,
        narrow: weights.narrow,
    })
}

impl Writer<'_> {
    /// Returns the names of the tensors that it wrote.
    fn shard(&mut self, items: &[Item], path: &Path) -> Result<Vec<String>> {
        let io = |error: std::io::Error| Error::at(path.display(), error);
        let metadata =
            header(items, self.recipe.bits).map_err(|error| Error::at(path.display(), error))?;
        let mut text = json!(metadata).to_string().into_bytes();
        text.resize(text.len().next_multiple_of(8), b' ');
        let file = File::create(path).map_err(io)?;
        file.write_all_at(&[&(text.len() as u64).to_le_bytes(), &text[..]].concat(), 0)
            .map_err(io)?;
        let start = |name: &str| {
            (8 + text.len() + metadata.info(name).expect("it is in the header").data_offsets.0)
                as u64
        };

        let mut out = BufWriter::with_capacity(PIECE_BYTES, &file);
        for &(tensor, quantized) in items {
            let entries = entries((tensor, quantized), self.recipe.bits);
            out.seek(SeekFrom::Start(start(&entries[0].0))).map_err(io)?;
            let scales =
                self.tensor(tensor, quantized, &mut |bytes| out.write_all(bytes).map_err(io))?;
            let shape = tensor.shape.iter().flat_map(|&size| (size as u64).to_le_bytes()).collect();
            for ((name, ..), bytes) in entries[1..].iter().zip([scales, shape]) {
                file.write_all_at(&bytes, start(name)).map_err(io)?;
            }
            (self.progress)(tensor.bytes() as u64);
        }
        out.flush().and_then(|()| file.sync_all()).map_err(io)?;
        self.bytes += metadata.data_len() as u64;
        Ok(metadata.tensors().into_keys().collect())
    }

    /// Gives `put` the new bytes of a tensor in order. Returns its scales if it is quantized.
    fn tensor(
        &mut self,
        tensor: &Tensor,
        quantized: Option<Float>,
        put: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<Vec<u8>> {
        let (mut bytes, mut scales) = (Vec::new(), Vec::new());
        let changes = quantized.is_some() || self.recipe.rescales(&tensor.name);
        let Some(float) = tensor.float().filter(|_| changes) else {
            for start in (0..tensor.bytes()).step_by(PIECE_BYTES) {
                bytes.resize(PIECE_BYTES.min(tensor.bytes() - start), 0);
                tensor.read(start, &mut bytes)?;
                put(&bytes)?;
            }
            return Ok(scales);
        };
        for_each_row(tensor, |index, row| {
            self.recipe.rescale(&tensor.name, index, row);
            if quantized.is_some() {
                self.squares.round(row, (self.recipe.bits, float), &mut bytes, &mut scales);
            } else {
                bytes.resize(row.len() * float.bytes(), 0);
                float.encode(row, &mut bytes);
            }
            put(&bytes)
        })?;
        Ok(scales)
    }
}

/// Gives `visit` each row of a float tensor, with its index. The rows of a vector are its elements.
fn for_each_row(
    tensor: &Tensor,
    mut visit: impl FnMut(usize, &mut [f32]) -> Result<()>,
) -> Result<()> {
    let float = tensor.float().ok_or_else(|| tensor.error("is not of a floating-point type"))?;
    let rows = tensor.shape[0];
    let (mut row, mut piece) = (vec![0.0; tensor.elements() / rows], Vec::new());
    let row_bytes = row.len() * float.bytes();
    let at_once = PIECE_BYTES.div_ceil(row_bytes);
    for first in (0..rows).step_by(at_once) {
        piece.resize(at_once.min(rows - first) * row_bytes, 0);
        tensor.read(first * row_bytes, &mut piece)?;
        for (index, stored) in (first..).zip(piece.chunks(row_bytes)) {
            float.decode(stored, &mut row);
            if !row.iter().fold(true, |all, x| all & x.is_finite()) {
                return Err(tensor.error("has a value that is not finite"));
            }
            visit(index, &mut row)?;
        }
    }
    Ok(())
}

/// A tensor in the header: its name, its type and its shape.
type Entry = (String, Dtype, Vec<usize>);

/// What an item is written as: its elements, and then any scales and its shape.
fn entries((tensor, float): Item, bits: Bits) -> Vec<Entry> {
    let name = |suffix: &str| format!("{}{suffix}", tensor.name);
    if float.is_none() {
        return vec![(name(""), tensor.dtype, tensor.shape.clone())];
    }
    let (rows, columns) = (tensor.shape[0], tensor.elements() / tensor.shape[0]);
    match bits {
        Bits::Eight => vec![
            (name(""), Dtype::I8, tensor.shape.clone()),
            (name("_scale"), tensor.dtype, vec![rows, 1]),
        ],
        Bits::Four => vec![
            (name("_packed"), Dtype::I32, vec![rows, columns / 8]),
            (name("_scale"), tensor.dtype, vec![rows, columns / Bits::GROUP]),
            (name("_shape"), Dtype::I64, vec![tensor.shape.len()]),
        ],
    }
}

fn entry_bytes((_, dtype, shape): &Entry) -> usize {
    shape.iter().product::<usize>() * dtype.bitsize() / 8
}

fn header(items: &[Item], bits: Bits) -> Result<Metadata, safetensors::SafeTensorError> {
    let mut entries: Vec<_> = items.iter().flat_map(|&item| entries(item, bits)).collect();
    // The widest first, so that every tensor is aligned for those who map the file.
    entries.sort_by_key(|(_, dtype, _)| std::cmp::Reverse(dtype.bitsize()));
    let mut end = 0;
    let place = |entry: Entry| {
        let start = end;
        end += entry_bytes(&entry);
        let (name, dtype, shape) = entry;
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    };
    let format = HashMap::from([("format".into(), "pt".into())]);
    Metadata::new(Some(format), entries.into_iter().map(place).collect())
}

fn quantization_config(model: &Model, recipe: &Recipe) -> Value {
    let side = |strategy: &str, dynamic: bool| {
        json!({
            "type": "int", "num_bits": 8, "symmetric": true,
            "strategy": strategy, "dynamic": dynamic,
        })
    };
    let (format, weights) = match recipe.bits {
        Bits::Eight => ("int-quantized", side("channel", false)),
        Bits::Four => {
            let mut weights = side("group", false);
            weights["num_bits"] = 4.into();
            weights["group_size"] = Bits::GROUP.into();
            ("pack-quantized", weights)
        }
    };
    let towers = ["re:.*visual.*", "re:.*vision_model.*", "re:.*connector.*"];
    let towers = towers.into_iter().filter(|_| model.vision.is_some());
    // Loaders give the decoder prefixes of their own, and a layer's experts are all treated alike.
    let pattern = |path: &String| {
        let mut modules: Vec<_> = path[model.text.prefix.len()..].split('.').collect();
        if let [.., "experts", expert, _] = &mut modules[..] {
            *expert = r"\d+";
        }
        format!("re:.*{}$", modules.join(r"\."))
    };
    // Parts that the folder has and that are not served are copied as they are.
    let is_stored = |pattern: &&str| {
        let word = pattern.trim_start_matches("re:.*").trim_end_matches(".*");
        model.weights.tensors().iter().any(|tensor| tensor.name.contains(word))
    };
    let unserved = [
        "re:.*vision_tower.*",
        "re:.*multi_modal_projector.*",
        "re:.*mm_projector.*",
        "re:.*mtp.*",
    ];
    let unserved = unserved.into_iter().filter(is_stored);
    // DeepSeek and GLM store their prediction layer as one more than the config counts.
    let (prefix, layers) = (model.text.prefix, model.text.layers);
    let predicts = model.weights.has(&format!("{prefix}.layers.{layers}.eh_proj.weight"));
    let predictor = predicts.then(|| format!(r"re:.*\.layers\.{layers}\..*"));
    let named = towers.chain(unserved).chain(["lm_head"]).map(String::from).chain(predictor);
    let ignored: BTreeSet<_> = named.chain(recipe.float.iter().map(pattern)).collect();
    json!({
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "ignore": ignored,
        "config_groups": { "group_0": {
            // Left to infer it, compressed-tensors takes W4A8 to be unpacked.
            "format": format,
            "targets": ["Linear"],
            "weights": weights,
            "input_activations": side("token", true),
        }},
    })
}

fn copy_companions(from: &Path, to: &Path) -> Result<()> {
    for entry in
        std::fs::read_dir(from).map_err(|error| Error::at(from.display(), error))?.flatten()
    {
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        let belongs =
            path.extension().is_some_and(|kind| COPIED.iter().any(|copied| kind == *copied));
        let is_rewritten = name == CONFIG || name.ends_with(".index.json");
        if (belongs || name == "LICENSE") && !is_rewritten && path.is_file() {
            // Not `fs::copy`, which would carry over a read-only mode.
            let bytes = std::fs::read(&path).map_err(|error| Error::at(path.display(), error))?;
            write_file(&to.join(name), &bytes)?;
        }
    }
    Ok(())
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    write_file(path, format!("{value:#}\n").as_bytes())
}

/// Some file systems report a full disk only when a file is synced.
fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let written =
        File::create(path).and_then(|mut file| file.write_all(bytes).and(file.sync_all()));
    written.map_err(|error| Error::at(path.display(), error))
}
