//! Finds special tokens in text where the library would, without tokenizing the rest.

use std::ops::Range;

use aho_corasick::{AhoCorasick, BuildError, MatchKind};
use tokenizers::{AddedToken, AddedVocabulary};

pub struct Specials {
    spellings: AhoCorasick,
    /// Indexed as the patterns of `spellings`.
    tokens: Vec<(u32, AddedToken)>,
    delimiters: Vec<char>,
}

impl Specials {
    pub fn new(added: &AddedVocabulary) -> Result<Self, BuildError> {
        // The library seeks unnormalized ordinary tokens in the same pass as the special ones, so
        // one of those can cover a special spelling.
        let tokens: Vec<_> = added
            .get_added_tokens_decoder()
            .iter()
            .filter(|(_, token)| token.special || !token.normalized)
            .map(|(&id, token)| (id, token.clone()))
            .collect();
        let spellings = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(tokens.iter().map(|(_, token)| &token.content))?;

        let mut delimiters: Vec<char> = tokens
            .iter()
            .filter(|(_, token)| token.special)
            .flat_map(|(_, token)| {
                token.content.chars().take(2).chain(token.content.chars().last())
            })
            .filter(|&c| !is_word(c) && !c.is_whitespace())
            .collect();
        delimiters.sort_unstable();
        delimiters.dedup();
        Ok(Self { spellings, tokens, delimiters })
    }

    /// The place and id of each special token in `text`, in order.
    pub fn find(&self, text: &str) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.spellings.find_iter(text).filter_map(move |found| {
            let (id, token) = &self.tokens[found.pattern().as_usize()];
            let in_word = text[..found.start()].ends_with(is_word)
                || text[found.end()..].starts_with(is_word);
            (token.special && !(token.single_word && in_word)).then(|| (found.range(), *id))
        })
    }

    /// The punctuation that opens and closes special spellings, such as `<`, `|` and `>`.
    pub fn delimiters(&self) -> &[char] {
        &self.delimiters
    }
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}
