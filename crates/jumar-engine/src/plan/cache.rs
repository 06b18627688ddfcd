//! The KV cache and the swap space, and what each rank or device then holds.

use jumar_graph::{Cache, Error, Footprint, Result, Setting};

use super::{DevicePlan, Plan};
use crate::bytes::{Bytes, MIB};
use crate::settings::{CacheSize, EngineSettings};

/// A scheduler's records of a block. The router of several replicas keeps as much again.
const BLOCK_BYTES: u64 = 192;
/// The cache's blocks and the swap space's must all have 32-bit numbers.
const MOST_BLOCKS: u64 = u32::MAX as u64 / 2;

impl Plan {
    /// Adds the swap space, and then the cache, which comes last because it can take what is left.
    /// Every rank of every replica has the same number of blocks, so the tightest decides.
    pub(super) fn add_cache(
        &mut self,
        replicas: &[Footprint],
        settings: &EngineSettings,
        size: CacheSize,
    ) -> Result<()> {
        let divides = |size: &usize| replicas.iter().all(|r| size.is_multiple_of(r.block_multiple));
        let block_size = (settings.block_size..).find(divides).expect("there is a common multiple");
        self.cache.block_size = block_size;
        self.add_swap(replicas, settings)?;

        let (count, devices) = (replicas.len() as u64, devices(replicas, self.cache));
        let block = |token: u64| (block_size as u64 * token).max(1);
        let records = count * BLOCK_BYTES * count.min(2);
        let on_host =
            block_size as u64 * replicas.iter().map(|r| r.cache_bytes.full).sum::<u64>() + records;
        let room_in = |(device, token): &(DevicePlan, u64)| {
            Some(device.limit?.0.saturating_sub(device.total().0) / block(*token))
        };
        let room = self.limit.0.saturating_sub(self.total().0) / on_host;
        let room = devices.iter().filter_map(room_in).fold(room, u64::min);

        let one_sequence = self.context.div_ceil(block_size) as u64;
        let (weights, whole_token) = whole(&replicas[0]);
        let blocks = match size {
            CacheSize::Exactly(Bytes(bytes)) => {
                let ranks =
                    replicas.iter().flat_map(|r| &r.devices).map(|device| device.cache_bytes.full);
                bytes / block(ranks.max().unwrap_or(whole_token))
            }
            CacheSize::Fill => room.max(one_sequence),
            CacheSize::Modest => {
                let modest = weights.max(512 * MIB) / block(whole_token);
                // Never less than 64 MiB, or a short context would leave no prefix cache.
                let useful = one_sequence * settings.max_num_seqs as u64;
                room.min(modest).min(useful.max(64 * MIB / block(whole_token))).max(one_sequence)
            }
        };
        let blocks = blocks.min(MOST_BLOCKS);
        self.cache.blocks.full = blocks as usize;

        let (tokens, each) = (self.cache_tokens(), Bytes(whole_token));
        let mut purpose = format!("{tokens} tokens of {each}, in blocks of {block_size}");
        purpose += repeated(replicas);
        if replicas.iter().all(|r| r.cache_bytes.full == 0) {
            purpose += "; only their records are here";
        }
        self.add("kv_cache", blocks.saturating_mul(on_host), purpose);
        let with_cache = |(device, token)| DevicePlan {
            kv_cache: Bytes((blocks * block_size as u64).saturating_mul(token)),
            ..device
        };
        self.devices = devices.into_iter().map(with_cache).collect();
        Ok(())
    }

    fn add_swap(&mut self, replicas: &[Footprint], settings: &EngineSettings) -> Result<()> {
        let Some(swap) = settings.swap.filter(|swap| swap.max_preempt_count > 0) else {
            return Ok(());
        };
        let token = replicas.iter().map(|r| r.swap_bytes.full).max().unwrap_or(0);
        let (block_size, block) = (self.cache.block_size, self.cache.block_size as u64 * token);
        let blocks = match swap.space.0.checked_div(block) {
            None => return Err(Error::of_setting(Setting::SwapSpace, "this device cannot swap")),
            Some(0) => {
                let problem = format!("{} is less than one block of {}", swap.space, Bytes(block));
                return Err(Error::of_setting(Setting::SwapSpace, problem));
            }
            Some(blocks) => blocks.min(MOST_BLOCKS),
        };
        self.cache.swap_blocks.full = blocks as usize;
        let tokens = self.cache.swap_blocks.full * block_size;
        let purpose = format!("{tokens} tokens of preempted sequences{}", repeated(replicas));
        let bytes = (blocks * replicas.len() as u64).saturating_mul(block + BLOCK_BYTES);
        self.add("swap", bytes, purpose);
        Ok(())
    }
}

pub(super) fn repeated(replicas: &[Footprint]) -> &'static str {
    if replicas.len() > 1 { ", times the replicas" } else { "" }
}

/// A replica's weights and its KV cache of one token, wherever they are.
fn whole(replica: &Footprint) -> (u64, u64) {
    let elsewhere = replica.devices.iter().filter(|device| device.limit.is_some());
    elsewhere.fold((replica.weights, replica.cache_bytes.full), |(weights, token), device| {
        (weights + device.weights, token + device.cache_bytes.full)
    })
}

/// Each device, as yet without its cache, and what a token takes there.
fn devices(replicas: &[Footprint], cache: Cache) -> Vec<(DevicePlan, u64)> {
    let mut all: Vec<(DevicePlan, u64)> = Vec::new();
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
            let shared = |(device, _): &(DevicePlan, u64)| {
                part.limit.is_some()
                    && device.name == part.name
                    && !device.replicas.contains(&replica)
            };
            let index = all.iter().position(shared).unwrap_or_else(|| {
                let (name, limit) = (part.name.clone(), part.limit.map(Bytes));
                all.push((DevicePlan { name, limit, ..DevicePlan::default() }, 0));
                all.len() - 1
            });
            let (device, token) = &mut all[index];
            device.replicas.extend((replicas.len() > 1).then_some(replica));
            device.weights.0 += part.weights;
            device.working.0 += part.working
                + (cache.swap_blocks.full * cache.block_size) as u64 * part.swap_bytes.full;
            *token += part.cache_bytes.full;
        }
    }
    all
}
