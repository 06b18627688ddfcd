//! The calling side.

use std::sync::Mutex;

use jumar_link::Name;

use super::desk::MOST_KEYS;
use super::wire::{Answer, LIST, Wire, garbled};
use super::{Exchange, Room};
use crate::budget::Lease;
use crate::{Format, Key, Miss, lock};

/// A peer's offer, from which blocks can be read until this is dropped.
pub struct Claim {
    peer: String,
    /// In order.
    keys: Vec<Key>,
    /// `None` once a block has been left half read.
    wire: Mutex<Option<Wire>>,
    /// Its place among the calls, and the memory of its keys.
    _leases: [Lease; 2],
}

impl Exchange {
    pub fn claim(
        &self,
        (host, port): (&str, u16),
        (room, format): (Room, Format),
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Claim, Miss> {
        // A client may have chosen the host, and it goes to the log.
        let host = host.trim_matches(['[', ']']);
        let peer = format!("{:.80}, port {port}", host.escape_debug().to_string());
        let failed = |cause: &dyn std::fmt::Display| Miss::Peer(peer.clone(), cause.to_string());
        if !self.peers.iter().any(|allowed| allowed.admits(host, port)) {
            return Err(failed(&"it is not among the --kv-peers"));
        }
        let crowded = || failed(&"too many calls are open");
        let seat = self.calls.try_lease(1).ok_or_else(crowded)?;
        // A server is known by the address of the moment, which its certificate cannot name.
        let connection = self.link.dial(host, port, Name::Any, self.timeout);
        let mut wire =
            Wire { connection: connection.map_err(|e| failed(&e))?, timeout: self.timeout };
        wire.send_hello(room, format).map_err(|error| failed(&error))?;
        loop {
            match wire.receive_answer().map_err(|error| failed(&error))? {
                Answer::Wait if is_wanted() => {}
                Answer::Wait => return Err(Miss::Unwanted),
                Answer::Ready => break,
                Answer::NoOffer => {
                    return Err(failed(&"it has no such offer, or has it no longer"));
                }
                Answer::OtherFormat => {
                    return Err(failed(
                        &"its blocks are in another format; both servers need the same build, \
                          weights, kernels, number formats, block size, drafter, and \
                          tp, moe_tp, pp, cp and sp",
                    ));
                }
            }
        }
        let heading = wire.receive_heading((MOST_KEYS * size_of::<Key>()) as u64);
        let heading =
            heading.and_then(|it| it.ok_or_else(garbled)).map_err(|error| failed(&error))?;
        let memory = self.lists.try_lease(2 * heading.length).ok_or_else(crowded)?;
        let list = wire.receive_bytes(LIST, heading).map_err(|error| failed(&error))?;
        let keys = list.as_chunks().0.iter().copied().map(Key).collect();
        Ok(Claim { peer, keys, wire: Mutex::new(Some(wire)), _leases: [seat, memory] })
    }
}

impl Claim {
    /// Whether the peer had a block when it was claimed.
    pub fn has(&self, key: &Key) -> bool {
        self.keys.binary_search(key).is_ok()
    }

    /// The prefill server, for the log.
    pub fn peer(&self) -> &str {
        &self.peer
    }

    pub(crate) fn fetch(&self, key: Key, most: u64) -> Result<Vec<u8>, Miss> {
        let failed =
            |cause: &dyn std::fmt::Display| Miss::Peer(self.peer.clone(), cause.to_string());
        let number = self.keys.binary_search(&key).map_err(|_| Miss::Gone)?;
        let mut kept = lock(&self.wire);
        let mut wire = kept.take().ok_or_else(|| failed(&"it has failed on an earlier block"))?;
        let heading = wire.send_number(number).and_then(|()| wire.receive_heading(most));
        let bytes = heading.and_then(|it| it.map(|it| wire.receive_bytes(key, it)).transpose());
        let bytes = bytes.map_err(|error| failed(&error))?;
        *kept = Some(wire);
        bytes.ok_or_else(|| failed(&"it has evicted a block that it offered, or cannot read it"))
    }
}
