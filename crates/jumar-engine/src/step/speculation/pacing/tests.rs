//! The pacer on simulated machines, whose costs it must find out through noise.

use super::*;
use crate::step::speculation::costs::Timing;
use crate::step::speculation::draft::Draft;

/// Shares of a step without guesses, as in [`Costs`].
#[derive(Clone, Copy, Debug)]
struct Machine {
    sequences: usize,
    row: f32,
    pass: f32,
    wait: f32,
}

const LARGE_MODEL: Machine = Machine { sequences: 1, row: 0.03, pass: 0.07, wait: 0.005 };
const SMALL_MODEL: Machine = Machine { sequences: 1, row: 0.3, pass: 0.25, wait: 0.1 };
const BUSY_CPU: Machine = Machine { sequences: 192, row: 0.95, pass: 0.1, wait: 0.02 };
const BUSY_CARD: Machine = Machine { sequences: 192, row: 0.15, pass: 0.1, wait: 0.2 };
const MACHINES: [Machine; 4] = [LARGE_MODEL, SMALL_MODEL, BUSY_CPU, BUSY_CARD];

/// A number from 0 up to 1.
fn random(of: (usize, usize)) -> f32 {
    let mix = |z: u64| (z ^ z >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(mix(of.0 as u64 + 1) ^ of.1 as u64)) >> 40) as f32 / (1 << 24) as f32
}

/// The token of an answer at a position.
type Text = fn(usize, usize) -> u32;
/// Every other token has stood just before, and was followed by something else.
const MISLEADING: Text = |_, at| if at % 2 == 0 { 0 } else { at as u32 };
const QUOTING: Text = |_, at| at as u32 % 12;

/// The chance that the drafter is right at a position, if there is one. It is always half sure.
type Drafter = Option<fn(usize) -> f32>;

struct Run {
    /// As a ratio to the speed without speculation.
    speed: f32,
    /// The share of steps that could not overlap the next.
    waited: f32,
}

/// Decodes `length` tokens of each answer.
fn run(machine: Machine, text: Text, drafter: Drafter, length: usize) -> Run {
    run_with(Speculation::AUTO, machine, text, drafter, length)
}

fn run_with(
    speculation: Speculation,
    machine: Machine,
    text: Text,
    drafter: Drafter,
    length: usize,
) -> Run {
    let Machine { sequences, row, pass, wait } = machine;
    let mut pacer = Pacer::new(speculation, drafter.is_some(), usize::MAX);
    let mut all: Vec<_> = (0..sequences).map(|_| (Trails::default(), vec![TokenId(0)])).collect();
    let (mut time, mut steps, mut waits, mut is_planned) = (0.0, 0, 0, true);
    while all[0].1.len() < length {
        let noise = |what| 0.9 + 0.2 * random((steps, what));
        let answers = all.iter_mut().map(|(trails, tokens)| {
            let (tokens, backlog) =
                (&tokens[tokens.len().saturating_sub(20)..], drafter.and(Some(0)));
            Answer { trails, tokens, room: 64, is_greedy: true, backlog }
        });
        let (orders, prices) = pacer.plan(&mut answers.collect::<Vec<_>>(), is_planned);
        let mut sent = vec![Vec::new(); sequences];
        let mut drafts: Vec<_> = (0..sequences).map(|_| Draft::default()).collect();
        for (number, order) in orders.into_iter().enumerate() {
            match order {
                Order::LookedUp(tokens) => sent[number] = tokens,
                Order::Draft(wanted, odds) => drafts[number] = Draft::new(wanted, odds),
            }
        }
        let mut goes_on = drafts.iter().any(Draft::was_wanted);
        while goes_on {
            for (number, draft) in drafts.iter_mut().enumerate().filter(|it| it.1.wanted > 0) {
                let at = all[number].1.len() + draft.guesses.len();
                let is_right = drafter.is_some_and(|odds| random((at, number + 9)) < odds(at));
                draft.push(
                    TokenId(if is_right { text(number, at) } else { u32::MAX }),
                    0.5,
                    prices,
                );
                sent[number] = draft.tokens();
            }
            time += pass;
            pacer.costs.record_pass(pass * noise(0), sequences);
            goes_on = drafts.iter().any(|it| it.wanted > 0)
                && Draft::pays_to_go_on(drafts.iter(), prices);
        }

        let guesses = sent.iter().map(Vec::len).sum();
        let step = 1.0 + row * guesses as f32 / sequences as f32;
        // Now and then, another program takes the cores.
        let seconds = step * noise(1) * if random((steps, 2)) < 0.02 { 3.0 } else { 1.0 };
        pacer.costs.record_step(Some(Timing { sequences, guesses, seconds }));
        (time, steps) = (time + step, steps + 1);
        if !is_planned {
            pacer.costs.record_wait(wait);
            (time, waits) = (time + wait, waits + 1);
        }
        is_planned = !pacer.is_guessing();
        for (number, ((trails, tokens), draft)) in all.iter_mut().zip(drafts).enumerate() {
            let truth = (tokens.len()..).map(|at| TokenId(text(number, at)));
            let right = truth.clone().zip(&sent[number]).take_while(|(a, b)| a == *b).count();
            let chosen: Vec<_> = truth.take(right + 1).collect();
            trails.drafter.guesses = draft.guesses;
            pacer.learn(trails, true, &chosen);
            tokens.extend(chosen);
        }
    }
    let tokens: usize = all.iter().map(|(_, tokens)| tokens.len() - 1).sum();
    Run { speed: tokens as f32 / sequences as f32 / time, waited: waits as f32 / steps as f32 }
}

