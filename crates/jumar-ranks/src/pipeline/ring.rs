//! All the stages of a pipeline, as the engine sees them from the first.

use std::collections::VecDeque;

use jumar_graph::{
    AdapterSlots, BlockCopy, BlockId, CachePool, Cut, Error, Graph, LowRank, Profile, Program,
    Result, Step, Value,
};

use super::station::{Parcel, Route, Station, find, missing};
use crate::blocks::{self, Errand};
use crate::link::Link;
use crate::peers::Failure;
use crate::rank::Joined;
use crate::wire::{Audience, Command, garbled};

/// What the first stage does with what has come round.
pub struct Tail {
    /// Its number among that stage's graphs.
    graph: usize,
    /// The values that come round, as the whole graph names them.
    pub returns: Vec<Value>,
    takes: Vec<Value>,
    /// Each output of the whole graph, and the same of the tail.
    outputs: Vec<(Value, Value)>,
    adapters: Option<AdapterSlots>,
}

pub struct Ring {
    first: Station,
    tail: Tail,
    /// The parcels that are with the other stages.
    away: usize,
    /// Those that are back, of steps that have not been finished.
    landed: VecDeque<Parcel>,
    /// Those that are not in use, for the sake of their memory.
    spare: Vec<Parcel>,
    lost: Option<Error>,
    /// The other stages, if they are in this process. They end when `first` is dropped, before this.
    _threads: Joined,
}

impl Tail {
    pub fn new(cut: &Cut, all: &[Graph]) -> Self {
        let own = cut.tail();
        Self {
            graph: all.len(),
            returns: cut.carried(cut.layers.len() - 1, &all[0]),
            takes: own.takes.clone(),
            outputs: own.gives.iter().copied().zip(own.graph.outputs().iter().copied()).collect(),
            adapters: all[0].adapters().cloned(),
        }
    }
}

impl Ring {
    pub fn new(
        program: Box<dyn Program>,
        (route, tail): (Route, Tail),
        link: impl Link + 'static,
        threads: Joined,
    ) -> Self {
        let (first, (away, landed, spare, lost)) =
            (Station::new(program, route, link), Default::default());
        Self { first, tail, away, landed, spare, lost, _threads: threads }
    }

    /// Does the first stage's part of `command`, and sends it on its way.
    fn launch(&mut self, command: Command, parts: Vec<Vec<u8>>) -> Result<()> {
        let mut parcel = Parcel { parts, ..self.spare.pop().unwrap_or_default() };
        self.first.work(command, &mut parcel);
        // If every other stage held a parcel, each would wait for the next to take it.
        if self.away + 1 == self.first.route.stages {
            self.land()?;
        }
        self.first.send(&parcel)?;
        self.away += 1;
        self.spare.push(parcel);
        Ok(())
    }

    fn land(&mut self) -> Result<()> {
        let mut parcel = self.spare.pop().unwrap_or_default();
        self.first.receive(&mut parcel)?;
        self.away -= 1;
        if let Some(Failure { error, for_good: true }) = &parcel.failure {
            self.lost.get_or_insert_with(|| error.clone());
        }
        self.landed.push_back(parcel);
        Ok(())
    }

    /// Waits for the oldest parcel, and lends it to `read` unless it brings a failure.
    fn collect<T>(&mut self, read: impl FnOnce(&mut Self, &mut Parcel) -> Result<T>) -> Result<T> {
        if self.landed.is_empty() && self.away > 0 {
            self.land()?;
        }
        let mut parcel =
            self.landed.pop_front().ok_or_else(|| Error::at("step", "none has begun"))?;
        let outcome = match parcel.failure.take() {
            Some(failure) => Err(failure.error),
            None => read(self, &mut parcel),
        };
        self.spare.push(parcel);
        outcome
    }

    /// Lets the steps that have begun come round, and drops their results.
    fn forget(&mut self) -> Result<()> {
        while self.away > 0 {
            self.land()?;
        }
        self.spare.extend(self.landed.drain(..));
        Ok(())
    }

    /// Has every stage obey `command`, and returns the parts that they have added.
    fn round(&mut self, command: Command, parts: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        self.forget()?;
        self.launch(command, parts)?;
        self.collect(|_, parcel| Ok(std::mem::take(&mut parcel.parts)))
    }

    fn run_tail(&mut self, step: &Step, returned: Command) -> Result<()> {
        let Command::Run(returned, _) = returned else { return Err(garbled()) };
        let (Tail { graph, returns, takes, .. }, first) = (&self.tail, &mut self.first);
        let rows = |&value: &Value| {
            let supplied = || find(value, &first.route.arrives, step.inputs);
            find(value, returns, returned.inputs).or_else(supplied).ok_or_else(missing)
        };
        let inputs = &takes.iter().map(rows).collect::<Result<Vec<_>>>()?;
        first.program.run(&Step { graph: *graph, inputs, sequences: &[], adapters: &[], ..*step })
    }
}

impl Program for Ring {
    fn run(&mut self, step: &Step) -> Result<()> {
        match (step.graph, step.stage) {
            (0, 0) => {
                self.forget().and_then(|()| self.begin(step)).and_then(|()| self.finish(step))
            }
            (0, _) => self.first.program.run(&Step { graph: self.tail.graph, ..*step }),
            _ => self.first.program.run(step),
        }
    }

    fn pipeline_stages(&self) -> usize {
        self.first.route.stages
    }

    fn begin(&mut self, step: &Step) -> Result<()> {
        self.launch(Command::Run(*step, Audience::All), Vec::new())
    }

    fn finish(&mut self, step: &Step) -> Result<()> {
        self.collect(|ring, parcel| Command::decode(&parcel.words, |it| ring.run_tail(step, it))?)
    }

    fn output(&self, graph: usize, value: Value) -> &[f32] {
        match self.tail.outputs.iter().find(|(whole, _)| graph == 0 && *whole == value) {
            Some(&(_, own)) => self.first.program.output(self.tail.graph, own),
            None => self.first.program.output(graph, value),
        }
    }

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<()> {
        self.round(Command::CopyBlocks(copies), Vec::new()).map(drop)
    }

    fn block_format(&mut self) -> Result<String> {
        let formats = self.round(Command::Blocks(Errand::Describe), Vec::new())?;
        Ok(Vec::from_iter(formats.iter().map(|it| String::from_utf8_lossy(it))).join(" | "))
    }

    fn export_block(&mut self, pool: CachePool, block: BlockId, out: &mut Vec<u8>) -> Result<()> {
        let parts = self.round(Command::Blocks(Errand::Export(pool, block)), Vec::new())?;
        blocks::join(parts.into_iter().map(Ok), out)
    }

    fn import_block(&mut self, pool: CachePool, block: BlockId, bytes: &[u8]) -> Result<()> {
        // Each stage takes its part from the end.
        let parts = blocks::split(bytes, self.pipeline_stages())?.into_iter().rev().map(Vec::from);
        self.round(Command::Blocks(Errand::Import(pool, block)), parts.collect()).map(drop)
    }

    fn write_adapter(&mut self, slot: usize, layer: &LowRank) -> Result<()> {
        layer.check(self.tail.adapters.as_ref(), slot)?;
        self.round(Command::WriteAdapter(slot, layer), Vec::new()).map(drop)
    }

    fn is_lost(&mut self) -> Option<Error> {
        let lost = self.lost.clone().or_else(|| self.first.ring.lost());
        lost.or_else(|| self.first.program.is_lost())
    }

    /// That of the first stage.
    fn profile(&mut self) -> Profile {
        self.first.program.profile()
    }
}
