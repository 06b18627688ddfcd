//! The memory that requests may take, and the limits on them that follow from it.
//!
//! There is one [`MemoryPool`] for each stage at which a request holds memory, and a request takes them
//! in the order of [`Pools`]' fields. No two can be merged: a request waits for each while it
//! holds the one before, and a queue of pictures must not fill the memory that text needs.

mod pool;

use jumar_engine::{Bytes, Order, TenantId};
use jumar_grammar::MATCHER_BYTES;
use jumar_media::ImageDecoder;

pub use self::pool::{Lease, MemoryPool, PoolSize, PoolUsage};
use crate::request::MAX_LOGPROBS;
use crate::settings::Settings;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// A connection's buffers, and the start of its body.
const CONNECTION_COST: u64 = 128 * KIB;
/// Two ports take no inference, and each of the three keeps places for saying that it is full.
const SIDE_LISTS: u64 = 5;
/// The memory of a JSON value beyond its text. The dearest are the members of small free-form
/// objects: a `serde_json::Value` of 72 bytes, a key, and a share of a hash table.
pub const JSON_VALUE_COST: u64 = 256;
/// The tokenizer's peak for each byte of text. The worst measured, with a token a byte, is 365.
pub const TOKENIZING_COST: u64 = 400;
/// A token of a reply, as an event and then as JSON. The dearest are those of a tool call.
pub const REPLY_COST: u64 = 200;
/// The logprob of a token or of one of its alternatives, as an event and then as JSON.
pub const LOGPROB_COST: u64 = 128;

/// Files that are decoded at once. Each takes a core from the kernels.
pub const DECODERS: usize = 4;
/// The memory of the processes that decode images, while they wait for work.
const IDLE_DECODER_BYTES: u64 = DECODERS as u64 * ImageDecoder::IDLE_BYTES;

/// Text with more bytes than this for each token of the context is taken to be too long.
const TEXT_BYTES_A_TOKEN: u64 = 12;
const MOST_JSON_VALUES: u64 = 1 << 16;
/// The state of a grammar of 2 KiB, which few schemas pass once their descriptions are gone.
const ORDINARY_MATCHER: u64 = MATCHER_BYTES + 512 * KIB;
/// `--media-memory`, where there is room for it.
const USUAL_MEDIA: u64 = 1280 * MIB;

/// What a request can attach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Modalities {
    Text,
    Images,
    Video,
}

/// The limits on requests, and with them the most memory that they can take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Budget {
    /// Connections to the inference port.
    pub connections: u64,
    /// Connections to each other port, and those on any port that are being turned away.
    pub side_connections: u64,
    /// The largest request body.
    pub body: u64,
    /// The most values that are read from one, not counting token ids.
    pub json_values: u64,
    /// For files that are fetched.
    pub downloads: PoolSize,
    /// For decoding pictures, and keeping them.
    pub pixels: PoolSize,
    /// For replies and grammars.
    pub replies: PoolSize,
    /// For rendering, tokenizing and compiling.
    pub work: PoolSize,
}

/// The memory of a [`Budget`], ready to be leased.
#[derive(Clone)]
pub struct Pools {
    /// HTTP bodies, from their first bytes until their requests are queued.
    pub bodies: MemoryPool,
    /// Images and video read from URLs and files, until they are decoded.
    pub downloads: MemoryPool,
    /// Decoding, and then the resized pixels until the request ends.
    pub pixels: MemoryPool,
    /// The longest reply that a request could get, until it has been sent, and its grammars.
    pub replies: MemoryPool,
    /// Rendering, tokenizing and compiling a grammar. Its holders wait for no other pool, so it
    /// can be taken at any stage.
    pub work: MemoryPool,
}

impl Pools {
    /// A handle on this memory for the requests of `tenant`.
    pub fn for_tenant(&self, tenant: TenantId) -> Self {
        let [bodies, downloads, pixels, replies, work] =
            self.named().map(|(_, pool)| pool.for_tenant(tenant));
        Self { bodies, downloads, pixels, replies, work }
    }

