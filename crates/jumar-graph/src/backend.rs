//! What it takes to run graphs: compile, then load, then step.

use crate::{Cache, Checkpoint, Graph, Profile, Result, Step, Value};

/// A device, with its settings.
pub trait Backend: Send + Sync {
    /// The device and its kernels in a few words, for the log.
    fn describe(&self) -> String;

    /// Checks that every node can run and that every weight is there, without reading any.
    ///
    /// The graphs share weights of the same name. At most one of them uses the KV cache.
    fn compile(&self, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Box<dyn Compiled>>;
}

/// Graphs whose memory is known but not yet taken.
pub trait Compiled: Send {
    /// What loading and running them will need.
    fn footprint(&self) -> Footprint;

    /// Takes the memory and reads the weights, telling `progress` of each further share of
    /// [`Footprint::weights`] that has arrived.
    fn load(
        self: Box<Self>,
        checkpoint: &dyn Checkpoint,
        cache: Cache,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Program>>;
}

/// Loaded graphs and their KV cache.
pub trait Program: Send {
    /// Runs one step. After an error or a panic the program can still be used, and running the
    /// same rows again is harmless.
    fn run(&mut self, step: &Step) -> Result<()>;

    /// The rows of an output that the latest step of `graph` computed.
    fn output(&self, graph: usize, value: Value) -> &[f32];

    /// The work done since the last call. The first call starts the counting, in a backend that
    /// can count.
    fn profile(&mut self) -> Profile {
        Profile::default()
    }
}

/// Upper bounds on memory, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// The weights as the backend keeps them.
    pub weights: u64,
    /// Working space for loading and for the kernels.
    pub scratch: u64,
    /// The values of each graph at its largest step.
    pub activations: Vec<u64>,
    /// The KV cache of one token.
    pub kv_token: u64,
    /// A cache block must hold a multiple of this many tokens.
    pub block_multiple: usize,
}
