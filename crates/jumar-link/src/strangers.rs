//! The callers at a port that have not yet shown any business there. Anybody may call, so a listener
//! that is full hangs up on one of these, and none can keep others out by saying nothing.

use std::collections::BTreeMap;
use std::net::{IpAddr, Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use crate::Incoming;

/// Those of one listener, oldest first. Dropping this hangs up on them all.
#[derive(Default)]
pub struct Strangers(Vec<Weak<Stranger>>);

/// A caller can be hung up on until this is dropped.
pub struct Stranger {
    host: IpAddr,
    socket: Weak<TcpStream>,
    is_dismissed: AtomicBool,
}

impl Strangers {
    /// Takes note of a new caller.
    pub fn add(&mut self, caller: &Incoming) -> Arc<Stranger> {
        let (host, socket) = (caller.peer().ip(), Arc::downgrade(&caller.socket));
        let stranger = Arc::new(Stranger { host, socket, is_dismissed: false.into() });
        self.0.retain(|other| other.strong_count() > 0);
        self.0.push(Arc::downgrade(&stranger));
        stranger
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.iter().filter(|stranger| stranger.strong_count() > 0).count()
    }

    /// Hangs up on the oldest from the host that has most. False if there is none.
    pub fn dismiss_one(&mut self) -> bool {
        let mut all = Vec::from_iter(self.0.iter().filter_map(Weak::upgrade));
        let mut counts = BTreeMap::new();
        all.iter().for_each(|stranger| *counts.entry(stranger.host).or_insert(0) += 1);
        let oldest = (0..all.len()).rev().max_by_key(|&at| counts[&all[at].host]);
        let dismissed = oldest.map(|at| all.remove(at).dismiss());
        self.0 = all.iter().map(Arc::downgrade).collect();
        dismissed.is_some()
    }
}

impl Drop for Strangers {
    fn drop(&mut self) {
        self.0.iter().filter_map(Weak::upgrade).for_each(|stranger| stranger.dismiss());
    }
}

impl Stranger {
    /// Whether it has been hung up on. That by itself ends any wait on its connection.
    pub fn is_dismissed(&self) -> bool {
        self.is_dismissed.load(Relaxed)
    }

    fn dismiss(&self) {
        self.is_dismissed.store(true, Relaxed);
        self.socket.upgrade().inspect(|socket| _ = socket.shutdown(Shutdown::Both));
    }
}
