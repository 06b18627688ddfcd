//! Drafts an answer's next tokens, by finding where its last few have stood before.
//!
//! A draft is only ever a way to compute several positions in one step. Each token is still chosen
//! from its own logits, so drafting never changes an answer.

use jumar_graph::TokenId;

use crate::settings::Speculation;

/// After drafts that were all wrong, at most this many steps go without.
const LONGEST_REST: u32 = 32;

/// How well drafting has gone for one answer.
#[derive(Default)]
pub struct NgramDrafter {
    /// Steps still to go without drafting, and how many the next miss will cost.
    resting: u32,
    penalty: u32,
}

impl NgramDrafter {
    /// Up to `room` tokens that may follow `tokens`.
    pub fn draft<'a>(
        &mut self,
        rules: Speculation,
        tokens: &'a [TokenId],
        room: usize,
    ) -> &'a [TokenId] {
        if self.resting > 0 {
            self.resting -= 1;
            return &[];
        }
        let matched = |end: usize| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
            pairs.take(rules.longest_match).take_while(|(a, b)| a == b).count()
        };
        // The longest match, and of those the first, which has the most after it.
        match (1..tokens.len()).rev().map(|end| (matched(end), end)).max_by_key(|found| found.0) {
            Some((length, end)) if length >= rules.shortest_match => {
                &tokens[end..tokens.len().min(end + rules.tokens.min(room))]
            }
            _ => &[],
        }
    }

    /// Learns whether the first token of a draft was right.
    pub fn learn(&mut self, right: bool) {
        self.resting = if right { 0 } else { self.penalty };
        self.penalty = if right { 0 } else { (2 * self.penalty + 1).min(LONGEST_REST) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RULES: Speculation = Speculation { tokens: 3, shortest_match: 2, longest_match: 4 };

    #[test]
    fn the_longest_match_is_continued() {
        let draft = |tokens: &[u32], room| -> Vec<u32> {
            NgramDrafter::default()
                .draft(RULES, TokenId::slice(tokens), room)
                .iter()
                .map(|id| id.0)
                .collect()
        };
        assert_eq!(draft(&[2, 3, 9, 1, 2, 3, 4, 5, 6, 7, 1, 2, 3], 9), [4, 5, 6]);
        assert_eq!(draft(&[2, 3, 9, 8, 2, 3], 1), [9]);
        assert_eq!(draft(&[5, 3, 9, 8, 2, 3], 9), [0; 0]);
        assert_eq!(draft(&[3], 9), [0; 0]);
    }

    #[test]
    fn drafts_that_keep_failing_become_rare() {
        let (mut lookup, mut drafts) = (NgramDrafter::default(), 0);
        for _ in 0..330 {
            if !lookup.draft(RULES, TokenId::slice(&[1, 2, 3, 1, 2]), 9).is_empty() {
                drafts += 1;
                lookup.learn(false);
            }
        }
        assert!(drafts < 20, "{drafts}");
    }
}
