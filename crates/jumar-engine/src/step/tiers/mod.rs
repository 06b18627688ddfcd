//! The step loop's side of the store of blocks. Blocks enter and leave the device between two steps,
//! in the order of its queue, and the loop never waits for them.

mod load;
mod save;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use jumar_scheduler::SequenceId;

use self::load::Loading;
use self::save::Backlog;
use super::StepLoop;
use crate::store::{BlockStore, Transfer};

type Waker = Arc<dyn Fn() + Send + Sync>;

/// The blocks that one loop is moving.
pub struct Tiers {
    blocks: Arc<BlockStore>,
    loads: BTreeMap<SequenceId, Loading>,
    backlog: Vec<Backlog>,
    wake: Waker,
}

/// How one answer stands with the store.
#[derive(Default)]
pub struct StoreState {
    transfer: Transfer,
    /// When it first had blocks to save. They all rank by this, so that its last are evicted first.
    first_saved: Option<SystemTime>,
    has_failed_to_load: bool,
}

impl Tiers {
    pub fn new(blocks: Arc<BlockStore>, wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self { blocks, loads: BTreeMap::new(), backlog: Vec::new(), wake: Arc::new(wake) }
    }
}

impl StoreState {
    pub fn new(transfer: Transfer) -> Self {
        Self { transfer, ..Self::default() }
    }
}

impl StepLoop {
    /// Hands the device the blocks that have arrived, and asks it for those to be saved. This comes
    /// before the next step is planned, which might evict them.
    pub(super) fn move_blocks(&mut self) {
        if let Some(mut tiers) = self.tiers.take() {
            self.advance_loads(&mut tiers);
            self.advance_saves(&mut tiers);
            self.tiers = Some(tiers);
        }
    }
}
