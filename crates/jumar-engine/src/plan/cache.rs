//! The cache and the swap space, and what each rank or device then holds.
//!
//! Every rank of every replica has the same number of blocks in a pool, so the tightest decides.

use jumar_graph::{ByPool, Cache, CachePool, Error, Footprint, Result, Setting};

use super::pools::{Proportions, Sizes, bisect};
use super::{DevicePlan, Plan};
use crate::bytes::{Bytes, MIB};
use crate::settings::{CacheSize, EngineSettings, Swap};

/// The scheduler's bookkeeping for one block. With replicas, the router needs as much again.
const BLOCK_BYTES: u64 = 192;
/// The cache's blocks and the swap space's must all have 32-bit numbers.
const MOST_BLOCKS: usize = u32::MAX as usize / 2;
/// The default number of sequences is lowered no further than this. If the plan still does not
/// fit, a default context is shortened.
const LEAST_SEQUENCES: usize = 4;
/// The snapshots that one sequence can leave in the prefix cache.
const LEAST_SNAPSHOTS: usize = 4;
/// The most further snapshots that spare memory gives each sequence.
const MOST_SNAPSHOTS: usize = 16;

impl Plan {
    /// Adds the swap space and the slots of a recurrent model. Unless the number of sequences was
    /// given, their slots take at most half of the memory that the least KV cache would leave.
    /// If the cache is to fill the memory, a quarter of what is then spare goes to more snapshots.
    pub(super) fn add_swap_and_states(
        &mut self,
        replicas: &[Footprint],
        settings: &EngineSettings,
        size: CacheSize,
    ) -> Result<()> {
        let divides = |size: &usize| replicas.iter().all(|r| size.is_multiple_of(r.block_multiple));
        let block_size = (settings.block_size..).find(divides).expect("there is a common multiple");
        self.cache.block_size = block_size;
        if let Some(swap) = settings.swap.filter(|swap| swap.max_preempt_count > 0) {
            self.add_swap(replicas, settings, swap)?;
        }
        let slot = whole(&replicas[0]).1.state;
        if slot == 0 {
            return Ok(());
        }
        let pools = self.proportions(settings);
        let least = pools.blocks(match size {
            CacheSize::Exactly(bytes) => self.size_within(bytes, replicas, pools),
            _ => pools.one_sequence,
        });
        let (sequences, slots) = {
            let has_room = self.room(replicas);
            let fits = |state| has_room(ByPool { state, ..least });
            let mut sequences = self.sequences;
            if !settings.is_max_num_seqs_given {
                let most = bisect(sequences, |count| fits(2 * slots(count, settings)));
                sequences = sequences.min(most.max(LEAST_SEQUENCES));
            }
            let (needed, grows) = (
                slots(sequences, settings),
                size == CacheSize::Fill && settings.enable_prefix_caching,
            );
            let most = if grows { MOST_SNAPSHOTS * sequences } else { 0 };
            (sequences, needed + bisect(most, |more| fits(needed + 4 * more)))
        };
        self.sequences = sequences;
        if sequences < settings.max_num_seqs {
            self.notes.push(format!(
                "To leave room for the KV cache, {sequences} sequences run at once. More memory \
                 raises that, up to {}, and {} sets it.",
                settings.max_num_seqs,
                Setting::MaxNumSeqs.flag()
            ));
        }
        self.cache.blocks.state = slots;
        let (groups, each) = (self.groups_of(), Bytes(slot / self.groups as u64));
        let purpose =
            format!("{groups}{slots} recurrent states of {each}, for {sequences} sequences");
        let bytes = self.on_host(replicas, ByPool { state: slots, ..ByPool::default() });
        self.add("state", bytes, purpose + where_held(replicas).as_str());
        Ok(())
    }

