//! A loaded rank: rank 0 leads, and the others follow its commands.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle, ThreadId};

use jumar_graph::{
    BlockCopy, Error, Graph, LowRank, Op, Profile, Program, Result, Share, Step, Value,
    panic_message,
};

use crate::CpuSet;
use crate::peers::{Failure, Peers};
use crate::wire::{Audience, Command};

/// What rank 0 keeps of each graph.
pub type Outputs = Vec<GraphOutputs>;

pub struct GraphOutputs {
    /// Each output of the whole graph, and the same of the share.
    pairs: Vec<(Value, Value)>,
    audience: Audience,
}

/// All the ranks, as the engine sees them.
pub struct Leader {
    program: Box<dyn Program>,
    peers: Arc<Mutex<Peers>>,
    outputs: Outputs,
    command: Vec<u32>,
    home: CpuSet,
    /// The latest caller, which has been moved to `home`. A thread of rank 0's own would cost two
    /// more handovers in each step, and a core to wait on.
    settled: Option<ThreadId>,
    /// Followers in this process. They end when `peers` is dropped, which comes before this.
    _threads: Joined,
}

/// Threads that are joined when dropped, so that their memory is free by then.
#[derive(Default)]
pub struct Joined(pub Vec<JoinHandle<()>>);

/// A rank's share of each graph.
pub fn shares(graphs: &[Graph], share: Share) -> Result<(Vec<Graph>, Outputs)> {
    let own = graphs.iter().map(|graph| graph.share(share)).collect::<Result<Vec<_>>>()?;
    let outputs = |(whole, own): (&Graph, &Graph)| {
        // Only rank 0 samples, so the others have no use for the logits.
        let ops =
            own.nodes().map(|(_, node)| &node.op).filter(|op| !matches!(op, Op::Sample { .. }));
        let mut operands = ops.flat_map(Op::operands);
        let is_read = operands.any(|value| matches!(own.node(value).op, Op::AllGather { .. }));
        GraphOutputs {
            pairs: whole.outputs().iter().copied().zip(own.outputs().iter().copied()).collect(),
            audience: if is_read { Audience::All } else { Audience::Leader },
        }
    };
    let outputs = graphs.iter().zip(&own).map(outputs).collect();
    Ok((own, outputs))
}

impl Leader {
    pub fn new(program: Box<dyn Program>, outputs: Outputs, peers: Arc<Mutex<Peers>>) -> Self {
        let (command, home, _threads) = Default::default();
        Self { program, peers, outputs, command, home, settled: None, _threads }
    }

    /// This leader, on the CPUs of `home` and with these followers.
    pub fn among(self, home: CpuSet, followers: Joined) -> Self {
        Self { home, _threads: followers, ..self }
    }

    fn give(&mut self, command: Command) -> Result<()> {
        let caller = thread::current().id();
        if self.settled.replace(caller) != Some(caller) {
            self.home.settle();
        }
        let peers = lock(&self.peers);
        command.encode(&mut self.command);
        peers.tell_followers(&self.command)?;
        obey(command, &mut *self.program, &peers)
    }
}

impl Program for Leader {
    fn run(&mut self, step: &Step) -> Result<()> {
        // An audit reads every result, on every rank.
        let graph = self.outputs.get(step.graph).filter(|_| !step.audit);
        self.give(Command::Run(*step, graph.map_or(Audience::All, |graph| graph.audience)))
    }

    fn output(&self, graph: usize, value: Value) -> &[f32] {
        let pair = self.outputs[graph].pairs.iter().find(|(whole, _)| *whole == value);
        self.program.output(graph, pair.expect("it is an output of that graph").1)
    }

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<()> {
        self.give(Command::CopyBlocks(copies))
    }

    /// Only rank 0 reads the adapter's folder. Each rank takes its part of the layer.
    fn write_adapter(&mut self, slot: usize, layer: &LowRank) -> Result<()> {
        self.give(Command::WriteAdapter(slot, layer))
    }

    fn is_lost(&mut self) -> Option<Error> {
        lock(&self.peers).lost().or_else(|| self.program.is_lost())
    }

    /// That of rank 0, in which waiting for the others shows as time in collectives.
    fn profile(&mut self) -> Profile {
        self.program.profile()
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        // Followers catch the panics of their programs, so there is none to report.
        self.0.drain(..).for_each(|thread| _ = thread.join());
    }
}

/// Obeys rank 0 until the link ends, which it does with an error.
pub fn follow(program: &mut dyn Program, peers: &Peers) -> Result<()> {
    let mut words = Vec::new();
    loop {
        peers.hear(0, &mut words)?;
        // Rank 0 has the same outcome, and it is for rank 0 to act on it.
        let _ = Command::decode(&words, |command| obey(command, program, peers))?;
    }
}

fn obey(command: Command, program: &mut dyn Program, peers: &Peers) -> Result<()> {
    let outcome = guarded(|| match command {
        Command::Run(step, audience) => {
            peers.gather_for(audience);
            program.run(&Step { peers: Some(peers), ..step })
        }
        Command::CopyBlocks(copies) => program.copy_blocks(copies),
        Command::WriteAdapter(slot, layer) => program.write_adapter(slot, layer),
    });
    let failure = |error| Failure { error, for_good: program.is_lost().is_some() };
    peers.conclude(outcome.err().map(failure))
}

/// Makes a panic one more error, so that a rank always lives to tell the others.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(Error::at("backend", panic_message(&*panic))))
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
