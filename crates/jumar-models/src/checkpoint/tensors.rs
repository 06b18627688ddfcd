//! The safetensors files of a folder: their headers, and reads from them.
//!
//! Files are read and not mapped. Mapped pages would count as resident beside the packed
//! weights, and a file that shrank would kill the process.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jumar_graph::{Error, Float, Result};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::names::Renaming;
use super::{fused, transposed};
use crate::json::Json;

/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;
/// Runs up to so many bytes apart are read together with what lies between them. A call into the
/// kernel costs about as much as copying that, and a rank of DeepSeek has 100 million such runs.
const NEAR_BYTES: usize = 4 << 10;
pub const INDEX: &str = "model.safetensors.index.json";

/// Every tensor of a checkpoint, by name.
#[derive(Default)]
pub struct Tensors(BTreeMap<String, Tensor>);

/// Where a tensor is, and what it holds.
pub struct Tensor {
    /// Its name in published checkpoints.
    pub name: String,
    /// Its name in this checkpoint, to which training may have added a prefix.
    pub(super) stored_name: String,
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its shape.
    pub shape: Vec<usize>,
    /// If it is stored transposed, the elements from the start of one column to that of the next.
    pub(super) column_pitch: Option<usize>,
    shard: Arc<Shard>,
    start: u64,
    /// The stored tensor that it is a part of, if it is not one itself.
    within: Option<String>,
}

struct Shard {
    path: PathBuf,
    file: File,
}

impl Tensors {
    /// Reads the headers. It is empty if the folder has no safetensors files.
    pub(super) fn open(folder: &Path, from_modelslim: bool) -> Result<Self> {
        let mut stored = Vec::new();
        for name in shard_names(folder, from_modelslim)? {
            stored.extend(read_shard(folder.join(name), LARGEST_HEADER)?);
        }
        let stored = fused::unfuse(stored)?;
        let renaming = Renaming::find(stored.iter().map(|tensor| tensor.stored_name.as_str()))
            .map_err(|problem| Error::at(folder.display(), problem))?;
        let mut tensors = BTreeMap::new();
        for mut tensor in stored {
            tensor.name = renaming.apply(&tensor.stored_name);
            if let Some(twin) = tensors.get(&tensor.name) {
                let Tensor { shard, stored_name, .. } = twin;
                return Err(
                    tensor.error(format!("is also in {} as {stored_name}", shard.path.display()))
                );
            }
            tensors.insert(tensor.name.clone(), tensor);
        }
        Ok(Self(tensors))
    }

    /// The tensor of that name, if there is one.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }

    /// All of them, by name.
    pub fn iter(&self) -> impl Iterator<Item = &Tensor> {
        self.0.values()
    }
}

impl Tensor {
    /// How many elements it has.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// How many bytes they take.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.bitsize() / 8
    }

    /// Whether it is stored within a larger tensor.
    pub(super) fn is_part(&self) -> bool {
        self.within.is_some()
    }

    /// Its format, if that is a float.
    pub fn float(&self) -> Option<Float> {
        match self.dtype {
            Dtype::BF16 => Some(Float::Bf16),
            Dtype::F16 => Some(Float::F16),
            Dtype::F32 => Some(Float::F32),
            _ => None,
        }
    }

    /// Fills `out` with its bytes from `offset` on.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        match self.column_pitch {
            None => self.read_stored(offset, out),
            Some(pitch) => transposed::read_bytes(self, pitch, offset, out),
        }
    }

    /// Fills `out` with runs of `run` bytes, which begin `pitch` apart from `offset` on.
    pub(super) fn read_runs(
        &self,
        offset: usize,
        run: usize,
        pitch: usize,
        out: &mut [u8],
    ) -> Result<()> {
        if run == pitch {
            return self.read(offset, out);
        }
        if pitch > NEAR_BYTES {
            let mut runs = (offset..).step_by(pitch).zip(out.chunks_mut(run));
            return runs.try_for_each(|(offset, out)| self.read(offset, out));
        }
        let mut span = [0; 8 * NEAR_BYTES];
        let count = span.len() / pitch;
        for (offset, out) in (offset..).step_by(count * pitch).zip(out.chunks_mut(count * run)) {
            let span = &mut span[..(out.len() / run - 1) * pitch + run];
            self.read(offset, span)?;
            for (out, row) in out.chunks_mut(run).zip(span.chunks(pitch)) {
                out.copy_from_slice(&row[..run]);
            }
        }
        Ok(())
    }

    /// Fills `out` from its file, from `offset` bytes past its first element on.
    pub(super) fn read_stored(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let read = self.shard.file.read_exact_at(out, self.start + offset as u64);
        read.map_err(|error| self.error(format!("cannot be read: {error}")))
    }

    /// All its elements, if each has `N` bytes.
    pub(super) fn read_all<const N: usize, T>(&self, one: impl Fn([u8; N]) -> T) -> Result<Vec<T>> {
        let mut bytes = vec![[0; N]; self.elements()];
        self.read(0, bytes.as_flattened_mut())?;
        Ok(bytes.into_iter().map(one).collect())
    }

    /// An error that names it and its file.
    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        let within = self.within.as_ref().map_or(String::new(), |name| format!(" (in {name})"));
        Error::at(
            self.shard.path.display(),
            format!("tensor {}{within} {problem}", self.stored_name),
        )
    }

    /// The matrix that begins at its element number `first`.
    pub(super) fn part(
        &self,
        name: String,
        first: usize,
        shape: [usize; 2],
        column_pitch: Option<usize>,
    ) -> Self {
        Self {
            stored_name: name.clone(),
            name,
            dtype: self.dtype,
            shape: shape.into(),
            column_pitch,
            shard: Arc::clone(&self.shard),
            start: self.start + (first * self.dtype.bitsize() / 8) as u64,
            within: Some(self.name.clone()),
        }
    }
}

