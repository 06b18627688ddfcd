//! The frames of an exchange. Numbers have their least significant byte first.

use std::time::Duration;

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

/// A connection on which no frame may take longer than the `timeout`.
pub struct Wire {
    pub connection: Connection,
    pub timeout: Duration,
}

/// What comes before the pieces of a long string of bytes.
pub struct Heading {
    length: u64,
    checksum: [u8; 32],
}

impl Wire {
    pub fn send_hello(&mut self, room: Room, format: Format) -> Result<()> {
        self.send(&[&room.name, &format.0, &[room.may_open_late.into()]])
    }

    pub fn receive_hello(&mut self) -> Result<(Room, Format)> {
        let (&[name, format], &[late]) = self.receive(self.timeout)?.as_chunks() else {
            return Err(garbled());
        };
        Ok((Room { name, may_open_late: late > 0 }, Format(format)))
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
        bytes.chunks(PIECE).try_for_each(|piece| self.send(&[piece]))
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
        let length = heading.length as usize;
        let mut bytes = Vec::with_capacity(length);
        for start in (0..length).step_by(PIECE) {
            let most = PIECE.min(length - start);
            bytes.extend_from_slice(self.connection.receive(most, self.timeout)?);
        }
        if key.checksum(&bytes) == heading.checksum { Ok(bytes) } else { Err(garbled()) }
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
