//! The cache, which is allocated in its final layout, and its swap space on the host.
//!
//! The kernels take blocks of at most 128 tokens, which are called pages here. A block of the
//! scheduler's is one page, unless it was asked to be larger.

use jumar_graph::{BlockCopy, BlockId, ByPool, Cache, CachePool, Error, Result, Setting};

use crate::backend::Ascend;
use crate::device::{Outcome, Region, Stream, Tensor, Type, part_bytes};
use crate::lower::{Routine, Store};

/// The most elements of one head that a page may hold.
const PAGE_ELEMENTS: usize = 16_384;
const LARGEST_PAGE: usize = 128;
/// The width of a strip of NZ.
const STRIP_BYTES: usize = 32;

pub struct KvCache {
    pub size: Cache,
    /// The tokens in a page.
    pub page: usize,
    /// The stores of each routine, with their pools. The first dimension counts pages or states.
    stores: Vec<Vec<(CachePool, Tensor<'static>)>>,
    /// For each pool, its blocks on the host. Each has its part of all the pool's stores.
    swap: ByPool<Vec<u8>>,
}

fn stores(routines: &[Routine]) -> impl Iterator<Item = Store> {
    routines.iter().flat_map(|routine| routine.stores.iter().copied())
}

/// The page that the kernels are fastest with.
pub fn largest_page(routines: &[Routine]) -> usize {
    let page = |store| match store {
        Store::Heads { size, .. } => PAGE_ELEMENTS / size,
        _ => LARGEST_PAGE,
    };
    stores(routines).map(page).fold(LARGEST_PAGE, usize::min)
}

/// The bytes of one token in each pool of keys, and of one state.
pub fn cache_bytes(routines: &[Routine]) -> ByPool<u64> {
    ByPool::from_fn(|pool| {
        stores(routines).filter(|it| it.pool() == pool).map(|it| it.bytes() as u64).sum()
    })
}

/// The most bytes that the cache may have, since attention finds a layer's int8 keys by a `u32`.
pub fn largest_cache(routines: &[Routine]) -> Option<u64> {
    let by_token = cache_bytes(routines);
    let int8 = stores(routines).filter(|it| matches!(it, Store::Heads { ty: Type::I8, .. }));
    int8.map(|it| (1 << 32) / it.bytes() as u64 * by_token[it.pool()]).min()
}

impl KvCache {
    /// The page for a cache of this size.
    pub fn page(routines: &[Routine], size: Cache) -> Result<usize> {
        let pages = [128, 64, 32, 16].into_iter().filter(|&page| page <= largest_page(routines));
        let page = pages.into_iter().find(|&page| size.block_size.is_multiple_of(page));
        let page = page
            .ok_or_else(|| Error::of_setting(Setting::BlockSize, "it must be a multiple of 16"))?;
        if page < LARGEST_PAGE && stores(routines).any(|it| matches!(it, Store::Strips(..))) {
            let problem =
                "int8 latents need pages of 128 tokens, and so heads of at most 128 beside them";
            return Err(Error::at("--kv-cache-dtype", problem));
        }
        Ok(page)
    }

    pub fn new(
        stream: &mut Stream,
        backend: &Ascend,
        routines: &[Routine],
        size: Cache,
        page: usize,
    ) -> Outcome<Self> {
        let (is_nz, ty) = (backend.chip.family.is_nz(), Type::Half(backend.half()));
        let form = |store: Store| {
            let pages = size.blocks[store.pool()] * size.block_size / page;
            match store {
                Store::Heads { heads, size, .. } if is_nz => {
                    (ty, vec![pages, heads * size / 16, page, 16])
                }
                Store::Heads { ty, heads, size, .. } => (ty, vec![pages, page, heads, size]),
                Store::Strips(ty, size) => {
                    let strip = STRIP_BYTES / ty.bytes();
                    (ty, vec![pages, size / strip, page, strip])
                }
                Store::Entries(size) => (ty, vec![pages, page, 1, size]),
                Store::Interleaved { size, ranks } => (ty, vec![pages, page / ranks, 1, size]),
                Store::State(ty, elements) => (ty, vec![size.blocks.state, elements]),
            }
        };
        let room = |(ty, shape): (Type, Vec<usize>)| {
            part_bytes(ty.bytes() * shape.iter().product::<usize>())
        };
        let mut left = stream.allocate(stores(routines).map(form).map(room).sum())?;
        // A kernel may read a whole page and mask the rest, and no mask hides a NaN.
        stream.zero(left)?;
        let mut take = |&store: &Store| {
            let (ty, shape) = form(store);
            let has_strips =
                matches!((store, is_nz), (Store::Heads { .. }, true) | (Store::Strips(..), _));
            (store.pool(), left.take(ty, &shape).nz(has_strips))
        };
        let stores =
            routines.iter().map(|routine| routine.stores.iter().map(&mut take).collect()).collect();
        let swap_bytes =
            |pool| size.swap_blocks[pool] * size.block_bytes(pool, cache_bytes(routines)) as usize;
        Ok(Self { size, page, stores, swap: ByPool::from_fn(|pool| vec![0; swap_bytes(pool)]) })
    }

