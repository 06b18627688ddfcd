//! Ids to whole characters.

use std::sync::Arc;

use crate::Tokenizer;

/// The most bytes that an unfinished character can have.
const LONGEST_UNFINISHED: usize = 3;

pub struct Decoder {
    tokenizer: Arc<Tokenizer>,
    skip_special: bool,
    /// Special tokens that are shown all the same, because a later stage looks for them.
    markers: Vec<u32>,
    /// Neither the prompt nor the reply has shown any text yet.
    at_start: bool,
    /// The first bytes of a character.
    pending: Vec<u8>,
}

impl Decoder {
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[u32], skip_special: bool) -> Self {
        let backwards = |&id| tokenizer.shown_bytes(id, skip_special).into_iter().rev();
        let mut tail: Vec<u8> =
            prompt.iter().rev().flat_map(backwards).take(LONGEST_UNFINISHED).collect();
        tail.reverse();
        let pending = tail[finished_len(&tail)..].to_vec();
        Self { tokenizer, skip_special, markers: Vec::new(), at_start: tail.is_empty(), pending }
    }

    pub fn always_show<'a>(&mut self, markup: impl IntoIterator<Item = &'a str>) {
        let tokens = markup.into_iter().flat_map(|text| self.tokenizer.special_tokens_in(text));
        self.markers.extend(tokens.map(|(_, id)| id));
    }

    pub fn is_mid_character(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn push(&mut self, id: u32) -> String {
        let skip_special = self.skip_special && !self.markers.contains(&id);
        let bytes = self.tokenizer.shown_bytes(id, skip_special);
        self.pending.extend(if self.at_start { self.tokenizer.opening(&bytes) } else { &bytes });
        self.at_start &= bytes.is_empty();
        self.take(finished_len(&self.pending))
    }

    pub fn finish(&mut self) -> String {
        self.take(self.pending.len())
    }

    fn take(&mut self, len: usize) -> String {
        String::from_utf8_lossy(self.pending.drain(..len).as_slice()).into_owned()
    }
}

/// The length of `bytes` without an ending that more bytes could make a character. Bytes that are
/// invalid whatever follows count as finished, so that they never stall a stream.
fn finished_len(bytes: &[u8]) -> usize {
    let ending = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    match str::from_utf8(ending) {
        Err(error) if error.error_len().is_none() => bytes.len() - ending.len(),
        _ => bytes.len(),
    }
}
