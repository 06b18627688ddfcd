//! The callers at a rank's port that have not yet said who they are. Anybody may call, so each is
//! greeted on a thread of its own, and none can keep the ranks out by saying nothing.

use std::net::SocketAddr;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;
use std::{io, thread};

use jumar_link::{Connection, Listener, Strangers};

use super::meeting::{HANDSHAKE, HELLO_BYTES, Hello, receive};

/// How long it waits for a new caller before it looks at those that it has.
const GLANCE: Duration = Duration::from_millis(5);
/// Callers that are greeted at once.
const ROOM: usize = 128;

/// A caller's address, and what it has said or why it has not.
pub type Greeted = (SocketAddr, Result<(Hello, Connection), String>);

pub struct Lobby<'a> {
    listener: &'a Listener,
    waiting: Strangers,
    done: (Sender<Greeted>, Receiver<Greeted>),
}

impl<'a> Lobby<'a> {
    pub fn new(listener: &'a Listener) -> Self {
        Self { listener, waiting: Strangers::default(), done: channel() }
    }

    /// Waits a moment for a new caller, and returns those whose greeting has ended.
    pub fn greeted(&mut self) -> io::Result<Vec<Greeted>> {
        if let Some(caller) = self.listener.accept(GLANCE)? {
            if self.waiting.count() >= ROOM {
                self.waiting.dismiss_one();
            }
            let (done, peer, stranger) =
                (self.done.0.clone(), caller.peer(), self.waiting.add(&caller));
            let greet = move || {
                let _until_greeted = stranger;
                let mut connection = caller.greet(HANDSHAKE).map_err(|why| why.to_string())?;
                Ok((receive(&mut connection, HELLO_BYTES, HANDSHAKE)?, connection))
            };
            thread::Builder::new().spawn(move || _ = done.send((peer, greet())))?;
        }
        Ok(self.done.1.try_iter().collect())
    }
}
