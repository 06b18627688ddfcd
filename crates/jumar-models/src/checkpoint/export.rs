//! Writes a float model as a compressed-tensors W8A8 checkpoint.
//!
//! The decoder's linear layers become int8, with a scale for each row, and their inputs are
//! quantized for each token. Embeddings, the head, routers and any tower stay as they are, as in
//! llm-compressor's own recipe.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use jumar_graph::{Error, Float, Op, Result};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Value, json};

use super::Tensor;
use super::tensors::INDEX;
use crate::json::Json;
use crate::{Model, decoder};

const SHARD_BYTES: usize = 5_000_000_000;
/// About how much is read and written at a time.
const PIECE_BYTES: usize = 4 << 20;
/// The files beside the weights that belong to a model.
const COPIED: [&str; 5] = ["json", "jinja", "txt", "model", "md"];

/// What was written.
#[derive(Clone, Copy, Debug, Default)]
pub struct Exported {
    /// Layers that became int8.
    pub layers: usize,
    /// The size of all tensors.
    pub bytes: u64,
    /// Over those layers, the sum of the squared weights, and of their squared errors.
    squares: (f64, f64),
}

impl Exported {
    /// The RMS of the rounding errors, relative to that of the weights.
    pub fn weight_error(&self) -> f64 {
        (self.squares.1 / self.squares.0).sqrt()
    }
}

/// A tensor of the source, and its format if it is to become int8.
type Item<'a> = (&'a Tensor, Option<Float>);

struct Writer<'a> {
    /// Told of each further byte of the source. An error from it ends the export.
    progress: &'a dyn Fn(u64) -> Result<()>,
    exported: Exported,
}

/// Fills the empty folder `out`.
pub fn export_w8a8(
    model: &Model,
    out: &Path,
    progress: &dyn Fn(u64) -> Result<()>,
) -> Result<Exported> {
    let weights = &model.weights;
    if weights.is_quantized() {
        return Err(Error::at(weights.folder.display(), "it is quantized already"));
    }
    let body = decoder::body(&model.text, 1, 0)?;
    let routers: HashSet<_> = body.routers().collect();
    let layers: HashSet<String> = (body.nodes())
        .filter(|(_, node)| !matches!(node.op, Op::Embed { .. }))
        .flat_map(|(_, node)| node.op.matrices())
        .filter(|matrix| !routers.contains(matrix))
        .map(|matrix| format!("{}.weight", matrix.path))
        .collect();

    let (mut shards, mut filled) = (Vec::<Vec<Item>>::new(), SHARD_BYTES);
    for tensor in weights.tensors.iter() {
        let float = tensor.float().filter(|_| layers.contains(&tensor.name));
        if filled >= SHARD_BYTES {
            shards.push(Vec::new());
            filled = 0;
        }
        filled += if float.is_some() { tensor.elements() } else { tensor.bytes() };
        shards.last_mut().expect("one was just added").push((tensor, float));
    }

    let (mut writer, mut homes) =
        (Writer { progress, exported: Exported::default() }, BTreeMap::new());
    for (index, items) in shards.iter().enumerate() {
        let name = match shards.len() {
            1 => "model.safetensors".into(),
            count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
        };
        let tensors = writer.shard(items, &out.join(&name))?;
        homes.extend(tensors.into_iter().map(|tensor| (tensor, name.clone())));
    }
    copy_companions(&weights.folder, out)?;
    if shards.len() > 1 {
        let metadata = json!({ "total_size": writer.exported.bytes });
        write_json(&out.join(INDEX), &json!({ "metadata": metadata, "weight_map": homes }))?;
    }
    let config = Json::read(&weights.folder.join("config.json"))?;
    let mut config: Value = config.entries().map(|(key, value)| (key, value.clone())).collect();
    config["quantization_config"] = quantization_config(model);
    write_json(&out.join("config.json"), &config)?;
    Ok(writer.exported)
}

