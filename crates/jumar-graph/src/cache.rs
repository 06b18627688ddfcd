//! The cache: its pools, and where in them a sequence's past is kept.

use std::ops::{Add, Index, IndexMut};

use serde::{Deserialize, Serialize};

use crate::{BlockId, Error, Result};

/// The kinds of memory that layers keep between steps. Each pool numbers its own blocks, and a
/// block has room for all the layers that use its pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CachePool {
    /// Keys and values of the layers that attend to the whole sequence.
    Full,
    /// Keys and values of the layers with a sliding window. A sequence gives these blocks up once
    /// they have left the window.
    Window,
    /// The state of recurrent layers. A block, or *slot*, holds that of one sequence at one position.
    State,
}

/// One `T` for each [`CachePool`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each is named after its pool")]
pub struct ByPool<T> {
    pub full: T,
    pub window: T,
    pub state: T,
}

/// The size of the cache.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Cache {
    /// The tokens in a block of keys and values.
    pub block_size: usize,
    /// The blocks that steps can use.
    pub blocks: ByPool<usize>,
    /// Further blocks in host memory, numbered after those, which only
    /// [`Program::copy_blocks`](crate::Program::copy_blocks) can reach.
    pub swap_blocks: ByPool<usize>,
}

/// Where one sequence's past is, in each pool. What belongs to a pool that the graph does not use
/// is ignored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockTables {
    /// The block of each `block_size` positions, from the first.
    pub full: Vec<BlockId>,
    /// The window pool's block for each `block_size` positions, from the first. Entries wholly
    /// before the window of the step's first row are stale, and must not be read.
    pub window: Vec<BlockId>,
    /// The slot with the state after all earlier positions. At position 0 there is none, and the
    /// state is zeros.
    pub state: Option<BlockId>,
    /// The states to keep, in the order of their positions.
    pub state_writes: Vec<StateWrite>,
}

/// A recurrent state that a step writes. A step never writes to a slot that it reads, so it can be
/// run again, and a sequence can go on from any state that was saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateWrite {
    /// How many of the sequence's tokens the state has taken in.
    pub tokens: usize,
    /// Where it goes.
    pub slot: BlockId,
}

/// A whole block to copy within its pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say all")]
pub struct BlockCopy {
    pub pool: CachePool,
    pub from: BlockId,
    pub to: BlockId,
}

impl CachePool {
    /// Every pool.
    pub const ALL: [Self; 3] = [Self::Full, Self::Window, Self::State];

    /// The pool of an attention layer with or without a window.
    pub fn of_window(window: Option<usize>) -> Self {
        if window.is_some() { Self::Window } else { Self::Full }
    }
}

impl<T> ByPool<T> {
    /// The result of `make` for each pool.
    pub fn from_fn(mut make: impl FnMut(CachePool) -> T) -> Self {
        let [full, window, state] = CachePool::ALL.map(&mut make);
        Self { full, window, state }
    }

    /// `full` in the full pool, and nothing in the others.
    pub fn only_full(full: T) -> Self
    where
        T: Default,
    {
        Self { full, ..Self::default() }
    }
}

impl<T> Index<CachePool> for ByPool<T> {
    type Output = T;

    fn index(&self, pool: CachePool) -> &T {
        match pool {
            CachePool::Full => &self.full,
            CachePool::Window => &self.window,
            CachePool::State => &self.state,
        }
    }
}

impl<T> IndexMut<CachePool> for ByPool<T> {
    fn index_mut(&mut self, pool: CachePool) -> &mut T {
        match pool {
            CachePool::Full => &mut self.full,
            CachePool::Window => &mut self.window,
            CachePool::State => &mut self.state,
        }
    }
}

impl<T: Add<Output = T> + Copy> Add for ByPool<T> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::from_fn(|pool| self[pool] + other[pool])
    }
}

impl Cache {
    /// A cache with so many `blocks` in every pool, and no swap space.
    pub fn of(blocks: usize, block_size: usize) -> Self {
        Self { block_size, blocks: ByPool::from_fn(|_| blocks), swap_blocks: ByPool::default() }
    }

    /// The bytes in a block of `pool`, given [`Footprint::cache_bytes`](crate::Footprint).
    pub fn block_bytes(self, pool: CachePool, cache_bytes: ByPool<u64>) -> u64 {
        cache_bytes[pool] * if pool == CachePool::State { 1 } else { self.block_size as u64 }
    }

    /// The bytes in so many `blocks` of each pool.
    pub fn bytes(self, blocks: ByPool<usize>, cache_bytes: ByPool<u64>) -> u64 {
        let each = |pool| self.block_bytes(pool, cache_bytes).saturating_mul(blocks[pool] as u64);
        CachePool::ALL.map(each).into_iter().fold(0, u64::saturating_add)
    }

    /// The group that holds a block, and the block's number there. Where there are
    /// [several groups](crate::Mesh::data), each one's blocks and swap space follow those
    /// of the one before.
    pub fn locate(self, pool: CachePool, block: BlockId) -> (usize, BlockId) {
        let each = (self.blocks[pool] + self.swap_blocks[pool]).max(1);
        (block.index() / each, BlockId((block.index() % each) as u32))
    }

    /// Checks that `block` is one that steps can use.
    pub fn check_block(self, pool: CachePool, block: BlockId) -> Result<()> {
        Self { swap_blocks: ByPool::default(), ..self }.check_copies(&[BlockCopy {
            pool,
            from: block,
            to: block,
        }])
    }

    /// Checks that the `bytes` to import are as many as a block `has`.
    pub fn check_length(bytes: &[u8], has: usize) -> Result<()> {
        let problem = || format!("a block has {has} bytes, and {} were given", bytes.len());
        if bytes.len() == has { Ok(()) } else { Err(Error::at("KV cache", problem())) }
    }

    /// Checks that every block in `copies` exists.
    pub fn check_copies(self, copies: &[BlockCopy]) -> Result<()> {
        copies.iter().try_for_each(|&BlockCopy { pool, from, to }| {
            let (block, all) = (from.max(to), self.blocks[pool] + self.swap_blocks[pool]);
            let problem = || format!("block {block} of the {pool:?} pool is not below {all}");
            if block.index() < all { Ok(()) } else { Err(Error::at("KV cache", problem())) }
        })
    }
}

impl BlockTables {
    /// The same `blocks` in both pools of keys and values, and no state.
    pub fn of(blocks: impl IntoIterator<Item = u32>) -> Self {
        let full: Vec<_> = blocks.into_iter().map(BlockId).collect();
        Self { window: full.clone(), full, ..Self::default() }
    }

    /// The table of a pool of keys and values.
    pub fn blocks(&self, pool: CachePool) -> &[BlockId] {
        match pool {
            CachePool::Full => &self.full,
            CachePool::Window => &self.window,
            CachePool::State => self.state.as_slice(),
        }
    }
}
