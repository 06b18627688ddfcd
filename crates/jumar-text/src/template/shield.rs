//! Carries a client's text through a template without letting it become a special token.
//!
//! Before rendering, chosen characters are disguised as their code point between two marks, which
//! breaks any spelling that they were part of. The special tokens left in the output are then the
//! template's own, and the text between them is restored.

use std::fmt::Write;

use crate::Piece;
use crate::tokenizer::Specials;

// The marks are noncharacters, which Unicode sets aside for internal use. A client's own are
// disguised like anything else, so they too come back unchanged.
const OPEN: char = '\u{fdd0}';
const CLOSE: char = '\u{fdd1}';
/// Stands where a prompt is to be cut.
pub const CUT: char = '\u{fdd2}';

pub fn is_mark(c: char) -> bool {
    matches!(c, OPEN | CLOSE | CUT)
}

/// Which characters to disguise.
#[derive(Clone, Copy)]
pub enum Shield<'a> {
    /// The first of each special spelling. The template sees all other text as it was sent.
    Spellings(&'a Specials),
    /// Every delimiter as well, so that no joining or cutting of strings can make a spelling. This
    /// also hides tags that a template may look for, such as `</think>`.
    Delimiters(&'a Specials),
}

impl Shield<'_> {
    pub fn disguise(self, text: &str) -> String {
        let (specials, delimiters) = match self {
            Self::Spellings(specials) => (specials, &[][..]),
            Self::Delimiters(specials) => (specials, specials.delimiters()),
        };
        let mut starts = specials.find(text).map(|(place, _)| place.start).peekable();
        let mut out = String::with_capacity(text.len());
        for (at, c) in text.char_indices() {
            if starts.next_if_eq(&at).is_some() || is_mark(c) || delimiters.contains(&c) {
                // Writing to a `String` cannot fail.
                let _ = write!(out, "{OPEN}{}{CLOSE}", u32::from(c));
            } else {
                out.push(c);
            }
        }
        out
    }
}

/// Splits a template's output at its special tokens, and restores the text between them.
pub fn pieces(rendered: &str, specials: &Specials) -> Vec<Piece> {
    let text = |text: &str| (!text.is_empty()).then(|| Piece::Text(restore(text)));
    let mut pieces = Vec::new();
    let mut done = 0;
    for (place, id) in specials.find(rendered) {
        pieces.extend(text(&rendered[done..place.start]));
        pieces.push(Piece::Token(id));
        done = place.end;
    }
    pieces.extend(text(&rendered[done..]));
    pieces
}

pub fn restore(text: &str) -> String {
    let mut stretches = text.split(OPEN);
    let mut out = stretches.next().unwrap_or_default().to_owned();
    for stretch in stretches {
        // A template that slices strings can damage a disguise. What is left of it is still text.
        let (code, rest) = stretch.split_once(CLOSE).unwrap_or(("", stretch));
        out.extend(code.parse().ok().and_then(char::from_u32));
        out.push_str(rest);
    }
    out
}
