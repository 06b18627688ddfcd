//! A loaded program: it takes the memory, and runs each step's instructions.

mod attention;
mod cache;
mod candidates;
mod delta;
mod exchange;
mod execute;
mod experts;
mod feed;
mod interleaved;
mod latent;
mod latent_products;
mod overflow;
mod paging;
mod products;
mod ranks;
mod run;
mod sample;
mod states;
mod unchecked;

use std::collections::HashMap;
use std::time::Instant;

use jumar_graph::{
    BlockCopy, BlockId, Cache, CachePool, Checkpoint, Error, Graph, LowRank, Profile, Program,
    Result, Step, Value, Work,
};

use self::cache::KvCache;
pub use self::cache::{cache_bytes, largest_cache, largest_page};
use self::paging::Bounds;
use self::ranks::Link;
pub use self::run::host_bytes;
use self::run::{Failure, Run, State, Weights};
use self::unchecked::Unchecked;
use crate::backend::Ascend;
use crate::device::{Cann, Fault, Outcome, Region, Stream, part_bytes};
use crate::lower::{Action, Instruction, Routine};
use crate::weights::{Catalogue, Piece};

/// What compiling has made.
pub struct Parts {
    pub backend: Ascend,
    pub routines: Vec<Routine>,
    pub catalogue: Catalogue,
    pub workspace: usize,
}

pub struct Machine {
    backend: Ascend,
    routines: Vec<Routine>,
    states: Vec<State>,
    weights: Weights,
    cache: KvCache,
    unchecked: Unchecked,
    /// Where a step's block tables and masks go.
    paging: Region,
    scratch: Region,
    link: Link,
    stream: Stream,
    profile: Option<Profile>,
    lost: Option<Error>,
}

/// The most that the block tables and masks of a step take, as a plan can tell.
pub fn paging_bytes(routines: &[Routine]) -> usize {
    let page = largest_page(routines);
    routines.iter().map(|routine| Bounds::of(routine, None).bytes(routine, page)).sum()
}

/// The memory of the graphs' values.
pub fn activation_bytes(routines: &[Routine]) -> usize {
    routines.iter().map(State::device_bytes).sum()
}

/// The most that one instruction works in, for a cache of this `size` or as a plan can tell.
pub fn scratch_bytes(backend: &Ascend, routines: &[Routine], size: Option<Cache>) -> usize {
    let is_nz = backend.chip.family.is_nz();
    let most = |routine: &Routine| {
        let bounds = Bounds::of(routine, size);
        let needed =
            |Instruction { action, reads, writes, .. }: &Instruction| match (action, &reads[..]) {
                (Action::Convolution { .. }, _) => {
                    let bytes = writes[0].most_bytes(&routine.graph, false);
                    states::convolution_bytes(bytes, bytes / 2 / writes[0].width)
                }
                (&Action::Interleaved(what), [_, k, ..]) => {
                    interleaved::scratch_bytes(what, k.width, bounds)
                }
                (Action::GatedDelta(delta), _) => delta::scratch_bytes(delta.heads, bounds),
                (Action::LatentAttention { attention, .. }, [_, k, chosen @ ..]) if is_nz => {
                    let chosen = chosen.first().map(|it| it.width);
                    latent_products::scratch_bytes(attention.heads, k.width, chosen, bounds)
                }
                (Action::LatentAttention { .. }, [_, k, chosen]) => {
                    latent::attention_bytes(chosen.width, k.width, bounds)
                }
                (&Action::Indexer { indexer, .. }, [_, k, _]) => {
                    latent::indexer_bytes(indexer, k.width, bounds)
                }
                _ => 0,
            };
        routine.stages.iter().flatten().map(needed).max()
    };
    routines.iter().filter_map(most).max().map_or(0, part_bytes)
}

