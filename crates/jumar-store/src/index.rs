//! What one tier holds, and what it gives up first.

use std::collections::{BTreeSet, HashMap};

use crate::{Key, Rank};

/// The memory of one entry in both tables, at their emptiest and while one of them grows.
pub const ENTRY_BYTES: u64 = 384;

pub struct Index<T> {
    entries: HashMap<Key, Entry<T>>,
    order: BTreeSet<(Rank, Key)>,
    used: u64,
    capacity: u64,
}

struct Entry<T> {
    rank: Rank,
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

    /// Raises an entry to `rank`, if it is there.
    pub fn touch(&mut self, key: Key, rank: Rank) -> Option<&mut T> {
        let entry = self.entries.get_mut(&key)?;
        self.order.remove(&(entry.rank, key));
        entry.rank = entry.rank.max(rank);
        self.order.insert((entry.rank, key));
        Some(&mut entry.value)
    }

    /// False if a new entry would be the first to be evicted for its own sake.
    pub fn would_keep(&self, rank: Rank, cost: u64) -> bool {
        let outranks = || self.order.first().is_some_and(|&(lowest, _)| lowest < rank);
        self.used + cost <= self.capacity || cost <= self.capacity && outranks()
    }

    /// Returns the entries that had to go, which may include this one.
    pub fn insert(&mut self, key: Key, rank: Rank, cost: u64, value: T) -> Vec<(Key, T)> {
        self.remove(&key);
        self.entries.insert(key, Entry { rank, cost, value });
        self.order.insert((rank, key));
        self.used += cost;
        let evict = || {
            let &(_, lowest) = self.order.first().filter(|_| self.used > self.capacity)?;
            Some((lowest, self.remove(&lowest)?))
        };
        std::iter::from_fn(evict).collect()
    }

    pub fn remove(&mut self, key: &Key) -> Option<T> {
        let Entry { rank, cost, value } = self.entries.remove(key)?;
        self.order.remove(&(rank, *key));
        self.used -= cost;
        Some(value)
    }
}
