//! A loaded rank: rank 0 leads, and the others follow its commands.

use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Builder, JoinHandle, ThreadId};

use jumar_graph::{
    BlockCopy, BlockId, Cache, CachePool, Error, Graph, LowRank, Op, Profile, Program, Result,
    Share, SharedLoad, Step, Value, panic_message,
};

use crate::CpuSet;
use crate::blocks::{self, Errand};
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
    cache: Cache,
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
    pub fn new(
        program: Box<dyn Program>,
        outputs: Outputs,
        cache: Cache,
        peers: Arc<Mutex<Peers>>,
    ) -> Self {
        let (command, home, _threads) = Default::default();
        Self { program, peers, outputs, cache, command, home, settled: None, _threads }
    }

    /// This leader, on the CPUs of `home` and with these followers.
    pub fn among(self, home: CpuSet, followers: Joined) -> Self {
        Self { home, _threads: followers, ..self }
    }

    fn give(&mut self, command: Command) -> Result<()> {
        self.announce(command)?;
        obey(command, &mut *self.program, &lock(&self.peers), &mut Vec::new())
    }

    fn announce(&mut self, command: Command) -> Result<()> {
        let caller = thread::current().id();
        if self.settled.replace(caller) != Some(caller) {
            self.home.settle();
        }
        command.encode(&mut self.command);
        lock(&self.peers).tell_followers(&self.command)
    }

    /// The ranks whose parts an `errand` is about: all, or those of the group that has its block.
    fn holders(&self, errand: Errand) -> Range<usize> {
        let mesh = lock(&self.peers).share().mesh;
        let (Errand::Export(pool, block) | Errand::Import(pool, block)) = errand else {
            return 0..mesh.ranks();
        };
        let (group, each) = (self.cache.locate(pool, block).0, mesh.ranks() / mesh.data);
        group * each..(group + 1) * each
    }

    /// Has every rank run an `errand`, and appends the parts that its holders make to `out`.
    fn gather(&mut self, errand: Errand, out: &mut Vec<u8>) -> Result<()> {
        let (command, mut own) = (Command::Blocks(errand), Vec::new());
        self.announce(command)?;
        let (holders, peers) = (self.holders(errand), lock(&self.peers));
        obey(command, &mut *self.program, &peers, &mut own)?;
        let others = (1..peers.ranks()).map(|rank| blocks::receive(&peers, rank));
        let parts = [Ok(own)].into_iter().chain(others).enumerate();
        let held = parts.filter(|(rank, part)| holders.contains(rank) || part.is_err());
        blocks::join(held.map(|(_, part)| part), out)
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

    fn block_format(&mut self) -> Result<String> {
        let mut formats = Vec::new();
        self.gather(Errand::Describe, &mut formats)?;
        let formats = blocks::split(&formats, self.holders(Errand::Describe).len())?;
        let formats = Vec::from_iter(formats.into_iter().map(String::from_utf8_lossy));
        // A block is one group's, so it does not matter how many equal groups there are.
        let each = formats.len() / lock(&self.peers).share().mesh.data;
        let mut groups = Vec::from_iter(formats.chunks(each));
        groups.dedup();
        Ok(groups.concat().join("; "))
    }

    fn export_block(&mut self, pool: CachePool, block: BlockId, out: &mut Vec<u8>) -> Result<()> {
        self.gather(Errand::Export(pool, block), out)
    }

    fn import_block(&mut self, pool: CachePool, block: BlockId, bytes: &[u8]) -> Result<()> {
        let (errand, holders) =
            (Errand::Import(pool, block), self.holders(Errand::Import(pool, block)));
        let (command, parts) = (Command::Blocks(errand), blocks::split(bytes, holders.len())?);
        let part = |rank| if holders.contains(&rank) { parts[rank - holders.start] } else { &[] };
        self.announce(command)?;
        let peers = lock(&self.peers);
        (1..peers.ranks()).try_for_each(|rank| blocks::send(&peers, rank, part(rank)))?;
        obey(command, &mut *self.program, &peers, &mut part(0).to_vec())
    }

    /// Only rank 0 reads the adapter's folder. Each rank takes its part of the layer.
    fn write_adapter(&mut self, slot: usize, layer: &LowRank) -> Result<()> {
        self.give(Command::WriteAdapter(slot, layer))
    }

    fn expert_load(&self) -> Option<SharedLoad> {
        self.program.expert_load()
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
        Command::decode(&words, |command| comply(command, program, peers))??;
    }
}

/// A follower's share of a command. Only the loss of a rank is an error here: rank 0 has the same
/// outcome of the work, and it is for rank 0 to act on it.
fn comply(command: Command, program: &mut dyn Program, peers: &Peers) -> Result<()> {
    let is_outward = if let Command::Blocks(it) = command { Some(it.is_outward()) } else { None };
    let mut part = if is_outward == Some(true) { blocks::receive(peers, 0)? } else { Vec::new() };
    match obey(command, program, peers, &mut part) {
        Ok(()) if is_outward == Some(false) => blocks::send(peers, 0, &part),
        _ => Ok(()),
    }
}

/// `part` is this rank's part of a block, if the command moves one.
fn obey(
    command: Command,
    program: &mut dyn Program,
    peers: &Peers,
    part: &mut Vec<u8>,
) -> Result<()> {
    let outcome = guarded(|| match command {
        Command::Run(step, audience) => {
            peers.gather_for(audience);
            program.run(&Step { peers: Some(peers), ..step })
        }
        Command::CopyBlocks(copies) => program.copy_blocks(copies),
        Command::WriteAdapter(slot, layer) => program.write_adapter(slot, layer),
        Command::Blocks(errand) => errand.run(program, part),
    });
    let failure = |error| Failure { error, for_good: program.is_lost().is_some() };
    peers.conclude(outcome.err().map(failure))
}

/// Makes a panic one more error, so that a rank always lives to tell the others.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(Error::at("backend", panic_message(&*panic))))
}

/// Does the `work` for all `parts` at once, each on a thread of its own, and [guards](guarded) it.
pub fn each_on_a_thread<P: Send, T: Send>(
    parts: Vec<P>,
    work: impl Fn(P) -> Result<T> + Sync,
) -> io::Result<Vec<Result<T>>> {
    thread::scope(|scope| {
        let work = &work;
        let start = |part| Builder::new().spawn_scoped(scope, move || guarded(|| work(part)));
        let threads = parts.into_iter().map(start).collect::<io::Result<Vec<_>>>()?;
        Ok(threads.into_iter().map(|thread| thread.join().expect("it is guarded")).collect())
    })
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
