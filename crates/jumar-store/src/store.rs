//! The tiers behind one handle. Only [`Store::read`] and [`Store::claim`] ever wait.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use jumar_link::SettingError;

use crate::budget::{Budget, Lease};
use crate::disk::Disk;
use crate::exchange::Exchange;
use crate::index::{ENTRY_BYTES, Index};
use crate::{Claim, Folder, Format, Key, Offer, Recency, Room, Settings, Sizes, lock};

/// The allocator maps a block of this size or more, in whole pages.
const MAPPED: u64 = 128 << 10;

/// The blocks that one process holds outside its devices. All its replicas share it.
pub struct Store {
    memory: Mutex<Index<Arc<Vec<u8>>>>,
    disk: Option<Disk>,
    exchange: Option<Exchange>,
    /// The blocks that have a [`PendingSave`], with their recencies.
    pending: Mutex<HashMap<Key, Recency>>,
    /// For blocks on their way to a device. Each tier has its own, so one that hangs stops no other.
    loads: [Budget; 3],
    /// For blocks on their way from a device, and to the disk.
    exports: Budget,
    writes: Budget,
    stats: Mutex<StoreStats>,
}

/// Where a block was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say all")]
pub enum Tier {
    Memory,
    Disk,
    Peer,
}

/// What a store holds, and its running totals.
#[derive(Clone, Copy, Debug, Default)]
pub struct StoreStats {
    /// The bytes in host memory.
    pub memory_bytes: u64,
    /// The bytes on disk.
    pub disk_bytes: u64,
    /// The blocks that were read for a device, by [`Tier`].
    pub loaded_blocks: [u64; 3],
    /// The blocks that came from a device.
    pub saved_blocks: u64,
    /// Claims and loads that have failed, so that a prompt was read here after all.
    pub failures: u64,
}

/// Why a block, or all of a peer's, cannot be had.
#[derive(Debug, thiserror::Error)]
pub enum Miss {
    /// It has been evicted.
    #[error("a block is no longer in the store")]
    Gone,
    /// Its file is missing, or is not what was written.
    #[error("{0}")]
    Damaged(String),
    /// Its file may be sound, but cannot be read now.
    #[error("{0}")]
    Unreadable(String),
    /// A peer has failed.
    #[error("the prefill server {0}: {1}")]
    Peer(String, String),
    /// Whoever asked has stopped waiting.
    #[error("it is no longer wanted")]
    Unwanted,
}

/// A block that has been read. Its memory is counted until this is dropped.
pub struct Parcel {
    bytes: Arc<Vec<u8>>,
    _lease: Lease,
}

/// What a store says to a block that a device has.
pub enum Reservation {
    /// Each tier has it, is about to get it, or would evict it at once.
    NotWanted,
    /// Too many others are on their way. There is room again when a pending save is dropped.
    Later,
    /// It is wanted.
    Wanted(PendingSave),
}

/// The memory for one block on its way from a device to the tiers.
pub struct PendingSave {
    store: Arc<Store>,
    key: Key,
    export: Option<Lease>,
    /// Set if the disk is to get it.
    write: Option<Lease>,
    on_drop: Arc<dyn Fn() + Send + Sync>,
}

impl Tier {
    /// The name of each, in their order.
    pub const NAMES: [&str; 3] = ["memory", "disk", "peer"];
}

impl Store {
    /// Reads the folder's names and the certificates, and starts to listen.
    pub fn open(settings: &Settings, sizes: Sizes) -> Result<Arc<Self>, SettingError> {
        let open = |Folder { path, bytes }: &Folder| {
            let blame = |error| SettingError::new(&path.by, path.value.display(), error);
            Disk::open(&path.value, *bytes, settings.timeout).map_err(blame)
        };
        let link = settings.link.as_ref();
        let store = Arc::new(Self {
            memory: Mutex::new(Index::new(sizes.memory)),
            disk: settings.folder.as_ref().map(open).transpose()?,
            exchange: link.map(|link| Exchange::new(link, sizes, settings.timeout)).transpose()?,
            pending: Mutex::default(),
            loads: std::array::from_fn(|_| Budget::new(sizes.reading)),
            exports: Budget::new(sizes.writing),
            writes: Budget::new(sizes.writing),
            stats: Mutex::default(),
        });
        if let Some((exchange, link)) = store.exchange.as_ref().zip(link)
            && settings.listens()
        {
            exchange.listen(link, Arc::downgrade(&store))?;
        }
        Ok(store)
    }

