//! Prompt lookup: where a sequence's last few tokens have stood before, what followed is the draft.

use jumar_graph::TokenId;

use super::odds::{CLASSES, Guess};
use crate::settings::Lookup;

/// The length of match with which each class after the first begins.
const LENGTHS: [usize; CLASSES - 1] = [2, 3, 4, 5, 7, 10, 16];

impl Lookup {
    /// What follows the longest earlier match of the end of `tokens`, and of those the latest. It
    /// has no end, since guesses that repeat the text up to here would be followed by it again.
    ///
    /// It needs no index: attention reads thousands of bytes for each token of which this reads four.
    pub(super) fn guesses(self, tokens: &[TokenId]) -> impl Iterator<Item = Guess> {
        let (mut length, mut after) = (self.shortest_match - 1, tokens.len());
        let (last, earlier) = tokens.split_last().expect("a prompt has a token");
        for (at, _) in earlier.iter().enumerate().rev().filter(|&(_, token)| token == last) {
            let pairs = tokens[..=at].iter().rev().zip(tokens.iter().rev());
            let matched = pairs.take(self.longest_match).take_while(|(a, b)| a == b).count();
            if matched > length {
                (length, after) = (matched, at + 1);
            }
            if length == self.longest_match {
                break;
            }
        }
        let class = |length: usize| LENGTHS.partition_point(|&least| least <= length);
        let following = tokens[after..].iter().cycle().zip(length..);
        following.map(move |(&token, length)| Guess { token, class: class(length) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_is_continued() {
        let lookup = Lookup { shortest_match: 2, longest_match: 4 };
        let draft = |tokens: &[u32]| -> Vec<u32> {
            lookup.guesses(TokenId::slice(tokens)).take(3).map(|it| it.token.0).collect()
        };
        assert_eq!(draft(&[1, 2, 3, 4, 5, 6, 2, 3, 9, 1, 2, 3]), [4, 5, 6]);
        assert_eq!(draft(&[2, 3, 7, 2, 3, 9, 8, 2, 3]), [9, 8, 2]);
        assert_eq!(draft(&[2, 3, 2, 3]), [2, 3, 2]);
        assert_eq!(draft(&[5, 3, 9, 8, 2, 3]), [0; 0]);
        assert_eq!(draft(&[3]), [0; 0]);
    }
}
