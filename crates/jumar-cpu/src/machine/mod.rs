//! Compiled graphs: the memory that they need, and then the machine that holds it.

mod cache;
mod exchange;
mod execute;
mod meter;
mod products;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use jumar_graph::{
    Attention, BlockCopy, BlockId, Cache, CachePool, Checkpoint, Compiled, Error, Footprint, Graph,
    Heads, Interleave, LowRank, Node, Op, Profile, Program, Result, Step, Value, Work,
    panic_message,
};

use self::cache::{CacheLayout, Pools};
use self::execute::Execution;
use self::meter::Meter;
use crate::Cpu;
use crate::kernels::attention::latent;
use crate::kernels::entries::Latent;
use crate::kernels::kv::{MAX_HEAD, Tile};
use crate::kernels::{attention, indexer, input, matmul, recurrent, routing, sample};
use crate::lower::{Exchanging, Instruction, Routine, lower};
use crate::memory::{Lender, Region};

use crate::simd::{LANES, Simd};
use crate::thread_pool::{THREAD_BYTES, ThreadPool};
use crate::weights::{Catalogue, Weights};

pub struct Blueprint<S> {
    simd: S,
    settings: Cpu,
    catalogue: Catalogue,
    routines: Vec<Routine>,
    cache: CacheLayout,
    /// Floats for each thread.
    scratch: usize,
    /// Bytes for each thread, while it loads.
    packing: usize,
}

struct Machine<S> {
    simd: S,
    settings: Cpu,
    pool: ThreadPool,
    weights: Weights,
    cache: Pools,
    shared_scratch: Vec<f32>,
    graphs: Vec<Loaded>,
    meter: Option<Meter>,
}

struct Loaded {
    routine: Routine,
    arena: Region,
    /// Those of its latest step.
    spans: Vec<Range<usize>>,
}

impl<S: Simd> Blueprint<S> {
    pub fn new(simd: S, settings: Cpu, graphs: &[Graph], weights: &dyn Checkpoint) -> Result<Self> {
        let catalogue = Catalogue::new::<S>(graphs, weights, settings.quantize)?;
        let longest_row =
            catalogue.layouts().map(|layout| layout.padded_inputs()).max().unwrap_or(0);
        let mut scratch = matmul::SCRATCH.max(3 * longest_row);
        let routines: Vec<_> = graphs.iter().map(|graph| lower::<S>(graph, &catalogue)).collect();
        let instructions = routines.iter().flat_map(|routine| routine.stages.iter().flatten());
        scratch += instructions.map(own_staging).max().unwrap_or(0);
        for graph in graphs {
            for (_, node) in graph.nodes() {
                scratch = scratch.max(scratch_for(graph, node)?);
            }
        }
        let cache = CacheLayout::new(graphs, settings.kv_format, weights)?;
        let packing = catalogue.packing_bytes(weights);
        Ok(Self { simd, settings, catalogue, routines, cache, scratch, packing })
    }
}

/// The floats in which a thread stages the input of `instruction` for itself.
fn own_staging(instruction: &Instruction) -> usize {
    let Instruction::MatMul(products) = instruction else { return 0 };
    products.staged.iter().map(|(_, slot)| input::own_rows(products.x.width) * slot.width).sum()
}

/// The floats that each thread needs for `node`, beyond those of products.
fn scratch_for(graph: &Graph, node: &Node) -> Result<usize> {
    Ok(match node.op {
        Op::PagedAttention { attention: Attention { heads, .. }, .. }
        | Op::SegmentAttention { heads, .. } => {
            if heads.size > MAX_HEAD {
                let (size, most) = (heads.size, MAX_HEAD);
                let problem = format!("its heads have {size} elements; the limit is {most}");
                return Err(Error::at(&node.name, problem));
            }
            let query = heads.query * Interleave::ranks_of(node.op.interleave());
            attention::scratch(Tile { heads: Heads { query, ..heads }, int8: false })
        }
        Op::LatentAttention { attention, .. } => latent::scratch(Latent { attention, int8: false }),
        Op::Indexer { indexer, .. } => indexer::scratch(indexer),
        Op::GatedDelta { ref rule, .. } => recurrent::scratch(rule.heads),
        Op::Experts { logits, .. } => routing::scratch(graph.node(logits).shape.width),
        Op::Sample { logits } => sample::scratch(graph.node(logits).shape.width),
        _ => 0,
    })
}

impl<S: Simd> Compiled for Blueprint<S> {
    fn footprint(&self) -> Footprint {
        let per_thread =
            self.packing + 4 * (self.scratch + attention::SHARED_SCRATCH) + THREAD_BYTES;
        let scratch = (self.settings.threads * per_thread) as u64 + self.cache.slack();
        let arena = |routine: &Routine| Region::resident(4 * routine.arena.words);
        Footprint {
            weights: self.catalogue.resident_bytes(),
            scratch,
            activations: self.routines.iter().map(arena).collect(),
            cache_bytes: self.cache.bytes,
            swap_bytes: self.cache.bytes,
            block_multiple: LANES,
            ..Footprint::default()
        }
    }

