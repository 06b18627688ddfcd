//! Where every byte will go, worked out from configs and tensor headers alone.

mod bytes;
mod host;

use jumar_graph::{Backend, Cache, Compiled, Error, Extent, Footprint, Graph, Result};
use jumar_models::{Model, decoder};

pub use self::bytes::Bytes;
pub use self::host::host_memory;
use crate::budget::Pools;
use crate::{CacheSize, Settings};

/// The graphs, in the order that they are compiled.
pub(crate) const BODY: usize = 0;
pub(crate) const HEAD: usize = 1;
pub(crate) const TOWER: usize = 2;

const MIB: u64 = 1 << 20;
/// Connections that the plan allows to each of the two ports that take no inference, and on each
/// of the three ports, for telling further clients that it is full.
pub const SIDE_CONNECTIONS: usize = 64;
/// A connection's buffers, and the start of its body.
const CONNECTION_BYTES: u64 = 128 << 10;
/// The program itself, its stacks and the allocator's slack.
const RUNTIME_BYTES: u64 = 24 * MIB;
/// A tokenizer's peak while it loads, for each token of its vocabulary.
const TOKENIZER_BYTES: u64 = 420;
/// The scheduler's records of a block.
const BLOCK_BYTES: u64 = 192;
/// Patches in a slice of a tower: enough for full speed, few enough to stay in the CPU's cache.
const SLICE_PATCHES: usize = 1024;
/// A default context is not halved below this.
const LEAST_CONTEXT: usize = 2048;

/// The most memory that the process will hold, part by part.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The parts.
    pub parts: Vec<Part>,
    /// What they must fit in.
    pub limit: Bytes,
    /// The longest sequence.
    pub context: usize,
    /// The KV cache.
    pub cache: Cache,
}

/// One use of memory.
#[derive(Clone, Debug)]
pub struct Part {
    /// Its name in JSON, before `_bytes`.
    pub name: &'static str,
    /// How much.
    pub bytes: Bytes,
    /// What it is for.
    pub purpose: String,
}

/// A plan, and what it takes to carry it out.
pub struct Planned {
    /// The plan.
    pub plan: Plan,
    pub(crate) settings: Settings,
    pub(crate) graphs: Vec<Graph>,
    /// One for each replica.
    pub(crate) compiled: Vec<Box<dyn Compiled>>,
    pub(crate) pools: Pools<u64>,
    /// Cells that the feature cache holds.
    pub(crate) feature_cells: usize,
}

impl Plan {
    /// The sum of the parts.
    pub fn total(&self) -> Bytes {
        Bytes(self.parts.iter().fold(0, |sum, part| sum.saturating_add(part.bytes.0)))
    }

    /// Whether that is within the limit.
    pub fn fits(&self) -> bool {
        self.total() <= self.limit
    }

    /// Tokens that the KV cache holds.
    pub fn cache_tokens(&self) -> usize {
        self.cache.blocks * self.cache.block_size
    }

    fn add(&mut self, name: &'static str, bytes: u64, purpose: impl ToString) {
        self.parts.push(Part { name, bytes: Bytes(bytes), purpose: purpose.to_string() });
    }

    /// Adds the KV cache, which comes last because it can take what is left.
    fn add_cache(&mut self, footprint: &Footprint, settings: &Settings) {
        let block_size = settings.block_size.next_multiple_of(footprint.block_multiple);
        let block = block_size as u64 * footprint.kv_token;
        let one_sequence = self.context.div_ceil(block_size) as u64;
        let room = self.limit.0.saturating_sub(self.total().0) / (block + BLOCK_BYTES);
        let blocks = match settings.cache_size {
            CacheSize::Exactly(Bytes(bytes)) => bytes / block,
            CacheSize::Fill => room.max(one_sequence),
            CacheSize::Modest => {
                let modest = footprint.weights.max(512 * MIB) / block;
                // Never less than 64 MiB, or a short context would leave no prefix cache.
                let useful = (one_sequence * settings.max_num_seqs as u64).max(64 * MIB / block);
                room.min(modest).min(useful).max(one_sequence)
            }
        };
        let blocks = blocks.min(u32::MAX.into());
        self.cache = Cache { blocks: blocks as usize, block_size, swap_blocks: 0 };
        let (tokens, each) = (self.cache_tokens(), Bytes(footprint.kv_token));
        let purpose = format!("{tokens} tokens of {each}, in blocks of {block_size}");
        self.add("kv_cache", blocks.saturating_mul(block + BLOCK_BYTES), purpose);
    }
}

