//! Which experts a row takes, and with what shares.

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use jumar_graph::{Activation, Experts, Parameter, Routing, SigmoidRouting};

use crate::simd::{Simd, math};

/// The routing of an [`Experts`].
#[derive(Clone, Copy, Debug)]
pub struct Router {
    pub chosen: usize,
    pub sigmoid: Option<Sigmoid>,
    normalise: bool,
    /// The number of the first expert that is held.
    first: usize,
}

/// A [`SigmoidRouting`], with its bias numbered.
#[derive(Clone, Copy, Debug)]
pub struct Sigmoid {
    pub bias: usize,
    groups: usize,
    kept_groups: usize,
    scale: f32,
}

/// A row's choice of one expert.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Pick {
    pub row: u32,
    /// Counted from the first that is held.
    pub expert: u32,
    pub share: f32,
    /// Where it stands when picks are grouped by expert, or [`NOWHERE`](Self::NOWHERE).
    pub place: u32,
}

impl Pick {
    /// The place of a pick whose result this rank does not have.
    pub const NOWHERE: u32 = u32::MAX;
}

/// Floats of scratch space for a row of so many logits.
pub fn scratch(experts: usize) -> usize {
    3 * experts
}

/// A number that is ordered as `x` is by [`f32::total_cmp`]. Only a NaN can give 0.
#[inline(always)]
pub fn ordered(x: f32) -> u32 {
    let bits = x.to_bits();
    bits ^ ((bits.cast_signed() >> 31).cast_unsigned() | 1 << 31)
}

impl Router {
    pub fn new(experts: &Experts, number: impl Fn(&Parameter) -> usize) -> Self {
        let sigmoid = match experts.routing {
            Routing::Softmax => None,
            Routing::Sigmoid(SigmoidRouting { ref bias, groups, kept_groups, scale }) => {
                Some(Sigmoid { bias: number(bias), groups, kept_groups, scale })
            }
        };
        Self { chosen: experts.chosen, sigmoid, normalise: experts.normalise, first: experts.first }
    }

    /// Gives row `row` its picks, highest in rank first.
    #[inline(always)]
    pub fn route<S: Simd>(
        self,
        s: S,
        row: usize,
        (logits, bias): (&[f32], &[f32]),
        picks: &mut [Pick],
        scratch: &mut [f32],
    ) {
        let (odds, rest) = scratch.split_at_mut(logits.len());
        let (ranks, spare) = rest.split_at_mut(logits.len());
        match self.sigmoid {
            None => ranks.copy_from_slice(logits),
            Some(_) => {
                math::activate_row(s, Activation::Sigmoid, logits, odds);
                math::add_rows(s, odds, bias, ranks);
            }
        }
        let ranks = match self.sigmoid.filter(|it| it.kept_groups < it.groups) {
            Some(sigmoid) => sigmoid.within_best_groups(ranks, spare),
            None => order(ranks),
        };

        let (mut best, mut total) = (None, 0.0);
        for pick in &mut *picks {
            let number = take_best(ranks);
            let share = match self.sigmoid {
                None => (logits[number] - *best.get_or_insert(logits[number])).exp(),
                Some(_) => odds[number],
            };
            let expert = number.wrapping_sub(self.first) as u32;
            *pick = Pick { row: row as u32, expert, share, place: Pick::NOWHERE };
            total += share;
        }
        let total = match (best, self.normalise) {
            (Some(_), true) => total,
            (Some(best), false) => logits.iter().map(|logit| (logit - best).exp()).sum(),
            (None, true) => total + SigmoidRouting::EPSILON,
            (None, false) => 1.0,
        };
        let scale = self.sigmoid.map_or(1.0, |sigmoid| sigmoid.scale);
        picks.iter_mut().for_each(|pick| pick.share = pick.share / total * scale);
    }
}

impl Sigmoid {
    /// Orders `ranks`, with 0 for the experts of the groups that lose.
    #[inline(always)]
    fn within_best_groups<'a>(self, ranks: &'a mut [f32], spare: &mut [f32]) -> &'a mut [u32] {
        let (size, sums) = (ranks.len() / self.groups, &mut spare[..self.groups]);
        for (sum, group) in sums.iter_mut().zip(ranks.chunks_exact(size)) {
            let (mut first, mut second) = (f32::NEG_INFINITY, f32::NEG_INFINITY);
            for &rank in group {
                (first, second) = (first.max(rank), second.max(first.min(rank)));
            }
            *sum = first + second;
        }
        let (sums, ranks) = (order(sums), order(ranks));
        (0..self.kept_groups).for_each(|_| _ = take_best(sums));
        for (group, _) in ranks.chunks_exact_mut(size).zip(sums).filter(|(_, sum)| **sum != 0) {
            group.fill(0);
        }
        ranks
    }
}

/// Turns floats into integers in the same order, whose greatest a vector loop can find.
#[inline(always)]
fn order(floats: &mut [f32]) -> &mut [u32] {
    let integers = cast_slice_mut::<f32, u32>(floats);
    for bits in &mut *integers {
        *bits = ordered(f32::from_bits(*bits));
    }
    integers
}

/// The first place of the highest rank, which becomes 0.
#[inline(always)]
fn take_best(ranks: &mut [u32]) -> usize {
    let best = ranks.iter().fold(0, |best, &rank| best.max(rank));
    let place = ranks.iter().position(|&rank| rank == best).expect("there are experts");
    ranks[place] = 0;
    place
}