impl Machine {
    /// All memory is taken before a weight is read, so that a lack of it shows at once.
    pub fn load(
        Parts { backend, routines, mut catalogue, workspace }: Parts,
        checkpoint: &dyn Checkpoint,
        size: Cache,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self> {
        let (chip, cann) = (&backend.chip, Cann::open()?);
        let at =
            |what: &'static str| move |fault: Fault| Error::at(what, format!("{chip}: {fault}"));
        let opened = Stream::open(cann, chip.index, workspace, backend.observer.clone());
        let mut stream = opened.map_err(at("the workspace"))?;
        let memory = stream.allocate(catalogue.bytes).map_err(at("the weights"))?;
        let mut states = Vec::new();
        for routine in &routines {
            let arena =
                stream.allocate(State::device_bytes(routine)).map_err(at("the activations"))?;
            states.push(State::new(routine, arena, backend.threads)?);
        }
        let page = KvCache::page(&routines, size)?;
        let tables = |routine| Bounds::of(routine, Some(size)).bytes(routine, page);
        let (scratch, tables) = (
            scratch_bytes(&backend, &routines, Some(size)),
            routines.iter().map(tables).sum::<usize>(),
        );
        let both = stream.allocate(scratch + tables).map_err(at("the masks"))?;
        let (scratch, paging) = (both.part(0..scratch), both.part(scratch..both.bytes()));
        let cache = KvCache::new(&mut stream, &backend, &routines, size, page)
            .map_err(at("the KV cache"))?;

        // Progress is counted in the bytes that stay on the host.
        let share = catalogue.host_bytes() as f64 / catalogue.bytes.max(1) as f64;
        catalogue.load(checkpoint, (backend.half(), backend.threads), &mut |piece| {
            let Piece { bytes, start, run, pitch } = piece;
            progress((bytes.len() as f64 * share) as u64);
            stream
                .upload_runs(&bytes, [run, pitch], memory.part(start..memory.bytes()))
                .map_err(at("the weights"))
        })?;
        let (tables, parameters) =
            (catalogue.read_tables(checkpoint)?, catalogue.read_host_parameters(checkpoint)?);
        let weights = Weights { tables, parameters, catalogue, memory };
        stream.wait().map_err(at("the weights"))?;
        let (unchecked, link, profile, lost) = Default::default();
        Ok(Self {
            backend,
            routines,
            states,
            weights,
            cache,
            unchecked,
            paging,
            scratch,
            link,
            stream,
            profile,
            lost,
        })
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        let (routine, state) = (&self.routines[step.graph], &mut self.states[step.graph]);
        step.check(&routine.graph, self.cache.size)?;
        state.begin(&routine.graph, step);
        let chip = &self.backend.chip;
        self.stream.enter().map_err(|fault| Error::at(chip, fault))?;
        if !self.unchecked.may_be_taken_by(step) {
            let cleaned = self.unchecked.clean(&mut self.stream, &self.cache);
            cleaned.map_err(|fault| Failure::Device(fault).at("KV cache", chip))?;
        }
        let connected = self.link.connect(step, &self.backend, &mut self.stream);
        connected.map_err(|failure| failure.at("HCCL", chip))?;
        // Only rank 0 is asked for a profile, and it can wait only for what all the ranks wait for.
        let is_timed = ranks::any(step, self.profile.is_some())?;

        let mut run = Run {
            step,
            backend: &self.backend,
            routine,
            weights: &self.weights,
            cache: &self.cache,
            // An audit may end on one rank at any node, which only sums on the host can survive.
            communicator: self.link.communicator().filter(|_| !step.audit),
            stream: &mut self.stream,
            state,
            paging: self.paging,
            pagings: HashMap::new(),
            scratch: self.scratch,
            expert_ends: Vec::new(),
            dispatch: None,
        };
        let instructions = &routine.stages[step.stage];
        for (done, instruction) in instructions.iter().enumerate() {
            let began = Instant::now();
            let ran = run.execute(instruction, is_timed);
            if let Err(failure) = ran.and_then(|()| run.watch(done, instruction)) {
                let is_poisoned = step.audit || matches!(failure, Failure::OutOfRange(..));
                // An audit finds the first node at fault, but one rank cannot run it alone. It is
                // slow, and a batch that fails is run again one sequence at a time anyway.
                let can_audit = matches!(failure, Failure::OutOfRange(_, None))
                    && !step.audit
                    && step.peers.is_none()
                    && step.sequences.len() <= 1;
                let error = failure.at(&instruction.name, chip);
                run.abandon(is_poisoned);
                drop(run);
                let first = can_audit.then(|| self.step(&Step { audit: true, ..*step }).err());
                return Err(first.flatten().unwrap_or(error));
            }
            if let Some(profile) = &mut self.profile {
                let work = work(&self.weights.catalogue, instruction, step, began);
                profile.add(&instruction.name, instruction.action.name(), 1, work);
            }
        }
        self.unchecked.note(&run);
        Ok(())
    }

    /// Moves blocks, once the cache is clear of what no head has checked.
    fn with_cache(
        &mut self,
        work: impl FnOnce(&mut KvCache, &mut Stream) -> Outcome,
    ) -> Result<()> {
        self.guarded(|Self { stream, cache, unchecked, backend, .. }| {
            let cleaned = stream.enter().and_then(|()| unchecked.clean(stream, cache));
            let moved = cleaned.and_then(|()| work(cache, stream));
            moved.map_err(|fault| Failure::Device(fault).at("KV cache", &backend.chip))
        })
    }

    fn guarded(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.lost.clone().map_or(Ok(()), Err)?;
        // This stays only after a panic, which leaves the ranks' queued sums out of step for good.
        let cut_short = |_| Error::at("HCCL", "a rank's step was cut short");
        self.lost = self.link.communicator().map(cut_short);
        let result = work(self);
        self.lost = result.clone().err().filter(|_| self.stream.is_lost());
        result
    }
}

impl Program for Machine {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.guarded(|machine| machine.step(step))
    }

