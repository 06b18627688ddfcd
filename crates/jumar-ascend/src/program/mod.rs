//! A loaded program: it takes the memory, and runs each step's instructions.

mod attention;
mod cache;
mod candidates;
mod execute;
mod experts;
mod feed;
mod paging;
mod products;
mod ranks;
mod run;
mod sample;

use std::time::Instant;

use jumar_graph::{
    BlockCopy, Cache, Checkpoint, Error, Profile, Program, Result, Step, Value, Work,
};

use self::cache::KvCache;
pub use self::cache::{cache_bytes, largest_page};
use self::paging::Bounds;
use self::ranks::Link;
pub use self::run::host_bytes;
use self::run::{Failure, Run, State, Weights};
use crate::backend::Ascend;
use crate::device::{Cann, Fault, Region, Stream};
use crate::lower::{Action, Instruction, Routine};
use crate::weights::Catalogue;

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
    /// Where a step's block tables and masks go.
    paging: Region,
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
            let arena = stream.allocate(routine.arena.bytes).map_err(at("the activations"))?;
            states.push(State::new(routine, arena, backend.threads)?);
        }
        let page = KvCache::page(&routines, size)?;
        let tables = |routine| Bounds::of(routine, Some(size)).bytes(routine, page);
        let paging = stream.allocate(routines.iter().map(tables).sum()).map_err(at("the masks"))?;
        let cache = KvCache::new(&mut stream, &backend, &routines, size, page)
            .map_err(at("the KV cache"))?;

        // Progress is counted in the bytes that stay on the host.
        let share = catalogue.host_bytes() as f64 / catalogue.bytes.max(1) as f64;
        catalogue.load(checkpoint, (backend.half(), backend.threads), &mut |start, bytes| {
            progress((bytes.len() as f64 * share) as u64);
            stream.upload(bytes, memory.part(start..start + bytes.len())).map_err(at("the weights"))
        })?;
        let weights = Weights { tables: catalogue.read_tables(checkpoint)?, catalogue, memory };
        stream.wait().map_err(at("the weights"))?;
        let (link, profile, lost) = Default::default();
        Ok(Self { backend, routines, states, weights, cache, paging, link, stream, profile, lost })
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        let (routine, state) = (&self.routines[step.graph], &mut self.states[step.graph]);
        step.check(&routine.graph, self.cache.size)?;
        state.begin(&routine.graph, step);
        let chip = &self.backend.chip;
        self.stream.enter().map_err(|fault| Error::at(chip, fault))?;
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
            pagings: Vec::new(),
            expert_ends: Vec::new(),
        };
        let instructions = &routine.stages[step.stage];
        for (done, instruction) in instructions.iter().enumerate() {
            let began = Instant::now();
            if let Err(failure) = run.execute(instruction, is_timed) {
                let is_poisoned = step.audit || matches!(failure, Failure::NotFinite);
                let error = failure.at(&instruction.name, chip);
                run.abandon(&instructions[done + 1..], is_poisoned);
                // An audit finds the first node at fault, but one rank cannot run it alone.
                let can_audit = is_poisoned && !step.audit && step.peers.is_none();
                let first = can_audit.then(|| self.step(&Step { audit: true, ..*step }).err());
                return Err(first.flatten().unwrap_or(error));
            }
            if let Some(profile) = &mut self.profile {
                let work = work(&self.weights.catalogue, instruction, step, began);
                profile.add(&instruction.name, instruction.action.name(), 1, work);
            }
        }
        Ok(())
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

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<()> {
        self.cache.size.check_copies(copies)?;
        self.guarded(|Self { stream, cache, backend, .. }| {
            let copied = stream.enter().and_then(|()| cache.copy(stream, copies));
            copied.map_err(|fault| Failure::Device(fault).at("KV cache", &backend.chip))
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
        Action::Linear(number) | Action::ExpertLinear(number) => {
            let (linear, rows) = (&catalogue.linears[number], instruction.writes[0].rows);
            rows.within(step.spans).len() * linear.inputs.padded() * linear.width()
        }
        _ => 0,
    };
    Work { time: began.elapsed(), bytes: 0, products: products as u64 }
}
