//! The offers that wait to be claimed. An offer only lists keys: the blocks are in the tiers, where
//! they are the last to be evicted because they are the newest.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use jumar_link::Stranger;

use crate::{Format, Key, lock};

/// An offer that is not claimed within this time is withdrawn.
pub const LIFETIME: Duration = Duration::from_secs(120);
/// A router passes a ticket on at once, so an offer that is older will hardly be claimed.
const FRESH: Duration = Duration::from_secs(5);
/// Beyond either of these, the oldest are withdrawn sooner.
const MOST_OFFERS: usize = 4096;
pub const MOST_KEYS: usize = 1 << 17;
/// The memory of so many, and of one more that is the largest.
pub const DESK_BYTES: u64 = (2 * MOST_KEYS * size_of::<Key>() + MOST_OFFERS * 256) as u64;

/// A secret that a prefill server makes up for one offer. Whoever has it can claim the blocks, once.
#[derive(Clone, Debug)]
pub struct Ticket(pub String);

/// Where two servers meet. It is a digest, so a client chooses none of the bytes that are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub(super) name: [u8; 32],
    /// The caller may come before the offer has been opened.
    pub(super) may_open_late: bool,
}

/// A room that is being filled. It can be claimed once this has been dropped.
pub struct Offer {
    desk: Arc<Desk>,
    name: [u8; 32],
    format: Format,
    keys: Mutex<Vec<Key>>,
}

#[derive(Default)]
pub struct Desk {
    rooms: Mutex<Rooms>,
    changed: Condvar,
    /// Each offer that has been taken holds a clone.
    taken: Arc<()>,
}

#[derive(Default)]
struct Rooms {
    filling: Vec<[u8; 32]>,
    /// Oldest first.
    ready: VecDeque<Ready>,
    keys: usize,
}

pub struct Ready {
    name: [u8; 32],
    since: Instant,
    pub format: Format,
    pub keys: Vec<Key>,
    /// Set when it is taken.
    counted: Option<Arc<()>>,
}

pub enum Found {
    Ready(Ready),
    Filling,
    Nothing,
}

impl Ticket {
    /// One of 128 random bits.
    pub fn random() -> Self {
        Self(format!("{:032x}", rand::random::<u128>()))
    }
}

impl Room {
    /// What stands for `format` here. A listener that does not know the format learns no key from it.
    pub(super) fn proof(&self, format: Format) -> [u8; 32] {
        Key(format.0).checksum(&self.name)
    }

    /// That of a ticket.
    pub fn of(Ticket(secret): &Ticket) -> Self {
        Self { name: blake3::derive_key("jumar ticket", secret.as_bytes()), may_open_late: false }
    }

    /// One that a router has numbered, and to which it sends both servers at once.
    pub fn numbered(number: u64) -> Self {
        Self { name: blake3::derive_key("jumar room", &number.to_le_bytes()), may_open_late: true }
    }
}

impl Offer {
    /// Lists more blocks. Those that the store lacks when it is claimed are left out then.
    pub fn add(&self, more: impl IntoIterator<Item = Key>) {
        let mut keys = lock(&self.keys);
        keys.extend(more);
        // The answers of one request have the same prompt.
        keys.sort();
        keys.dedup();
        keys.truncate(MOST_KEYS);
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        let (name, format, since) = (self.name, self.format, Instant::now());
        let (mut keys, mut rooms) =
            (std::mem::take(&mut *lock(&self.keys)), lock(&self.desk.rooms));
        keys.shrink_to_fit();
        rooms.filling.iter().position(|it| *it == name).map(|at| rooms.filling.swap_remove(at));
        rooms.keys += keys.len();
        rooms.ready.push_back(Ready { name, since, format, keys, counted: None });
        rooms.expire(since);
        self.desk.changed.notify_all();
    }
}

impl Desk {
    pub fn open(self: &Arc<Self>, Room { name, .. }: Room, format: Format) -> Offer {
        lock(&self.rooms).filling.push(name);
        self.changed.notify_all();
        Offer { desk: Arc::clone(self), name, format, keys: Mutex::default() }
    }

    /// Takes the offer in `room`. If one may still come, it first waits for up to `patience`. The
    /// caller stops being a `stranger` as soon as the room is open; until then, it can be dismissed
    /// and [roused](Self::rouse).
    pub fn take(
        &self,
        room: Room,
        patience: Duration,
        stranger: &mut Option<Arc<Stranger>>,
    ) -> Found {
        let mut found = Found::Nothing;
        let may_come = |rooms: &mut Rooms| {
            if stranger.as_ref().is_some_and(|it| it.is_dismissed()) {
                return false;
            }
            found = rooms.take(room.name, Instant::now());
            stranger.take_if(|_| !matches!(found, Found::Nothing));
            if let Found::Ready(ready) = &mut found {
                ready.counted = Some(Arc::clone(&self.taken));
            }
            matches!((&found, room.may_open_late), (Found::Filling, _) | (Found::Nothing, true))
        };
        let waited = self.changed.wait_timeout_while(lock(&self.rooms), patience, may_come);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        found
    }

    /// Has all who wait look again.
    pub fn rouse(&self) {
        let _rooms = lock(&self.rooms);
        self.changed.notify_all();
    }

    /// Whether a peer is reading an offer, or is likely to come for one.
    pub fn is_in_demand(&self) -> bool {
        let rooms = lock(&self.rooms);
        Arc::strong_count(&self.taken) > 1
            || !rooms.filling.is_empty()
            || rooms.ready.back().is_some_and(|newest| newest.since.elapsed() < FRESH)
    }
}

impl Rooms {
    fn take(&mut self, name: [u8; 32], now: Instant) -> Found {
        self.expire(now);
        let place = self.ready.iter().rposition(|ready| ready.name == name);
        match place.and_then(|at| self.remove(at)) {
            Some(ready) => Found::Ready(ready),
            None if self.filling.contains(&name) => Found::Filling,
            None => Found::Nothing,
        }
    }

    fn expire(&mut self, now: Instant) {
        while self.keys > MOST_KEYS
            || self.ready.len() > MOST_OFFERS
            || self.ready.front().is_some_and(|oldest| oldest.since + LIFETIME < now)
        {
            self.remove(0);
        }
    }

    fn remove(&mut self, at: usize) -> Option<Ready> {
        self.ready.remove(at).inspect(|ready| self.keys -= ready.keys.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offer_is_taken_once_and_expires_by_age_and_by_number() {
        let (desk, format) = (Arc::<Desk>::default(), Format([0; 32]));
        let is_taken = |number, later: Duration| {
            let found = lock(&desk.rooms).take(Room::numbered(number).name, Instant::now() + later);
            matches!(found, Found::Ready(_))
        };
        (0..=MOST_OFFERS as u64).for_each(|number| drop(desk.open(Room::numbered(number), format)));
        assert_eq!([0, 1, 1].map(|number| is_taken(number, LIFETIME / 2)), [false, true, false]);
        assert!(!is_taken(2, LIFETIME + Duration::from_secs(1)));
        assert!(lock(&desk.rooms).ready.is_empty());
    }
}
