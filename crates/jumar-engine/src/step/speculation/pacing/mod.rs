//! Which answers guess in a step, how and how much. It has no clock and no device.
//!
//! Gains and costs are both counted in tokens. A guess gains the chance that it and all before it are
//! right, and is made if that is more than the [price](Prices) of its row. What all guesses gain must
//! then pay for the drafter's passes, and for a step that cannot overlap the next.

#[cfg(test)]
mod tests;
mod trial;

use jumar_graph::TokenId;

use self::trial::Trial;
use super::costs::{Costs, Prices};
use super::odds::{Odds, Record, Trail};
use crate::settings::{Pace, Speculation};

/// A step with so many guesses per sequence shows what a row costs.
const WIDE: f32 = 0.25;
/// The drafter goes on reading the answers for so many steps after it last seemed to pay.
const PATIENCE: u32 = 32;
/// A draft model reads so many positions of an answer in little more time than one.
pub const SHORT_BACKLOG: usize = 16;

/// An answer's own history of guesses.
#[derive(Default)]
pub struct Trails {
    lookup: Trail,
    pub drafter: Trail,
}

/// An answer that has just got a token.
pub struct Answer<'a> {
    pub trails: &'a mut Trails,
    pub tokens: &'a [TokenId],
    /// The most guesses that it has a use for.
    pub room: usize,
    pub is_greedy: bool,
    /// How many of its positions the drafter would have to read first, if it can guess for it at all.
    pub backlog: Option<usize>,
}

/// What an answer is to guess.
#[derive(Debug)]
pub enum Order {
    /// These tokens, which may be none.
    LookedUp(Vec<TokenId>),
    /// Up to so many of the drafter's, for as long as these odds make them worth their price.
    Draft(usize, Odds),
}

pub struct Pacer {
    speculation: Speculation,
    has_drafter: bool,
    /// The most guesses in a step.
    slots: usize,
    pub costs: Costs,
    /// Sampled tokens are harder to guess than greedy ones, so each kind has a record.
    lookup: [Record; 2],
    drafter: [Record; 2],
    /// What recent steps stood to gain.
    promise: f32,
    is_guessing: bool,
    row_trial: Trial,
    drafter_trial: Trial,
    /// The steps since the drafter last seemed to pay.
    since_hopeful: u32,
}

/// What each source offers one answer.
struct Offer {
    /// Lookup's guesses that are worth a row, and what they gain beyond that.
    worth: usize,
    gain: f32,
    /// The most guesses that the drafter could make, and its odds.
    room: usize,
    odds: Odds,
}

impl Pacer {
    pub fn new(speculation: Speculation, has_drafter: bool, slots: usize) -> Self {
        Self {
            speculation,
            has_drafter,
            slots,
            costs: Costs::default(),
            lookup: [Record::new(), Record::new()],
            drafter: [Record::new(), Record::new()],
            promise: 0.0,
            is_guessing: speculation.pace == Pace::Fixed,
            row_trial: Trial::default(),
            drafter_trial: Trial::default(),
            since_hopeful: 0,
        }
    }

    /// Whether a step should wait for the tokens of the one before, so that it can check guesses.
    pub fn is_guessing(&self) -> bool {
        self.is_guessing
    }

    /// Whether the drafter should keep up with the answers for which it is not guessing just now.
    pub fn wants_drafter(&self) -> bool {
        self.since_hopeful < PATIENCE || self.drafter_trial.is_due()
    }

    /// Learns from an answer's new tokens. Returns how many of them the drafter had guessed.
    pub fn learn(&mut self, trails: &mut Trails, is_greedy: bool, chosen: &[TokenId]) -> usize {
        self.lookup[usize::from(is_greedy)].learn(&mut trails.lookup, chosen);
        self.drafter[usize::from(is_greedy)].learn(&mut trails.drafter, chosen)
    }

