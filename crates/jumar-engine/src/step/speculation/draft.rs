//! A draft that grows by a guess with each pass of the drafter, for as long as the next one pays.

use jumar_graph::TokenId;

use super::costs::Prices;
use super::odds::{CLASSES, Guess, Odds};

#[derive(Debug, Default)]
pub struct Draft {
    /// Every guess that was made. The last may have proved too unlikely to check.
    pub guesses: Vec<Guess>,
    /// How many more are wanted.
    pub wanted: usize,
    is_wanted: bool,
    /// How many of the guesses are worth checking.
    worth: usize,
    odds: Odds,
    /// The chance that all the guesses are right.
    chance: f32,
}

impl Draft {
    pub fn new(wanted: usize, odds: Odds) -> Self {
        Self { wanted, is_wanted: wanted > 0, odds, chance: 1.0, ..Self::default() }
    }

    /// Whether any guess was asked for.
    pub fn was_wanted(&self) -> bool {
        self.is_wanted
    }

    /// The guesses that a step should check.
    pub fn tokens(&self) -> Vec<TokenId> {
        self.guesses[..self.worth].iter().map(|guess| guess.token).collect()
    }

    /// Adds a guess to which the drafter gave this `probability`.
    pub fn push(&mut self, token: TokenId, probability: f32, prices: Prices) {
        let class = ((probability * CLASSES as f32) as usize).min(CLASSES - 1);
        self.guesses.push(Guess { token, class });
        self.chance *= self.odds.by_class[class];
        self.worth += usize::from(self.chance >= prices.row);
        self.wanted = if self.next_gain(prices) >= 0.0 { self.wanted - 1 } else { 0 };
    }

    /// Whether one more guess in each of `drafts` that wants one would pay for the pass.
    pub fn pays_to_go_on<'a>(drafts: impl Iterator<Item = &'a Self>, prices: Prices) -> bool {
        let open = drafts.filter(|draft| draft.wanted > 0);
        open.map(|draft| draft.next_gain(prices)).sum::<f32>() >= prices.pass
    }

    fn next_gain(&self, prices: Prices) -> f32 {
        self.chance * self.odds.overall - prices.row
    }
}
