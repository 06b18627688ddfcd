//! The KV cache, which is allocated in its final layout, and its swap space on the host.
//!
//! The kernels take blocks of at most 128 tokens, which are called pages here. A block of the
//! scheduler's is one page, unless it was asked to be larger.

use jumar_graph::{BlockCopy, BlockId, ByPool, Cache, CachePool, Error, KvLayer, Result, Setting};

use crate::backend::Ascend;
use crate::columns::Columns;
use crate::device::{Outcome, Region, Stream, Tensor, Type, part_bytes};
use crate::lower::Routine;

/// The most elements of one head that a page may hold.
const PAGE_ELEMENTS: usize = 16_384;
const LARGEST_PAGE: usize = 128;

pub struct KvCache {
    pub size: Cache,
    /// The tokens in a page.
    pub page: usize,
    /// Each layer's pool, and its keys and values.
    layers: Vec<(CachePool, [Tensor<'static>; 2])>,
    /// For each pool, its blocks on the host. Each has the keys and values of all its layers.
    swap: ByPool<Vec<u8>>,
}

fn layers(routines: &[Routine]) -> impl Iterator<Item = &KvLayer> {
    routines.iter().flat_map(|routine| routine.graph.kv_layers())
}

fn head_size(layer: &KvLayer) -> usize {
    Columns::head(layer.heads.size).padded()
}

/// The page that the kernels are fastest with.
pub fn largest_page(routines: &[Routine]) -> usize {
    layers(routines).map(|layer| PAGE_ELEMENTS / head_size(layer)).fold(LARGEST_PAGE, usize::min)
}

/// The keys and values of one token in each pool.
pub fn cache_bytes(routines: &[Routine]) -> ByPool<u64> {
    let token = |layer: &KvLayer| (2 * 2 * layer.heads.kv * head_size(layer)) as u64;
    ByPool::from_fn(|pool| layers(routines).filter(|layer| layer.pool() == pool).map(token).sum())
}

impl KvCache {
    /// The page for a cache of this size.
    pub fn page(routines: &[Routine], size: Cache) -> Result<usize> {
        let pages = [128, 64, 32, 16].into_iter().filter(|&page| page <= largest_page(routines));
        let page = pages.into_iter().find(|&page| size.block_size.is_multiple_of(page));
        page.ok_or_else(|| Error::of_setting(Setting::BlockSize, "it must be a multiple of 16"))
    }

    pub fn new(
        stream: &mut Stream,
        backend: &Ascend,
        routines: &[Routine],
        size: Cache,
        page: usize,
    ) -> Outcome<Self> {
        let (is_nz, ty) = (backend.chip.family.is_nz(), Type::Half(backend.half()));
        let shape = |layer: &KvLayer| {
            let pages = size.blocks[layer.pool()] * size.block_size / page;
            match is_nz {
                true => [pages, layer.heads.kv * head_size(layer) / 16, page, 16],
                false => [pages, page, layer.heads.kv, head_size(layer)],
            }
        };
        let room = |layer| part_bytes(2 * shape(layer).iter().product::<usize>());
        let mut left = stream.allocate(layers(routines).map(|layer| 2 * room(layer)).sum())?;
        // A kernel may read a whole page and mask the rest, and no mask hides a NaN.
        stream.zero(left)?;
        let mut take = |layer| {
            let tensor = left.tensor(ty, &shape(layer)).nz(is_nz);
            left = left.part(room(layer)..left.bytes());
            tensor
        };
        let layers =
            layers(routines).map(|layer| (layer.pool(), [take(layer), take(layer)])).collect();
        let swap_bytes =
            |pool| size.swap_blocks[pool] * size.block_bytes(pool, cache_bytes(routines)) as usize;
        Ok(Self { size, page, layers, swap: ByPool::from_fn(|pool| vec![0; swap_bytes(pool)]) })
    }

    /// The keys and the values of a layer.
    pub fn layer(&self, layer: usize) -> [Tensor<'static>; 2] {
        self.layers[layer].1
    }

    /// The page that holds `position` of a sequence with these `blocks`.
    pub fn page_of(&self, blocks: &[BlockId], position: usize) -> usize {
        let size = self.size.block_size;
        (blocks[position / size].index() * size + position % size) / self.page
    }

    pub fn copy(&mut self, stream: &mut Stream, copies: &[BlockCopy]) -> Outcome {
        for &BlockCopy { pool, from, to } in copies {
            let on_host = |block: BlockId| block.index().checked_sub(self.size.blocks[pool]);
            let bytes = self.swap[pool].len().checked_div(self.size.swap_blocks[pool]).unwrap_or(0);
            let span = |block: usize| block * bytes..(block + 1) * bytes;
            match (on_host(from), on_host(to)) {
                (Some(from), Some(to)) => self.swap[pool].copy_within(span(from), span(to).start),
                (None, Some(to)) => {
                    stream.download(self.block(pool, from), &mut self.swap[pool][span(to)])?;
                }
                (Some(from), None) => {
                    let mut left = &self.swap[pool][span(from)];
                    for part in self.block(pool, to) {
                        stream.upload(&left[..part.bytes()], part)?;
                        left = &left[part.bytes()..];
                    }
                }
                (None, None) => {
                    let mut pairs = self.block(pool, from).into_iter().zip(self.block(pool, to));
                    pairs.try_for_each(|(from, to)| stream.copy(from, to))?;
                }
            }
        }
        Ok(())
    }

    /// The keys and values of a block in each layer of its pool. Each is contiguous in both layouts.
    fn block(&self, pool: CachePool, block: BlockId) -> Vec<Region> {
        let pages = self.size.block_size / self.page;
        let tensors = self.layers.iter().filter(|(own, _)| *own == pool).flat_map(|(_, both)| both);
        tensors
            .map(|it| it.rows(block.index() * pages..(block.index() + 1) * pages).region())
            .collect()
    }
}