    fn output(&self, graph: usize, value: Value) -> &[f32] {
        self.states[graph].outputs.get(&value).map_or(&[], Vec::as_slice)
    }

    fn write_adapter(&mut self, slot: usize, layer: &LowRank) -> Result<()> {
        layer.check(self.routines.iter().find_map(|routine| routine.graph.adapters()), slot)?;
        self.guarded(
            |Self { stream, weights: Weights { catalogue, memory, .. }, backend, .. }| {
                let written = stream.enter().and_then(|()| {
                    catalogue.write_adapter(
                        slot,
                        layer,
                        &mut |Piece { bytes, start, run, pitch }| {
                            stream.upload_runs(
                                &bytes,
                                [run, pitch],
                                memory.part(start..memory.bytes()),
                            )
                        },
                    )
                });
                let waited = written.and_then(|()| stream.wait());
                waited.map_err(|fault| Failure::Device(fault).at(&layer.path, &backend.chip))
            },
        )
    }

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<()> {
        self.cache.size.check_copies(copies)?;
        self.with_cache(|cache, stream| cache.copy(stream, copies))
    }

    fn block_format(&mut self) -> Result<String> {
        let Ascend { chip, quantize, kv_format, avoided, .. } = &self.backend;
        let (family, half, page) = (chip.family, self.backend.half(), self.cache.page);
        let graphs = Graph::fingerprint(self.routines.iter().map(|it| &it.graph));
        // The driver holds no kernel.
        let mut versions = Cann::open()?.versions();
        versions.retain(|&(package, _)| package != "driver");
        let formats = format!("{half:?} {quantize:?} {kv_format:?} {avoided:?}");
        Ok(format!("Ascend {family:?} {versions:?} {formats} {page} {graphs:x}"))
    }

    fn export_block(&mut self, pool: CachePool, block: BlockId, out: &mut Vec<u8>) -> Result<()> {
        self.cache.size.check_block(pool, block)?;
        self.with_cache(|cache, stream| cache.download(stream, pool, block, out))
    }

    /// It waits, or a fault in the copy would show in a step, after the block had been cached.
    fn import_block(&mut self, pool: CachePool, block: BlockId, bytes: &[u8]) -> Result<()> {
        self.cache.size.check_block(pool, block)?;
        Cache::check_length(bytes, self.cache.block_bytes(pool))?;
        self.with_cache(|cache, stream| {
            cache.upload(stream, pool, block, bytes).and_then(|()| stream.wait())
        })
    }

    fn read_expert(&mut self, layer: usize, slot: usize, words: &mut Vec<f32>) -> Result<()> {
        self.guarded(|Self { stream, weights, routines, backend, .. }| {
            let members = (&exchange::linears_of(routines, layer)[..], slot);
            let read = stream.enter().and_then(|()| weights.read_members(stream, members, words));
            read.map_err(|fault| Failure::Device(fault).at("moving an expert", &backend.chip))
        })
    }

    fn write_expert(&mut self, layer: usize, slot: usize, words: &[f32]) -> Result<()> {
        self.guarded(|Self { stream, weights, routines, backend, .. }| {
            let members = (&exchange::linears_of(routines, layer)[..], slot);
            let written =
                stream.enter().and_then(|()| weights.write_members(stream, members, words));
            written.map_err(|fault| Failure::Device(fault).at("moving an expert", &backend.chip))
        })
    }

    fn is_lost(&mut self) -> Option<Error> {
        self.lost.clone()
    }

    fn profile(&mut self) -> Profile {
        self.profile.replace(Profile::default()).unwrap_or_default()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        std::mem::take(&mut self.link).close(&mut self.stream);
    }
}

/// Only products are counted. What a device reads is its own affair.
fn work(catalogue: &Catalogue, instruction: &Instruction, step: &Step, began: Instant) -> Work {
    let products = match instruction.action {
        Action::Linear(number)
        | Action::Accumulate(number)
        | Action::ExpertLinear(number)
        | Action::HeadLinear(number) => {
            let (linear, out) = (&catalogue.linears[number], instruction.writes[0]);
            out.rows.within(step.spans).len() * linear.inputs.padded() * out.width
        }
        _ => 0,
    };
    Work { time: began.elapsed(), products: products as u64, ..Work::default() }
}