    /// Returns an order for each of `answers`, and the prices that the drafter is to go by. There
    /// are no orders if guessing does not pay, or if the next step `is_planned` already.
    pub fn plan(&mut self, answers: &mut [Answer], is_planned: bool) -> (Vec<Order>, Prices) {
        if self.speculation.pace == Pace::Fixed {
            return (answers.iter().map(|it| self.in_full(it)).collect(), Prices::default());
        }
        if answers.is_empty() {
            self.is_guessing = false;
            return Default::default();
        }
        let (count, mut prices) = (answers.len(), self.costs.prices(answers.len()));
        // The more that guessing gains, the more tokens the time of a row or a pass is worth.
        let speed = (1.0 + self.promise / count as f32 / 2.0).min(2.0);
        (prices.row, prices.pass) = (prices.row * speed, prices.pass * speed);
        let mut slots = self.slots;
        let offers: Vec<_> =
            answers.iter_mut().map(|it| self.offer(it, count, prices, &mut slots)).collect();

        // The drafter takes the answers in which it would beat lookup, if the whole batch shared its
        // passes. But whether it is worth keeping up shows in all the answers.
        let shared = Prices { pass: prices.pass / count as f32, ..prices };
        let suits = |at: usize| {
            answers[at].backlog.is_some() && drafting_gain(&[&offers[at]], shared) > offers[at].gain
        };
        let taken: Vec<_> = (0..count).filter(|&at| suits(at)).map(|at| &offers[at]).collect();
        let drafted = drafting_gain(&taken, prices) - taken.iter().map(|it| it.gain).sum::<f32>();
        let hope = drafting_gain(&Vec::from_iter(&offers), prices);
        let gain = offers.iter().map(|it| it.gain).sum::<f32>() + drafted.max(0.0);
        self.promise += (gain - self.promise) / 8.0;
        self.since_hopeful =
            if hope > prices.wait { 0 } else { PATIENCE.min(self.since_hopeful + 1) };

        let is_ready = |at: usize| {
            offers[at].room > 0 && answers[at].backlog.is_some_and(|it| it <= SHORT_BACKLOG)
        };
        let has_match = |at: usize| !answers[at].trails.lookup.guesses.is_empty();
        if self.costs.width() >= WIDE {
            self.row_trial.reset();
        }
        let tries_rows = self.row_trial.step((0..count).any(has_match));
        let tries_drafter = self.drafter_trial.step((0..count).any(is_ready));
        // A step that is planned already must return first, and by then the match may have ended.
        let at_hand = if is_planned { gain / 2.0 } else { gain };
        self.is_guessing = at_hand.max(self.promise) > prices.wait || tries_drafter || tries_rows;
        if is_planned || !self.is_guessing || self.costs.wants_plain_step() {
            return (Vec::new(), prices);
        }

        let (mut slots, mut drafts) = (self.slots, false);
        let order = |(at, offer): (usize, &Offer)| {
            let is_drafted = drafted > 0.0 && suits(at) || tries_drafter && is_ready(at);
            let tried = usize::from(tries_rows && has_match(at));
            let most = if is_drafted { offer.room } else { offer.worth.max(tried) }.min(slots);
            (slots, drafts) = (slots - most, drafts | is_drafted);
            let found = answers[at].trails.lookup.guesses.iter().map(|guess| guess.token);
            match is_drafted {
                true => Order::Draft(most, offer.odds),
                false => Order::LookedUp(found.take(most).collect()),
            }
        };
        let orders = offers.iter().enumerate().map(order).collect();
        if tries_rows && (0..count).any(has_match) {
            self.row_trial.reset();
        }
        if drafts {
            self.drafter_trial.reset();
        }
        (orders, prices)
    }

    /// The longest draft that an answer can have.
    fn in_full(&self, answer: &Answer) -> Order {
        let room = answer.room.min(self.speculation.tokens);
        if answer.backlog.is_some() {
            return Order::Draft(room, self.drafter[0].odds(&answer.trails.drafter));
        }
        let found = self.speculation.lookup.guesses(answer.tokens).map(|guess| guess.token);
        Order::LookedUp(found.take(if self.has_drafter { 0 } else { room }).collect())
    }

    /// Looks up the guesses of one of `count` answers, and counts on some of the `slots` for them.
    fn offer(&self, answer: &mut Answer, count: usize, prices: Prices, slots: &mut usize) -> Offer {
        let Answer { trails: Trails { lookup, drafter }, tokens, room, is_greedy, .. } = answer;
        let (room, kind) = (self.speculation.tokens.min(*room), usize::from(*is_greedy));
        lookup.guesses.clear();
        if room > 0 {
            lookup.guesses.extend(self.speculation.lookup.guesses(tokens).take(room));
        }
        let (odds, mut chance) = (self.lookup[kind].odds(lookup), 1.0);
        let gains = lookup.guesses.iter().take(*slots).map_while(|guess| {
            chance *= odds.by_class[guess.class];
            (chance > prices.row).then_some(chance - prices.row)
        });
        let (worth, gain) = gains.fold((0, 0.0), |(worth, sum), gain| (worth + 1, sum + gain));
        *slots -= worth;
        let room = if self.has_drafter { room.min(self.slots / count) } else { 0 };
        Offer { worth, gain, room, odds: self.drafter[kind].odds(drafter) }
    }
}

/// What the drafter would gain in these answers, with as many passes as pay.
fn drafting_gain(offers: &[&Offer], prices: Prices) -> f32 {
    let pass = |depth: usize| {
        let reached = offers.iter().filter(|offer| offer.room >= depth);
        let gains = reached.map(|it| (it.odds.overall.powi(depth as i32) - prices.row).max(0.0));
        gains.sum::<f32>() - prices.pass
    };
    (1..).map(pass).take_while(|&gain| gain > 0.0).sum()
}
