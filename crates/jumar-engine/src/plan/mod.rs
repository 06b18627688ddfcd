//! Where every byte will go, worked out from configs and tensor headers alone.

mod cache;
mod pools;
mod store;

use std::fmt;
use std::ops::RangeInclusive;

use jumar_graph::{
    AttentionBounds, Backend, Cache, CachePool, Compiled, Error, Footprint, Graph, Result, Setting,
};
use jumar_models::{Capacity, Graphs, Model, Role};

use self::cache::repeated;
pub use self::store::StorePlan;
use crate::adapters::Adapters;
use crate::bytes::Bytes;
use crate::settings::{CacheSize, EngineSettings, OtherModels, Resources};

/// The device runs one step while the next is ready, and the plan has room for the inputs of both.
pub const STEPS_IN_FLIGHT: usize = 2;
/// Patches in a slice of a tower: enough for full speed, few enough to stay in the CPU's cache.
const SLICE_PATCHES: usize = 1024;
/// A rank needs room for all of a step's tokens to choose its experts, which is about 1 MiB for each of
/// DeepSeek's. So groups share a step of this size, unless decodes could take over half of it.
const SHARED_STEP_TOKENS: usize = 4096;
/// A default context is not halved below this.
const LEAST_CONTEXT: usize = 2048;

/// The most memory that the process will hold, part by part, and that each rank or device will.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The parts.
    pub parts: Vec<Part>,
    /// What they must fit in.
    pub limit: Bytes,
    /// The longest sequence.
    pub context: usize,
    /// The sequences that run at once in each replica or group.
    pub sequences: usize,
    /// The tokens in a step, of all groups together.
    pub step_tokens: usize,
    /// The model's longest sliding window, if it has any.
    pub window: Option<usize>,
    /// The pool that [`cache_tokens`](Self::cache_tokens) counts: the full one, unless no layer uses it.
    pub kv_pool: CachePool,
    /// The cache of each replica.
    pub cache: Cache,
    /// The groups of ranks in a replica that each have such a cache.
    pub groups: usize,
    /// Each rank, device or replica, unless all runs in one rank on the CPU.
    pub devices: Vec<DevicePlan>,
    /// What else the backends have to say, a line each.
    pub notes: Vec<String>,
    pub(crate) store: Option<StorePlan>,
}

/// What one rank or device holds. It is displayed as its name and its replicas.
#[derive(Clone, Debug, Default)]
pub struct DevicePlan {
    /// What the backend calls it.
    pub name: String,
    /// The replicas that use it, if there is more than one in all.
    pub replicas: Vec<usize>,
    /// Its weights.
    pub weights: Bytes,
    /// Its activations, its scratch and swap space, and any reserve.
    pub working: Bytes,
    /// Its part of the KV cache, and of any recurrent states.
    pub kv_cache: Bytes,
    /// What they must fit in, if it has memory of its own. If not, they are in the plan's parts.
    pub limit: Option<Bytes>,
}

/// Why a plan does not fit.
#[derive(Clone, Copy, Debug)]
pub struct Shortage<'a> {
    /// Where, if not in this process.
    pub device: Option<&'a DevicePlan>,
    /// What is needed there.
    pub needed: Bytes,
    /// What there is.
    pub limit: Bytes,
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

/// The memory that the rest of the process needs beside the engine's.
pub struct Overhead {
    /// For the program itself and the tokenizer.
    pub runtime: u64,
    /// For requests: the least that will serve, and the most that is of use.
    pub requests: RangeInclusive<u64>,
}

/// A model's graphs, checked by each replica's backend and ready to load.
pub struct CompiledModel {
    pub(crate) settings: EngineSettings,
    pub(crate) resources: Resources,
    pub(crate) graphs: Graphs,
    pub(crate) replicas: Vec<Box<dyn Compiled>>,
    /// Tokens of encoded pictures that the encoder's cache holds.
    pub(crate) feature_cells: usize,
}

impl Plan {
    /// The sum of the parts.
    pub fn total(&self) -> Bytes {
        Bytes(self.parts.iter().fold(0, |sum, part| sum.saturating_add(part.bytes.0)))
    }

    /// Whether that is within the limit, and each device within its own.
    pub fn fits(&self) -> bool {
        self.shortage().is_none()
    }

