//! The Rust API. It is kept for good, so it shows none of the internal crates' types.

mod reply;
mod request;

use std::fmt;
use std::path::Path;
use std::sync::{Arc, mpsc};

use jumar_config::{Config, Device, Quantization};
use jumar_frontend::{Bytes, EngineClient, Fault, Refusal};
use tokio::runtime::Runtime;

pub use self::reply::{Finish, Piece, Reply, Stream};
pub use self::request::{Message, Request};
use crate::launch::Launch;
use crate::process;

/// A loaded model. Clones share it, and requests from several threads are batched together.
///
/// Its calls block. From async code, make them where blocking is allowed.
#[derive(Clone)]
pub struct Model {
    engine: EngineClient,
    runtime: Arc<Background>,
}

/// How to load a [`Model`]. Each method does what the flag of the same name does.
#[derive(Clone, Default)]
#[must_use]
pub struct Options(Config);

/// Why a model did not load, or a request was not answered.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The model is missing, damaged or unsupported, or it does not fit in memory.
    Load(String),
    /// The request cannot be served as it is.
    Invalid(String),
    /// Too many requests are waiting. The same one may succeed later.
    Busy(String),
    /// Running the request failed.
    Failed(String),
}

/// A runtime that may be dropped inside another one, as a plain one may not.
struct Background(Option<Runtime>);

impl Model {
    /// Loads a folder or a Hugging Face id, with the default [`Options`].
    pub fn load(model: impl AsRef<Path>) -> Result<Self, Error> {
        Options::new().load(model)
    }

    /// The most tokens in a prompt and its answer.
    pub fn context(&self) -> usize {
        self.engine.context()
    }

    /// Waits for the whole answer.
    pub fn generate(&self, request: Request) -> Result<Reply, Error> {
        self.stream(request)?.finish()
    }

    /// Waits until the request is accepted, and gives the answer as it is written.
    pub fn stream(&self, request: Request) -> Result<Stream, Error> {
        let (engine, request) = (self.engine.clone(), request.into_inner());
        let ((accept, accepted), (send, events)) = (mpsc::channel(), mpsc::channel());
        let runtime = self.runtime.0.as_ref().expect("it is taken only when dropped");
        let task = runtime.spawn(async move {
            let started = engine.generate(request).await;
            _ = accept.send(started.as_ref().map(|it| it.prompts()[0].len()).map_err(Clone::clone));
            let Ok(mut generation) = started else { return };
            while let Some(event) = generation.next().await {
                _ = send.send(event);
            }
        });
        let prompt_tokens =
            accepted.recv().unwrap_or(Err(Fault::Stopped.into())).map_err(refused)?;
        Ok(Stream::new(self.clone(), task, events, prompt_tokens))
    }
}

impl Options {
    /// The defaults of `jumar serve`.
    pub fn new() -> Self {
        Self::default()
    }

    /// The branch, tag or commit of a Hugging Face model.
    pub fn revision(mut self, revision: impl Into<String>) -> Self {
        self.0.source.revision = Some(revision.into());
        self
    }

    /// Threads for the kernels, from 1 to 1,024.
    pub fn threads(mut self, threads: usize) -> Self {
        self.0.compute.threads = Some(threads);
        self
    }

    /// Ranks that share the model, from 1 to 512. By default, a large model gets one for each NUMA
    /// node. The number affects the bits of an answer.
    pub fn tensor_parallel_size(mut self, ranks: usize) -> Self {
        self.0.parallel.ranks = Some(ranks);
        self
    }

    /// The most tokens in a prompt and its answer.
    pub fn max_model_len(mut self, tokens: usize) -> Self {
        self.0.engine.max_model_len = Some(tokens);
        self
    }

    /// The bytes that the model and its requests must fit in. Requests get up to half of what the
    /// model leaves, and the KV cache the rest.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.0.memory.limit = Some(Bytes(bytes));
        self
    }

    /// Quantizes a float model as it loads, as `--quantization w8a8` does.
    pub fn w8a8(mut self) -> Self {
        self.0.compute.quantization = Some(Quantization::W8a8);
        self
    }

    /// Quantizes a float model to four bits as it loads, as `--quantization w4a8` does.
    pub fn w4a8(mut self) -> Self {
        self.0.compute.quantization = Some(Quantization::W4a8);
        self
    }

    /// Loads a folder or a Hugging Face id.
    pub fn load(self, model: impl AsRef<Path>) -> Result<Model, Error> {
        self.start(model.as_ref()).map_err(|error| Error::Load(error.to_string()))
    }

    fn start(self, model: &Path) -> anyhow::Result<Model> {
        let Self(mut config) = self;
        anyhow::ensure!(
            config.compute.threads.is_none_or(|threads| (1..=1024).contains(&threads)),
            "threads: it must be from 1 to 1024"
        );
        anyhow::ensure!(
            config.parallel.ranks.is_none_or(|ranks| (1..=512).contains(&ranks)),
            "tensor_parallel_size: it must be from 1 to 512"
        );
        anyhow::ensure!(config.engine.max_model_len != Some(0), "max_model_len: it is 0");
        config.source.model = model.to_string_lossy().into_owned();
        // Any other device is tried in a child process first, which only our own binary can be.
        config.compute.device = Some(Device::Cpu);
        let engine = Launch::prepare(&config)?.start()?.first;
        Ok(Model { engine, runtime: Arc::new(Background(Some(process::runtime()?))) })
    }
}

fn refused(refusal: Refusal) -> Error {
    let message = refusal.to_string();
    match refusal {
        Refusal::Busy { .. } | Refusal::Crowded => Error::Busy(message),
        Refusal::Fault(_) => Error::Failed(message),
        _ => Error::Invalid(message),
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Model").field("context", &self.context()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Options").finish_non_exhaustive()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Load(text) | Self::Invalid(text) | Self::Busy(text) | Self::Failed(text)) = self;
        f.write_str(text)
    }
}

impl std::error::Error for Error {}
