//! The store of blocks as one model sees it: with the format of its blocks, and their sizes.

use std::fs::File;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use jumar_graph::{ByPool, CachePool, Error, Result};
use jumar_models::Model;
use jumar_store::{
    Claim, Format, Key, LinkSettings, Miss, Offer, Room, Settings, Store, StoreStats,
};

use crate::plan::StorePlan;
use crate::step::Device;

/// More threads than this would only wait for the disk while they read the weights.
const DIGEST_THREADS: usize = 8;

/// A model's blocks in host memory, on disk and at peers.
pub struct BlockStore {
    pub(crate) store: Arc<Store>,
    pub(crate) settings: Settings,
    /// The most bytes in a block of each pool.
    pub(crate) block_bytes: ByPool<u64>,
    format: Format,
    /// Each list of blocks that a step loop has yet to save holds a clone.
    pub(crate) backlog: Arc<()>,
    /// Each request that waits for a peer holds a clone.
    waiting: Arc<()>,
}

/// What a request has to do with another server.
#[derive(Clone, Default)]
pub enum Transfer {
    /// Nothing.
    #[default]
    None,
    /// The blocks of its prompts go into this offer.
    Give(Arc<Offer>),
    /// They come from this claim, as far as it has them.
    Take(Arc<Claim>),
}

/// A request that waits for a peer's blocks.
pub trait Taker: Send + 'static {
    /// False once its client has left.
    fn is_waiting(&self) -> bool;

    /// Gives it the blocks' source.
    fn accept(self, transfer: Transfer);
}

impl BlockStore {
    /// Opens the tiers before any weight is loaded, so that a wrong folder or port shows at once.
    pub(crate) fn open(
        model: &Model,
        settings: &Settings,
        plan: StorePlan,
        block_size: usize,
    ) -> Result<Self> {
        let store =
            Store::open(settings, plan.sizes).map_err(|error| Error::at("the KV store", error))?;
        let mut format = blake3::Hasher::new_derive_key("jumar block format");
        format.update(&(block_size as u64).to_le_bytes());
        if settings.folder.is_some() || settings.link.is_some() {
            let began = Instant::now();
            // No number in a release says that its kernels give the bits of another's.
            let executable = std::env::current_exe().and_then(File::open);
            let read = executable.and_then(|file| format.update_reader(file).map(drop));
            read.map_err(|error| {
                Error::at("the KV store", format!("cannot read the executable: {error}"))
            })?;
            let threads = std::thread::available_parallelism().map_or(1, usize::from);
            format.update(&model.digest(threads.min(DIGEST_THREADS))?);
            let seconds = began.elapsed().as_secs_f32();
            tracing::info!("hashed the weights in {seconds:.2} s, to know their KV blocks by");
        }
        let (settings, (backlog, waiting)) = (settings.clone(), Default::default());
        let format = Format(format.finalize().into());
        Ok(Self { store, settings, block_bytes: plan.block_bytes, format, backlog, waiting })
    }

    /// Completes the format with what the replicas' `devices` say of their blocks.
    pub(crate) fn for_devices(self, devices: &mut [Device]) -> Result<Self> {
        let mut formats = Vec::new();
        for device in devices {
            device.call(|program| program.block_format().map(|format| formats.push(format)))?;
        }
        formats.dedup();
        if let [first, other, ..] = &formats[..] {
            let problem = format!(
                "replicas cannot share it unless they run alike: one has {first}, and another {other}"
            );
            return Err(Error::at("the KV store", problem));
        }
        let format = blake3::keyed_hash(&self.format.0, formats.concat().as_bytes());
        Ok(Self { format: Format(format.into()), ..self })
    }

    /// How it exchanges blocks with other servers, if it does.
    pub fn link(&self) -> Option<&LinkSettings> {
        self.settings.link.as_ref()
    }

    /// Where peers can claim its offers, if it makes any.
    pub fn address(&self) -> Option<SocketAddr> {
        self.store.address()
    }

    /// The most connections that it has with peers at once.
    pub fn most_sockets(&self) -> usize {
        self.store.most_sockets()
    }

    /// What a request needs to offer its blocks in `room`.
    pub fn give(&self, room: Room) -> Transfer {
        let offer = self.store.offer(room, self.format);
        offer.map_or(Transfer::None, |offer| Transfer::Give(offer.into()))
    }

    /// Waits, on a thread of its own, until a peer has read a prompt and can hand over the blocks in
    /// its `room`, or has failed. The `taker` is then told, or else dropped.
    pub fn take(self: Arc<Self>, (host, port): (String, u16), room: Room, taker: impl Taker) {
        let take = move || {
            let _counted = Arc::clone(&self.waiting);
            match self.store.claim((&host, port), (room, self.format), &|| taker.is_waiting()) {
                Ok(claim) => taker.accept(Transfer::Take(claim.into())),
                Err(Miss::Unwanted) => {}
                Err(miss) => self.store.report_failure(miss),
            }
        };
        _ = jumar_store::thread("jumar-kv-claim").spawn(take);
    }

    /// Whether any request is waiting for a peer to read its prompt.
    pub fn is_awaiting_peers(&self) -> bool {
        Arc::strong_count(&self.waiting) > 1
    }

    /// Counts and logs that a prompt must be read here because of `cause`.
    pub fn report_failure(&self, cause: &str) {
        self.store.report_failure(cause);
    }

    /// What the tiers hold, and their totals.
    pub fn stats(&self) -> StoreStats {
        self.store.stats()
    }

    pub(crate) fn key(&self, pool: CachePool, hash: &[u8; 32]) -> Key {
        self.format.key(pool as u8, hash)
    }

    /// Whether every block that was to be saved has been.
    pub(crate) fn is_settled(&self) -> bool {
        Arc::strong_count(&self.backlog) == 1 && self.store.is_settled()
    }
}