    /// Adds the KV cache, which comes last because it can take what is left.
    pub(super) fn add_cache(
        &mut self,
        replicas: &[Footprint],
        settings: &EngineSettings,
        size: CacheSize,
    ) {
        let (pools, (weights, token)) = (self.proportions(settings), whole(&replicas[0]));
        let room = largest(pools, self.room(replicas));
        let within = |bytes: u64| largest(pools, |blocks| self.cache.bytes(blocks, token) <= bytes);
        let size = match size {
            CacheSize::Exactly(bytes) => self.size_within(bytes, replicas, pools),
            CacheSize::Fill => room.max(pools.one_sequence),
            CacheSize::Least => pools.one_sequence,
            CacheSize::Nothing => 0,
            CacheSize::Auto => {
                // Never less than 64 MiB, or a short context would leave no prefix cache.
                let useful = (pools.one_sequence * self.sequences).max(within(64 * MIB));
                room.min(within(weights.max(512 * MIB))).min(useful).max(pools.one_sequence)
            }
        };
        let blocks = pools.blocks(size);
        self.cache.blocks = self.cache.blocks + blocks;

        let tokens = |pool| {
            let (groups, each) = (self.groups_of(), Bytes(token[pool] / self.groups as u64));
            format!("{groups}{} tokens of {each}", blocks[pool] * self.cache.block_size)
        };
        let held = match self.window {
            None => tokens(CachePool::Full),
            Some(_) if token.full == 0 => {
                format!("{} in sliding windows", tokens(CachePool::Window))
            }
            Some(_) => format!(
                "{} and, in sliding windows, {}",
                tokens(CachePool::Full),
                tokens(CachePool::Window)
            ),
        };
        let purpose =
            format!("{held}, in blocks of {}{}", self.cache.block_size, where_held(replicas));
        if size > 0 || token != ByPool::default() {
            self.add("kv_cache", self.on_host(replicas, blocks), purpose);
        }
        let with_cache = |(device, bytes)| DevicePlan {
            kv_cache: Bytes(self.cache.bytes(self.cache.blocks, bytes)),
            ..device
        };
        self.devices = devices(replicas, self.cache_with_copies(&replicas[0]))
            .into_iter()
            .map(with_cache)
            .collect();
    }

    /// States take up to half of the space, and keys and values the rest.
    fn add_swap(
        &mut self,
        replicas: &[Footprint],
        settings: &EngineSettings,
        swap: Swap,
    ) -> Result<()> {
        let (cache, Bytes(space)) = (self.cache, swap.space);
        let own =
            ByPool::from_fn(|pool| replicas.iter().map(|r| r.swap_bytes[pool]).max().unwrap_or(0));
        // Another process may have more layers than this one, or layers of another pool.
        let others = || replicas.iter().flat_map(|r| &r.devices).map(|it| it.swap_bytes);
        let each = ByPool::from_fn(|pool| others().map(|it| it[pool]).fold(own[pool], u64::max));
        if each == ByPool::default() {
            return Err(Error::of_setting(Setting::SwapSpace, "this device cannot swap"));
        }
        let state = (space / 2)
            .checked_div(each.state)
            .map_or(0, |it| it.clamp(1, 2 * self.sequences as u64));
        // A short sequence has all its blocks in both pools, and a long one fewer in the window pool.
        let pools = self.proportions(settings);
        let blocks = |count: usize| {
            let window = if self.window.is_some() { count } else { 0 };
            ByPool { full: count * pools.records_per_block(), window, state: state as usize }
        };
        let most = MOST_BLOCKS / pools.records_per_block();
        let count = bisect(most, |count| cache.bytes(blocks(count), each) <= space);
        if count == 0 {
            let block = Bytes(cache.bytes(blocks(1), each));
            let problem = format!("{} is less than one block of {block}", swap.space);
            return Err(Error::of_setting(Setting::SwapSpace, problem));
        }
        self.cache.swap_blocks = blocks(count);
        let tokens = count * cache.block_size;
        let purpose = format!("{tokens} tokens of preempted sequences{}", repeated(replicas));
        let bytes = cache.bytes(blocks(count), own).saturating_add(self.records(blocks(count)));
        self.add("swap", bytes.saturating_mul(replicas.len() as u64), purpose);
        Ok(())
    }

    fn groups_of(&self) -> String {
        if self.groups > 1 { format!("{} groups of ", self.groups) } else { String::new() }
    }

    fn records(&self, blocks: ByPool<usize>) -> u64 {
        BLOCK_BYTES * (self.groups * (blocks.full + blocks.window + blocks.state)) as u64
    }

    fn proportions(&self, settings: &EngineSettings) -> Proportions {
        let (window, block_size, sequences) = (self.window, self.cache.block_size, self.sequences);
        let sizes =
            Sizes { window, block_size, tokens: settings.max_num_batched_tokens, sequences };
        Proportions::new(self.context, sizes, self.kv_pool == CachePool::Window)
    }

    /// The size of the largest KV cache that takes no more than `bytes` on any rank.
    fn size_within(
        &self,
        Bytes(bytes): Bytes,
        replicas: &[Footprint],
        pools: Proportions,
    ) -> usize {
        let mut ranks: Vec<_> =
            replicas.iter().flat_map(|r| &r.devices).map(|it| it.cache_bytes).collect();
        if ranks.is_empty() {
            ranks.push(replicas[0].cache_bytes);
        }
        largest(pools, |blocks| ranks.iter().all(|&each| self.cache.bytes(blocks, each) <= bytes))
    }

