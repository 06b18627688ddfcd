//! One pool of blocks, which is also its part of the prefix cache.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use jumar_graph::BlockId;

/// Names the contents of a full block and of all the blocks before it. It is cryptographic, so
/// equal hashes can be trusted without comparing tokens.
pub type BlockHash = [u8; 32];

/// Each block is in one of three states: held by sequences, *idle* (held by none, but worth
/// keeping for its hash), or empty.
pub struct BlockPool {
    blocks: Vec<Block>,
    /// Lowest first, so that a lightly used cache stays compact and its tail is never touched.
    empty: BinaryHeap<Reverse<BlockId>>,
    /// By the time that they were let go.
    idle: BTreeMap<u64, BlockId>,
    by_hash: HashMap<BlockHash, BlockId>,
    clock: u64,
}

#[derive(Clone, Default)]
struct Block {
    holders: u32,
    hash: Option<BlockHash>,
    idle_since: u64,
}

impl BlockPool {
    pub fn new(count: u32) -> Self {
        Self {
            blocks: vec![Block::default(); count as usize],
            empty: (0..count).map(BlockId).map(Reverse).collect(),
            idle: BTreeMap::new(),
            by_hash: HashMap::new(),
            clock: 0,
        }
    }

    /// How many blocks can be taken.
    pub fn available(&self) -> usize {
        self.empty.len() + self.idle.len()
    }

    /// Takes an empty block or, failing that, the one that has been idle longest.
    pub fn take(&mut self) -> Option<BlockId> {
        let empty = self.empty.pop().map(|Reverse(block)| block);
        let block = empty.or_else(|| self.idle.pop_first().map(|(_, block)| block))?;
        self.forget(block);
        self.blocks[block.index()].holders = 1;
        Some(block)
    }

    pub fn find(&self, hash: &BlockHash) -> Option<BlockId> {
        self.by_hash.get(hash).copied()
    }

    pub fn is_held(&self, block: BlockId) -> bool {
        self.blocks[block.index()].holders > 0
    }

    /// Whether a block has one holder and is not on offer, so that nobody else can read it.
    pub fn is_private(&self, block: BlockId) -> bool {
        matches!(self.blocks[block.index()], Block { holders: 1, hash: None, .. })
    }

    /// Becomes one more holder of a block that is held, or that [`find`](Self::find) gave.
    pub fn share(&mut self, block: BlockId) {
        let state = &mut self.blocks[block.index()];
        if state.holders == 0 {
            self.idle.remove(&state.idle_since);
        }
        state.holders += 1;
    }

    /// Offers a full block to later sequences, unless its twin is on offer already.
    pub fn publish(&mut self, block: BlockId, hash: BlockHash) {
        if *self.by_hash.entry(hash).or_insert(block) == block {
            self.blocks[block.index()].hash = Some(hash);
        }
    }

    /// Withdraws the offer of a block that is not idle.
    pub fn forget(&mut self, block: BlockId) {
        if let Some(hash) = self.blocks[block.index()].hash.take() {
            self.by_hash.remove(&hash);
        }
    }

    /// Withdraws the offer of whichever block has `hash`.
    pub fn withdraw(&mut self, hash: &BlockHash) {
        if let Some(block) = self.find(hash) {
            self.share(block);
            self.forget(block);
            self.release(&[block]);
        }
    }

    /// Lets go of a sequence's blocks. The last go first, so that they are also evicted first: a
    /// block is of no use without those before it.
    pub fn release(&mut self, blocks: &[BlockId]) {
        for &block in blocks.iter().rev() {
            let state = &mut self.blocks[block.index()];
            state.holders -= 1;
            match (state.holders, state.hash) {
                (0, None) => self.empty.push(Reverse(block)),
                (0, Some(_)) => {
                    self.clock += 1;
                    state.idle_since = self.clock;
                    self.idle.insert(self.clock, block);
                }
                _ => {}
            }
        }
    }
}
