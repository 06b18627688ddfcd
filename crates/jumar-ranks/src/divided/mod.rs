//! One rank's backend, for a mesh that does more than split by tensor.
//!
//! Every rank is given each whole step. This takes the rank's own rows out of it, and runs its
//! [spread](Graph::spread) graph on them. So the engine sees one model in lock step, in which a group
//! with no rows still joins each layer's exchange.

mod balancer;
mod moves;
mod rows;
#[cfg(test)]
mod tests;

use std::cell::RefCell;

use jumar_graph::{
    Axis, Backend, Balancing, BlockCopy, BlockId, Buffers, Cache, CachePool, Checkpoint, Compiled,
    Error, Exchange, Footprint, Graph, Interleave, LowRank, Profile, Program, Result, Share,
    SharedLoad, Step, Value,
};

use self::balancer::Balancer;
pub use self::balancer::{Event, Observer};
use self::rows::OwnRows;
use crate::footprint;

/// A backend for the [shares](Graph::share) of any mesh, made of one that runs their ops.
pub struct Divided {
    /// What runs them.
    pub backend: Box<dyn Backend>,
    /// Where experts are put. All ranks must have the same.
    pub balancing: Balancing,
    /// The most rows that a sequence has in a step of decoding.
    pub decode_rows: usize,
    /// Is told of the counts as they grow, on rank 0.
    pub observer: Option<Observer>,
}

/// The rank's graphs, before or after they are loaded.
struct Spread<T> {
    inner: T,
    share: Share,
    graphs: Vec<Narrowed>,
    balancer: Balancer,
    /// What it adds to the backend's memory.
    bytes: u64,
    buffers: RefCell<Buffers>,
    /// That of one group.
    cache: Cache,
}

struct Narrowed {
    /// Each output of the share, and the same of the spread graph.
    outputs: Vec<(Value, Value)>,
    /// Whether this rank runs each stage. Only the first group's results are read, so the others
    /// leave out a head or a tower.
    runs: Vec<bool>,
    /// The share, if groups divide its rows.
    dealt: Option<Graph>,
}

impl Backend for Divided {
    fn describe(&self) -> String {
        self.backend.describe()
    }

    fn compile(&self, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Box<dyn Compiled>> {
        let share = graphs.first().map_or(Share::ALONE, Graph::shared);
        if !share.mesh.needs_exchange() {
            return self.backend.compile(graphs, checkpoint);
        }
        if share.mesh.count(Axis::Rows) > 1 && !graphs.iter().any(Graph::deals_rows) {
            let problem = "an encoder's tokens cannot be dealt to groups; use replicas";
            return Err(Error::of_setting(share.mesh.exchanging_setting(), problem));
        }
        let (balancer, mut spread, mut layer) =
            (Balancer::new(self, graphs, checkpoint)?, vec![], 0);
        for graph in graphs {
            spread.push(graph.spread(&balancer.layouts, layer)?);
            layer += graph.mixtures().count();
        }
        let narrowed = |(whole, own): (&Graph, &Graph)| {
            let exchanges =
                |stage| own.nodes().any(|(_, it)| it.stage == stage && it.op.exchanges());
            let runs = |stage| share.place(Axis::Rows).0 == 0 || exchanges(stage);
            Narrowed {
                outputs: whole
                    .outputs()
                    .iter()
                    .copied()
                    .zip(own.outputs().iter().copied())
                    .collect(),
                runs: (0..own.stages()).map(runs).collect(),
                dealt: whole.deals_rows().then(|| whole.without_experts()),
            }
        };
        Ok(Box::new(Spread {
            inner: self.backend.compile(&spread, checkpoint)?,
            share,
            graphs: graphs.iter().zip(&spread).map(narrowed).collect(),
            bytes: Buffers::bytes(&spread)
                + footprint::step_bytes(graphs)
                + balancer.bytes(&spread),
            balancer,
            buffers: RefCell::new(Buffers::new(&spread)),
            cache: Cache::default(),
        }))
    }
}

impl Compiled for Spread<Box<dyn Compiled>> {
    fn footprint(&self) -> Footprint {
        let (mut own, mesh) = (self.inner.footprint(), self.share.mesh);
        own.scratch += self.bytes;
        // Each rank's part of a block must suit its kernels.
        if mesh.sequence > 1 {
            own.block_multiple = mesh.sequence * own.block_multiple.max(Interleave::STRIDE);
        }
        own
    }

