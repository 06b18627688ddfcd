//! The memory that requests draw on, and wait for when it is spent.
//!
//! It is split into pools that a request takes in the order of [`Pools`]' fields, each in one
//! piece. Nobody waits for an earlier pool while holding a later one, so waiting cannot deadlock.
//! Pictures and outsize replies have pools of their own, so a queue of those holds up no others.

use std::sync::Arc;

use jumar_grammar::{MATCHER_BYTES, STEP_BYTES};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::intake::video_limits;
use crate::{MAX_LOGPROBS, Order, Refusal, Settings};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// A body is held raw, then parsed, then with its base64 decoded.
const BODY_COPIES: u64 = 3;
/// The tokenizer's peak for each byte of text. The worst measured, with a token a byte, is 365.
const TOKENIZING_COST: u64 = 400;
/// A token of a reply, as an event and then as JSON. The dearest are those of a tool call.
pub const REPLY_COST: u64 = 200;
/// The same for the logprob of a token, or of one of its alternatives.
pub const LOGPROB_COST: u64 = 128;

/// The state of a grammar of 2 KiB, which few schemas pass once their descriptions are gone.
const ORDINARY_MATCHER: u64 = MATCHER_BYTES + 512 * KIB;

/// A plain answer that fills the context, with room for what its request costs besides.
pub fn ordinary_reply(context: usize) -> u64 {
    (context as u64 + 256) * REPLY_COST
}

/// A size, or a [`Budget`], for each use.
#[derive(Clone, Copy, Debug)]
pub struct Pools<T> {
    /// HTTP bodies, until their requests are queued.
    pub bodies: T,
    /// A body moves here if its request may wait long, for `pixels` or for room for its reply.
    /// Nobody waits for this pool: when it is spent, such requests are told to come back.
    pub waiting: T,
    /// The state of a grammar, for each answer that follows one. Compiling it then takes `text`,
    /// whose holders wait for nothing.
    pub grammars: T,
    /// Images and video read from URLs and files, until they are decoded.
    pub fetched: T,
    /// Rendering and tokenizing.
    pub text: T,
    /// Decoding, and the resized pixels until the request ends.
    pub pixels: T,
    /// One `ffmpeg` process.
    pub ffmpeg: T,
    /// The longest reply that a request could get, until it has been sent.
    pub replies: T,
    /// The same for requests that need more than an [`ordinary_reply`].
    pub large_replies: T,
}

impl Pools<u64> {
    /// Room for one request of the largest kind, or for many ordinary ones.
    pub fn sizes(settings: &Settings, context: usize, images: bool, video: bool) -> Self {
        let (rules, answer) = (&settings.media, ordinary_reply(context));
        let (images, video) = (images && rules.images > 0, video && rules.videos > 0);
        let media = if images || video { rules.memory.0 } else { 0 };
        let logprobs = (MAX_LOGPROBS as u64 + 2) * (answer / REPLY_COST) * LOGPROB_COST;
        let asked = BODY_COPIES * settings.body_room.0.next_multiple_of(KIB);
        // Pools serve in order of arrival. Any other order needs its queue to get past them.
        let ranked = matches!(settings.policy.prefill_order, Order::Priority | Order::Feedback);
        let queue = if ranked { (settings.queue() as u64 * answer).min(256 * MIB) } else { 0 };
        Self {
            bodies: (BODY_COPIES * (media / MIB / 20).clamp(16, 48) * MIB).max(asked),
            waiting: (media * 3 / 20).max(48 * MIB).max(asked),
            grammars: (settings.slots() as u64 * ORDINARY_MATCHER).max(48 * MIB),
            fetched: media / 4,
            text: (12 * context as u64).max(256 * KIB) * TOKENIZING_COST,
            pixels: media * 3 / 5,
            ffmpeg: if video { video_limits().ffmpeg_bytes() } else { 0 },
            // Some more than can run, for those that are queued or still being sent.
            replies: settings.slots() as u64 * answer + queue.max(8 * answer),
            large_replies: (answer + logprobs).max(64 * MIB),
        }
    }

    pub fn total(&self) -> u64 {
        let Self {
            bodies,
            waiting,
            grammars,
            fetched,
            text,
            pixels,
            ffmpeg,
            replies,
            large_replies,
        } = self;
        let grammars = grammars + STEP_BYTES;
        bodies + waiting + grammars + fetched + text + pixels + ffmpeg + replies + large_replies
    }

    pub fn open(&self) -> Pools<Budget> {
        Pools {
            bodies: Budget::new(self.bodies, BODY_COPIES),
            waiting: Budget::new(self.waiting, 1),
            grammars: Budget::new(self.grammars, 1),
            fetched: Budget::new(self.fetched, 1),
            text: Budget::new(self.text, TOKENIZING_COST),
            pixels: Budget::new(self.pixels, 1),
            ffmpeg: Budget::new(self.ffmpeg, 1),
            replies: Budget::new(self.replies, 1),
            large_replies: Budget::new(self.large_replies, 1),
        }
    }
}

impl Pools<Budget> {
    /// Exchanges a body's lease for one that keeps no other body out, however long it is held.
    pub fn step_aside(&self, body: Arc<Lease>) -> Result<Arc<Lease>, Refusal> {
        match &body.permit {
            Some(permit) if !Arc::ptr_eq(permit.semaphore(), &self.waiting.free) => {
                let lease = self.waiting.try_lease(permit.num_permits() as u64 * KIB);
                lease.map(Arc::new).ok_or(Refusal::Crowded)
            }
            _ => Ok(body),
        }
    }

    /// Exchanges a body's lease for `bytes` of `pool`, stepping aside if that means waiting.
    pub async fn exchange(
        &self,
        body: Arc<Lease>,
        pool: &Budget,
        bytes: u64,
    ) -> Result<Lease, Refusal> {
        if let Some(lease) = pool.try_lease(bytes) {
            return Ok(lease);
        }
        let _body = self.step_aside(body)?;
        Ok(pool.lease(bytes).await)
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

/// Memory that is reserved until this is dropped. The default is none.
#[derive(Default)]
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

    /// A lease of which there is room for `count`, and no more.
    pub fn share(&self, count: usize) -> u64 {
        self.limit() / (count as u64 + 1) + 1
    }

    pub async fn lease(&self, bytes: u64) -> Lease {
        let kib = (bytes.min(self.limit()) * self.cost).div_ceil(KIB) as u32;
        // Acquiring fails only on a closed semaphore, and this one never is.
        let permit = Arc::clone(&self.free).acquire_many_owned(kib).await.ok();
        Lease { permit, cost: self.cost }
    }

    /// The same for `bytes` of memory itself, whatever the pool's cost.
    pub async fn lease_memory(&self, bytes: u64) -> Lease {
        self.lease(bytes.div_ceil(self.cost)).await
    }

    fn try_lease(&self, bytes: u64) -> Option<Lease> {
        let kib = (bytes * self.cost).div_ceil(KIB).try_into().ok()?;
        let permit = Arc::clone(&self.free).try_acquire_many_owned(kib).ok()?;
        Some(Lease { permit: Some(permit), cost: self.cost })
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
