//! Which rows take their keys from the cache together.
//!
//! Those of one chunk do. So do those of different sequences whose first piece is in the same
//! blocks, which the prefix cache gives to all who share a system prompt. That prefix is then read
//! once, and multiplied as fast as in prefill. A query's arithmetic is the same beside any others.

use std::ops::Range;

use jumar_graph::BlockId;

use super::{BUNDLE, Bundle, Operands, PIECE, Run};
use crate::kernels::kv::Layer;
use crate::simd::LANES;

/// A run of more rows than this gains little by sharing, as it has a batch of queries already.
const MOST_SHARING_ROWS: usize = 8;

pub struct Row<'a> {
    /// Its place among the step's.
    pub number: usize,
    pub keys: Range<usize>,
    pub blocks: &'a [BlockId],
    party: Party,
}

/// Rows that may be bundled.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Party {
    /// Those of the runs whose first piece ends in this block, and whose lengths have this logarithm.
    /// Beside much shorter ones, a run would carry their queries through all its own pieces.
    Sharing(usize, u32),
    /// Those of the run that begins at this row.
    Alone(usize),
}

impl Row<'_> {
    /// The keys of `piece` that it sees.
    #[inline(always)]
    pub fn within(&self, piece: usize) -> Range<usize> {
        self.keys.start.max(piece * PIECE)..self.keys.end.min((piece + 1) * PIECE)
    }

    /// Whether `next`, which sees at least as far, has all that this row sees of `piece` in the same
    /// blocks.
    pub fn leads_to(&self, next: &Self, piece: usize, layer: &Layer) -> bool {
        let (keys, size) = (self.within(piece), layer.block_tiles * LANES);
        let blocks = || keys.start / size..keys.end.div_ceil(size);
        matches!(self.party, Party::Alone(_)) || self.blocks[blocks()] == next.blocks[blocks()]
    }
}

/// The rows of all runs, by party and then by how far they see.
pub fn rows<'a>(runs: &[Run<'a>], layer: &Layer) -> Vec<Row<'a>> {
    let mut rows = Vec::with_capacity(runs.iter().map(|run| run.rows.len()).sum());
    for run in runs {
        let sees_all = run.causal && run.window == usize::MAX;
        let party = if sees_all && run.keys.end > PIECE && run.rows.len() <= MOST_SHARING_ROWS {
            let block = run.blocks[(PIECE / LANES - 1) / layer.block_tiles];
            Party::Sharing(block.index(), run.keys.end.ilog(4))
        } else {
            Party::Alone(run.rows.start)
        };
        rows.extend(run.rows.clone().map(|number| {
            let end = run.keys.end + if run.causal { number - run.rows.start } else { 0 };
            let keys = run.keys.start.max(end.saturating_sub(run.window))..end;
            Row { number, keys, blocks: run.blocks, party }
        }));
    }
    rows.sort_by_key(|row| (row.party, row.keys.end));
    rows
}

pub fn bundle<'a>(operands: &'a Operands<'a>, rows: &'a [Row<'a>]) -> Vec<Bundle<'a>> {
    let (heads, mut bundles) = (operands.layer.tile.heads, Vec::<Bundle>::new());
    let most = (BUNDLE / heads.group()).max(1);
    let alike = |a: &Row, b: &Row| a.keys.start / PIECE == b.keys.start / PIECE;
    for party in rows.chunk_by(|a, b| a.party == b.party) {
        for head in 0..heads.kv {
            for rows in party.chunk_by(alike).flat_map(|rows| rows.chunks(most)) {
                let first = operands.layer.locate(rows[0].blocks, head, rows[0].keys.start / LANES);
                if let Some(last) = bundles.last_mut() {
                    last.next = first;
                }
                bundles.push(Bundle { operands, rows, head, next: first });
            }
        }
    }
    bundles
}
