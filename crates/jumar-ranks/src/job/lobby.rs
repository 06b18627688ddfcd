//! The callers at a rank's port that have not yet said who they are. Anybody may call, so each is
//! greeted on a thread of its own, and none can keep the ranks out by saying nothing.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;
use std::{io, thread};

use jumar_link::{Connection, Listener};

use super::meeting::{HANDSHAKE, HELLO_BYTES, Hello, receive};

/// How long it waits for a new caller before it looks at those that it has.
const GLANCE: Duration = Duration::from_millis(5);
/// Callers that are greeted at once.
const ROOM: usize = 128;

/// A caller's address, and what it has said or why it has not.
pub type Greeted = (SocketAddr, Result<(Hello, Connection), String>);

pub struct Lobby<'a> {
    listener: &'a Listener,
    /// Oldest first, each with the way to hang up on it.
    waiting: Vec<(SocketAddr, Box<dyn FnOnce()>)>,
    done: (Sender<Greeted>, Receiver<Greeted>),
}

impl<'a> Lobby<'a> {
    pub fn new(listener: &'a Listener) -> Self {
        Self { listener, waiting: Vec::new(), done: channel() }
    }

    /// Waits a moment for a new caller, and returns those whose greeting has ended.
    pub fn greeted(&mut self) -> io::Result<Vec<Greeted>> {
        if let Some(caller) = self.listener.accept(GLANCE)? {
            let (done, peer) = (self.done.0.clone(), caller.peer());
            self.waiting.push((peer, Box::new(caller.hang_up()?)));
            let greet = || {
                let mut connection = caller.greet(HANDSHAKE).map_err(|why| why.to_string())?;
                Ok((receive(&mut connection, HELLO_BYTES, HANDSHAKE)?, connection))
            };
            thread::Builder::new().spawn(move || _ = done.send((peer, greet())))?;
        }
        let greeted: Vec<_> = self.done.1.try_iter().collect();
        self.waiting.retain(|(peer, _)| greeted.iter().all(|(done, _)| done != peer));
        if self.waiting.len() > ROOM {
            self.make_room();
        }
        Ok(greeted)
    }

    /// Hangs up on the oldest caller from the address that has most.
    fn make_room(&mut self) {
        let mut counts = BTreeMap::new();
        self.waiting.iter().for_each(|(peer, _)| *counts.entry(peer.ip()).or_insert(0) += 1);
        let crowding = |&at: &usize| counts[&self.waiting[at].0.ip()];
        if let Some(oldest) = (0..self.waiting.len()).rev().max_by_key(crowding) {
            self.waiting.remove(oldest).1();
        }
    }
}

impl Drop for Lobby<'_> {
    fn drop(&mut self) {
        self.waiting.drain(..).for_each(|(_, hang_up)| hang_up());
    }
}