    /// Tells whether so many more blocks fit, here and on every device.
    fn room(&self, replicas: &[Footprint]) -> impl Fn(ByPool<usize>) -> bool {
        let (devices, spare) = (
            devices(replicas, self.cache_with_copies(&replicas[0])),
            self.limit.0.saturating_sub(self.total().0),
        );
        move |blocks| {
            let fits = |(device, each): &(DevicePlan, ByPool<u64>)| {
                let cache = self.cache.bytes(self.cache.blocks + blocks, *each);
                device.limit.is_none_or(|limit| device.total().0.saturating_add(cache) <= limit.0)
            };
            self.on_host(replicas, blocks) <= spare && devices.iter().all(fits)
        }
    }

    /// What so many blocks in each replica take in this process.
    fn on_host(&self, replicas: &[Footprint], blocks: ByPool<usize>) -> u64 {
        let count = replicas.len() as u64;
        let each = replicas.iter().map(|replica| self.cache.bytes(blocks, replica.cache_bytes));
        each.fold(count * count.min(2) * self.records(blocks), u64::saturating_add)
    }
}

/// The size of the largest KV cache whose blocks can be numbered and are `accepted`.
fn largest(pools: Proportions, accepted: impl Fn(ByPool<usize>) -> bool) -> usize {
    let is_good = |blocks: ByPool<usize>| blocks.full <= MOST_BLOCKS && accepted(blocks);
    bisect(MOST_BLOCKS, |size| is_good(pools.blocks(size)))
}

/// A sequence has a slot to read, one to write and one snapshot. Each draft token needs one too.
fn slots(sequences: usize, settings: &EngineSettings) -> usize {
    let drafts = settings.speculation.map_or(0, |speculation| speculation.state_slots(sequences));
    let snapshots = if settings.hashes_blocks() { sequences.max(LEAST_SNAPSHOTS) } else { 0 };
    2 * sequences + drafts.min(settings.max_num_batched_tokens) + snapshots
}

pub(super) fn repeated(replicas: &[Footprint]) -> &'static str {
    if replicas.len() > 1 { ", times the replicas" } else { "" }
}

fn where_held(replicas: &[Footprint]) -> String {
    let is_elsewhere = replicas.iter().all(|r| r.cache_bytes == ByPool::default());
    format!(
        "{}{}",
        repeated(replicas),
        if is_elsewhere {
            "; stored on the devices, with only bookkeeping in this process"
        } else {
            ""
        }
    )
}

/// A replica's weights and [`Footprint::cache_bytes`], summed over this process and its devices.
pub(super) fn whole(replica: &Footprint) -> (u64, ByPool<u64>) {
    let elsewhere = replica.devices.iter().filter(|device| device.limit.is_some());
    elsewhere.fold((replica.weights, replica.cache_bytes), |(weights, cache), device| {
        (weights + device.weights, cache + device.cache_bytes)
    })
}

/// Each device, as yet without its cache, and its part of [`Footprint::cache_bytes`].
fn devices(replicas: &[Footprint], cache: Cache) -> Vec<(DevicePlan, ByPool<u64>)> {
    let mut all: Vec<(DevicePlan, ByPool<u64>)> = Vec::new();
    for (replica, footprint) in replicas.iter().enumerate() {
        let only = jumar_graph::DeviceFootprint {
            name: "CPU".into(),
            weights: footprint.weights,
            working: footprint.scratch + footprint.activations.iter().sum::<u64>(),
            cache_bytes: footprint.cache_bytes,
            ..jumar_graph::DeviceFootprint::default()
        };
        let only = (replicas.len() > 1 && footprint.devices.is_empty()).then_some(&only);
        for part in footprint.devices.iter().chain(only) {
            // Replicas that are given the same device share its memory.
            let shared = |(device, _): &(DevicePlan, ByPool<u64>)| {
                part.limit.is_some()
                    && device.name == part.name
                    && !device.replicas.contains(&replica)
            };
            let index = all.iter().position(shared).unwrap_or_else(|| {
                let (name, limit) = (part.name.clone(), part.limit.map(Bytes));
                all.push((DevicePlan { name, limit, ..DevicePlan::default() }, ByPool::default()));
                all.len() - 1
            });
            let (device, each) = &mut all[index];
            device.replicas.extend((replicas.len() > 1).then_some(replica));
            device.weights.0 += part.weights;
            device.working.0 += part.working + cache.bytes(cache.swap_blocks, part.swap_bytes);
            *each = *each + part.cache_bytes;
        }
    }
    all
}