impl Writer<'_> {
    /// Returns the names of the tensors that it wrote.
    fn shard(&mut self, items: &[Item], path: &Path) -> Result<Vec<String>> {
        let io = |error: std::io::Error| Error::at(path.display(), error);
        let metadata = header(items).map_err(|error| Error::at(path.display(), error))?;
        let mut text = json!(metadata).to_string().into_bytes();
        text.resize(text.len().next_multiple_of(8), b' ');
        let file = File::create(path).map_err(io)?;
        file.write_all_at(&[&(text.len() as u64).to_le_bytes(), &text[..]].concat(), 0)
            .map_err(io)?;
        let put = |name: &str, offset: usize, bytes: &[u8]| {
            let start = metadata.info(name).expect("it is in the header").data_offsets.0;
            file.write_all_at(bytes, (8 + text.len() + start + offset) as u64).map_err(io)
        };

        for &(tensor, float) in items {
            // Whole rows, where they are to be scaled.
            let row = float.map_or(1, |_| tensor.bytes() / tensor.shape[0]);
            let mut piece = vec![0; PIECE_BYTES.next_multiple_of(row).min(tensor.bytes())];
            for start in (0..tensor.bytes()).step_by(piece.len().max(1)) {
                piece.truncate(tensor.bytes() - start);
                tensor.read(start, &mut piece)?;
                (self.progress)(piece.len() as u64)?;
                let Some(float) = float else {
                    put(&tensor.name, start, &piece)?;
                    continue;
                };
                let not_finite = || tensor.error("has a value that is not finite");
                let (weights, scales) = self.round(float, &piece, row).ok_or_else(not_finite)?;
                put(&tensor.name, start / float.bytes(), &weights)?;
                put(&scale_name(tensor), start / row * float.bytes(), &scales)?;
            }
            self.exported.layers += usize::from(float.is_some());
        }
        file.sync_all().map_err(io)?;
        self.exported.bytes += metadata.data_len() as u64;
        Ok(metadata.tensors().into_keys().collect())
    }

    /// Rounds rows of `row` bytes to int8. Their scales keep the model's own format, because
    /// loaders convert them to it, and so the weights are rounded against the scales as stored.
    fn round(&mut self, float: Float, rows: &[u8], row: usize) -> Option<(Vec<u8>, Vec<u8>)> {
        let mut values = vec![0.0; row / float.bytes()];
        let (mut weights, mut scales) = (Vec::new(), vec![0; rows.len() / row * float.bytes()]);
        for (row, stored) in rows.chunks(row).zip(scales.chunks_mut(float.bytes())) {
            float.decode(row, &mut values);
            let peak = values.iter().fold(0f32, |peak, x| peak.max(x.abs()));
            // Never 0, even as an f16.
            let mut scale = [(peak / 127.0).max(1e-7)];
            float.encode(&scale, stored);
            float.decode(stored, &mut scale);
            let (mut total, mut lost) = (0.0, 0.0);
            for &x in &values {
                let whole = (x / scale[0]).round_ties_even().clamp(-127.0, 127.0);
                weights.push((whole as i8).cast_unsigned());
                total += f64::from(x).powi(2);
                lost += f64::from(x - whole * scale[0]).powi(2);
            }
            let (all, all_lost) = self.exported.squares;
            self.exported.squares = total.is_finite().then_some((all + total, all_lost + lost))?;
        }
        Some((weights, scales))
    }
}

fn scale_name(weight: &Tensor) -> String {
    format!("{}_scale", weight.name)
}

fn header(items: &[Item]) -> Result<Metadata, safetensors::SafeTensorError> {
    let mut entries = Vec::new();
    for &(tensor, float) in items {
        let dtype = if float.is_some() { Dtype::I8 } else { tensor.dtype };
        entries.push((tensor.name.clone(), dtype, tensor.shape.clone()));
        entries.extend(float.map(|_| (scale_name(tensor), tensor.dtype, vec![tensor.shape[0], 1])));
    }
    // The widest first, so that every tensor is aligned for those who map the file.
    entries.sort_by_key(|(_, dtype, _)| std::cmp::Reverse(dtype.bitsize()));
    let mut end = 0;
    let place = |(name, dtype, shape): (String, Dtype, Vec<usize>)| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    };
    let format = HashMap::from([("format".into(), "pt".into())]);
    Metadata::new(Some(format), entries.into_iter().map(place).collect())
}

fn quantization_config(model: &Model) -> Value {
    let side = |strategy: &str, dynamic: bool| {
        json!({
            "type": "int", "num_bits": 8, "symmetric": true,
            "strategy": strategy, "dynamic": dynamic,
        })
    };
    let towers = ["re:.*visual.*", "re:.*vision_model.*", "re:.*connector.*"];
    let towers = towers.into_iter().filter(|_| model.vision.is_some());
    let routers = model.text.sparse.as_ref().map(|_| "re:.*mlp.gate$");
    let ignored: Vec<_> = towers.chain(routers).chain(["lm_head"]).collect();
    json!({
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "ignore": ignored,
        "config_groups": { "group_0": {
            "targets": ["Linear"],
            "weights": side("channel", false),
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
        if (belongs || name == "LICENSE") && !name.ends_with(".index.json") && path.is_file() {
            // Not `fs::copy`, which would carry over a read-only mode.
            let copied =
                std::fs::read(&path).and_then(|bytes| std::fs::write(to.join(name), bytes));
            copied.map_err(|error| Error::at(path.display(), error))?;
        }
    }
    Ok(())
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    std::fs::write(path, format!("{value:#}\n")).map_err(|error| Error::at(path.display(), error))
}
