//! The cache in memory: a region for each pool, in which a block holds all that pool's layers.

use jumar_graph::{
    BlockCopy, BlockId, ByPool, Cache, CachePool, Checkpoint, Error, Graph, Interleave, KvFormat,
    LatentAttention, Op, Result, SequenceRows,
};

use crate::kernels::entries::{Entries, Latent};
use crate::kernels::kv::{self, Scaling, Tile};
use crate::kernels::recurrent::{self, States};
use crate::kernels::{indexer, kv_format};
use crate::memory::{Disjoint, Region};
use crate::simd::LANES;

/// Where each layer lies in a block of its pool.
#[derive(Default)]
pub struct CacheLayout {
    kv_layers: Vec<KvLayer>,
    entry_layers: Vec<EntryLayer>,
    /// The bytes that come before each recurrent layer in a slot.
    state_starts: Vec<usize>,
    /// See [`Footprint::cache_bytes`](jumar_graph::Footprint::cache_bytes).
    pub bytes: ByPool<u64>,
}

struct KvLayer {
    tile: Tile,
    scales: Option<Scaling>,
    pool: CachePool,
    place: Place,
}

/// A layer of latents, or of an indexer's keys.
struct EntryLayer {
    place: Place,
    token_bytes: usize,
    /// An indexer's keys are never in int8, as rounding changes its choice.
    is_int8: bool,
}

/// A layer's part of a block.
#[derive(Clone, Copy)]
struct Place {
    /// The bytes per token of the layers before it in its pool.
    before: usize,
    /// It holds one in so many of the block's positions.
    ranks: usize,
}

pub struct Pools {
    pub size: Cache,
    layout: CacheLayout,
    regions: ByPool<Region>,
}

impl CacheLayout {
    /// It reads any scales for an int8 cache, as they are small and a fault in them should show in
    /// a plan.
    pub fn new(graphs: &[Graph], format: KvFormat, checkpoint: &dyn Checkpoint) -> Result<Self> {
        let mut all = Self::default();
        for layer in graphs.iter().flat_map(Graph::kv_layers) {
            let is_int8 = match format {
                KvFormat::Calibrated => checkpoint.read_kv_scales(layer)?.is_some(),
                _ => format == KvFormat::Int8,
            };
            let ((tile, scales), pool) =
                (kv_format::choose(layer, is_int8, checkpoint)?, layer.pool());
            let place = all.place(pool, tile.token_bytes(), layer.interleave);
            all.kv_layers.push(KvLayer { tile, scales, pool, place });
        }
        for (_, node) in graphs.iter().flat_map(Graph::nodes) {
            let entry = match node.op {
                // Each latent gets a scale of its own, which unlike the checkpoint's clips nothing.
                Op::LatentAttention { attention, .. } => {
                    let scales =
                        || checkpoint.read_latent_scales(&node.name, attention.stored_heads());
                    let int8 = match format {
                        KvFormat::Calibrated => scales()?.is_some(),
                        _ => format == KvFormat::Int8,
                    };
                    Some((Latent { attention, int8 }.token_bytes(), int8))
                }
                Op::Indexer { indexer, .. } => Some((indexer::token_bytes(indexer), false)),
                _ => None,
            };
            if let Some((token_bytes, is_int8)) = entry {
                let place = all.place(CachePool::Full, token_bytes, node.op.interleave());
                all.entry_layers.push(EntryLayer { place, token_bytes, is_int8 });
            }
            let floats = match &node.op {
                Op::GatedDelta { rule, .. } => Some(recurrent::state_len(rule.heads)),
                other => other.state_size(),
            };
            if let Some(floats) = floats {
                all.state_starts.push(all.bytes.state as usize);
                all.bytes.state += 4 * floats.next_multiple_of(LANES) as u64;
            }
        }
        Ok(all)
    }

    /// Makes room for a layer that has so many `bytes` for each position that it holds.
    fn place(&mut self, pool: CachePool, bytes: usize, interleave: Option<Interleave>) -> Place {
        let (before, ranks) = (self.bytes[pool] as usize, Interleave::ranks_of(interleave));
        self.bytes[pool] += bytes.div_ceil(ranks) as u64;
        Place { before, ranks }
    }

    /// What the pools can make resident beyond their blocks: the rest of their last huge pages.
    pub fn slack(&self) -> u64 {
        let used = CachePool::ALL.into_iter().filter(|&pool| self.bytes[pool] > 0).count();
        used.max(1) as u64 * Region::resident(1)
    }

    pub fn allocate(self, size: Cache) -> Result<Pools> {
        if size.block_size == 0 || !size.block_size.is_multiple_of(LANES) {
            return Err(Error::at("KV cache", format!("a block must be a multiple of {LANES}")));
        }
        let [full, window, state] = CachePool::ALL.map(|pool| {
            let blocks = size.blocks[pool] + size.swap_blocks[pool];
            Region::new("KV cache", blocks * size.block_bytes(pool, self.bytes) as usize)
        });
        let regions = ByPool { full: full?, window: window?, state: state? };
        Ok(Pools { size, layout: self, regions })
    }
}

impl Pools {
    pub fn tile(&self, layer: usize) -> Tile {
        self.layout.kv_layers[layer].tile
    }

    pub fn kv_layer(&mut self, layer: usize) -> (kv::Layer<'_>, &mut [u8]) {
        let KvLayer { tile, ref scales, pool, place: Place { before, ranks } } =
            self.layout.kv_layers[layer];
        let layer = kv::Layer {
            tile,
            pool,
            block_bytes: self.size.block_bytes(pool, self.layout.bytes) as usize,
            block_tiles: self.size.block_size / ranks / LANES,
            start: self.size.block_size * before,
            scales: scales.as_ref(),
        };
        (layer, self.regions[pool].bytes_mut())
    }

    pub fn latent(&self, attention: LatentAttention, layer: usize) -> Latent {
        Latent { attention, int8: self.layout.entry_layers[layer].is_int8 }
    }

    pub fn entries(&mut self, layer: usize) -> (Entries, &mut [u8]) {
        let EntryLayer { place: Place { before, ranks }, token_bytes, .. } =
            self.layout.entry_layers[layer];
        let entries = Entries {
            block_bytes: self.size.block_bytes(CachePool::Full, self.layout.bytes) as usize,
            block_size: self.size.block_size / ranks,
            start: self.size.block_size * before,
            token_bytes,
        };
        (entries, self.regions.full.bytes_mut())
    }

    pub fn states<'a>(&'a mut self, layer: usize, sequences: &'a [SequenceRows<'a>]) -> States<'a> {
        States {
            slots: Disjoint::new(self.regions.state.floats_mut()),
            slot_len: self.layout.bytes.state as usize / 4,
            start: self.layout.state_starts[layer] / 4,
            sequences,
        }
    }

    /// The bytes of a block that steps can use.
    pub fn block(&mut self, pool: CachePool, block: BlockId) -> Result<&mut [u8]> {
        self.size.check_block(pool, block)?;
        let bytes = self.size.block_bytes(pool, self.layout.bytes) as usize;
        Ok(&mut self.regions[pool].bytes_mut()[block.index() * bytes..][..bytes])
    }

    pub fn copy(&mut self, copies: &[BlockCopy]) -> Result<()> {
        self.size.check_copies(copies)?;
        for &BlockCopy { pool, from, to } in copies {
            let bytes = self.size.block_bytes(pool, self.layout.bytes) as usize;
            let start = |block: BlockId| block.index() * bytes;
            self.regions[pool].bytes_mut().copy_within(start(from)..start(from) + bytes, start(to));
        }
        Ok(())
    }
}
