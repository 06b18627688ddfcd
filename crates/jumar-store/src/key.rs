//! What a block is called, and how much it is worth keeping.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// A digest of all that decides the bytes of a block besides its tokens: the weights, the build,
/// the kernels, the cache's layout and the split among ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format(pub [u8; 32]);

/// Names a block among those of all formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(crate) [u8; 32]);

/// The lowest is evicted first. It is the time of a block's last use, less a microsecond for each
/// block before it in its sequence, since a block is of no use without those.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Recency(pub(crate) SystemTime);

impl Format {
    /// The key of the block with this `hash` in the pool of this number.
    pub fn key(&self, pool: u8, hash: &[u8; 32]) -> Key {
        Key(blake3::Hasher::new_keyed(&self.0).update(&[pool]).update(hash).finalize().into())
    }
}

impl Key {
    /// It depends on the key, so that a sound block under another's name does not pass.
    pub(crate) fn checksum(&self, bytes: &[u8]) -> [u8; 32] {
        blake3::keyed_hash(&self.0, bytes).into()
    }
}

impl Recency {
    /// That of block number `index` of a sequence that was `used` then.
    pub fn new(used: SystemTime, index: usize) -> Self {
        Self(used.checked_sub(Duration::from_micros(index as u64)).unwrap_or(UNIX_EPOCH))
    }
}