    /// The first device that is over its limit, or else this process if it is.
    pub fn shortage(&self) -> Option<Shortage<'_>> {
        let devices = self.devices.iter().filter_map(|device| {
            Some(Shortage { device: Some(device), needed: device.total(), limit: device.limit? })
        });
        let here = Shortage { device: None, needed: self.total(), limit: self.limit };
        devices.chain([here]).find(|memory| memory.needed > memory.limit)
    }

    /// Tokens that a replica's KV cache holds, in all its groups.
    pub fn cache_tokens(&self) -> usize {
        self.groups * self.cache.blocks[self.kv_pool] * self.cache.block_size
    }

    /// The memory that is set aside for requests.
    pub fn requests(&mut self) -> &mut Part {
        self.parts.iter_mut().find(|part| part.name == "request").expect("every plan has it")
    }

    fn add(&mut self, name: &'static str, bytes: u64, purpose: impl ToString) {
        self.parts.push(Part { name, bytes: Bytes(bytes), purpose: purpose.to_string() });
    }
}

impl DevicePlan {
    /// All that it holds.
    pub fn total(&self) -> Bytes {
        Bytes((self.weights.0 + self.working.0).saturating_add(self.kv_cache.0))
    }
}

impl fmt::Display for DevicePlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (name, numbers) = (&self.name, self.replicas.iter().map(usize::to_string));
        let numbers = numbers.collect::<Vec<_>>().join(", ");
        f.pad(&match self.replicas.len() {
            0 => name.clone(),
            1 => format!("{name} of replica {numbers}"),
            _ => format!("{name} of replicas {numbers}"),
        })
    }
}

impl fmt::Display for Shortage<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { device, needed, limit } = self;
        let on = device.map_or(String::new(), |device| format!(" on {device}"));
        let exact = |bytes: &Bytes| format!("{bytes} ({} bytes)", bytes.0);
        let (needed, limit) = (exact(needed), exact(limit));
        write!(f, "not enough memory{on}: it needs {needed}, and the limit is {limit}")
    }
}

impl CompiledModel {
    /// The settings in force. A step is no larger than its sequences could fill, and those are no
    /// more than the plan has states for.
    pub fn settings(&self) -> &EngineSettings {
        &self.settings
    }

    /// The most tokens in one picture, if the model has a vision tower.
    pub fn max_picture_tokens(&self) -> Option<usize> {
        self.graphs.get(Role::Encoder).map(|tower| tower.extents()[0].most)
    }
}

impl Plan {
    /// Builds the model's graphs, has each replica's backend check them, and adds up the memory,
    /// with the `overhead` for the context that it settles on. A plan that does not fit is not an
    /// error here, so that it can be shown.
    pub fn new(
        model: &Model,
        backends: &[&dyn Backend],
        settings: &EngineSettings,
        resources: Resources,
        overhead: impl Fn(usize) -> Overhead,
    ) -> Result<(Self, CompiledModel)> {
        if backends.is_empty() || backends.len() != resources.replicas {
            let problem =
                format!("{} backends for {} replicas", backends.len(), resources.replicas);
            return Err(Error::of_setting(Setting::DataParallelSize, problem));
        }
        let (settings, resources) = &suited(model, settings.clone(), resources);
        let (resources, most) = (*resources, model.text.context);
        let wanted = settings.max_model_len.unwrap_or(most);
        if wanted > most {
            let problem = format!("{wanted} is more than the model's context of {most}");
            return Err(Error::of_setting(Setting::MaxModelLen, problem));
        }
        let plan = |context| {
            Self::with_context(model, backends, settings, resources, context, overhead(context))
        };
        let mut whole = plan(wanted)?;
        // The full pool has a block for every position of a sequence, even if it holds no keys.
        match whole.0.cache.blocks.full * whole.0.cache.block_size {
            tokens if tokens >= wanted || resources.cache_size == CacheSize::Nothing => {}
            tokens if tokens > 0 && settings.max_model_len.is_none() => whole = plan(tokens)?,
            tokens => {
                let problem = format!(
                    "the KV cache would hold {tokens} tokens, but one sequence needs {wanted}"
                );
                let error = Error::of_setting(Setting::KvCacheMemoryBytes, problem);
                return Err(error.with_advice("raise it or lower", Setting::MaxModelLen));
            }
        }
        if whole.0.fits() || settings.max_model_len.is_some() || whole.0.context <= LEAST_CONTEXT {
            return Ok(whole);
        }
        // If no context fits, the figures for the whole one are those worth showing.
        let least = plan(LEAST_CONTEXT)?;
        if !least.0.fits() {
            return Ok(whole);
        }
        let halves = std::iter::successors(Some(whole.0.context / 2), |context| Some(context / 2));
        for context in halves.take_while(|&context| context > LEAST_CONTEXT) {
            let shorter = plan(context)?;
            if shorter.0.fits() {
                return Ok(shorter);
            }
        }
        Ok(least)
    }

