//! How likely a guess is to be right, learnt from earlier guesses of its kind.
//!
//! A guess is held against the token that comes, whether or not a step checked it. So lookup is
//! measured all the time, at no cost to the device.

use jumar_graph::TokenId;

use super::average::Mean;

/// How many degrees of evidence are told apart.
pub const CLASSES: usize = 8;
/// How fast an answer's luck follows its guesses, and how fast it fades while it makes none.
const LEARNING: f32 = 1.0 / 16.0;
const FADING: f32 = 1.0 / 64.0;

/// A token, and the evidence for it: the length of lookup's match, or the drafter's confidence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Guess {
    pub token: TokenId,
    pub class: usize,
}

/// The chance that a guess is right, if all before it in the draft are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Odds {
    pub by_class: [f32; CLASSES],
    /// For a guess that has yet to be made.
    pub overall: f32,
}

/// How one source of guesses has done, over all answers.
pub struct Record {
    by_class: [Mean; CLASSES],
    overall: Mean,
}

/// How one source of guesses is doing in one answer.
#[derive(Default)]
pub struct Trail {
    /// Its latest guesses, until the tokens come.
    pub guesses: Vec<Guess>,
    /// How much more often they have been right than their classes are, and than all guesses are.
    luck: [f32; 2],
}

impl Trail {
    /// Takes the `guesses` that were asked for. If none came, as beyond a draft model's context,
    /// that counts against asking again.
    pub fn expect(&mut self, guesses: Vec<Guess>) {
        if guesses.is_empty() {
            self.luck[1] = (self.luck[1] - 0.25).max(-1.0);
        }
        self.guesses = guesses;
    }
}

impl Record {
    /// Until anything has been measured, it takes better evidence to mean better odds.
    pub fn new() -> Self {
        let prior = |class: usize| Mean::new((class + 1) as f32 / (CLASSES + 1) as f32, 4.0);
        Self { by_class: std::array::from_fn(prior), overall: Mean::new(0.6, 8.0) }
    }

    pub fn odds(&self, trail: &Trail) -> Odds {
        let with = |usual: Mean, luck: f32| (usual.value + luck).clamp(0.0, 1.0);
        Odds {
            by_class: self.by_class.map(|usual| with(usual, trail.luck[0])),
            overall: with(self.overall, trail.luck[1]),
        }
    }

    /// Holds an answer's guesses against the tokens that were `chosen`. Returns how many were right.
    pub fn learn(&mut self, trail: &mut Trail, chosen: &[TokenId]) -> usize {
        if trail.guesses.is_empty() {
            trail.luck = trail.luck.map(|luck| luck - FADING * luck);
        }
        let mut right = 0;
        for (Guess { token, class }, &truth) in trail.guesses.drain(..).zip(chosen) {
            let hit = f32::from(u8::from(token == truth));
            let usual = [&mut self.by_class[class], &mut self.overall];
            for (usual, luck) in usual.into_iter().zip(&mut trail.luck) {
                *luck += LEARNING * (hit - usual.value - *luck);
                usual.add(hit);
            }
            if token != truth {
                break;
            }
            right += 1;
        }
        right
    }
}
