//! From meeting to loading: what rank 0 asks of the others, and how they answer.
//!
//! Only rank 0 plans, and it sends the graphs. So the others need no engine, and hosts with
//! different memory cannot come to different plans.

use std::sync::{Arc, Mutex};

use jumar_graph::{
    Backend, Cache, Checkpoint, Compiled, Cut, Error, Footprint, Graph, Mesh, Partition, Program,
    Result, Share,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::network::Network;
use super::{FOLLOWER_BYTES, Fingerprint, SESSION_BYTES, World};
use crate::footprint;
use crate::peers::{Peers, on_rank};
use crate::pipeline::{self, Ring, Route, Station, Tail};
use crate::rank::{self, Joined, Leader, Outputs, guarded, lock};
use crate::wire::{pack, unpack};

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

/// Each stage is a run of consecutive ranks, arranged as `mesh`.
#[derive(Clone, Serialize, Deserialize)]
struct Division {
    graphs: Vec<Graph>,
    mesh: Mesh,
    partition: Partition,
}

/// All the ranks of a job, as one backend.
struct Processes {
    job: &'static World,
    own: Box<dyn Backend>,
    mesh: Mesh,
    partition: Partition,
}

/// One rank's part of a division.
struct Part {
    compiled: Box<dyn Compiled>,
    footprint: Footprint,
    post: Post,
}

/// Where a rank stands among the others.
struct Post {
    stage: usize,
    share: Share,
    outputs: Outputs,
    /// There is none if there is one stage.
    cut: Option<Cut>,
}

struct Shares {
    job: &'static World,
    own: Part,
    division: Division,
}

impl World {
    /// Rank 0 has the others open their model, and checks that it is the one that `model` tells of.
    pub fn check_model(&self, model: &Fingerprint, weights_optional: bool) -> Result<()> {
        self.ask(&Request::Open { weights_optional })?;
        let theirs: Vec<Fingerprint> = self.answers()?;
        (1..).zip(&theirs).try_for_each(|(rank, theirs)| self.compare(model, rank, theirs))
    }

    /// After that, all ranks as one backend, in which rank 0's share runs on `own`. The stages of
    /// `partition` must have all the ranks between them, each arranged as `mesh`.
    pub fn lead(
        &'static self,
        own: Box<dyn Backend>,
        mesh: Mesh,
        partition: Partition,
    ) -> Box<dyn Backend> {
        assert_eq!(partition.stages() * mesh.ranks(), self.ranks());
        Box::new(Processes { job: self, own, mesh, partition })
    }

    /// The whole work of any other rank. `open` is told whether the weights may be missing. An
    /// error of its own goes to rank 0, so this returns only when the job has ended well.
    pub fn follow(&self, open: &dyn Fn(bool) -> Result<Member>) {
        super::process::outlive_signals();
        if let Err(cause) = self.answer(open).and_then(|loaded| self.obey(loaded))
            && self.watch.ending() != Some(&Ok(()))
        {
            self.await_end(cause);
        }
    }

    /// Answers rank 0's requests, until one has loaded this rank's part.
    fn answer(
        &self,
        open: &dyn Fn(bool) -> Result<Member>,
    ) -> Result<(Box<dyn Program>, Post, Division, Cache)> {
        let (peers, mut words) = (lock(&self.peers), Vec::new());
        let mut member = Err(Error::at("model", "it is not open"));
        loop {
            peers.hear(0, &mut words)?;
            let compile = |division| {
                let own: &Member = member.as_ref().map_err(Error::clone)?;
                let limit = Some(own.memory_limit);
                Ok((self.compile(&*own.backend, &*own.checkpoint, division, limit)?, own))
            };
            match unpack(&words)? {
                Request::Open { weights_optional } => {
                    member = guarded(|| open(weights_optional));
                    peers.tell(0..1, &pack(&member.as_ref().map(|member| &member.model)))?;
                }
                Request::Compile(division) => {
                    let part = guarded(|| compile(&division));
                    peers.tell(0..1, &pack(&part.map(|(part, _)| part.footprint)))?;
                }
                Request::Load(division, cache) => {
                    let loaded = guarded(|| {
                        let (part, own) = compile(&division)?;
                        Ok((part.compiled.load(&*own.checkpoint, cache, &|_| ())?, part.post))
                    });
                    peers.tell(0..1, &pack(&loaded.as_ref().map(|_| ())))?;
                    if let Ok((program, post)) = loaded {
                        return Ok((program, post, division, cache));
                    }
                }
            }
        }
    }

    /// Follows the first rank of its stage or, if it is that rank, the stage before.
    fn obey(
        &self,
        (mut program, post, division, cache): (Box<dyn Program>, Post, Division, Cache),
    ) -> Result<()> {
        let peers = self.stage_peers(&post);
        let cut = post.cut.filter(|_| post.share.rank == 0);
        let route = cut.map(|cut| Route::new(&cut, post.stage, &division.graphs[0]));
        drop(division);
        let Some(route) = route else { return rank::follow(&mut *program, &peers) };
        let leader = Leader::new(program, post.outputs, cache, Arc::new(Mutex::new(peers)));
        Err(Station::new(Box::new(leader), route, self.ring(post.share.mesh)).relay())
    }

    /// `limit` is the memory of this process, unless it is rank 0.
    fn compile(
        &self,
        backend: &dyn Backend,
        checkpoint: &dyn Checkpoint,
        Division { graphs: all, mesh, partition }: &Division,
        limit: Option<u64>,
    ) -> Result<Part> {
        let (stage, rank) = (self.rank() / mesh.ranks(), self.rank() % mesh.ranks());
        let cut = (partition.stages() > 1).then(|| all[0].cut(partition)).transpose()?;
        let staged = cut.as_ref().map(|cut| cut.graphs(stage, all));
        let (graphs, share) = (staged.as_ref().unwrap_or(all), Share { rank, mesh: *mesh });
        let (shares, outputs) = rank::shares(graphs, share)?;
        let compiled = backend.compile(&shares, checkpoint)?;

        let mut footprint = compiled.footprint();
        footprint.scratch += footprint::overhead(graphs, self.ranks())
            + SESSION_BYTES * self.ranks() as u64
            + limit.map_or(0, |_| FOLLOWER_BYTES);
        if let Some(cut) = cut.as_ref().filter(|_| rank == 0) {
            pipeline::add_ring(&mut footprint, cut, stage, all);
        }
        footprint::name(&mut footprint, rank, &self.whereabouts(), limit);
        if cut.is_some() {
            pipeline::name(&mut footprint, stage);
        }
        Ok(Part { compiled, footprint, post: Post { stage, share, outputs, cut } })
    }

    /// The ranks of this one's stage.
    fn stage_peers(&self, Post { stage, share: Share { rank, mesh }, .. }: &Post) -> Peers {
        let members = stage * mesh.ranks()..(stage + 1) * mesh.ranks();
        let peers = Peers::new(*rank, mesh.ranks(), self.network.among(members));
        peers.arrange(*mesh);
        peers
    }

    /// The first rank of each stage.
    fn ring(&self, mesh: Mesh) -> Network {
        self.network.among((0..self.ranks()).step_by(mesh.ranks()))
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
        let stages = match self.partition.stages() {
            1 => String::new(),
            stages => format!(" in {stages} pipeline stages"),
        };
        format!("{} processes{stages}, of which this is {}", self.job.ranks(), self.own.describe())
    }

    fn compile(&self, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Box<dyn Compiled>> {
        let (job, partition) = (self.job, self.partition.clone());
        let division = Division { graphs: graphs.to_vec(), mesh: self.mesh, partition };
        let mut own = job.compile(&*self.own, checkpoint, &division, None)?;
        job.ask(&Request::Compile(division.clone()))?;
        job.answers()?
            .into_iter()
            .for_each(|rank| footprint::add_process(&mut own.footprint, rank));
        Ok(Box::new(Shares { job, own, division }))
    }
}

impl Compiled for Shares {
    fn footprint(&self) -> Footprint {
        self.own.footprint.clone()
    }

    fn load(
        self: Box<Self>,
        checkpoint: &dyn Checkpoint,
        cache: Cache,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Program>> {
        let Self { job, own: Part { compiled, post, .. }, division } = *self;
        job.ask(&Request::Load(division.clone(), cache))?;
        let own = compiled.load(checkpoint, cache, progress)?;
        job.answers::<()>()?;

        let peers = Arc::new(Mutex::new(job.stage_peers(&post)));
        let leader = Box::new(Leader::new(own, post.outputs, cache, peers));
        let Some(cut) = post.cut else { return Ok(leader) };
        let ends = (Route::new(&cut, 0, &division.graphs[0]), Tail::new(&cut, &division.graphs));
        Ok(Box::new(Ring::new(leader, ends, job.ring(division.mesh), Joined::default())))
    }
}
