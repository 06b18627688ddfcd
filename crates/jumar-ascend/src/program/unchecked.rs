//! Keeps the NaNs of decodes that no head took from other requests.
//!
//! A decode is checked by its logits. But its head may fail, or be left out because a grammar's mask
//! is late, and the request may then end. A NaN that it left in a page would fail the page's next
//! owner, since no mask hides one. So such rows are looked up in the cache before it is used again.

use bytemuck::cast_slice_mut;
use jumar_graph::{CachePool, Step};

use super::cache::KvCache;
use super::run::Run;
use crate::device::{Outcome, Stream};

/// The decodes of the latest body that no head has taken yet.
#[derive(Default)]
pub struct Unchecked {
    graph: usize,
    body: usize,
    entries: Vec<Entry>,
}

/// Where a decode has put its key and value.
struct Entry {
    /// Its number among the rows that the body kept.
    kept: u32,
    pool: CachePool,
    slot: usize,
}

impl Unchecked {
    pub fn may_be_taken_by(&self, step: &Step) -> bool {
        step.graph == self.graph && step.stage > self.body
    }

    /// Takes in a step that has ended well. A chip that saturates makes no NaN, and is left alone.
    pub fn note(&mut self, run: &Run) {
        let Run { step, routine, backend, cache, .. } = run;
        let Some(handover) = routine.handover.filter(|_| !backend.chip.family.saturates()) else {
            return;
        };
        if step.stage == routine.graph.node(handover.selected).stage {
            let taken = run.indices(handover.selected);
            self.entries.retain(|entry| !taken.contains(&entry.kept));
        } else if step.stage == handover.body {
            (self.graph, self.body) = (step.graph, step.stage);
            let mut pools = vec![CachePool::Full, CachePool::Window];
            pools.retain(|&pool| routine.stores.iter().any(|store| store.pool() == pool));
            let decodes = run.sequences().into_iter().filter(|(_, it)| it.positions.len() == 1);
            for (row, sequence) in decodes {
                let mut kept = (0..).zip(run.indices(handover.kept));
                let Some((kept, _)) = kept.find(|&(_, &it)| it as usize == row) else { continue };
                self.entries.extend(pools.iter().map(|&pool| {
                    let slot =
                        cache.slot_of(sequence.tables.blocks(pool), sequence.positions.start);
                    Entry { kept, pool, slot }
                }));
            }
        }
    }

    /// Erases the entries that are not finite. A request that goes on computes its row again.
    pub fn clean(&mut self, stream: &mut Stream, cache: &KvCache) -> Outcome {
        while let Some(&Entry { pool, slot, .. }) = self.entries.last() {
            let parts = cache.token(self.graph, pool, slot);
            let regions = parts.iter().map(|part| part.region());
            let mut bits = vec![0; regions.clone().map(|it| it.bytes() / 2).sum()];
            stream.download(regions, cast_slice_mut(&mut bits))?;
            if parts.first().is_some_and(|part| part.half().check(&bits).is_err()) {
                parts.iter().try_for_each(|part| stream.zero(part.region()))?;
            }
            self.entries.pop();
        }
        Ok(())
    }
}
