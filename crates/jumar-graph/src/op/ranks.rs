//! How a value, or a layer's cache, is dealt among a group of ranks.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Axis, Dim, SequenceRows};

/// Moves a value that is dealt among ranks in one way, so that it is dealt in another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Redistribution {
    /// The ranks.
    pub axis: Axis,
    /// The width of the whole value.
    pub width: usize,
    /// What each rank has.
    pub from: Deal,
    /// What each rank gets.
    pub to: Deal,
}

/// The part of a value that each rank of a group has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Deal {
    /// Whole rows, which are those of this dimension that the rank
    /// [owns](crate::Exchange::owners), in their order.
    Rows(Dim),
    /// All rows, with these columns for each rank. Ranks may have the same ones.
    Columns(Vec<Range<usize>>),
}

/// One of several ranks that deal a sequence's positions among them, [`STRIDE`](Self::STRIDE) at a
/// time. It keeps its own side by side, so a block holds that many times fewer on each rank.
///
/// Each rank attends with the query heads of all to its own keys, and the ranks then
/// [merge](crate::Exchange::merge) the results. The stride is fixed, and a prompt's rows go the same
/// way as a decode's, so neither the block size nor the chunking changes a bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interleave {
    /// Its number along [`Axis::Sequence`].
    pub rank: usize,
    /// How many there are.
    pub ranks: usize,
}

impl Redistribution {
    /// The columns that rank number `member` has under `deal`.
    pub fn columns(&self, deal: &Deal, member: usize) -> Range<usize> {
        match deal {
            Deal::Rows(_) => 0..self.width,
            Deal::Columns(columns) => columns[member].clone(),
        }
    }
}

impl Interleave {
    /// The consecutive positions that one rank holds.
    pub const STRIDE: usize = 16;

    /// Whether it holds `position`.
    pub fn holds(self, position: usize) -> bool {
        position / Self::STRIDE % self.ranks == self.rank
    }

    /// How many of the positions below `end` it holds, which is also where it keeps `end`.
    pub fn before(self, end: usize) -> usize {
        let round = Self::STRIDE * self.ranks;
        let last = (end % round).saturating_sub(self.rank * Self::STRIDE);
        end / round * Self::STRIDE + last.min(Self::STRIDE)
    }

    /// The rows of a sequence that it holds, at the places where it keeps them.
    pub fn own<'a>(self, sequence: &SequenceRows<'a>) -> SequenceRows<'a> {
        let SequenceRows { ref positions, tables } = *sequence;
        SequenceRows { positions: self.before(positions.start)..self.before(positions.end), tables }
    }

    /// The ranks that share a layer's positions, if it has an `interleave`, or else 1.
    pub fn ranks_of(interleave: Option<Self>) -> usize {
        interleave.map_or(1, |it| it.ranks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_keeps_its_positions_side_by_side() {
        for own in (0..4).map(|rank| Interleave { rank, ranks: 4 }) {
            let counted = |end| (0..end).filter(|&position| own.holds(position)).count();
            assert!((0..200).all(|end| own.before(end) == counted(end)));
        }
    }
}
