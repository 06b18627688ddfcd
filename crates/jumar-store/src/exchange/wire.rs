//! The frames of an exchange. Numbers have their least significant byte first.

use std::time::{Duration, Instant};

use jumar_link::{Connection, Error, Result};

use super::Room;
use crate::{Format, Key};

/// A connection keeps room for its largest frame, so anything longer is sent in pieces.
const PIECE: usize = 32 << 10;
/// A listener that has nothing to say yet says so this often.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// Stands in for a block's key in the checksum of a list of keys.
pub const LIST: Key = Key([0; 32]);

/// What a listener says to a caller that has named its room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Wait,
    Ready,
    NoOffer,
    OtherFormat,
}

/// A connection on which no message may take longer than the `timeout`.
pub struct Wire {
    pub connection: Connection,
    pub timeout: Duration,
}

/// What comes before the pieces of a long string of bytes.
pub struct Heading {
    pub length: u64,
    checksum: [u8; 32],
}

impl Wire {
    pub fn send_hello(&mut self, room: Room, format: Format) -> Result<()> {
        self.send(&[&room.name, &room.proof(format), &[room.may_open_late.into()]])
    }

    /// The room, and the caller's [proof](Room::proof) of its format.
    pub fn receive_hello(&mut self) -> Result<(Room, [u8; 32])> {
        let (&[name, proof], &[late]) = self.receive(self.timeout)?.as_chunks() else {
            return Err(garbled());
        };
        Ok((Room { name, may_open_late: late > 0 }, proof))
    }

    pub fn send_answer(&mut self, answer: Answer) -> Result<()> {
        self.send(&[&[answer as u8]])
    }

    pub fn receive_answer(&mut self) -> Result<Answer> {
        let frame = self.receive(self.timeout + HEARTBEAT)?;
        let all = [Answer::Wait, Answer::Ready, Answer::NoOffer, Answer::OtherFormat];
        all.into_iter().find(|&answer| frame == [answer as u8]).ok_or_else(garbled)
    }

    pub fn send_number(&mut self, number: usize) -> Result<()> {
        self.send(&[&(number as u32).to_le_bytes()])
    }

    pub fn receive_number(&mut self, timeout: Duration) -> Result<usize> {
        let bytes = self.receive(timeout)?.try_into().map_err(|_| garbled())?;
        Ok(u32::from_le_bytes(bytes) as usize)
    }

    /// Sends the bytes of `key` with their heading, or says that there are none.
    pub fn send_bytes(&mut self, key: Key, bytes: Option<&[u8]>) -> Result<()> {
        let Some(bytes) = bytes else { return self.send(&[]) };
        self.send(&[&(bytes.len() as u64).to_le_bytes(), &key.checksum(bytes)])?;
        let left = self.countdown();
        bytes.chunks(PIECE).try_for_each(|piece| self.connection.send(&[piece], left()))
    }

    /// The heading of up to `most` bytes, or `None` if the peer has none.
    pub fn receive_heading(&mut self, most: u64) -> Result<Option<Heading>> {
        let frame = self.receive(self.timeout)?;
        let heading = frame.split_first_chunk().and_then(|(length, checksum)| {
            Some(Heading {
                length: u64::from_le_bytes(*length),
                checksum: checksum.try_into().ok()?,
            })
        });
        match heading {
            None if frame.is_empty() => Ok(None),
            Some(heading) if heading.length <= most => Ok(Some(heading)),
            _ => Err(garbled()),
        }
    }

    /// What follows a `heading`.
    pub fn receive_bytes(&mut self, key: Key, heading: Heading) -> Result<Vec<u8>> {
        let (length, left) = (heading.length as usize, self.countdown());
        let mut bytes = Vec::with_capacity(length);
        for start in (0..length).step_by(PIECE) {
            let most = PIECE.min(length - start);
            bytes.extend_from_slice(self.connection.receive(most, left())?);
        }
        if key.checksum(&bytes) == heading.checksum { Ok(bytes) } else { Err(garbled()) }
    }

    /// Tells what is left of the timeout, so that a peer cannot trickle the pieces of one message.
    fn countdown(&self) -> impl Fn() -> Duration + use<> {
        let deadline = Instant::now() + self.timeout;
        move || deadline.saturating_duration_since(Instant::now())
    }

    fn send(&mut self, parts: &[&[u8]]) -> Result<()> {
        self.connection.send(parts, self.timeout)
    }

    fn receive(&mut self, timeout: Duration) -> Result<&[u8]> {
        self.connection.receive(PIECE, timeout)
    }
}

pub fn garbled() -> Error {
    Error::Refused("what it sent is damaged, or is not of this version of jumar".into())
}
