//! One stage's place in the ring. It does its part of a command, and hands the command on with what
//! the later stages need. A failure goes round in the command's place, so that the first stage gets
//! exactly one answer to each, and in order.

use std::collections::BTreeSet;

use jumar_graph::{Cut, Data, Error, Graph, Program, Result, Step, Value};

use crate::blocks;
use crate::link::Link;
use crate::peers::{Failure, Peers};
use crate::rank::guarded;
use crate::wire::{Audience, Command, garbled, pack, unpack};

/// What goes from one stage to the next.
#[derive(Default)]
pub struct Parcel {
    /// The command. The inputs of a step are the values that [cross](Cut::carried) that cut.
    pub words: Vec<u32>,
    /// If the command moves a block: the parts that have been gathered, or are still to be handed out.
    pub parts: Vec<Vec<u8>>,
    pub failure: Option<Failure>,
}

/// What a stage does with a step's values, which are named as in the whole graph.
#[derive(Clone)]
pub struct Route {
    pub stage: usize,
    pub stages: usize,
    pub arrives: Vec<Value>,
    takes: Vec<Value>,
    /// Each with its name in the stage's own graph.
    gives: Vec<(Value, Value)>,
    pub leaves: Vec<Value>,
    /// The layers for which it keeps adapters.
    adapted: BTreeSet<String>,
}

pub struct Station {
    /// First, so that the next stage is let go before this one's ranks are waited for.
    pub ring: Peers,
    pub program: Box<dyn Program>,
    pub route: Route,
}

impl Route {
    pub fn new(cut: &Cut, stage: usize, whole: &Graph) -> Self {
        let own = &cut.segments[stage];
        let supplied = || whole.inputs_of(0).map(|(value, _)| value).collect();
        let adapted = own.graph.adapters().into_iter().flat_map(|slots| slots.layers.keys());
        Self {
            stage,
            stages: cut.layers.len(),
            arrives: stage.checked_sub(1).map_or_else(supplied, |it| cut.carried(it, whole)),
            takes: own.takes.clone(),
            gives: own.gives.iter().copied().zip(own.graph.outputs().iter().copied()).collect(),
            leaves: cut.carried(stage, whole),
            adapted: adapted.cloned().collect(),
        }
    }
}

impl Station {
    pub fn new(program: Box<dyn Program>, route: Route, link: impl Link + 'static) -> Self {
        Self { ring: Peers::new(route.stage, route.stages, link), program, route }
    }

    /// The whole work of any stage but the first. It ends only when the ring is broken.
    pub fn relay(mut self) -> Error {
        let (mut parcel, mut words) = (Parcel::default(), Vec::new());
        loop {
            let relayed = self.receive(&mut parcel).and_then(|()| {
                if parcel.failure.is_none() {
                    std::mem::swap(&mut words, &mut parcel.words);
                    Command::decode(&words, |command| self.work(command, &mut parcel))?;
                }
                self.send(&parcel)
            });
            if let Err(cause) = relayed {
                return cause;
            }
        }
    }

    /// Does this stage's part of `command`, and makes `parcel` ready for the next stage.
    pub fn work(&mut self, command: Command, parcel: &mut Parcel) {
        let outcome = guarded(|| self.obey(command, parcel));
        parcel.failure = outcome.err().map(|error| Failure {
            error: in_stage(self.route.stage, error),
            for_good: self.program.is_lost().is_some(),
        });
    }

    fn obey(&mut self, command: Command, Parcel { words, parts, .. }: &mut Parcel) -> Result<()> {
        let program = &mut *self.program;
        match command {
            Command::Run(step, _) => return self.run(step, words),
            Command::CopyBlocks(copies) => program.copy_blocks(copies)?,
            Command::WriteAdapter(slot, layer) if self.route.adapted.contains(&layer.path) => {
                program.write_adapter(slot, layer)?
            }
            Command::WriteAdapter(..) => {}
            Command::Blocks(errand) if errand.is_outward() => {
                errand.run(program, &mut parts.pop().ok_or_else(garbled)?)?
            }
            Command::Blocks(errand) => {
                let mut part = Vec::new();
                errand.run(program, &mut part)?;
                parts.push(part);
            }
        }
        command.encode(words);
        Ok(())
    }

    fn run(&mut self, step: Step, words: &mut Vec<u32>) -> Result<()> {
        let Route { arrives, takes, gives, leaves, .. } = &self.route;
        let arrived = |value: &Value| find(*value, arrives, step.inputs).ok_or_else(missing);
        let inputs = &takes.iter().map(arrived).collect::<Result<Vec<_>>>()?;
        self.program.run(&Step { inputs, ..step })?;
        let onward = |value: &Value| match gives.iter().find(|(whole, _)| whole == value) {
            Some(&(_, own)) => Ok(Data::Floats(self.program.output(0, own))),
            None => arrived(value),
        };
        let inputs = &leaves.iter().map(onward).collect::<Result<Vec<_>>>()?;
        Command::Run(Step { inputs, ..step }, Audience::All).encode(words);
        Ok(())
    }

    /// It may wait for the next stage to take the parcel.
    pub fn send(&self, Parcel { words, parts, failure }: &Parcel) -> Result<()> {
        let next = (self.route.stage + 1) % self.route.stages;
        self.ring.tell(next..next + 1, &pack(&(failure, parts.len())))?;
        if failure.is_none() {
            self.ring.tell(next..next + 1, words)?;
            parts.iter().try_for_each(|part| blocks::send(&self.ring, next, part))?;
        }
        Ok(())
    }

    pub fn receive(&self, Parcel { words, parts, failure }: &mut Parcel) -> Result<()> {
        let Route { stage, stages, .. } = self.route;
        let previous = (stage + stages - 1) % stages;
        self.ring.hear(previous, words)?;
        let count: usize;
        (*failure, count) = unpack(words)?;
        parts.clear();
        if failure.is_none() {
            self.ring.hear(previous, words)?;
            *parts =
                (0..count).map(|_| blocks::receive(&self.ring, previous)).collect::<Result<_>>()?;
        }
        Ok(())
    }
}

/// The rows of `value`, if it is one of the `names` of `rows`.
pub fn find<'a>(value: Value, names: &[Value], rows: &[Data<'a>]) -> Option<Data<'a>> {
    rows.get(names.iter().position(|&name| name == value)?).copied()
}

pub fn missing() -> Error {
    Error::at("step", "an input is missing")
}

/// Says where an error happened, unless that was in the first stage.
pub fn in_stage(stage: usize, error: Error) -> Error {
    match stage {
        0 => error,
        _ => Error { problem: format!("{} (in stage {stage})", error.problem), ..error },
    }
}