/// The files to load, chosen as transformers does, or for msModelSlim's folders as MindIE does.
fn shard_names(folder: &Path, from_modelslim: bool) -> Result<BTreeSet<String>> {
    let entries = std::fs::read_dir(folder).map_err(|error| Error::at(folder.display(), error))?;
    let files = Vec::from_iter(entries.filter_map(|it| it.ok()?.file_name().into_string().ok()));
    let is_shard = |name: &&String| name.ends_with(".safetensors") && !name.starts_with('.');
    let mut names: BTreeSet<String> = files.iter().filter(is_shard).cloned().collect();
    // A quantized model is often saved beside its source.
    let wanted = if from_modelslim { "quant_model" } else { "model.safetensors" };
    if names.iter().any(|name| name.starts_with(wanted)) {
        // msModelSlim's index also names the file with a rotation, which a prediction layer needs.
        let mut listed = BTreeSet::new();
        for index in files.iter().filter(|name| from_modelslim && name.starts_with(wanted)) {
            if index.ends_with(".index.json") {
                listed.extend(listed_shards(&Json::read(&folder.join(index))?)?);
            }
        }
        names.retain(|name| name.starts_with(wanted) || listed.contains(name));
    } else if !from_modelslim
        && !names.is_empty()
        && let Some(index) = Json::read_if_present(&folder.join(INDEX))?
    {
        names = listed_shards(&index)?;
    }
    Ok(names)
}

fn listed_shards(index: &Json) -> Result<BTreeSet<String>> {
    Ok(index.need::<BTreeMap<String, String>>("weight_map")?.into_values().collect())
}

/// The tensors of one file, under the names that they have there.
pub fn read_shard(path: PathBuf, largest_header: u64) -> Result<Vec<Tensor>> {
    let (file, data_start, metadata) =
        read_header(&path, largest_header).map_err(|problem| Error::at(path.display(), problem))?;
    let (shard, mut tensors) = (Arc::new(Shard { path, file }), Vec::new());
    for (name, info) in metadata.tensors() {
        tensors.push(Tensor {
            stored_name: name.clone(),
            name,
            dtype: info.dtype,
            shape: info.shape.clone(),
            column_pitch: None,
            shard: Arc::clone(&shard),
            start: data_start + info.data_offsets.0 as u64,
            within: None,
        });
    }
    Ok(tensors)
}

/// The open file, where its data starts, and its header.
fn read_header(path: &Path, largest: u64) -> Result<(File, u64, Metadata), String> {
    let file = File::open(path).map_err(|error| format!("cannot be opened: {error}"))?;
    let size = file.metadata().map_err(|error| error.to_string())?.len();
    let truncated = |needed: u64| {
        format!("it is truncated: {size} bytes of at least {needed}; download it again")
    };

    let mut length = [0; 8];
    file.read_exact_at(&mut length, 0).map_err(|_| truncated(8))?;
    if &length == b"version " {
        return Err("it is a Git LFS pointer, not the weights; run `git lfs pull`".into());
    }
    let length = u64::from_le_bytes(length);
    if length > LARGEST_HEADER {
        return Err("it is corrupt, or not a safetensors file".into());
    }
    if length > largest {
        return Err(format!("its header of {length} bytes is over the limit of {largest}"));
    }
    let mut header = vec![0; length as usize];
    file.read_exact_at(&mut header, 8).map_err(|_| truncated(8 + length))?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|error| format!("its header is corrupt: {error}"))?;
    match (8 + length).saturating_add(metadata.data_len() as u64) {
        needed if needed > size => Err(truncated(needed)),
        _ => Ok((file, 8 + length, metadata)),
    }
}
