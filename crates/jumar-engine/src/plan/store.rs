//! The store of blocks: its tier in host memory, and the blocks that are on their way to or from it.

use jumar_graph::{ByPool, Cache, CachePool, Error, Footprint, Result};
use jumar_store::{Sizes, memory_cost};

use super::Plan;
use super::cache::whole;
use crate::bytes::{Bytes, MIB};
use crate::settings::EngineSettings;

/// No more than this is loaded from one tier between two steps, so that streams do not notice.
const READING: u64 = 128 * MIB;
/// What ranks and stages add to a block, for each device and once more.
const FRAMING: u64 = 16;
/// The points of a prompt at which its state and its window are saved.
const RESUME_POINTS: u64 = 4;
/// While ranks join a block or split it, a process has so many more copies of it.
const COPIES: usize = 3;
/// Calls between servers for each place. A claim stays open while its request is in the queue.
const CALLS: usize = 8;

/// The limits of a store.
#[derive(Clone, Copy, Debug)]
pub struct StorePlan {
    pub sizes: Sizes,
    /// The most bytes in a block of each pool, over all ranks.
    pub block_bytes: ByPool<u64>,
}

impl Plan {
    /// Adds the store, if there is one. Unless its size was given, the tier of a server that offers
    /// blocks holds one longest prompt, and one for each place if a quarter of what is spare allows.
    pub(super) fn add_store(
        &mut self,
        replicas: &[Footprint],
        settings: &EngineSettings,
    ) -> Result<()> {
        let (store, cache, count) = (&settings.store, self.cache, replicas.len() as u64);
        if !store.is_on() {
            return Ok(());
        }
        let framing = FRAMING * (1 + replicas[0].devices.len() as u64);
        let block_bytes = ByPool::from_fn(|pool| {
            cache.block_bytes(pool, whole(&replicas[0]).1) / self.groups as u64 + framing
        });
        let block = CachePool::ALL.map(|pool| block_bytes[pool]).into_iter().fold(0, u64::max);
        let cost = |tokens: usize| {
            let blocks = |tokens: usize| tokens.div_ceil(cache.block_size) as u64;
            let windows = self.window.map_or(0, |it| blocks(it) + RESUME_POINTS);
            blocks(tokens) * memory_cost(block_bytes.full)
                + blocks(tokens).min(2 * windows) * memory_cost(block_bytes.window)
                + RESUME_POINTS * memory_cost(block_bytes.state)
        };
        let (prompt, places) = (cost(self.context), count * (self.groups * self.sequences) as u64);
        let spare = self.limit.0.saturating_sub(self.total().0);
        let usual = if store.listens() { (spare / 4).clamp(prompt, prompt * places) } else { 0 };
        let sizes = Sizes {
            memory: store.memory.unwrap_or(usual),
            block,
            reading: (count * prompt.min(READING)).max(2 * block),
            // The blocks of one step leave the device while the next one runs.
            writing: count * cost(2 * self.step_tokens),
            connections: CALLS * (places as usize).clamp(8, 512),
        };
        let rooms = [
            ("--kv-offloading-size", store.memory),
            ("--kv-offloading-dir-size", store.folder.as_ref().map(|it| it.bytes)),
        ];
        if let Some((flag, Some(room))) =
            rooms.into_iter().find(|(_, room)| room.is_some_and(|it| it < memory_cost(block)))
        {
            let problem = format!("{} is less than one block of {}", Bytes(room), Bytes(block));
            return Err(Error::at(flag, problem));
        }

        let tokens =
            sizes.memory / memory_cost(block_bytes[self.kv_pool]) * cache.block_size as u64;
        let joining =
            if replicas[0].devices.is_empty() { 0 } else { count * COPIES as u64 * block };
        let purpose = match tokens {
            0 => "blocks on their way to or from the disk or a peer".into(),
            _ => format!(
                "{tokens} tokens in {} of host memory, and blocks on their way",
                Bytes(sizes.memory)
            ),
        };
        self.add("kv_store", sizes.memory + store.working_bytes(&sizes) + joining, purpose);
        if let Some(folder) = &store.folder {
            let (path, bytes) = (folder.path.value.display(), Bytes(folder.bytes));
            self.notes.push(format!("KV blocks take up to {bytes} of the disk, in {path}."));
        }
        self.store = Some(StorePlan { sizes, block_bytes });
        Ok(())
    }

    /// The cache, with as many more blocks on the host as a rank in another process needs for the
    /// store. In a pipeline, the parts of all the others pass through it too.
    pub(super) fn cache_with_copies(&self, replica: &Footprint) -> Cache {
        let others = replica.devices.iter().filter(|it| it.swap_bytes != ByPool::default()).count();
        let copies = ByPool::from_fn(|_| self.store.map_or(0, |_| COPIES * (1 + others)));
        Cache { swap_blocks: self.cache.swap_blocks + copies, ..self.cache }
    }
}