impl Planned {
    /// Builds the model's graphs, has each replica's backend check them, and adds up the memory. A
    /// plan that does not fit is not an error here, so that it can be shown.
    pub fn new(model: &Model, backends: &[&dyn Backend], settings: &Settings) -> Result<Self> {
        if backends.is_empty() || backends.len() != settings.replicas {
            let problem = format!("{} backends for {} replicas", backends.len(), settings.replicas);
            return Err(Error::at("--data-parallel-size", problem));
        }
        let most = model.text.context;
        let wanted = settings.max_model_len.unwrap_or(most);
        if wanted > most {
            let problem = format!("{wanted} is more than the model's context of {most}");
            return Err(Error::at("--max-model-len", problem));
        }
        let plan = |context| Self::with_context(model, backends, settings, context);
        let mut whole = plan(wanted)?;
        match whole.plan.cache_tokens() {
            tokens if tokens >= wanted => {}
            tokens if tokens > 0 && settings.max_model_len.is_none() => whole = plan(tokens)?,
            tokens => {
                let problem = format!(
                    "it holds {tokens} tokens, fewer than one sequence of {wanted}; raise it or \
                     lower --max-model-len"
                );
                return Err(Error::at("--kv-cache-memory-bytes", problem));
            }
        }
        let mut context = whole.plan.context;
        while !whole.plan.fits() && settings.max_model_len.is_none() && context > LEAST_CONTEXT {
            context = LEAST_CONTEXT.max(context / 2);
            let shorter = plan(context)?;
            if shorter.plan.fits() {
                return Ok(shorter);
            }
        }
        // If no context fits, the figures for the whole one are those worth showing.
        Ok(whole)
    }

    fn with_context(
        model: &Model,
        backends: &[&dyn Backend],
        settings: &Settings,
        context: usize,
    ) -> Result<Self> {
        let (text, sequences) = (&model.text, settings.max_num_seqs);
        let tokens = settings.max_num_batched_tokens.min(context.saturating_mul(sequences));
        let rows = sequences.clamp(8, 64);
        let tower = model.vision.as_ref().map(|vision| {
            let slice = SLICE_PATCHES.div_ceil(vision.cell_patches());
            vision.tower(Extent { most: vision.most_cells().min(context), slice })
        });
        let tower = tower.transpose()?;
        let features = tower.as_ref().map_or(0, |tower| tower.outputs().len());
        let mut graphs = vec![decoder::body(text, tokens, features)?, decoder::head(text, rows)?];
        graphs.extend(tower);
        let compiled = backends.iter().map(|backend| backend.compile(&graphs, &model.weights));
        let compiled = compiled.collect::<Result<Vec<_>>>()?;
        let footprint = compiled[0].footprint();

        // The engine keeps a copy of each graph's inputs, and of the body's output.
        let graph = |index: usize| footprint.activations[index] + input_bytes(&graphs[index]);
        let (hidden, vocabulary) = (4 * text.hidden as u64, text.vocabulary as u64);
        let cache = Cache { blocks: 0, block_size: 0, swap_blocks: 0 };
        let mut plan = Plan { parts: Vec::new(), limit: settings.memory_limit, context, cache };
        plan.add("weights", footprint.weights, "as packed for the kernels");
        let step = graph(BODY) + tokens as u64 * hidden;
        plan.add("activations", step, format!("a step of {tokens} tokens"));
        let sampling = 24 * vocabulary;
        plan.add("logits", graph(HEAD) + sampling, format!("{rows} rows at a time, and sampling"));
        let mut feature_cells = 0;
        if let Some(tower) = graphs.get(TOWER) {
            let cells = tower.extents()[0].most;
            plan.add("vision", graph(TOWER), format!("a picture of {cells} tokens"));
            feature_cells = cells.max(8192.min(2 * context));
            let bytes = (feature_cells * features) as u64 * hidden;
            plan.add("features", bytes, format!("{feature_cells} tokens of encoded pictures"));
        }
        plan.add("scratch", footprint.scratch, "loading, and each thread's working space");
        let runtime = RUNTIME_BYTES + vocabulary * TOKENIZER_BYTES;
        plan.add("runtime", runtime, "the program and the tokenizer");
        let video = model.vision.as_ref().is_some_and(|vision| vision.placeholders().1.is_some());
        let pools = Pools::sizes(settings, context, model.vision.is_some(), video);
        let connections = (settings.connections() + 5 * SIDE_CONNECTIONS) as u64 * CONNECTION_BYTES;
        plan.add(
            "request",
            pools.total() + connections,
            "connections, bodies, pictures and replies",
        );
        plan.add_cache(&footprint, settings);

        let settings = Settings { max_num_batched_tokens: tokens, ..settings.clone() };
        Ok(Self { plan, settings, graphs, compiled, pools, feature_cells })
    }
}

fn input_bytes(graph: &Graph) -> u64 {
    let elements = graph.inputs().map(|(_, node)| {
        let rows = node.shape.rows;
        graph.extents()[rows.dim.index()].slice * rows.times * node.shape.width
    });
    4 * elements.sum::<usize>() as u64
}
