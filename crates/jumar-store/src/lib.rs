//! Cache blocks outside the device: in host memory, on disk, and at a peer. Internal to jumar.
//!
//! A block is a string of bytes under a [`Key`], and nothing here knows what the bytes mean. The
//! engine writes each through to the tiers as soon as it is complete. A server that prefills for
//! another makes an [`Offer`] of some of its keys, and the other reads them through a [`Claim`].
//!
//! Every failure to read is a [`Miss`], after which the engine computes the block again.

mod budget;
mod disk;
mod exchange;
mod index;
mod key;
mod settings;
mod store;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::exchange::{AllowedPeer, Claim, Offer, Room, Ticket};
pub use self::key::{Format, Key, Recency};
pub use self::settings::{Folder, LinkSettings, Role, Settings, Sizes};
pub use self::store::{
    Miss, Parcel, PendingSave, Reservation, Store, StoreStats, Tier, memory_cost,
};

/// The builder of a thread that waits for blocks. There can be hundreds, so its stack is small.
pub fn thread(name: &str) -> std::thread::Builder {
    std::thread::Builder::new().name(name.into()).stack_size(512 << 10)
}

/// No lock here guards anything that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
