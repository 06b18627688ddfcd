//! Prompt lookup: where a sequence's last few tokens have stood before, what followed is the draft.

use jumar_graph::TokenId;

use super::{Device, DraftRequest, Proposer};

/// See [`Method::Ngram`](crate::Method::Ngram).
pub struct NgramProposer {
    pub shortest_match: usize,
    pub longest_match: usize,
}

impl Proposer for NgramProposer {
    fn propose(&mut self, _: &mut Device, requests: &mut [DraftRequest]) {
        for request in requests.iter_mut().filter(|request| request.wanted > 0) {
            let tokens: Vec<_> = request.tokens().collect();
            let draft = self.continuation(&tokens).iter().take(request.wanted);
            draft.for_each(|&token| request.guess(token));
        }
    }
}

impl NgramProposer {
    /// All that follows the best earlier match of the end of `tokens`.
    fn continuation<'a>(&self, tokens: &'a [TokenId]) -> &'a [TokenId] {
        let matched = |end: usize| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
            pairs.take(self.longest_match).take_while(|(a, b)| a == b).count()
        };
        // The longest match, and of those the first, which has the most after it.
        match (1..tokens.len()).rev().map(|end| (matched(end), end)).max_by_key(|found| found.0) {
            Some((length, end)) if length >= self.shortest_match => &tokens[end..],
            _ => &[],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_is_continued() {
        let lookup = NgramProposer { shortest_match: 2, longest_match: 4 };
        let draft = |tokens: &[u32]| -> Vec<u32> {
            lookup.continuation(TokenId::slice(tokens)).iter().take(3).map(|id| id.0).collect()
        };
        assert_eq!(draft(&[2, 3, 9, 1, 2, 3, 4, 5, 6, 7, 1, 2, 3]), [4, 5, 6]);
        assert_eq!(draft(&[2, 3, 9, 8, 2, 3]), [9, 8, 2]);
        assert_eq!(draft(&[5, 3, 9, 8, 2, 3]), [0; 0]);
        assert_eq!(draft(&[3]), [0; 0]);
    }
}