    pub fn named(&self) -> [(&'static str, &MemoryPool); 5] {
        [
            ("bodies", &self.bodies),
            ("downloads", &self.downloads),
            ("pixels", &self.pixels),
            ("replies", &self.replies),
            ("work", &self.work),
        ]
    }
}

impl Budget {
    /// The least that still serves a prompt as long as the context, a small picture or clip, and a
    /// schema. What the operator has set is never lowered.
    pub(crate) fn least(settings: &Settings, context: usize, modalities: Modalities) -> Self {
        let (slots, answer) = (settings.slots() as u64, longest_answer(context));
        let text = TEXT_BYTES_A_TOKEN * context as u64;
        let (downloads, pixels) = media_pools(match modalities {
            Modalities::Text => 0,
            Modalities::Images => settings.requests.media.memory.map_or(128 * MIB, |set| set.0),
            Modalities::Video => settings.requests.media.memory.map_or(240 * MIB, |set| set.0),
        });
        // JSON's escapes make Chinese text twice as long.
        let body = (2 * text).max(2 * MIB).max(settings.requests.body_room.0).next_multiple_of(MIB);
        let queue = settings.requests.max_waiting_requests.unwrap_or(0) as u64;
        Self {
            connections: (slots + queue.max(slots)).max(64),
            side_connections: 8,
            body,
            json_values: (body / JSON_VALUE_COST).min(MOST_JSON_VALUES),
            downloads,
            pixels,
            replies: PoolSize { limit: 2 * answer + 2 * ORDINARY_MATCHER, reserve: 2 * MIB },
            work: PoolSize { limit: (text * TOKENIZING_COST).max(16 * MIB), reserve: 2 * MIB },
        }
    }

    /// Room for one request of the largest kind, or for many ordinary ones.
    pub(crate) fn full(settings: &Settings, context: usize, modalities: Modalities) -> Self {
        let least = Self::least(settings, context, modalities);
        let (slots, queue) = (settings.slots() as u64, settings.queue() as u64);
        let media = match modalities {
            Modalities::Text => 0,
            _ => settings.requests.media.memory.map_or(USUAL_MEDIA, |set| set.0),
        };
        let (downloads, pixels) = media_pools(media);
        let answer = longest_answer(context);
        let logprobs = (MAX_LOGPROBS as u64 + 2) * (answer / REPLY_COST) * LOGPROB_COST;
        // Pools serve in order of arrival. Any other order needs its queue to get past them.
        let ranked =
            matches!(settings.engine.policy.prefill_order, Order::Priority | Order::Feedback);
        let queued = if ranked { (queue * answer).min(256 * MIB) } else { 0 };
        Self {
            connections: (2 * (slots + queue)).max(1024),
            side_connections: 64,
            body: ((media / MIB / 20).clamp(16, 48) * MIB).max(least.body),
            json_values: MOST_JSON_VALUES,
            downloads,
            pixels,
            replies: PoolSize {
                limit: (answer + logprobs).max(64 * MIB) + slots * ORDINARY_MATCHER,
                // Some more than can run, for those that are queued or still being sent.
                reserve: (slots * answer + queued.max(8 * answer)).max(16 * MIB),
            },
            work: PoolSize {
                limit: least.work.limit.max(256 * KIB * TOKENIZING_COST),
                reserve: 32 * MIB,
            },
        }
    }

