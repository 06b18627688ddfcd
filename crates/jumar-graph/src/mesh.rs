//! How the ranks of one model are arranged, and the groups that they form.

use serde::{Deserialize, Serialize};

use crate::Setting;

/// The ranks that run the same layers, as a grid. A rank's number counts along `tensor` first, so the
/// ranks that talk most are neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mesh {
    /// Groups that each have their own sequences, and the cache of those.
    pub data: usize,
    /// Groups that each take some of a step's rows, and some heads of the ops that use the cache.
    pub context: usize,
    /// The ranks of a group, which each take some heads and some inner columns.
    pub tensor: usize,
    /// So many neighbours within a group deal the positions of their cache among them.
    pub sequence: usize,
    /// The experts are dealt to this many equal runs of ranks, and the ranks of a run each
    /// take a slice of its experts. So 1 splits by tensor, and all the ranks split by expert.
    pub expert_groups: usize,
    /// Whether a row is sent to the ranks that have its experts, and their results come back one by
    /// one. Otherwise every rank has every row, and adds up its own experts' results first.
    pub exchanges: bool,
}

/// One rank's place among all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// Its number.
    pub rank: usize,
    /// How all are arranged.
    pub mesh: Mesh,
}

/// A group that each rank is in exactly one of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Axis {
    /// The ranks that have the same rows.
    Tensor,
    /// The ranks that deal the same cache among them.
    Sequence,
    /// The ranks that have the same heads and columns, each for other rows.
    Rows,
    /// All the ranks.
    All,
}

impl Mesh {
    /// So many `ranks`, which split every layer by tensor.
    pub const fn tensor(ranks: usize) -> Self {
        let (expert_groups, exchanges) = (1, false);
        Self { data: 1, context: 1, tensor: ranks, sequence: 1, expert_groups, exchanges }
    }

    /// How many ranks it has.
    pub fn ranks(self) -> usize {
        self.data * self.context * self.tensor
    }

    /// Whether its ranks need more than sums and gathers within one tensor group.
    pub fn needs_exchange(self) -> bool {
        self.exchanges || self.sequence > 1 || self.count(Axis::Rows) > 1
    }

    /// The setting that makes them need more.
    pub fn exchanging_setting(self) -> Setting {
        match self {
            Self { data: 2.., .. } => Setting::DataParallelSize,
            Self { context: 2.., .. } => Setting::PrefillContextParallelSize,
            Self { sequence: 2.., .. } => Setting::DecodeContextParallelSize,
            _ => Setting::EplbConfig,
        }
    }

    /// The ranks in each group along `axis`.
    pub fn count(self, axis: Axis) -> usize {
        match axis {
            Axis::Tensor => self.tensor,
            Axis::Sequence => self.sequence,
            Axis::Rows => self.data * self.context,
            Axis::All => self.ranks(),
        }
    }

    /// How far apart the numbers of those ranks are.
    fn stride(self, axis: Axis) -> usize {
        if axis == Axis::Rows { self.tensor } else { 1 }
    }
}

impl Share {
    /// That of the only rank.
    pub const ALONE: Self = Self { rank: 0, mesh: Mesh::tensor(1) };

    /// Its number within its group along `axis`, and the size of that group.
    pub fn place(self, axis: Axis) -> (usize, usize) {
        let count = self.mesh.count(axis);
        (self.rank / self.mesh.stride(axis) % count, count)
    }

    /// The ranks of that group, in order.
    pub fn members(self, axis: Axis) -> impl ExactSizeIterator<Item = usize> + Clone {
        let ((own, count), stride) = (self.place(axis), self.mesh.stride(axis));
        (0..count).map(move |member| self.rank - own * stride + member * stride)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensor_groups_are_consecutive_and_the_others_strided() {
        let mesh = Mesh { data: 3, sequence: 2, ..Mesh::tensor(4) };
        let members = |axis| Vec::from_iter(Share { rank: 6, mesh }.members(axis));
        assert_eq!(members(Axis::Tensor), [4, 5, 6, 7]);
        assert_eq!(members(Axis::Sequence), [6, 7]);
        assert_eq!(members(Axis::Rows), [2, 6, 10]);
        assert_eq!(members(Axis::All), Vec::from_iter(0..12));
    }
}
