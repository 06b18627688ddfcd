//! Recognises what is often given as a model and is not one that jumar can load.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;

use crate::{Error, files};

const ADAPTER_CONFIG: &str = "adapter_config.json";

/// Why the file at `path` cannot be the model.
pub fn refuse_file(path: &Path) -> Error {
    // Ollama's GGUF files have no extension.
    let mut magic = [0; 4];
    if path.is_file() {
        _ = File::open(path).and_then(|mut file| file.read_exact(&mut magic));
    }
    match &magic == b"GGUF" || is_gguf(&path.to_string_lossy()) {
        true => Error::Gguf(format!("{} is a GGUF file", path.display())),
        false => Error::NotAFolder(path.to_owned()),
    }
}

/// Refuses a folder that is known to hold something else. The loader reports any other fault.
pub fn check_folder(folder: &Path) -> Result<(), Error> {
    #[derive(Deserialize)]
    struct Adapter {
        base_model_name_or_path: String,
    }

    let adapter = files::read_json::<Adapter>(&folder.join(ADAPTER_CONFIG));
    let base = adapter.as_ref().map(|adapter| &*adapter.base_model_name_or_path);
    let names = files::names(folder);
    check_names(&folder.display().to_string(), names.iter().map(String::as_str), base)?;
    if folder.join("config.json").exists() {
        return Ok(());
    }
    // A trainer's output has `checkpoint-N`, and a hub's cache has `snapshots/COMMIT`.
    let snapshots = folder.join("snapshots");
    let parent = if snapshots.is_dir() { &snapshots } else { folder };
    let mut below = files::names(parent).into_iter().map(|name| parent.join(name));
    match below.find(|inner| inner.join("config.json").is_file()) {
        Some(inner) => Err(Error::Nested { folder: folder.to_owned(), inner }),
        None => Ok(()),
    }
}

/// Refuses the files called `names`, found in `place`, if their only weights are of another kind.
/// `base` is the model that an adapter among them was trained on.
pub fn check_names<'a>(
    place: &str,
    mut names: impl Iterator<Item = &'a str> + Clone,
    base: Option<&str>,
) -> Result<(), Error> {
    let is_adapter = |name: &str| name == ADAPTER_CONFIG || name.starts_with("adapter_model.");
    if names.clone().any(|name| name.ends_with(".safetensors") && !is_adapter(name)) {
        return Ok(());
    }
    if let Some(file) = names.clone().find(|name| is_adapter(name)) {
        let base = base.unwrap_or("its base model").to_owned();
        return Err(Error::Adapter { place: place.to_owned(), file: file.to_owned(), base });
    }
    match names.find(|name| is_gguf(name)) {
        Some(file) => Err(Error::Gguf(format!("{place} holds GGUF weights ({file})"))),
        None => Ok(()),
    }
}

fn is_gguf(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(".gguf")
}