    fn load(
        self: Box<Self>,
        checkpoint: &dyn Checkpoint,
        cache: Cache,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Box<dyn Program>> {
        let cache = self.cache.allocate(cache)?;
        let mut pool = ThreadPool::new(self.settings.threads, self.scratch)?;
        let loaded = |routine: Routine| {
            let arena = Region::new("activations", 4 * routine.arena.words)?;
            Ok(Loaded { spans: vec![0..0; routine.graph.extents().len()], routine, arena })
        };
        let graphs = self.routines.into_iter().map(loaded).collect::<Result<_>>()?;
        let weights = self.catalogue.load(self.simd, &mut pool, checkpoint, progress)?;
        let shared_scratch = vec![0.0; pool.threads() * attention::SHARED_SCRATCH];
        let (simd, settings) = (self.simd, self.settings);
        Ok(Box::new(Machine {
            simd,
            settings,
            pool,
            weights,
            cache,
            shared_scratch,
            graphs,
            meter: None,
        }))
    }
}

impl<S> Machine<S> {
    /// The numbers of the matrices in one slot of an exchanged layer.
    fn expert(&self, layer: usize, slot: usize) -> Result<[usize; 3]> {
        let mut instructions = self.graphs.iter().flat_map(|it| it.routine.stages.iter().flatten());
        let found = instructions.find_map(|instruction| match instruction {
            Instruction::Exchange(Exchanging::Experts { layer: own, mixture, .. })
                if *own == layer =>
            {
                Some(mixture.held.get(slot)?.all().map(|factor| factor.matrix))
            }
            _ => None,
        });
        found.ok_or_else(|| Error::at(format!("layer {layer}"), format!("it has no slot {slot}")))
    }
}

impl<S: Simd> Program for Machine<S> {
    fn run(&mut self, step: &Step) -> Result<()> {
        let Loaded { routine, arena, spans } = &mut self.graphs[step.graph];
        step.check(&routine.graph, self.cache.size)?;
        spans.clone_from_slice(step.spans);
        for (index, instruction) in routine.stages[step.stage].iter().enumerate() {
            if matches!(instruction, Instruction::AuditOnly(_)) && !step.audit {
                continue;
            }
            let began = self.meter.is_some().then(|| (Instant::now(), self.pool.jobs()));
            let execution = Execution {
                s: self.simd,
                step,
                routine,
                weights: &self.weights,
                lender: Lender::new(arena.floats_mut()),
            };
            let (pool, cache, shared) = (&mut self.pool, &mut self.cache, &mut self.shared_scratch);
            catch_unwind(AssertUnwindSafe(|| execution.run(instruction, pool, cache, shared)))
                .map_err(|panic| Error::at(routine.name(instruction), panic_message(&*panic)))??;
            if let Some((meter, (began, jobs))) = self.meter.as_mut().zip(began) {
                let (time, barriers) = (began.elapsed(), pool.jobs() - jobs);
                let [bytes, products] = execution.work(instruction, cache).map(|it| it as u64);
                meter
                    .add([step.graph, step.stage, index], Work { time, bytes, products, barriers });
            }
            if !step.audit {
                continue;
            }
            for slot in instruction.slots().1 {
                let results = &arena.floats()[routine.arena.spanned(slot, spans)];
                if let Some(author) = routine.authors[slot.buffer]
                    && !results.iter().all(|x| x.is_finite())
                {
                    let name = &routine.graph.node(author).name;
                    return Err(Error::at(name, "its result is not finite"));
                }
            }
        }
        Ok(())
    }

    fn write_adapter(&mut self, slot: usize, layer: &LowRank) -> Result<()> {
        self.weights.adapters.write(slot, layer)
    }

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<()> {
        self.cache.copy(copies)
    }

    fn read_expert(&mut self, layer: usize, slot: usize, words: &mut Vec<f32>) -> Result<()> {
        self.expert(layer, slot)?.into_iter().for_each(|matrix| self.weights.read(matrix, words));
        Ok(())
    }

    fn write_expert(&mut self, layer: usize, slot: usize, words: &[f32]) -> Result<()> {
        self.expert(layer, slot)?.into_iter().fold(words, |rest, it| self.weights.write(it, rest));
        Ok(())
    }

    fn block_format(&mut self) -> Result<String> {
        let graphs = Graph::fingerprint(self.graphs.iter().map(|it| &it.routine.graph));
        // The number of threads changes no bit.
        Ok(format!("{:?} {graphs:x}", Cpu { threads: 0, ..self.settings }))
    }

    fn export_block(&mut self, pool: CachePool, block: BlockId, out: &mut Vec<u8>) -> Result<()> {
        self.cache.block(pool, block).map(|bytes| out.extend_from_slice(bytes))
    }

    fn import_block(&mut self, pool: CachePool, block: BlockId, bytes: &[u8]) -> Result<()> {
        let block = self.cache.block(pool, block)?;
        Cache::check_length(bytes, block.len()).map(|()| block.copy_from_slice(bytes))
    }

    fn profile(&mut self) -> Profile {
        self.meter.replace(Meter::default()).unwrap_or_default().read(&self.graphs)
    }

    fn output(&self, graph: usize, value: Value) -> &[f32] {
        let Loaded { routine, arena, spans } = &self.graphs[graph];
        &arena.floats()[routine.arena.spanned(routine.slots[value.index()], spans)]
    }
}
