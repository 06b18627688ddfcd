//! Loading. Each load has a thread that reads its blocks in order, so a slow disk or peer delays
//! only the sequences that need it.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::Instant;

use jumar_graph::{BlockId, CachePool};
use jumar_scheduler::{Batch, Load, SequenceId};
use jumar_store::{Claim, Key, Miss, Parcel};

use super::{Tiers, Waker};
use crate::step::{Choice, StepLoop};
use crate::store::{BlockStore, Transfer};

/// A load in progress. Dropping it ends its thread.
pub struct Loading {
    /// Where each block that is still to be read goes.
    places: VecDeque<(CachePool, BlockId)>,
    /// How many blocks the device has been handed, and how many of those it has taken.
    queued: usize,
    imported: usize,
    /// Why no more will be read.
    miss: Option<String>,
    heard: Instant,
    reporter: Reporter,
    news: Receiver<News>,
    _wanted: Arc<()>,
}

enum News {
    Read(Result<Parcel, Miss>),
    Imported(jumar_graph::Result<()>),
}

#[derive(Clone)]
struct Reporter(Sender<News>, Waker);

/// What the thread of a load works with.
struct Reader {
    blocks: Arc<BlockStore>,
    /// Each with the most bytes that it can have.
    keys: Vec<(Key, u64)>,
    claim: Option<Arc<Claim>>,
    wanted: Weak<()>,
    reporter: Reporter,
}

impl StepLoop {
    /// Tells the scheduler how much of a new sequence's prompt the store has.
    pub(in crate::step) fn look_in_store(&mut self, id: SequenceId) {
        let Some(blocks) = self.tiers.as_ref().map(|tiers| Arc::clone(&tiers.blocks)) else {
            return;
        };
        // A recurrent model may have had a slot only for the snapshot one block before the end.
        if let left @ 2.. = self.look_in(&blocks, id)
            && let Choice { store_state, is_sibling: false, .. } = &self.choices[&id]
            && let Transfer::Take(claim) = &store_state.transfer
        {
            blocks.store.report_failure(format_args!(
                "the prefill server {}: its offer lacks {left} blocks of this prompt; it has evicted \
                 them, or saw another prompt, tenant or adapter",
                claim.peer()
            ));
        }
    }

    /// Returns how many blocks that could have been loaded are nowhere.
    fn look_in(&mut self, blocks: &BlockStore, id: SequenceId) -> usize {
        let (choice, params) = (&self.choices[&id], &self.choices[&id].request.params);
        // A prompt that is to be scored must be computed.
        if params.prompt_logprobs.is_some() {
            return 0;
        }
        self.scheduler.look_in_store(id, |pool, hash| {
            let key = blocks.key(pool, hash);
            matches!(&choice.store_state.transfer, Transfer::Take(claim) if claim.has(&key))
                || params.reuses_prefixes && blocks.store.has(&key)
        })
    }

    /// Begins a batch's loads. A sequence that it has preempted may find its blocks in the store later.
    pub(in crate::step) fn begin_loads(&mut self, Batch { loads, preempted, .. }: &Batch) {
        let Some(mut tiers) = self.tiers.take() else { return };
        preempted.iter().for_each(|&id| _ = self.look_in(&tiers.blocks, id));
        for load in loads {
            let claim = match &self.choices[&load.id].store_state.transfer {
                Transfer::Take(claim) => Some(Arc::clone(claim)),
                _ => None,
            };
            let loading = Loading::start(load, claim, &tiers);
            tiers.loads.insert(load.id, loading);
        }
        self.tiers = Some(tiers);
    }