    fn with_context(
        model: &Model,
        backends: &[&dyn Backend],
        settings: &EngineSettings,
        resources: Resources,
        context: usize,
        overhead: Overhead,
    ) -> Result<(Self, CompiledModel)> {
        let (text, sequences) = (&model.text, settings.max_num_seqs);
        let tokens = settings.max_num_batched_tokens.min(context.saturating_mul(sequences));
        let (groups, places) = (resources.groups, resources.groups * sequences);
        let step_tokens = match groups {
            1 => tokens,
            _ => (groups * tokens).min(SHARED_STEP_TOKENS.max(places + SHARED_STEP_TOKENS / 2)),
        };
        let rows = logit_rows(places, resources, text.vocabulary);
        let bounds = AttentionBounds { context, sequences: places };
        let graphs = model.graphs(Capacity {
            tokens: step_tokens,
            logit_rows: rows,
            bounds,
            patches: SLICE_PATCHES,
        })?;
        let compiled = backends.iter().map(|backend| backend.compile(graphs.all(), model));
        let compiled = compiled.collect::<Result<Vec<_>>>()?;
        let mut replicas: Vec<_> = compiled.iter().map(|compiled| compiled.footprint()).collect();
        if let Some(first) = replicas[0].devices.first_mut() {
            first.working += resources.other_models.device.0;
        }
        let sum = |bytes: &dyn Fn(&Footprint) -> u64| replicas.iter().map(bytes).sum::<u64>();
        let (count, each) = (replicas.len() as u64, repeated(&replicas));

        // The engine keeps a copy of each graph's inputs.
        let graph =
            |role: Role| sum(&|r| r.activations[graphs.number(role)] + input_bytes(&graphs[role]));
        let (hidden, vocabulary) = (4 * text.hidden as u64, text.vocabulary as u64);
        let cache = Cache::default();
        let (parts, devices, notes, store) = Default::default();
        let limit = resources.memory_limit;
        let window = graphs.all().iter().filter_map(Graph::window).max();
        let is_full_used = graphs.all().iter().any(|graph| graph.uses(CachePool::Full));
        let kv_pool = CachePool::of_window(window.filter(|_| !is_full_used));
        let mut plan = Plan {
            parts,
            limit,
            context,
            sequences,
            step_tokens,
            window,
            kv_pool,
            cache,
            groups,
            devices,
            notes,
            store,
        };
        for note in replicas.iter().flat_map(|replica| &replica.notes) {
            if !plan.notes.contains(note) {
                plan.notes.push(note.clone());
            }
        }
        plan.add("weights", sum(&|r| r.weights), format!("as packed for the kernels{each}"));
        // Each step in flight has the decoder's inputs once more.
        let step = graph(Role::Decoder)
            + count * STEPS_IN_FLIGHT as u64 * input_bytes(&graphs[Role::Decoder]);
        let longest = graphs[Role::Decoder].extents()[0].most;
        let purpose = format!("a step of {longest} tokens{each}");
        if let Some(pooling) = &model.pooling {
            // A step's pooled vectors, and a reranker's head.
            let head = pooling.head.as_ref().map_or(0, |head| head.bytes(text));
            plan.add("activations", step + count * (places as u64 * hidden + head), purpose);
        } else {
            let logits = step.min(count * rows as u64 * 4 * vocabulary);
            plan.add("activations", step - logits, purpose);
            plan.add("logits", logits, format!("{rows} rows at a time{each}"));
        }
        if let Some(drafter) = &model.drafter {
            // Its inputs are gathered a sequence at a time, and hidden states wait in the step's
            // tasks and between two guesses.
            let bytes = graph(Role::Drafter) + count * 3 * input_bytes(&graphs[Role::Drafter]);
            plan.add("drafter", bytes, format!("a step of {}{each}", drafter.describe()));
            let most = drafter.config().context;
            if most < context {
                plan.notes.push(format!(
                    "The draft model guesses only up to {most} tokens, its context."
                ));
            }
        }
        if let Some(slots) = graphs[Role::Decoder].adapters() {
            let rank = slots.layers.values().map(|layer| layer.rank).max().unwrap_or(0);
            let purpose =
                format!("loading one; the weights have {} slots of rank {rank}", slots.count);
            plan.add("adapters", Adapters::loading_bytes(slots, count), purpose);
        }
        let mut feature_cells = 0;
        if let Some(tower) = graphs.get(Role::Encoder) {
            let cells = tower.extents()[0].most;
            plan.add("vision", graph(Role::Encoder), format!("a picture of {cells} tokens"));
            feature_cells = cells.max(8192.min(2 * context));
            let bytes = count * (feature_cells * graphs.features()) as u64 * hidden;
            plan.add("features", bytes, format!("{feature_cells} tokens of encoded pictures"));
        }
        plan.add("scratch", sum(&|r| r.scratch), "loading, and each thread's working space");
        plan.add("runtime", overhead.runtime, "the program and the tokenizer");
        if resources.other_models != OtherModels::default() {
            let Bytes(bytes) = resources.other_models.host;
            plan.add("other_models", bytes, "the embedders and rerankers beside it");
        }
        if step_tokens < groups * tokens {
            plan.notes.push(format!("The {groups} groups share steps of {step_tokens} tokens."));
        }
        let tokens = tokens.min(step_tokens);
        let mut settings = EngineSettings { max_num_batched_tokens: tokens, ..settings.clone() };
        plan.add_requests_and_cache(overhead.requests, &replicas, &settings, resources)?;
        settings.max_num_seqs = plan.sequences;
        Ok((plan, CompiledModel { settings, resources, graphs, replicas: compiled, feature_cells }))
    }

