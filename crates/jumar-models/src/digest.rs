//! A digest of a model, by which stored cache blocks are known to be its own.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use blake3::{Hash, Hasher};
use jumar_graph::{Error, Result};

use crate::{Model, Tensor};

/// The bytes that one thread reads at a time.
const PIECE: usize = 1 << 20;

impl Model {
    /// Covers its configs and every byte of its weights, which `threads` threads read. A sample would
    /// miss a fine-tune of a few rows. A draft model's weights are left out, as they change no answer.
    pub fn digest(&self, threads: usize) -> Result<[u8; 32]> {
        let mut hasher = Hasher::new_derive_key("jumar model");
        let drafter = self.drafter.as_ref().map(|drafter| drafter.config());
        hasher.update(
            format!("{:?} {:?} {drafter:?}", self.overrides, self.weights.narrow).as_bytes(),
        );
        for digest in self.config_digests()?.into_iter().chain(self.tensor_digests(threads)?) {
            hasher.update(digest.as_bytes());
        }
        Ok(hasher.finalize().into())
    }

    /// Those of the files that describe the model, its processor and its quantization.
    fn config_digests(&self) -> Result<Vec<Hash>> {
        let folder = &self.weights.folder;
        let entries = fs::read_dir(folder).map_err(|error| Error::at(folder.display(), error))?;
        let mut names =
            Vec::from_iter(entries.filter_map(|it| it.ok()?.file_name().into_string().ok()));
        names.retain(|name| {
            let is_of_text = name.starts_with("tokenizer") || name.starts_with("generation");
            name.ends_with(".json")
                && (name.contains("config") || name.contains("quant"))
                && !is_of_text
        });
        names.sort();
        let digest = |name| {
            let path = folder.join(name);
            fs::read(&path)
                .map(|it| blake3::hash(&it))
                .map_err(|error| Error::at(path.display(), error))
        };
        names.iter().map(digest).collect()
    }

    fn tensor_digests(&self, threads: usize) -> Result<Vec<Hash>> {
        let (tensors, next) = (Vec::from_iter(self.weights.tensors().iter()), AtomicUsize::new(0));
        let work = || {
            let mut buffer = vec![0; PIECE];
            let taken = std::iter::from_fn(|| tensors.get(next.fetch_add(1, Ordering::Relaxed)));
            taken.map(|tensor| digest(tensor, &mut buffer)).collect::<Vec<_>>()
        };
        let mut digests = std::thread::scope(|scope| {
            let all = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
            all.into_iter()
                .flat_map(|it| it.join().expect("it only reads"))
                .collect::<Result<Vec<_>>>()
        })?;
        digests.sort_by_key(|digest| *digest.as_bytes());
        Ok(digests)
    }
}

fn digest(tensor: &Tensor, buffer: &mut [u8]) -> Result<Hash> {
    let mut hasher = Hasher::new();
    hasher.update(format!("{:?} {:?} {:?}", tensor.name, tensor.dtype, tensor.shape).as_bytes());
    for start in (0..tensor.bytes()).step_by(PIECE) {
        let piece = &mut buffer[..PIECE.min(tensor.bytes() - start)];
        tensor.read(start, piece)?;
        hasher.update(piece);
    }
    Ok(hasher.finalize())
}
