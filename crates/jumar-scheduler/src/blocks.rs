//! One pool of blocks, which is also its part of the prefix cache.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use jumar_graph::BlockId;

/// Names the contents of a complete block and of all the blocks before it. It is cryptographic, so
/// equal hashes can be trusted without comparing tokens.
pub type BlockHash = [u8; 32];

/// Each block is in one of three states: held by sequences, *idle* (held by none, but worth
/// keeping for its hash), or empty.
pub struct BlockPool {
    /// The number of the first block.
    first: usize,
    blocks: Vec<Block>,
    /// Lowest first, so that a lightly used cache stays compact and its tail is never touched.
    empty: BinaryHeap<Reverse<BlockId>>,
    /// In the order of eviction: by their retention, and then by the time that they were let go.
    idle: BTreeMap<(Retention, u64), BlockId>,
    idle_lasting: usize,
    by_hash: HashMap<BlockHash, BlockId>,
    clock: u64,
}

#[derive(Clone, Default)]
struct Block {
    holders: u32,
    hash: Option<BlockHash>,
    retention: Retention,
    idle_since: u64,
}

/// How likely a cached block is to be hit.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Retention {
    /// Few prefixes end where it would be needed, so it is evicted before a lasting block, unless
    /// those crowd the pool.
    #[default]
    Transient,
    Lasting,
}

impl BlockPool {
    /// A pool of `count` blocks, numbered from `first`.
    pub fn new(first: u32, count: u32) -> Self {
        Self {
            first: first as usize,
            blocks: vec![Block::default(); count as usize],
            empty: (first..first + count).map(BlockId).map(Reverse).collect(),
            idle: BTreeMap::new(),
            idle_lasting: 0,
            by_hash: HashMap::new(),
            clock: 0,
        }
    }

    /// How many blocks can be taken.
    pub fn available(&self) -> usize {
        self.empty.len() + self.idle.len()
    }

    /// Takes an empty block or, failing that, evicts an idle one.
    pub fn take(&mut self) -> Option<BlockId> {
        let empty = self.empty.pop().map(|Reverse(block)| block);
        let block = empty.or_else(|| self.next_to_evict())?;
        self.share(block);
        self.uncache(block);
        Some(block)
    }

    /// Whether a block can be taken without evicting a lasting one that should stay.
    pub fn has_spare(&self) -> bool {
        self.available() > self.idle_lasting || self.is_crowded()
    }

    /// Whether idle lasting blocks fill over three quarters of the pool. They would come to fill all
    /// of it, and no transient one would then stay long enough to be hit.
    fn is_crowded(&self) -> bool {
        4 * self.idle_lasting > 3 * self.blocks.len()
    }

    fn next_to_evict(&self) -> Option<BlockId> {
        let first = if self.is_crowded() { Retention::Lasting } else { Retention::Transient };
        self.idle.range((first, 0)..).next().map(|(_, &block)| block)
    }

    pub fn find(&self, hash: &BlockHash) -> Option<BlockId> {
        self.by_hash.get(hash).copied()
    }

    pub fn holders(&self, block: BlockId) -> u32 {
        self.blocks[block.index() - self.first].holders
    }

    pub fn is_held(&self, block: BlockId) -> bool {
        self.holders(block) > 0
    }

    pub fn is_shared(&self, block: BlockId) -> bool {
        self.holders(block) > 1
    }

    /// Whether a block has one holder, and is in the prefix cache only as a transient one.
    pub fn is_expendable(&self, block: BlockId) -> bool {
        matches!(
            self.blocks[block.index() - self.first],
            Block { holders: 1, retention: Retention::Transient, .. }
        )
    }

    /// Whether a block has one holder and is not in the prefix cache, so nobody else can read it.
    pub fn is_private(&self, block: BlockId) -> bool {
        matches!(self.blocks[block.index() - self.first], Block { holders: 1, hash: None, .. })
    }

    /// Becomes one more holder of a block that is held, or that [`find`](Self::find) gave.
    pub fn share(&mut self, block: BlockId) {
        let state = &mut self.blocks[block.index() - self.first];
        if state.holders == 0 && state.hash.is_some() {
            self.idle.remove(&(state.retention, state.idle_since));
            self.idle_lasting -= usize::from(state.retention == Retention::Lasting);
        }
        state.holders += 1;
    }

    /// Puts a complete block in the prefix cache, unless another with this hash is there already.
    /// Whichever is there has at least this `retention` from now on.
    pub fn publish(&mut self, block: BlockId, hash: BlockHash, retention: Retention) {
        let cached = *self.by_hash.entry(hash).or_insert(block);
        self.blocks[cached.index() - self.first].hash = Some(hash);
        if retention == Retention::Lasting {
            self.keep(cached);
        }
    }

    /// Makes a block a lasting one, if it is in the prefix cache.
    pub fn keep(&mut self, block: BlockId) {
        if let Block { hash: Some(_), retention: Retention::Transient, .. } =
            self.blocks[block.index() - self.first]
        {
            self.share(block);
            self.blocks[block.index() - self.first].retention = Retention::Lasting;
            self.release(&[block]);
        }
    }

    /// Removes a block from the prefix cache. It must not be in the idle list.
    pub fn uncache(&mut self, block: BlockId) {
        let state = &mut self.blocks[block.index() - self.first];
        state.retention = Retention::Transient;
        if let Some(hash) = state.hash.take() {
            self.by_hash.remove(&hash);
        }
    }

    /// Removes the block with `hash`, whether held or idle, from the prefix cache.
    pub fn uncache_hash(&mut self, hash: &BlockHash) {
        if let Some(block) = self.find(hash) {
            self.share(block);
            self.uncache(block);
            self.release(&[block]);
        }
    }

    /// Lets go of a sequence's blocks. The last go first, so that they are also evicted first: a
    /// block is of no use without those before it.
    pub fn release(&mut self, blocks: &[BlockId]) {
        for &block in blocks.iter().rev() {
            let state = &mut self.blocks[block.index() - self.first];
            state.holders -= 1;
            match (state.holders, state.hash) {
                (0, None) => self.empty.push(Reverse(block)),
                (0, Some(_)) => {
                    self.clock += 1;
                    state.idle_since = self.clock;
                    self.idle.insert((state.retention, self.clock), block);
                    self.idle_lasting += usize::from(state.retention == Retention::Lasting);
                }
                _ => {}
            }
        }
    }
}
