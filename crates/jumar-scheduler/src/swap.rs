//! The blocks that preempted sequences are kept in. Each belongs to one sequence.

use jumar_graph::BlockId;

pub struct SwapSpace {
    /// The next to be taken is last, so that a lightly used space is mostly never touched.
    free: Vec<BlockId>,
    blocks: usize,
}

impl SwapSpace {
    /// A space of `count` blocks, numbered from `first`.
    pub fn new(first: u32, count: u32) -> Self {
        Self { free: (first..first + count).rev().map(BlockId).collect(), blocks: count as usize }
    }

    pub fn used(&self) -> usize {
        self.blocks - self.free.len()
    }

    pub fn available(&self) -> usize {
        self.free.len()
    }

    /// Takes `count` of the available blocks.
    pub fn take(&mut self, count: usize) -> Vec<BlockId> {
        self.free.split_off(self.free.len() - count)
    }

    pub fn release(&mut self, blocks: &[BlockId]) {
        self.free.extend(blocks);
    }
}
