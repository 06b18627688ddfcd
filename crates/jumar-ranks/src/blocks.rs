//! A cache block as one string of bytes, though each rank holds a part of it.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use jumar_graph::{BlockId, CachePool, Error, Program, Result};
use serde::{Deserialize, Serialize};

use crate::peers::Peers;
use crate::wire::garbled;

/// In place of a length, it says that a part equals the one before it. Every rank holds the same
/// latents, and neighbours share a KV head if there are fewer heads than ranks.
const SAME: u32 = u32::MAX;

/// What each rank is to do with its part. The parts travel apart from the command, each between
/// rank 0 and its own rank.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Errand {
    Describe,
    Export(CachePool, BlockId),
    Import(CachePool, BlockId),
}

impl Errand {
    /// Does a rank's own work on `part`, which an import reads and the others fill.
    pub fn run(self, program: &mut dyn Program, part: &mut Vec<u8>) -> Result<()> {
        match self {
            Self::Describe => program.block_format().map(|format| *part = format.into()),
            Self::Export(pool, block) => program.export_block(pool, block, part),
            Self::Import(pool, block) => program.import_block(pool, block, part),
        }
    }

    /// Whether the parts go out from rank 0 before the work, and do not come back after it.
    pub fn is_outward(self) -> bool {
        matches!(self, Self::Import(..))
    }
}

/// Appends `parts` to `out`, so that [`split`] can find them again. It takes one at a time, and
/// stops at the first error. A lone part stays as it is, so one rank is the same as none.
pub fn join(parts: impl IntoIterator<Item = Result<Vec<u8>>>, out: &mut Vec<u8>) -> Result<()> {
    let (mut parts, mut last) = (parts.into_iter().peekable(), None::<Range<usize>>);
    while let Some(part) = parts.next().transpose()? {
        if last.is_none() && parts.peek().is_none() {
            out.extend(part);
        } else if last.clone().is_some_and(|last| out[last] == part) {
            out.extend(SAME.to_le_bytes());
        } else {
            out.extend((part.len() as u32).to_le_bytes());
            last = Some(out.len()..out.len() + part.len());
            out.extend(part);
        }
    }
    Ok(())
}

/// The `count` parts that [`join`] made `bytes` of.
pub fn split(mut bytes: &[u8], count: usize) -> Result<Vec<&[u8]>> {
    if count == 1 {
        return Ok(vec![bytes]);
    }
    let wrong = || Error::at("KV cache", format!("a block is not one of {count} parts"));
    let mut parts = Vec::new();
    while let Some((length, rest)) = bytes.split_first_chunk() {
        let next = match u32::from_le_bytes(*length) {
            SAME => parts.last().map(|&part| (part, rest)),
            length => rest.split_at_checked(length as usize),
        };
        let (part, rest) = next.ok_or_else(wrong)?;
        parts.push(part);
        bytes = rest;
    }
    if parts.len() == count && bytes.is_empty() { Ok(parts) } else { Err(wrong()) }
}

/// Sends a part as words, of which the first is its length.
pub fn send(peers: &Peers, to: usize, part: &[u8]) -> Result<()> {
    let mut words = vec![0; 1 + part.len().div_ceil(4)];
    words[0] = part.len() as u32;
    cast_slice_mut(&mut words[1..])[..part.len()].copy_from_slice(part);
    peers.tell(to..to + 1, &words)
}

pub fn receive(peers: &Peers, from: usize) -> Result<Vec<u8>> {
    let mut words = Vec::new();
    peers.hear(from, &mut words)?;
    let (&length, rest) = words.split_first().ok_or_else(garbled)?;
    Ok(cast_slice(rest).get(..length as usize).ok_or_else(garbled)?.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_come_back_whole_and_equal_neighbours_are_kept_once() {
        let parts: [&[u8]; 6] = [b"", b"latent", b"latent", b"latent", b"", b"head"];
        let mut bytes = Vec::new();
        join(parts.map(|part| Ok(part.to_vec())), &mut bytes).unwrap();
        assert_eq!(bytes.len(), 4 * parts.len() + "latenthead".len());
        assert_eq!(split(&bytes, 6).unwrap(), parts);
        assert!(split(&bytes, 5).is_err());
        assert!((0..bytes.len()).all(|len| split(&bytes[..len], 6).is_err()));
    }
}
