//! Frames over a stream. Each is its length in four bytes, least significant first, and then its body.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytemuck::{cast_slice, cast_slice_mut};

use crate::stream::{self, Interest, Stream};
use crate::{Error, Result};

/// One end of a connection. It holds one frame on its way out and one on its way in.
///
/// [`send`](Self::send) and [`receive`](Self::receive) suit a request and its reply. Two ends that
/// both `send` long frames at once would wait for each other, so a thread that talks both ways, or
/// to several peers, uses the calls that never wait, and then [`wait`](Self::wait).
pub struct Connection {
    pub(crate) stream: Stream,
    peer: SocketAddr,
    outbox: Vec<u8>,
    sent: usize,
    length: [u8; 4],
    /// In words, so that a body can be read as numbers where it lies.
    inbox: Vec<u32>,
    /// The bytes of the incoming frame so far, those of its length among them.
    received: usize,
}

impl Connection {
    pub(crate) fn new(stream: Stream, peer: SocketAddr) -> Self {
        let (outbox, length, inbox) = Default::default();
        Self { stream, peer, outbox, sent: 0, length, inbox, received: 0 }
    }

    /// The address of the other end.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// The address of this end.
    pub fn local(&self) -> Result<SocketAddr> {
        Ok(self.stream.socket().local_addr()?)
    }

    /// Sends `parts` as one frame, and waits until the socket has taken all of it.
    pub fn send(&mut self, parts: &[&[u8]], timeout: Duration) -> Result<()> {
        self.post(parts)?;
        self.within(timeout, false, Self::push)
    }

    /// Waits for the next frame, which may have up to `most` bytes.
    pub fn receive(&mut self, most: usize, timeout: Duration) -> Result<&[u8]> {
        self.within(timeout, true, |connection| connection.push().and(connection.pull(most)))?;
        Ok(self.take())
    }

    /// Queues `parts` as one frame, behind any that has not left yet.
    pub fn post(&mut self, parts: &[&[u8]]) -> Result<()> {
        let bytes = parts.iter().map(|part| part.len()).sum();
        let too_long = |_| Error::TooLong { bytes, most: u32::MAX as usize };
        let length = u32::try_from(bytes).map_err(too_long)?;
        self.outbox.drain(..std::mem::take(&mut self.sent));
        self.outbox.reserve_exact(size_of_val(&length) + bytes);
        self.outbox.extend(length.to_le_bytes());
        parts.iter().for_each(|part| self.outbox.extend_from_slice(part));
        Ok(())
    }

    /// Gives the socket what it will take of the frames that were posted. True if that was all.
    pub fn push(&mut self) -> Result<bool> {
        self.sent += self.stream.write(&self.outbox[self.sent..])?;
        Ok(!self.is_sending())
    }

    /// Whether [`push`](Self::push) has anything left to do.
    pub fn is_sending(&self) -> bool {
        self.sent < self.outbox.len() || self.stream.holds_output()
    }

    /// Reads what has come of the next frame, which may have up to `most` bytes. True if it is whole.
    pub fn pull(&mut self, most: usize) -> Result<bool> {
        let head = self.length.len();
        if self.received < head {
            self.received += self.stream.read(&mut self.length[self.received..])?;
            if self.received < head {
                return Ok(false);
            }
        }
        let bytes = self.incoming_bytes();
        if bytes > most {
            return Err(Error::TooLong { bytes, most });
        }
        if self.inbox.len() < bytes.div_ceil(4) {
            self.inbox = vec![0; bytes.div_ceil(4)];
        }
        let body = &mut cast_slice_mut(&mut self.inbox)[..bytes];
        self.received += self.stream.read(&mut body[self.received - head..])?;
        Ok(self.received == head + bytes)
    }

    /// The frame that [`pull`](Self::pull) has just found whole. It is aligned to four bytes.
    pub fn take(&mut self) -> &[u8] {
        let (bytes, received) = (self.incoming_bytes(), std::mem::take(&mut self.received));
        assert_eq!(received, self.length.len() + bytes, "the frame is whole");
        &cast_slice(&self.inbox)[..bytes]
    }

    /// Sleeps until there may be something to [`push`](Self::push) on one of `connections`, or to
    /// [`pull`](Self::pull) on one that is marked true, or for `timeout`. The last `pull` of each
    /// that is marked must have returned false.
    pub fn wait<'a>(connections: impl IntoIterator<Item = (&'a Self, bool)>, timeout: Duration) {
        let interest = |(connection, read): (&'a Self, bool)| {
            let write = connection.is_sending();
            (read || write).then_some((connection.stream.socket(), Interest { read, write }))
        };
        stream::wait(connections.into_iter().filter_map(interest), timeout);
    }

    /// Calls `attempt` until it returns true. `reads` says whether it waits for input.
    pub(crate) fn within(
        &mut self,
        timeout: Duration,
        reads: bool,
        mut attempt: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let began = Instant::now();
        while !attempt(self)? {
            let left = timeout.checked_sub(began.elapsed()).ok_or(Error::TimedOut(timeout))?;
            Self::wait([(&*self, reads)], left);
        }
        Ok(())
    }

    fn incoming_bytes(&self) -> usize {
        u32::from_le_bytes(self.length) as usize
    }
}
