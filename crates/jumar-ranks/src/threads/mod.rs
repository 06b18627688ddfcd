//! Ranks as groups of threads in one process.

pub mod boards;
mod mailbox;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::thread::Builder;

use jumar_graph::{
    Backend, Cache, Checkpoint, Compiled, Error, Footprint, Graph, Mesh, Program, Result, Setting,
    Share,
};

use self::boards::Board;
pub use self::mailbox::Mailbox;
use crate::peers::{Peers, on_rank};
use crate::rank::{self, Joined, Leader, Outputs, each_on_a_thread};
use crate::{CpuSet, footprint};

/// Several backends that run one model between them.
///
/// Each loads and runs at its own [`CpuSet`]. The thread that runs the program is moved to that of
/// rank 0, and stays there.
pub struct Threads {
    /// The backend and the home of each rank. There must be at least one.
    pub ranks: Vec<(Box<dyn Backend>, CpuSet)>,
    /// How they are arranged.
    pub mesh: Mesh,
}

struct Shares {
    ranks: Vec<(Box<dyn Compiled>, CpuSet)>,
    mesh: Mesh,
    outputs: Outputs,
    footprint: Footprint,
}

impl Backend for Threads {
    fn describe(&self) -> String {
        let mut each: Vec<_> = self.ranks.iter().map(|(backend, _)| backend.describe()).collect();
        each.dedup();
        match (self.ranks.len(), &each[..]) {
            (1, [only]) => only.clone(),
            (ranks, [same]) => format!("{ranks} ranks, each {same}"),
            (ranks, _) => format!("{ranks} ranks: {}", each.join("; ")),
        }
    }

    fn compile(&self, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Box<dyn Compiled>> {
        let (ranks, mesh) = (self.ranks.len(), self.mesh);
        let mut all = Shares {
            ranks: Vec::new(),
            mesh,
            outputs: Vec::new(),
            footprint: Footprint::default(),
        };
        for (rank, (backend, home)) in self.ranks.iter().enumerate() {
            let (own, outputs) = rank::shares(graphs, Share { rank, mesh })?;
            let compiled = backend.compile(&own, checkpoint).map_err(|e| on_rank(rank, e))?;
            let mut footprint = compiled.footprint();
            footprint.scratch += footprint::overhead(graphs, ranks) + Board::bytes(mesh.tensor);
            footprint::name(&mut footprint, rank, &home.to_string(), None);
            match rank {
                0 => (all.outputs, all.footprint) = (outputs, footprint),
                _ => footprint::add_thread(&mut all.footprint, footprint),
            }
            all.ranks.push((compiled, home.clone()));
        }
        Ok(Box::new(all))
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
        let Self { ranks: shares, mesh, outputs, .. } = *self;
        let ranks = shares.len();
        let loaded = each_on_a_thread(shares, |(compiled, home)| {
            // The threads that a backend starts, and the pages that it fills, follow this one.
            home.settle();
            Ok((compiled.load(checkpoint, cache, progress)?, home))
        });
        let named = |(rank, outcome): (_, Result<_>)| outcome.map_err(|e| on_rank(rank, e));
        let loaded = loaded.map_err(cannot_start)?.into_iter().enumerate().map(named);
        let loaded = loaded.collect::<Result<Vec<_>>>()?;

        // Declared first so that, after an error, the links close before it waits.
        let mut followers = Joined::default();
        let boards: Arc<[Board]> = (0..ranks).map(|_| Board::default()).collect();
        let peers = |(rank, mailbox)| {
            let peers = Peers::new(rank, ranks, mailbox).with_boards(Arc::clone(&boards));
            peers.arrange(mesh);
            peers
        };
        let mut all =
            loaded.into_iter().zip(Mailbox::mesh(ranks).into_iter().enumerate().map(peers));
        let ((program, home), peers) = all.next().expect("there is a rank 0");
        for (rank, ((mut program, home), peers)) in (1..).zip(all) {
            // It can only fail by losing rank 0, which is how it is told to end.
            let follow = move || {
                home.settle();
                let _ = rank::follow(&mut *program, &peers);
            };
            let thread = Builder::new().name(format!("jumar-rank-{rank}")).spawn(follow);
            followers.0.push(thread.map_err(cannot_start)?);
        }
        let leader = Leader::new(program, outputs, cache, Arc::new(Mutex::new(peers)));
        Ok(Box::new(leader.among(home, followers)))
    }
}

fn cannot_start(error: std::io::Error) -> Error {
    Error::of_setting(
        Setting::TensorParallelSize,
        format!("cannot start a thread for each rank: {error}"),
    )
}
