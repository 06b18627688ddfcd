//! From meeting to loading: what rank 0 asks of the others, and how they answer.
//!
//! Only rank 0 plans, and it sends the graphs. So the others need no engine, and hosts with
//! different memory cannot come to different plans.

use std::sync::Arc;

use jumar_graph::{
    Backend, Cache, Checkpoint, Compiled, Error, Footprint, Graph, Mesh, Program, Result, Share,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Fingerprint, World};
use crate::footprint;
use crate::peers::{Peers, on_rank};
use crate::rank::{self, Leader, Outputs, guarded, lock};
use crate::wire::{QUIT, pack, unpack};

/// What a rank other than 0 brings to the job.
pub struct Member {
    /// What runs its share.
    pub backend: Box<dyn Backend>,
    /// Its host's copy of the weights.
    pub checkpoint: Box<dyn Checkpoint>,
    /// What identifies that copy, and the kind of backend.
    pub model: Fingerprint,
    /// The bytes that its process may hold.
    pub memory_limit: u64,
}

#[derive(Serialize, Deserialize)]
enum Request {
    /// Open the model, and give its facts.
    Open { weights_optional: bool },
    /// Give the footprint of your share.
    Compile(Division),
    /// Load it, and then follow commands.
    Load(Division, Cache),
}

#[derive(Clone, Serialize, Deserialize)]
struct Division {
    graphs: Vec<Graph>,
    mesh: Mesh,
}

/// All the ranks of a job, as one backend.
struct Processes {
    job: &'static World,
    own: Box<dyn Backend>,
    mesh: Mesh,
}

struct Shares {
    job: &'static World,
    own: Box<dyn Compiled>,
    division: Division,
    outputs: Outputs,
    footprint: Footprint,
}

impl World {
    /// Rank 0 has the others open their model, and checks that it is the one that `model` tells of.
    pub fn check_model(&self, model: &Fingerprint, weights_optional: bool) -> Result<()> {
        self.ask(&Request::Open { weights_optional })?;
        let theirs: Vec<Fingerprint> = self.answers()?;
        (1..).zip(&theirs).try_for_each(|(rank, theirs)| self.compare(model, rank, theirs))
    }

    /// After that, all ranks as one backend, in which rank 0's share runs on `own`.
    pub fn lead(&'static self, own: Box<dyn Backend>, mesh: Mesh) -> Box<dyn Backend> {
        Box::new(Processes { job: self, own, mesh })
    }

    /// The whole work of any other rank. `open` is told whether the weights may be missing. An
    /// error of its own goes to rank 0, so this returns only when the job has ended well.
    pub fn follow(&self, open: &dyn Fn(bool) -> Result<Member>) {
        super::launcher::outlive_signals();
        if let Err(cause) = self.answer(&lock(&self.peers), open) {
            self.await_end(cause);
        }
    }

    fn answer(&self, peers: &Peers, open: &dyn Fn(bool) -> Result<Member>) -> Result<()> {
        let (mut words, mut member) = (Vec::new(), Err(Error::at("model", "it is not open")));
        let mut program = loop {
            peers.hear(0, &mut words)?;
            if words == QUIT {
                return Ok(());
            }
            let opened = member.as_ref().map_err(Error::clone);
            match unpack(&words)? {
                Request::Open { weights_optional } => {
                    member = guarded(|| open(weights_optional));
                    peers.tell(0..1, &pack(&member.as_ref().map(|member| &member.model)))?;
                }
                Request::Compile(division) => {
                    let share = guarded(|| self.compile(opened?, &division));
                    peers.tell(0..1, &pack(&share.map(|(_, footprint)| footprint)))?;
                }
                Request::Load(division, cache) => {
                    peers.arrange(division.mesh);
                    let loaded = guarded(|| self.load(opened?, &division, cache));
                    peers.tell(0..1, &pack(&loaded.as_ref().map(|_| ())))?;
                    if let Ok(program) = loaded {
                        break program;
                    }
                }
            }
        };
        drop((words, member));
        rank::follow(&mut *program, peers)
    }

    fn compile(&self, own: &Member, division: &Division) -> Result<(Box<dyn Compiled>, Footprint)> {
        let (graphs, _) = self.shares(division)?;
        let compiled = own.backend.compile(&graphs, &*own.checkpoint)?;
        let mut footprint = self.footprint(&*compiled, division);
        footprint.scratch += super::FOLLOWER_BYTES;
        footprint::name(&mut footprint, self.rank(), &self.whereabouts(), Some(own.memory_limit));
        Ok((compiled, footprint))
    }

    fn load(&self, own: &Member, division: &Division, cache: Cache) -> Result<Box<dyn Program>> {
        self.compile(own, division)?.0.load(&*own.checkpoint, cache, &|_| ())
    }

    fn shares(&self, division: &Division) -> Result<(Vec<Graph>, Outputs)> {
        rank::shares(&division.graphs, Share { rank: self.rank(), mesh: division.mesh })
    }

    fn footprint(&self, compiled: &dyn Compiled, division: &Division) -> Footprint {
        let mut own = compiled.footprint();
        own.scratch += footprint::overhead(&division.graphs, self.ranks()) + super::LIBRARY_BYTES;
        own
    }

    fn ask(&self, request: &Request) -> Result<()> {
        lock(&self.peers).tell_followers(&pack(request))
    }

    /// Hears every answer, even after one that is an error, so that none is left unread.
    fn answers<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let (peers, mut words) = (lock(&self.peers), Vec::new());
        let answer = |rank| {
            peers.hear(rank, &mut words)?;
            unpack::<Result<T>>(&words)?.map_err(|error| on_rank(rank, error))
        };
        (1..self.ranks()).map(answer).collect::<Vec<_>>().into_iter().collect()
    }
}

impl Backend for Processes {
    fn describe(&self) -> String {
        format!("{} MPI ranks, of which this is {}", self.job.ranks(), self.own.describe())
    }

    fn compile(&self, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Box<dyn Compiled>> {
        let job = self.job;
        let division = Division { graphs: graphs.to_vec(), mesh: self.mesh };
        let (shares, outputs) = job.shares(&division)?;
        let own = self.own.compile(&shares, checkpoint)?;
        let mut footprint = job.footprint(&*own, &division);
        footprint::name(&mut footprint, 0, &job.whereabouts(), None);
        job.ask(&Request::Compile(division.clone()))?;
        job.answers()?.into_iter().for_each(|rank| footprint::add_process(&mut footprint, rank));
        Ok(Box::new(Shares { job, own, division, outputs, footprint }))
    }
}

impl Compiled for Shares {
    fn footprint(&self) -> Footprint {
        self.footprint.clone()
    }

    fn load(
        self: Box<Self>,
        checkpoint: &dyn Checkpoint,
        cache: Cache,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Program>> {
        lock(&self.job.peers).arrange(self.division.mesh);
        self.job.ask(&Request::Load(self.division, cache))?;
        let own = self.own.load(checkpoint, cache, progress)?;
        self.job.answers::<()>()?;

        Ok(Box::new(Leader::new(own, self.outputs, Arc::clone(&self.job.peers))))
    }
}