#[test]
fn guesses_that_are_never_right_cost_under_three_percent_and_let_steps_overlap() {
    for machine in MACHINES {
        for drafter in [None, Some((|_| 0.0) as fn(usize) -> f32)] {
            let Run { speed, waited } = run(machine, MISLEADING, drafter, 600);
            assert!(speed > 0.97 && waited < 0.15, "{speed}, {waited} on {machine:?}");
        }
    }
}

#[test]
fn right_guesses_that_cost_more_than_they_save_are_not_made() {
    for machine in [Machine { row: 1.3, ..LARGE_MODEL }, Machine { row: 1.1, ..BUSY_CPU }] {
        let Run { speed, .. } = run(machine, QUOTING, None, 1000);
        assert!(speed > 0.97, "{speed} on {machine:?}");
    }
    let slow = Machine { pass: 0.8, ..LARGE_MODEL };
    assert!(run(slow, MISLEADING, Some(|_| 0.6), 1000).speed > 0.97);
}

#[test]
fn a_quotation_is_guessed_whole_and_spares_the_drafter() {
    let best = 8.0 / (1.0 + 7.0 * LARGE_MODEL.row);
    for drafter in [None, Some((|_| 0.9) as fn(usize) -> f32)] {
        let Run { speed, .. } = run(LARGE_MODEL, QUOTING, drafter, 2000);
        assert!(speed > 0.9 * best, "{speed} of {best}");
    }
}

#[test]
fn a_drafter_does_about_as_well_as_with_the_best_fixed_length() {
    for machine in [LARGE_MODEL, Machine { row: 0.12, pass: 0.15, ..LARGE_MODEL }] {
        let run =
            |speculation| run_with(speculation, machine, MISLEADING, Some(|_| 0.75), 4000).speed;
        let best =
            (1..=7).map(|tokens| run(Speculation::drafting(tokens).fixed())).fold(1.0, f32::max);
        let speed = run(Speculation::AUTO);
        assert!(speed > 0.95 * best, "{speed} of {best} on {machine:?}");
    }
}

#[test]
fn trials_find_out_that_rows_are_cheap_or_that_a_drafter_has_become_good() {
    let card = Machine { sequences: 64, ..BUSY_CARD };
    assert!(run(card, MISLEADING, Some(|_| 0.8), 1200).speed > 1.2);
    let improving = |at| if at < 500 { 0.0 } else { 0.8 };
    assert!(run(LARGE_MODEL, MISLEADING, Some(improving), 4000).speed > 1.4);
}

#[test]
fn a_drafter_that_has_no_room_to_guess_stops_reading() {
    for (slots, room) in [(1, 64), (usize::MAX, 0)] {
        let mut pacer = Pacer::new(Speculation::AUTO, true, slots);
        let (mut trails, tokens) = (<[Trails; 2]>::default(), &[TokenId(0)]);
        for step in 0..600 {
            let answer =
                |trails| Answer { trails, tokens, room, is_greedy: true, backlog: Some(0) };
            pacer.plan(&mut trails.each_mut().map(answer), true);
            assert!(!pacer.is_guessing() && (step < PATIENCE || !pacer.wants_drafter()), "{step}");
        }
    }
}