    /// Whether host memory or the disk has a block.
    pub fn has(&self, key: &Key) -> bool {
        let in_memory = lock(&self.memory).get(key).is_some();
        in_memory || self.disk.as_ref().is_some_and(|disk| disk.has(key))
    }

    /// Raises a block of up to `bytes` to `recency`, and makes room for it if a tier lacks it. Unless it
    /// `may_wait`, a disk that has fallen behind goes without. `on_drop` is called when the save has ended.
    pub fn reserve(
        self: &Arc<Self>,
        (key, recency, bytes): (Key, Recency, u64),
        may_wait: bool,
        on_drop: &Arc<dyn Fn() + Send + Sync>,
    ) -> Reservation {
        let mut pending = lock(&self.pending);
        let for_disk = self.disk.as_ref().is_some_and(|disk| disk.wants(key, recency, bytes));
        let for_memory = {
            let mut memory = lock(&self.memory);
            memory.touch(key, recency).is_none() && memory.would_keep(recency, memory_cost(bytes))
        };
        if let Some(earlier) = pending.get_mut(&key) {
            *earlier = recency.max(*earlier);
            return Reservation::NotWanted;
        }
        let write = for_disk.then(|| self.writes.try_lease(bytes)).flatten();
        match write {
            None if for_disk && may_wait => return Reservation::Later,
            None if !for_memory => return Reservation::NotWanted,
            _ => {}
        }
        let Some(export) = self.exports.try_lease(bytes) else { return Reservation::Later };
        pending.insert(key, recency);
        let (store, on_drop) = (Arc::clone(self), Arc::clone(on_drop));
        Reservation::Wanted(PendingSave { store, key, export: Some(export), write, on_drop })
    }

