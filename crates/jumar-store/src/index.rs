//! What one tier holds, and what it gives up first.

use std::collections::{BTreeSet, HashMap};

use crate::{Key, Recency};

/// The memory of one entry in both tables, at their emptiest and while one of them grows.
pub const ENTRY_BYTES: u64 = 384;

pub struct Index<T> {
    entries: HashMap<Key, Entry<T>>,
    order: BTreeSet<(Recency, Key)>,
    used: u64,
    capacity: u64,
}

struct Entry<T> {
    recency: Recency,
    cost: u64,
    value: T,
}

impl<T> Index<T> {
    pub fn new(capacity: u64) -> Self {
        Self { entries: HashMap::new(), order: BTreeSet::new(), used: 0, capacity }
    }

    pub fn used(&self) -> u64 {
        self.used
    }

    pub fn get(&self, key: &Key) -> Option<&T> {
        self.entries.get(key).map(|entry| &entry.value)
    }

    /// Raises an entry to `recency`, if it is there.
    pub fn touch(&mut self, key: Key, recency: Recency) -> Option<&mut T> {
        let entry = self.entries.get_mut(&key)?;
        self.order.remove(&(entry.recency, key));
        entry.recency = entry.recency.max(recency);
        self.order.insert((entry.recency, key));
        Some(&mut entry.value)
    }

    /// False if a new entry would be the first to be evicted for its own sake.
    pub fn would_keep(&self, recency: Recency, cost: u64) -> bool {
        let is_newer = || self.order.first().is_some_and(|&(lowest, _)| lowest < recency);
        self.used + cost <= self.capacity || cost <= self.capacity && is_newer()
    }

    /// Returns the entries that had to go, which may include this one.
    pub fn insert(&mut self, key: Key, recency: Recency, cost: u64, value: T) -> Vec<(Key, T)> {
        self.remove(&key);
        self.entries.insert(key, Entry { recency, cost, value });
        self.order.insert((recency, key));
        self.used += cost;
        self.evict_down_to(self.capacity, None)
    }

    /// Removes the lowest entries until only `used` is used. Those at or above a `spared` recency stay.
    pub fn evict_down_to(&mut self, used: u64, spared: Option<Recency>) -> Vec<(Key, T)> {
        let evict = || {
            let &(recency, lowest) = self.order.first().filter(|_| self.used > used)?;
            spared
                .is_none_or(|spared| recency < spared)
                .then(|| Some((lowest, self.remove(&lowest)?)))?
        };
        std::iter::from_fn(evict).collect()
    }

    pub fn remove(&mut self, key: &Key) -> Option<T> {
        let Entry { recency, cost, value } = self.entries.remove(key)?;
        self.order.remove(&(recency, *key));
        self.used -= cost;
        Some(value)
    }
}