    /// Every limit moved the same share of the way to `full`, so that it takes `spare` more bytes.
    /// That works because [`bytes`](Self::bytes) is linear in each of them.
    pub(crate) fn grown(self, full: Self, spare: u64) -> Self {
        let gap = full.bytes() - self.bytes();
        if spare >= gap {
            return full;
        }
        let between = |least: u64, full: u64| {
            least + (u128::from(full - least) * u128::from(spare) / u128::from(gap)) as u64
        };
        let pool = |least: PoolSize, full: PoolSize| PoolSize {
            limit: between(least.limit, full.limit),
            reserve: between(least.reserve, full.reserve),
        };
        let mut grown = Self {
            connections: between(self.connections, full.connections),
            side_connections: between(self.side_connections, full.side_connections),
            body: between(self.body / MIB, full.body / MIB) * MIB,
            json_values: between(self.json_values, full.json_values),
            downloads: pool(self.downloads, full.downloads),
            pixels: pool(self.pixels, full.pixels),
            replies: pool(self.replies, full.replies),
            work: pool(self.work, full.work),
        };
        // What rounding leaves over goes to a reserve, which can have any size.
        grown.work.reserve += self.bytes() + spare - grown.bytes();
        grown
    }

    /// The most memory that requests can take.
    pub fn bytes(&self) -> u64 {
        let connections = self.connections + SIDE_LISTS * self.side_connections;
        let pools = [self.bodies(), self.downloads, self.pixels, self.replies, self.work];
        let decoders = if self.pixels.limit > 0 { IDLE_DECODER_BYTES } else { 0 };
        decoders + connections * CONNECTION_COST + pools.map(PoolSize::total).iter().sum::<u64>()
    }

    /// The most bytes of text in a prompt.
    pub fn text(&self) -> u64 {
        self.work.limit / TOKENIZING_COST
    }

    /// The limits that clients will meet, for the operator.
    pub(crate) fn describe(&self) -> String {
        let (body, text) = (Bytes(self.body), Bytes(self.text()));
        let pictures = match self.pixels.limit {
            0 => String::new(),
            limit => format!(", {} to decode a request's pictures", Bytes(limit)),
        };
        format!("{} connections, bodies of {body}, {text} of text{pictures}", self.connections)
    }

    pub(crate) fn open(&self) -> Pools {
        Pools {
            bodies: MemoryPool::new(self.bodies()),
            downloads: MemoryPool::new(self.downloads),
            pixels: MemoryPool::new(self.pixels),
            replies: MemoryPool::new(self.replies),
            work: MemoryPool::new(self.work),
        }
    }

    /// A body is held raw, and takes twice that and its values when parsed. Uploads that are still
    /// arriving draw on half of the reserve.
    fn bodies(&self) -> PoolSize {
        let values = self.json_values * JSON_VALUE_COST;
        PoolSize { limit: 3 * self.body + values, reserve: 2 * self.body }
    }
}

/// A plain answer that fills the context, with room for what its request costs besides.
fn longest_answer(context: usize) -> u64 {
    (context as u64 + 256) * REPLY_COST
}

/// The downloads' and the pixels' parts of `--media-memory`.
fn media_pools(media: u64) -> (PoolSize, PoolSize) {
    let twentieths =
        |limit, reserve| PoolSize { limit: media / 20 * limit, reserve: media / 20 * reserve };
    (twentieths(4, 1), twentieths(13, 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_grows_with_the_spare_memory_and_never_passes_it() {
        let mut set = Settings::new(Bytes(0));
        (set.engine.max_num_seqs, set.requests.body_room) = (1, Bytes(100 << 20));
        (set.requests.media.memory, set.requests.max_waiting_requests) =
            (Some(Bytes(320 << 20)), Some(5000));
        for settings in [Settings::new(Bytes(0)), set] {
            for context in [1, 2048, 1 << 20] {
                for kind in [Modalities::Text, Modalities::Images, Modalities::Video] {
                    let least = Budget::least(&settings, context, kind);
                    let full = Budget::full(&settings, context, kind);
                    let mut before = 0;
                    for spare in (0..2000).map(|step| step * step * 9973) {
                        let bytes = least.grown(full, spare).bytes();
                        assert_eq!(bytes, full.bytes().min(least.bytes() + spare));
                        before = bytes;
                    }
                    assert_eq!((least.grown(full, 0), before), (least, full.bytes()));
                }
            }
        }
    }
}