    /// Shares what the model leaves between requests and the KV cache. Each first gets its least.
    /// Requests then take up to half of what is spare, the cache takes what it wants of the rest,
    /// and requests what is left.
    fn add_requests_and_cache(
        &mut self,
        requests: RangeInclusive<u64>,
        replicas: &[Footprint],
        settings: &EngineSettings,
        resources: Resources,
    ) -> Result<()> {
        let spare = |plan: &Self| resources.memory_limit.0.saturating_sub(plan.total().0);
        let grow = |plan: &mut Self, more: u64| {
            let Bytes(bytes) = &mut plan.requests().bytes;
            *bytes = bytes.saturating_add(more).min(*requests.end());
        };
        self.add("request", *requests.start(), "");
        self.add_swap_and_states(replicas, settings, resources.cache_size)?;
        self.add_store(replicas, settings)?;
        let mut tightest = Self { limit: Bytes(0), ..self.clone() };
        tightest.add_cache(replicas, settings, resources.cache_size);
        grow(self, spare(&tightest) / 2);
        self.add_cache(replicas, settings, resources.cache_size);
        grow(self, spare(self));
        Ok(())
    }
}

/// Turns off what `model` has no use for.
fn suited(
    model: &Model,
    mut settings: EngineSettings,
    mut resources: Resources,
) -> (EngineSettings, Resources) {
    if model.pooling.is_some() {
        (settings.swap, settings.speculation) = (None, None);
        settings.store = jumar_store::Settings::default();
    }
    if !settings.enable_prefix_caching && !settings.store.listens() {
        settings.store.memory = None;
    }
    settings.store.folder.take_if(|_| !settings.enable_prefix_caching);
    if model.text.is_encoder() {
        (settings.enable_prefix_caching, resources.cache_size) = (false, CacheSize::Nothing);
    }
    (settings, resources)
}

/// The rows that the head takes at once. With one for each sequence, a step reads the head's weights
/// once, but logits get no more than a 64th of the memory.
fn logit_rows(sequences: usize, resources: Resources, vocabulary: usize) -> usize {
    let affordable = resources.memory_limit.0 / 64 / (4 * vocabulary * resources.replicas) as u64;
    (sequences as u64).min(affordable).clamp(8, 256) as usize
}

fn input_bytes(graph: &Graph) -> u64 {
    let elements = graph.inputs().map(|(_, node)| {
        let rows = node.shape.rows;
        graph.extents()[rows.dim.index()].slice * rows.times * node.shape.width
    });
    4 * elements.sum::<usize>() as u64
}