    /// One of the stores of a graph.
    pub fn store(&self, graph: usize, store: usize) -> Tensor<'static> {
        self.stores[graph][store].1
    }

    /// Where `position` of a sequence with these `blocks` is, among all the tokens of its pool.
    pub fn slot_of(&self, blocks: &[BlockId], position: usize) -> usize {
        let size = self.size.block_size;
        blocks[position / size].index() * size + position % size
    }

    /// The page that holds `position` of a sequence with these `blocks`.
    pub fn page_of(&self, blocks: &[BlockId], position: usize) -> usize {
        self.slot_of(blocks, position) / self.page
    }

    /// One token's parts of the stores of floats that a graph has in `pool`.
    pub fn token(&self, graph: usize, pool: CachePool, slot: usize) -> Vec<Tensor<'static>> {
        let is_wanted = |(own, it): &&(_, Tensor)| *own == pool && it.ty() != Type::I8;
        let parts = |&(_, it): &(_, Tensor<'static>)| {
            let (strips, rows) = (if it.is_nz() { it.dim(1) } else { 1 }, it.dim(0) * it.dim(1));
            let all = match it.is_nz() {
                true => it.shaped(&[rows * it.dim(2), it.dim(3)]),
                false => it.shaped(&[rows, it.dim(2) * it.dim(3)]),
            };
            let first = slot / self.page * strips * self.page + slot % self.page;
            (first..).step_by(self.page).take(strips).map(move |row| all.rows(row..row + 1))
        };
        self.stores[graph].iter().filter(is_wanted).flat_map(parts).collect()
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
                    self.upload(stream, pool, to, &self.swap[pool][span(from)])?
                }
                (None, None) => {
                    let mut pairs = self.block(pool, from).into_iter().zip(self.block(pool, to));
                    pairs.try_for_each(|(from, to)| stream.copy(from, to))?;
                }
            }
        }
        Ok(())
    }

    /// The bytes in a block of `pool`.
    pub fn block_bytes(&self, pool: CachePool) -> usize {
        self.block(pool, BlockId(0)).iter().map(|part| part.bytes()).sum()
    }

    /// Appends a block of the chip's to `out`.
    pub fn download(
        &self,
        stream: &mut Stream,
        pool: CachePool,
        block: BlockId,
        out: &mut Vec<u8>,
    ) -> Outcome {
        let start = out.len();
        out.resize(start + self.block_bytes(pool), 0);
        stream.download(self.block(pool, block), &mut out[start..])
    }

    /// Fills a block of the chip's. `left` must be as long as it is.
    pub fn upload(
        &self,
        stream: &mut Stream,
        pool: CachePool,
        block: BlockId,
        mut left: &[u8],
    ) -> Outcome {
        for part in self.block(pool, block) {
            stream.upload(&left[..part.bytes()], part)?;
            left = &left[part.bytes()..];
        }
        Ok(())
    }

    /// A block's part of each store in its pool. Each is contiguous in both layouts.
    fn block(&self, pool: CachePool, block: BlockId) -> Vec<Region> {
        let rows = if pool == CachePool::State { 1 } else { self.size.block_size / self.page };
        let tensors = self.stores.iter().flatten().filter(|(own, _)| *own == pool);
        let parts = tensors
            .map(|(_, it)| it.rows(block.index() * rows..(block.index() + 1) * rows).region());
        parts.filter(|part| part.bytes() > 0).collect()
    }
}
