//! How a cache of any size is divided between the two pools of keys and values.

use jumar_graph::ByPool;
use jumar_scheduler::Limits;

/// Maps one number, the cache's *size*, to the blocks of the full and the window pool, so that the
/// plan can bisect on it. Without a sliding window, the size is the number of blocks.
#[derive(Clone, Copy)]
pub struct Proportions {
    /// The blocks of the longest sequence in the full pool. A cache of this size is the least that
    /// can run it.
    pub one_sequence: usize,
    /// The most blocks that the longest sequence holds in the window pool.
    span: usize,
    /// The most blocks that are of use in the window pool.
    most_window: usize,
    /// No layer uses the full pool, so its blocks hold no keys and only track prefix hashes.
    only_windows: bool,
}

impl Proportions {
    pub fn new(context: usize, sizes: Sizes, only_windows: bool) -> Self {
        let Sizes { window, block_size, tokens, sequences } = sizes;
        let one_sequence = context.div_ceil(block_size);
        let span = |tokens| window.map_or(0, |it| Limits::window_span(it, tokens, block_size));
        // Each sequence's window, as much again for the prefix cache, and one prompt being read.
        let most_window =
            if only_windows { usize::MAX } else { 2 * sequences * span(0) + span(tokens) };
        Self { one_sequence, span: span(tokens).min(one_sequence), most_window, only_windows }
    }

    /// The blocks in a cache of `size`. Beyond one long sequence the window pool grows first, as
    /// short sequences need as many blocks there as in the full pool.
    pub fn blocks(self, size: usize) -> ByPool<usize> {
        let Some(more) = size.checked_sub(self.one_sequence).filter(|_| self.span > 0) else {
            return ByPool { full: size, window: size.min(self.span), state: 0 };
        };
        let each = self.span + more;
        let full = each * self.records_per_block();
        ByPool { full: full.max(self.one_sequence), window: each.min(self.most_window), state: 0 }
    }

    /// The blocks of the full pool for each of the window pool, at least. Those that are only
    /// records cost so little that there are enough for every sequence to be a long one.
    pub fn records_per_block(self) -> usize {
        if self.only_windows { self.one_sequence.div_ceil(self.span) } else { 1 }
    }
}

/// The largest number up to `most` that is `accepted`, or 0. All below an accepted one must be too.
pub fn bisect(most: usize, accepted: impl Fn(usize) -> bool) -> usize {
    let (mut good, mut bad) = (0, most + 1);
    while bad - good > 1 {
        let middle = good.midpoint(bad);
        if accepted(middle) { good = middle } else { bad = middle }
    }
    good
}

/// What the proportions depend on.
pub struct Sizes {
    pub window: Option<usize>,
    pub block_size: usize,
    /// The tokens in a step.
    pub tokens: usize,
    pub sequences: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pools_grow_together_and_the_least_holds_one_sequence() {
        for (window, only_windows) in
            [(None, false), (Some(64), false), (Some(64), true), (Some(9999), true)]
        {
            let sizes = Sizes { window, block_size: 16, tokens: 32, sequences: 4 };
            let pools = Proportions::new(1600, sizes, only_windows);
            let span = window.map_or(0, |window| Limits::window_span(window, 32, 16).min(100));
            assert!(pools.blocks(100).full >= 100 && pools.blocks(99).full < 100);
            assert_eq!(pools.blocks(100).window, span);
            for (less, more) in (0..400).map(|size| (pools.blocks(size), pools.blocks(size + 1))) {
                assert!(less.full <= more.full && less.window <= more.window, "{less:?} {more:?}");
            }
        }
    }
}
