//! What it takes to run graphs: compile, then load, then step.

use serde::{Deserialize, Serialize};

use crate::{
    BlockCopy, BlockId, ByPool, Cache, CachePool, Checkpoint, Error, Graph, LowRank, Profile,
    Result, SharedLoad, Step, Value,
};

/// A device, with its settings.
pub trait Backend: Send + Sync {
    /// The device and its kernels in a few words, for the log.
    fn describe(&self) -> String;

    /// Checks that every node can run and that every weight is there, without reading any.
    ///
    /// The graphs share weights of the same name. They share the cache too, and their ops number
    /// its layers through all the graphs in order. What the backend cannot run is refused here, with
    /// [`Error::unsupported`].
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

/// Loaded graphs and their cache.
pub trait Program: Send {
    /// Runs one step. After an error or a panic the program can still be used, and running the
    /// same rows again is harmless.
    fn run(&mut self, step: &Step) -> Result<()>;

    /// How many steps may have [begun](Self::begin) and not be finished, each in another stage.
    fn pipeline_stages(&self) -> usize {
        1
    }

    /// Starts a step of the first graph's first stage, and may return while other ranks work on it.
    /// Steps take effect in the order that they begin. If another step of that stage is
    /// [run](Self::run), or the cache is touched, those that have begun are forgotten.
    fn begin(&mut self, _: &Step) -> Result<()> {
        Ok(())
    }

    /// Ends the oldest step that has begun, which must be `step`, with the result of running it.
    fn finish(&mut self, step: &Step) -> Result<()> {
        self.run(step)
    }

    /// The rows of an output that the latest step of `graph` computed.
    fn output(&self, graph: usize, value: Value) -> &[f32];

    /// Copies whole cache blocks, in order. With the blocks of [`Cache::swap_blocks`], this swaps
    /// a sequence out and back in.
    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<()>;

    /// All that decides the bytes of a cache block, besides the weights, the tokens and the block's
    /// size. Programs that say the same can take each other's blocks.
    fn block_format(&mut self) -> Result<String> {
        Err(cannot_move_blocks())
    }

    /// Appends a block to `out`, exactly as it is stored. It takes no more than its share of
    /// [`Footprint::cache_bytes`] on every device, and a few bytes for each rank.
    fn export_block(&mut self, _: CachePool, _: BlockId, _out: &mut Vec<u8>) -> Result<()> {
        Err(cannot_move_blocks())
    }

    /// Fills a block with the bytes of one that was exported in the same format.
    fn import_block(&mut self, _: CachePool, _: BlockId, _bytes: &[u8]) -> Result<()> {
        Err(cannot_move_blocks())
    }

    /// Puts one layer of an adapter in a slot of the graph that [has them](Graph::with_adapters).
    fn write_adapter(&mut self, slot: usize, layer: &LowRank) -> Result<()> {
        layer.check(None, slot)
    }

    /// Appends the weights in one slot of an [exchanged](crate::Exchanged) layer to `words`, in the
    /// form that the backend keeps them in.
    fn read_expert(&mut self, layer: usize, slot: usize, _words: &mut Vec<f32>) -> Result<()> {
        Err(immovable(layer, slot))
    }

    /// Fills that slot with `words` that the same layer of another rank gave.
    fn write_expert(&mut self, layer: usize, slot: usize, _words: &[f32]) -> Result<()> {
        Err(immovable(layer, slot))
    }

    /// The rows that have gone to each expert, if the program counts them.
    fn expert_load(&self) -> Option<SharedLoad> {
        None
    }

    /// Why no step can succeed any more, if that is so: a rank or a device has gone. It is cheap
    /// to ask.
    fn is_lost(&mut self) -> Option<Error> {
        None
    }

    /// The work done since the last call. The first call starts the counting, in a backend that
    /// can count.
    fn profile(&mut self) -> Profile {
        Profile::default()
    }
}

fn immovable(layer: usize, slot: usize) -> Error {
    Error::at(format!("expert slot {slot} of layer {layer}"), "this backend cannot move it")
}

fn cannot_move_blocks() -> Error {
    Error::unsupported("KV cache", "this backend cannot export or import blocks")
}

/// Upper bounds on memory, in bytes. Outside `devices`, only this process's host memory counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Footprint {
    /// The weights as the backend keeps them.
    pub weights: u64,
    /// Working space for loading and for the kernels.
    pub scratch: u64,
    /// The values of each graph at its largest step.
    pub activations: Vec<u64>,
    /// Bytes per token in the full and window pools, and bytes per slot in the state pool. Where
    /// [groups](crate::Mesh::data) each have all the blocks of the [`Cache`], it counts all of them.
    pub cache_bytes: ByPool<u64>,
    /// Like `cache_bytes`, for the swap space. All zero if the backend cannot swap.
    pub swap_bytes: ByPool<u64>,
    /// A cache block must hold a multiple of this many tokens.
    pub block_multiple: usize,
    /// Each rank or device, unless all runs in one rank on the CPU.
    pub devices: Vec<DeviceFootprint>,
    /// What else a plan should say, a line each.
    pub notes: Vec<String>,
    /// The figures are estimates, so each graph should run at its largest step before serving.
    pub warm_up: bool,
}

/// What one rank or device holds, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceFootprint {
    /// Such as `rank 1 (NUMA node 1)` or `CANN0`.
    pub name: String,
    /// Its weights.
    pub weights: u64,
    /// Its activations, its scratch space and any reserve.
    pub working: u64,
    /// Its part of [`Footprint::cache_bytes`].
    pub cache_bytes: ByPool<u64>,
    /// Its part of [`Footprint::swap_bytes`], if it is a rank in another process. An accelerator
    /// swaps to its host's memory, which is not counted here.
    pub swap_bytes: ByPool<u64>,
    /// The memory that it may use, if it has its own, as an accelerator or another process does.
    /// Otherwise it is part of what the [`Footprint`] counts.
    pub limit: Option<u64>,
}