    fn load(
        self: Box<Self>,
        checkpoint: &dyn Checkpoint,
        cache: Cache,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Program>> {
        let (multiple, size) = (self.footprint().block_multiple, cache.block_size);
        if self.share.mesh.sequence > 1 && !size.is_multiple_of(multiple) {
            return Err(Error::at("KV cache", format!("a block must be a multiple of {multiple}")));
        }
        let Spread { inner, share, graphs, balancer, bytes, buffers, .. } = *self;
        let inner = inner.load(checkpoint, cache, progress)?;
        Ok(Box::new(Spread { inner, share, graphs, balancer, bytes, buffers, cache }))
    }
}

impl Spread<Box<dyn Program>> {
    /// The number that a block has here, if it is in the cache of this rank's group.
    fn own(&self, pool: CachePool, block: BlockId) -> Result<Option<BlockId>> {
        let ((group, own), groups) = (self.cache.locate(pool, block), self.share.mesh.data);
        if group >= groups {
            return Err(Error::at("KV cache", format!("no group has block {block}")));
        }
        Ok((group == self.share.place(Axis::Rows).0 % groups).then_some(own))
    }
}

impl Program for Spread<Box<dyn Program>> {
    fn run(&mut self, step: &Step) -> Result<()> {
        let (peers, graph) = (step.peers("ranks")?, &self.graphs[step.graph]);
        if graph.runs.get(step.stage) == Some(&false) {
            return Ok(());
        }
        if (step.graph, step.stage) == (0, 0) {
            self.balancer.before_step(&mut *self.inner, peers)?;
        }
        let own = graph.dealt.as_ref().map(|it| OwnRows::of(step, it, self.cache)).transpose()?;
        let exchange = Exchange {
            peers,
            share: self.share,
            owners: own.as_ref().map_or(&[], |own| &own.owners),
            layouts: &self.balancer.layouts,
            turn: self.balancer.steps,
            buffers: &self.buffers,
        };
        let whole = Step { exchange: Some(&exchange), ..*step };
        let outcome = match &own {
            Some(own) => own.lend(&whole, |step| self.inner.run(step)),
            None => self.inner.run(&whole),
        };
        self.balancer.count(step, self.buffers.get_mut().dispatched.drain(..));
        outcome
    }

    fn output(&self, graph: usize, value: Value) -> &[f32] {
        let pair = self.graphs[graph].outputs.iter().find(|(whole, _)| *whole == value);
        self.inner.output(graph, pair.expect("it is an output of that graph").1)
    }

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<()> {
        let mut own = Vec::new();
        for &BlockCopy { pool, from, to } in copies {
            match (self.own(pool, from)?, self.own(pool, to)?) {
                (Some(from), Some(to)) => own.push(BlockCopy { pool, from, to }),
                (None, None) => {}
                _ => {
                    return Err(Error::at("KV cache", "a block cannot be copied to another group"));
                }
            }
        }
        self.inner.copy_blocks(&own)
    }

    fn block_format(&mut self) -> Result<String> {
        self.inner.block_format()
    }

    fn export_block(&mut self, pool: CachePool, block: BlockId, out: &mut Vec<u8>) -> Result<()> {
        self.own(pool, block)?.map_or(Ok(()), |own| self.inner.export_block(pool, own, out))
    }

    fn import_block(&mut self, pool: CachePool, block: BlockId, bytes: &[u8]) -> Result<()> {
        self.own(pool, block)?.map_or(Ok(()), |own| self.inner.import_block(pool, own, bytes))
    }

    fn write_adapter(&mut self, slot: usize, layer: &LowRank) -> Result<()> {
        self.inner.write_adapter(slot, layer)
    }

    fn expert_load(&self) -> Option<SharedLoad> {
        Some(self.balancer.load.clone()).filter(|_| !self.balancer.layouts.is_empty())
    }

    fn is_lost(&mut self) -> Option<Error> {
        self.inner.is_lost().or_else(|| self.balancer.lost.clone())
    }

    fn profile(&mut self) -> Profile {
        self.inner.profile()
    }
}
