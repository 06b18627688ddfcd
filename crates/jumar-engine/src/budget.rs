//! The memory that requests draw on, and wait for when it is spent.
//!
//! It is split into pools that a request takes in the order of [`Pools`]' fields, each in one
//! piece. Nobody waits for an earlier pool while holding a later one, so waiting cannot deadlock,
//! and a queue of images never keeps a text prompt from being tokenized.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// A body is held raw, then parsed, then with its base64 decoded.
const BODY_COPIES: u64 = 3;
/// The tokenizer's measured peak is about 150 bytes for each byte of text.
pub const TOKENIZING_COST: u64 = 160;
/// A token of a reply, or one of its alternatives, as an event and then as JSON.
pub const REPLY_COST: u64 = 128;

/// A size, or a [`Budget`], for each use.
#[derive(Clone, Copy, Debug)]
pub struct Pools<T> {
    /// HTTP bodies, until their requests are queued.
    pub bodies: T,
    /// Images and video read from URLs and files, until they are decoded.
    pub fetched: T,
    /// Rendering and tokenizing.
    pub text: T,
    /// Decoding, and the resized pixels until the request ends.
    pub pixels: T,
    /// The longest reply that a request could get, until it has been sent.
    pub replies: T,
}

impl Pools<u64> {
    /// Room for one request of the largest kind, or for many ordinary ones.
    pub fn sizes(context: usize, sequences: usize, vision: bool) -> Self {
        let (context, media) = (context as u64, u64::from(vision));
        // A full batch of plain replies, beside one with every logprob.
        let rows = (sequences + crate::MAX_LOGPROBS + 3) as u64;
        Self {
            bodies: BODY_COPIES * if vision { 48 * MIB } else { 16 * MIB },
            fetched: media * 320 * MIB,
            text: (16 * context * TOKENIZING_COST).max(64 * MIB),
            pixels: media * 768 * MIB,
            replies: (rows * context * REPLY_COST).max(64 * MIB),
        }
    }

    pub fn total(&self) -> u64 {
        self.bodies + self.fetched + self.text + self.pixels + self.replies
    }

    pub fn open(&self) -> Pools<Budget> {
        Pools {
            bodies: Budget::new(self.bodies, BODY_COPIES),
            fetched: Budget::new(self.fetched, 1),
            text: Budget::new(self.text, TOKENIZING_COST),
            pixels: Budget::new(self.pixels, 1),
            replies: Budget::new(self.replies, 1),
        }
    }
}

/// One pool. Those who wait for it are served in order.
pub struct Budget {
    /// In KiB, since a semaphore hands out no more than `u32::MAX` at once.
    free: Arc<Semaphore>,
    size: u64,
    /// Bytes reserved for each that is asked for.
    cost: u64,
}

/// Memory that is reserved until this is dropped.
pub struct Lease {
    permit: Option<OwnedSemaphorePermit>,
    cost: u64,
}

impl Budget {
    fn new(size: u64, cost: u64) -> Self {
        let size = (size / KIB).min(u32::MAX.into());
        Self { free: Arc::new(Semaphore::new(size as usize)), size: size * KIB, cost }
    }

    /// The most that can be asked for. Callers refuse what needs more.
    pub fn limit(&self) -> u64 {
        self.size / self.cost
    }

    pub async fn lease(&self, bytes: u64) -> Lease {
        let kib = (bytes.min(self.limit()) * self.cost).div_ceil(KIB) as u32;
        // Acquiring fails only on a closed semaphore, and this one never is.
        let permit = Arc::clone(&self.free).acquire_many_owned(kib).await.ok();
        Lease { permit, cost: self.cost }
    }
}

impl Lease {
    /// Gives back all but what `bytes` need.
    pub fn shrink(&mut self, bytes: u64) {
        let kept = bytes.saturating_mul(self.cost).div_ceil(KIB) as usize;
        if let Some(permit) = &mut self.permit {
            drop(permit.split(permit.num_permits().saturating_sub(kept)));
        }
    }
}
