//! Saving. Blocks are written through as soon as they are complete, so none is held for the store's
//! sake, and a prefill server has a prompt's blocks ready one step after its end.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use jumar_graph::{BlockId, CachePool};
use jumar_scheduler::{BlockKey, SequenceId};
use jumar_store::{Offer, PendingSave, Recency, Reservation};

use super::Tiers;
use crate::step::{Choice, StepLoop};
use crate::store::Transfer;

/// Blocks of one sequence that wait for room on their way out. One that is evicted meanwhile is lost.
pub struct Backlog {
    keys: VecDeque<BlockKey>,
    used: SystemTime,
    since: Instant,
    /// It can be claimed when the last of its blocks has left the device.
    offer: Option<Arc<Offer>>,
    _counted: Arc<()>,
}

impl StepLoop {
    /// Notes the blocks that a sequence has just completed. If it `is_ending`, all that it has are
    /// the store's newest from now on.
    pub(in crate::step) fn note_blocks(&mut self, id: SequenceId, is_ending: bool) {
        let Some(Tiers { blocks, backlog, .. }) = &mut self.tiers else { return };
        let Choice { store_state, request, .. } = self.choices.get_mut(&id).expect("it is running");
        let offer = match &store_state.transfer {
            Transfer::Give(offer) => Some(Arc::clone(offer)),
            _ => {
                // It has run, so a peer's blocks are of no more use to it.
                store_state.transfer = Transfer::None;
                None
            }
        };
        if offer.is_none()
            && !(request.params.reuses_prefixes && blocks.settings.extends_prefix_cache())
        {
            return;
        }
        let keys = self.scheduler.worth_storing(id, is_ending);
        if keys.is_empty() {
            return;
        }
        let now = SystemTime::now();
        let used = if is_ending { now } else { *store_state.first_saved.get_or_insert(now) };
        if let Some(offer) = offer.as_ref().filter(|_| is_ending) {
            offer.add(keys.iter().map(|key| blocks.key(key.pool, &key.hash)));
        }
        let (since, _counted) = (Instant::now(), Arc::clone(&blocks.backlog));
        backlog.push(Backlog { keys: keys.into(), used, since, offer, _counted });
    }

    /// Takes what a failed sequence may have spoilt out of the store, after any of it that is on its way.
    pub(in crate::step) fn forget_blocks(&self, id: SequenceId) {
        if let Some(blocks) = self.tiers.as_ref().map(|tiers| Arc::clone(&tiers.blocks)) {
            let keys = self.scheduler.all_keys(id);
            self.on_device(move |_| {
                keys.iter().for_each(|key| blocks.store.forget(blocks.key(key.pool, &key.hash)));
            });
        }
    }

    pub(super) fn advance_saves(&self, Tiers { blocks, backlog, wake, .. }: &mut Tiers) {
        let mut exports: Vec<(CachePool, BlockId, PendingSave)> = Vec::new();
        let is_done = |list: &mut Backlog| {
            // A peer is waiting for an offer, and host memory must not wait for a disk that has hung.
            let may_wait = list.offer.is_none() && list.since.elapsed() < blocks.settings.timeout;
            while let Some(key @ &BlockKey { pool, hash, index }) = list.keys.front() {
                let wanted = (
                    blocks.key(pool, &hash),
                    Recency::new(list.used, index),
                    blocks.block_bytes[pool],
                );
                match self
                    .scheduler
                    .find_block(key)
                    .map(|it| (it, blocks.store.reserve(wanted, may_wait, wake)))
                {
                    Some((_, Reservation::Later)) => return false,
                    Some((block, Reservation::Wanted(save))) => exports.push((pool, block, save)),
                    Some((_, Reservation::NotWanted)) | None => {}
                }
                list.keys.pop_front();
            }
            true
        };
        let done = Vec::from_iter(backlog.extract_if(.., is_done));
        if exports.is_empty() && done.iter().all(|list| list.offer.is_none()) {
            return;
        }
        let block_bytes = blocks.block_bytes;
        self.on_device(move |runner| {
            let export = |(pool, block, save): (CachePool, BlockId, PendingSave)| {
                let mut bytes = Vec::with_capacity(block_bytes[pool] as usize);
                let exported = runner.device.call(|it| it.export_block(pool, block, &mut bytes));
                exported.map(|()| save.fill(bytes))
            };
            if let Err(error) = exports.into_iter().try_for_each(export) {
                tracing::warn!("saving KV blocks failed at {error}; no answer is affected");
            }
            drop(done);
        });
    }
}
