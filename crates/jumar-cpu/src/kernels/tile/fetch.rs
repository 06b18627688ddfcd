//! How the passes of a product share the prefetching of what is read after it.
//!
//! They go at an even pace, so that memory and arithmetic overlap however many rows there are.

use super::Lines;

/// What will be read next.
#[derive(Clone, Copy)]
pub enum Ahead {
    /// The product's own panels, so many bytes further on. Each pass prefetches all of that for itself.
    Along(usize),
    /// Lines that lie as the product's own do, so many bytes from them.
    Shifted(isize),
    /// So many consecutive bytes, for a product of one run. Unless that is at most a cache line in each
    /// step of each tile, its panels must be side by side.
    Span(*const u8, usize),
}

impl Ahead {
    pub const NOTHING: Self = Self::Span(std::ptr::null(), 0);
}

/// The share of one pass: a tile of rows against a few panels.
#[derive(Clone, Copy)]
pub struct Fetch {
    /// How far from a run's first lines it begins, and how far it moves in a step.
    pub ahead: isize,
    pub pace: usize,
    /// Whether one prefetch in a step keeps that pace, rather than one for each panel. That shortens
    /// a loop which is nearly more than an Intel core can issue.
    pub is_sparse: bool,
}

impl Fetch {
    /// That of tile `index` of `tiles`, with `count` panels from `first` on.
    #[inline(always)]
    pub fn new(lines: &Lines, [index, tiles]: [usize; 2], [first, count]: [usize; 2]) -> Self {
        let steps = lines.run_steps.min(lines.steps);
        match lines.ahead {
            Ahead::Along(distance) => {
                Self { ahead: distance.cast_signed(), pace: lines.stride, is_sparse: false }
            }
            Ahead::Shifted(distance) => {
                let pace = lines.stride.div_ceil(tiles);
                Self { ahead: distance + (index * steps * pace) as isize, pace, is_sparse: false }
            }
            Ahead::Span(_, 0) => Self { ahead: 0, pace: 0, is_sparse: true },
            Ahead::Span(start, bytes) => {
                let each = bytes.div_ceil(tiles * lines.panels.len());
                let start = start.addr() + (index * lines.panels.len() + first) * each;
                let own = lines.bytes.as_ptr().addr() + lines.panels[first] + lines.runs[0];
                let pace = (count * each).div_ceil(steps);
                Self { ahead: start.wrapping_sub(own).cast_signed(), pace, is_sparse: pace <= 64 }
            }
        }
    }
}