    /// Reads a block of up to `most` bytes for a device, from the nearest tier that has it. It waits
    /// for memory for as long as the block `is_wanted`.
    pub fn read(
        &self,
        (key, most): (Key, u64),
        claim: Option<&Claim>,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Parcel, Miss> {
        let lease = |tier, bytes| self.loads[tier as usize].lease(bytes, is_wanted);
        let (parcel, tier) = match (self.read_own(key, most, lease), claim) {
            (Err(_), Some(claim)) if claim.has(&key) && is_wanted() => {
                let lease = lease(Tier::Peer, most).ok_or(Miss::Unwanted)?;
                (Parcel { bytes: claim.fetch(key, most)?.into(), _lease: lease }, Tier::Peer)
            }
            (own, _) => own?,
        };
        lock(&self.stats).loaded_blocks[tier as usize] += 1;
        Ok(parcel)
    }

    /// Reads a block from host memory or the disk, under a `lease` of so many bytes for that tier.
    pub(crate) fn read_own(
        &self,
        key: Key,
        most: u64,
        lease: impl Fn(Tier, u64) -> Option<Lease>,
    ) -> Result<(Parcel, Tier), Miss> {
        let length = lock(&self.memory).get(&key).map(|bytes| bytes.len() as u64);
        if let Some(length) = length {
            let _lease = lease(Tier::Memory, length).ok_or(Miss::Unwanted)?;
            if let Some(bytes) = lock(&self.memory).get(&key).cloned() {
                return Ok((Parcel { bytes, _lease }, Tier::Memory));
            }
        }
        let disk = self.disk.as_ref().filter(|disk| disk.has(&key)).ok_or(Miss::Gone)?;
        let _lease = lease(Tier::Disk, most).ok_or(Miss::Unwanted)?;
        Ok((Parcel { bytes: disk.read(key, most)?.into(), _lease }, Tier::Disk))
    }

    /// Whether a read from the disk has outlasted the timeout. Whoever waits for it should give up.
    pub fn is_disk_stuck(&self) -> bool {
        self.disk.as_ref().is_some_and(Disk::is_stuck)
    }

    /// Has the disk write a block anew the next time that a device has it.
    pub fn distrust_file(&self, key: Key) {
        self.disk.iter().for_each(|disk| disk.forget(key));
    }

    /// Takes a block out of every tier.
    pub fn forget(&self, key: Key) {
        let is_pending = lock(&self.pending).contains_key(&key);
        lock(&self.memory).remove(&key);
        self.disk
            .iter()
            .filter(|disk| is_pending || disk.is_stuck() || disk.has(&key))
            .for_each(|it| it.forget(key));
    }

    /// Where peers can claim its offers, if it makes any.
    pub fn address(&self) -> Option<SocketAddr> {
        self.exchange.as_ref()?.address()
    }

    /// The most connections that it has with peers at once.
    pub fn most_sockets(&self) -> usize {
        self.exchange.as_ref().map_or(0, Exchange::most_sockets)
    }

    /// Whether a peer is reading its blocks, or is likely to come for some that were just offered.
    pub fn is_in_demand(&self) -> bool {
        self.exchange.as_ref().is_some_and(Exchange::is_in_demand)
    }

    /// Opens a room for blocks of this `format`. `None` if it makes no offers.
    pub fn offer(&self, room: Room, format: Format) -> Option<Offer> {
        self.exchange.as_ref()?.offer(room, format)
    }

    /// Dials a peer, and waits until it has finished its offer in `room`, or until the offer no longer
    /// `is_wanted`.
    pub fn claim(
        &self,
        (host, port): (&str, u16),
        (room, format): (Room, Format),
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Claim, Miss> {
        self.exchange.as_ref().ok_or(Miss::Gone)?.claim((host, port), (room, format), is_wanted)
    }

    /// Counts and logs that a prompt must be read here because of `cause`.
    pub fn report_failure(&self, cause: impl std::fmt::Display) {
        lock(&self.stats).failures += 1;
        tracing::warn!("computing KV blocks that could not be loaded: {cause}");
    }

    /// Whether every block that was to be saved has reached its tiers.
    pub fn is_settled(&self) -> bool {
        lock(&self.pending).is_empty()
    }

    /// What it holds, and its totals.
    pub fn stats(&self) -> StoreStats {
        let memory_bytes = lock(&self.memory).used();
        let disk_bytes = self.disk.as_ref().map_or(0, Disk::used);
        StoreStats { memory_bytes, disk_bytes, ..*lock(&self.stats) }
    }
}

impl Parcel {
    /// The block.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl PendingSave {
    /// Hands over the block. Host memory has it when this returns, and the disk soon after.
    pub fn fill(mut self, mut bytes: Vec<u8>) {
        bytes.shrink_to_fit();
        let (store, key, bytes) = (Arc::clone(&self.store), self.key, Arc::new(bytes));
        let recency = lock(&store.pending)[&key];
        let (mut memory, cost) = (lock(&store.memory), memory_cost(bytes.len() as u64));
        let evicted = memory
            .would_keep(recency, cost)
            .then(|| memory.insert(key, recency, cost, bytes.clone()));
        drop((memory, evicted, self.export.take()));
        lock(&store.stats).saved_blocks += 1;
        if let Some(disk) = store.disk.as_ref().filter(|_| self.write.is_some()) {
            disk.save(key, recency, bytes, self);
        }
    }
}

impl Drop for PendingSave {
    fn drop(&mut self) {
        (self.export, self.write) = (None, None);
        lock(&self.store.pending).remove(&self.key);
        (self.on_drop)();
    }
}

/// What a block of `bytes` takes of the tier in host memory.
pub fn memory_cost(bytes: u64) -> u64 {
    bytes + ENTRY_BYTES + if bytes >= MAPPED { 4 << 10 } else { 0 }
}
