//! The listening side: a thread for each caller, which reads the tiers and never the device.

use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use jumar_link::{Error, Incoming, Listener, Result, Stranger, Strangers};

use super::LIST_BYTES;
use super::desk::{Desk, Found};
use super::wire::{Answer, HEARTBEAT, LIST, Wire, garbled};
use crate::budget::Budget;
use crate::{Key, Sizes, Store};

/// A claim ends after this long. Its request may have to wait for its turn before it reads.
const CLAIM_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Server {
    store: Weak<Store>,
    desk: Arc<Desk>,
    callers: Budget,
    lists: Budget,
    /// The memory of the blocks that are being sent.
    sending: Budget,
    block: u64,
    timeout: Duration,
}

impl Server {
    pub fn new(store: Weak<Store>, desk: Arc<Desk>, sizes: Sizes, timeout: Duration) -> Self {
        let (callers, sending) =
            (Budget::new(sizes.connections as u64), Budget::new(sizes.reading));
        Self {
            store,
            desk,
            callers,
            lists: Budget::new(LIST_BYTES),
            sending,
            block: sizes.block,
            timeout,
        }
    }

    pub fn start(self, listener: Listener) -> io::Result<()> {
        let accept = move || {
            let mut strangers = Strangers::default();
            while self.store.strong_count() > 0 {
                match listener.accept(HEARTBEAT) {
                    Ok(Some(caller)) => self.admit(caller, &mut strangers),
                    Ok(None) => {}
                    // The process is out of files, and trying again at once would only spin.
                    Err(_) => std::thread::sleep(HEARTBEAT),
                }
            }
        };
        crate::thread("jumar-kv-listen").spawn(accept).map(drop)
    }

    /// If all seats are taken, it gets that of a caller that has named no open room. If there is none
    /// of those either, it is hung up on, and reads its prompt itself.
    fn admit(&self, caller: Incoming, strangers: &mut Strangers) {
        let vacated = || {
            strangers.dismiss_one().then(|| self.desk.rouse())?;
            let began = Instant::now();
            self.callers.lease(1, &|| began.elapsed() < HEARTBEAT)
        };
        let Some(seat) = self.callers.try_lease(1).or_else(vacated) else { return };
        let (server, peer, stranger) = (self.clone(), caller.peer(), strangers.add(&caller));
        let attend = move || {
            match server.attend(caller, stranger) {
                Ok(()) | Err(Error::Closed) => {}
                Err(error) => tracing::warn!("gave no more KV blocks to {peer}: {error}"),
            }
            drop(seat);
        };
        _ = crate::thread("jumar-kv-give").spawn(attend);
    }

    fn attend(&self, caller: Incoming, stranger: Arc<Stranger>) -> Result<()> {
        let wire = &mut Wire { connection: caller.greet(self.timeout)?, timeout: self.timeout };
        let ((room, proof), began) = (wire.receive_hello()?, Instant::now());
        let mut stranger = Some(stranger);
        let mut offer = loop {
            match self.desk.take(room, HEARTBEAT, &mut stranger) {
                Found::Ready(ready) if room.proof(ready.format) == proof => break ready,
                Found::Ready(_) => return wire.send_answer(Answer::OtherFormat),
                Found::Nothing if !room.may_open_late || began.elapsed() > self.timeout => {
                    return wire.send_answer(Answer::NoOffer);
                }
                Found::Filling | Found::Nothing => wire.send_answer(Answer::Wait)?,
            }
        };
        let keys = &mut offer.keys;
        let store = self.store.upgrade().ok_or(Error::Closed)?;
        keys.retain(|key| store.has(key));
        let _list = self.lists.try_lease(2 * size_of_val(&keys[..]) as u64).ok_or(Error::Closed)?;
        wire.send_answer(Answer::Ready)?;
        wire.send_bytes(LIST, Some(&Vec::from_iter(keys.iter().flat_map(|key| key.0))))?;
        let claimed = Instant::now();
        while let Some(left) = CLAIM_LIFETIME.checked_sub(claimed.elapsed()) {
            let key = *keys.get(wire.receive_number(left)?).ok_or_else(garbled)?;
            self.send_block(wire, &store, key)?;
        }
        Err(Error::TimedOut(CLAIM_LIFETIME))
    }

    fn send_block(&self, wire: &mut Wire, store: &Store, key: Key) -> Result<()> {
        let began = Instant::now();
        let lease = |_, bytes| self.sending.lease(bytes, &|| began.elapsed() < self.timeout);
        let parcel = store.read_own(key, self.block, lease).ok();
        wire.send_bytes(key, parcel.as_ref().map(|(parcel, _)| parcel.bytes()))
    }
}