    pub(super) fn advance_loads(&mut self, tiers: &mut Tiers) {
        // The blocks of a sequence that has ended, or has been preempted, are another's by now.
        tiers
            .loads
            .retain(|id, _| self.choices.contains_key(id) && self.scheduler[*id].is_loading());
        let (blocks, timeout) = (&tiers.blocks, tiers.blocks.settings.timeout);
        let has_ended = |_: &SequenceId, loading: &mut Loading| {
            let (arrived, reporter) = (loading.take_news(), loading.reporter.clone());
            if !arrived.is_empty() {
                self.on_device(move |runner| {
                    for ((pool, block), parcel) in arrived {
                        let bytes = parcel.bytes();
                        let outcome = runner.device.call(|it| it.import_block(pool, block, bytes));
                        reporter.report(News::Imported(outcome));
                    }
                });
            } else if !loading.places.is_empty()
                && loading.heard.elapsed() > timeout
                && blocks.store.is_disk_stuck()
            {
                // A call to a peer times out by itself, but a read from the disk cannot be cut short.
                loading.miss.get_or_insert(format!("the disk has not answered within {timeout:?}"));
            }
            loading.imported == loading.queued
                && (loading.places.is_empty() || loading.miss.is_some())
        };
        for (id, loading) in Vec::from_iter(tiers.loads.extract_if(.., has_ended)) {
            self.end_load(blocks, id, loading);
        }
    }

    /// After its first failure a sequence looks once more, for what this server has by itself.
    fn end_load(&mut self, blocks: &BlockStore, id: SequenceId, loading: Loading) {
        let store_state = &mut self.choices.get_mut(&id).expect("it is running").store_state;
        if let Transfer::Take(_) = store_state.transfer {
            store_state.transfer = Transfer::None;
        }
        self.scheduler.finish_load(id, loading.imported);
        if let Some(miss) = loading.miss {
            blocks.store.report_failure(miss);
            if !std::mem::replace(&mut store_state.has_failed_to_load, true) {
                self.look_in(blocks, id);
            }
        }
    }
}

impl Loading {
    fn start(load: &Load, claim: Option<Arc<Claim>>, Tiers { blocks, wake, .. }: &Tiers) -> Self {
        let ((sender, news), wanted) = (channel(), Arc::new(()));
        let reporter = Reporter(sender, Arc::clone(wake));
        let keys = load
            .blocks
            .iter()
            .map(|(it, _)| (blocks.key(it.pool, &it.hash), blocks.block_bytes[it.pool]));
        let reader = Reader {
            blocks: Arc::clone(blocks),
            keys: keys.collect(),
            claim,
            wanted: Arc::downgrade(&wanted),
            reporter: reporter.clone(),
        };
        let thread = jumar_store::thread("jumar-kv-load").spawn(|| reader.run());
        Self {
            places: load.blocks.iter().map(|&(key, block)| (key.pool, block)).collect(),
            queued: 0,
            imported: 0,
            miss: thread.err().map(|error| format!("cannot start a thread: {error}")),
            heard: Instant::now(),
            reporter,
            news,
            _wanted: wanted,
        }
    }

    /// The blocks that have been read since the last call, each with its place.
    fn take_news(&mut self) -> Vec<((CachePool, BlockId), Parcel)> {
        let mut arrived = Vec::new();
        for news in self.news.try_iter() {
            self.heard = Instant::now();
            match news {
                News::Read(Ok(parcel)) if self.miss.is_none() => {
                    arrived.extend(self.places.pop_front().map(|place| (place, parcel)));
                }
                News::Read(Ok(_)) => {}
                News::Read(Err(miss)) => _ = self.miss.get_or_insert(miss.to_string()),
                News::Imported(Ok(())) => self.imported += 1,
                // What the device has still to import is of no use, and is overwritten in turn.
                News::Imported(Err(error)) => {
                    (self.miss, self.queued) = (Some(error.to_string()), self.imported);
                    return Vec::new();
                }
            }
        }
        self.queued += arrived.len();
        arrived
    }
}

impl Reader {
    fn run(self) {
        let (store, is_wanted) = (&self.blocks.store, || self.wanted.strong_count() > 0);
        for (done, &key) in self.keys.iter().enumerate().take_while(|_| is_wanted()) {
            let read = store.read(key, self.claim.as_deref(), &is_wanted);
            if let Err(Miss::Damaged(_)) = read {
                // Damage seldom stops at one file, and the rest are about to be computed anyway.
                self.keys[done..].iter().for_each(|&(key, _)| store.distrust_file(key));
            }
            let has_failed = read.is_err();
            self.reporter.report(News::Read(read));
            if has_failed {
                return;
            }
        }
    }
}

impl Reporter {
    fn report(&self, news: News) {
        _ = self.0.send(news);
        (self.1)();
    }
}
