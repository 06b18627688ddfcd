//! Which experts to move, so that the busiest group of ranks has less to do.
//!
//! Every move stops the ranks while weights cross between them. So the layout is not made anew, but
//! improved a move at a time, and is whole after each.

use jumar_graph::ExpertLayout;

/// A layout whose busiest group is within this of the mean is left alone, so that noise moves nothing.
const TOLERATED: f64 = 1.05;
/// Once experts are moving, they go on until it is within this.
const AIM: f64 = 1.01;

/// A change to two slots, which are in different groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub from: usize,
    /// It gets the expert of `from`.
    pub to: usize,
    /// Whether `from` gets its expert in return. If not, that one has a copy elsewhere.
    pub swaps: bool,
}

impl Move {
    pub fn apply(self, layout: &mut ExpertLayout) {
        let [given, replaced] = [self.from, self.to].map(|slot| layout.slots()[slot]);
        layout.assign(self.to, given);
        if self.swaps {
            layout.assign(self.from, replaced);
        }
    }
}

/// The moves for a layer whose experts have had these `rows`.
pub fn plan(layout: &ExpertLayout, rows: &[f64]) -> Vec<Move> {
    let mut search = Search { layout: layout.clone(), rows };
    let (before, mut moves) = (search.imbalance(), Vec::new());
    while before > TOLERATED
        && search.imbalance() > AIM
        && moves.len() < 2 * layout.slots().len()
        && let Some(next) = search.copy().or_else(|| search.swap())
    {
        next.apply(&mut search.layout);
        moves.push(next);
    }
    if search.imbalance() * AIM < before { moves } else { Vec::new() }
}

struct Search<'a> {
    layout: ExpertLayout,
    rows: &'a [f64],
}

impl Search<'_> {
    /// The rows that each copy of an expert would get, with so many `fewer` copies.
    fn each(&self, expert: usize, fewer: usize) -> f64 {
        self.rows[expert] / (self.layout.copies(expert).len() - fewer) as f64
    }

    fn loads(&self) -> Vec<f64> {
        let load = |group| self.layout.held(group).iter().map(|&it| self.each(it, 0)).sum();
        (0..self.layout.groups()).map(load).collect()
    }

    /// The busiest group's rows over the mean. With no rows it is not a number.
    fn imbalance(&self) -> f64 {
        let loads = self.loads();
        loads.iter().copied().fold(0.0, f64::max) * loads.len() as f64 / loads.iter().sum::<f64>()
    }

    /// Whether the group that has `slot` lacks `expert`.
    fn lacks(&self, slot: usize, expert: usize) -> bool {
        !self.layout.held(self.layout.group_of(slot)).contains(&expert)
    }

    /// Gives the expert with most rows for each copy one more, in place of the copy least missed.
    fn copy(&self) -> Option<Move> {
        let (layout, mut hottest) = (&self.layout, Vec::from_iter(0..self.rows.len()));
        hottest.sort_by(|&a, &b| self.each(b, 0).total_cmp(&self.each(a, 0)));
        let spare =
            layout.slots().iter().enumerate().filter(|&(_, &it)| layout.copies(it).len() > 1);
        let spare: Vec<_> = spare.map(|(slot, &expert)| (slot, self.each(expert, 1))).collect();
        hottest.into_iter().find_map(|hot| {
            let gains = |&&(slot, loss): &&(usize, f64)| {
                loss * TOLERATED < self.each(hot, 0) && self.lacks(slot, hot)
            };
            let &(to, _) = spare.iter().filter(gains).min_by(|a, b| a.1.total_cmp(&b.1))?;
            Some(Move { from: layout.copies(hot)[0], to, swaps: false })
        })
    }

    /// The swap with the busiest group that leaves the busier of the two with the least.
    fn swap(&self) -> Option<Move> {
        let (loads, slots) = (self.loads(), self.layout.slots());
        let busiest = (0..loads.len()).max_by(|&a, &b| loads[a].total_cmp(&loads[b]))?;
        let pairs =
            self.layout.span(busiest).flat_map(|from| (0..slots.len()).map(move |to| (from, to)));
        let allowed = |&(from, to): &(usize, usize)| {
            self.lacks(to, slots[from]) && self.lacks(from, slots[to])
        };
        let outcome = |(from, to): (usize, usize)| {
            let moved = self.each(slots[from], 0) - self.each(slots[to], 0);
            let busier = (loads[busiest] - moved).max(loads[self.layout.group_of(to)] + moved);
            (busier, Move { from, to, swaps: true })
        };
        let (busier, best) =
            pairs.filter(allowed).map(outcome).min_by(|a, b| a.0.total_cmp(&b.0))?;
        (busier < 0.999 * loads[busiest]).then_some(best)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The imbalance before and after, when expert `i` has rows in proportion to `(i + 1)^-skew`.
    fn balance([experts, groups, redundant]: [usize; 3], skew: f64) -> [f64; 2] {
        let rows = &Vec::from_iter((1..=experts).map(|place| 1e6 * (place as f64).powf(-skew)));
        let mut layout = ExpertLayout::in_runs(experts, groups, redundant).unwrap();
        let before = Search { layout: layout.clone(), rows }.imbalance();
        for next in plan(&layout, rows) {
            assert_ne!(layout.group_of(next.from), layout.group_of(next.to));
            next.apply(&mut layout);
            let lists = Vec::from_iter((0..groups).map(|group| layout.held(group).to_vec()));
            // Each expert still has a slot, and none has two in a group.
            assert_eq!(ExpertLayout::new(&lists, experts).unwrap().slots(), layout.slots());
        }
        assert_eq!(plan(&layout, rows), [], "the same counts move nothing more");
        [before, Search { layout, rows }.imbalance()]
    }

    #[test]
    fn skewed_counts_are_evened_out() {
        for (sizes, skew) in [([64, 4, 0], 0.8), ([16, 4, 4], 1.5), ([256, 32, 32], 1.0)] {
            let [before, after] = balance(sizes, skew);
            assert!(before > 2.0 && after < 1.1, "{sizes:?}: from {before} to {after}");
        }
    }

    #[test]
    fn nothing_moves_for_no_rows_or_for_noise() {
        let layout = ExpertLayout::in_runs(4, 2, 0).unwrap();
        assert_eq!(plan(&layout, &[0.0; 4]), []);
        assert_eq!(plan(&layout, &[103.0, 102.0, 99.0, 98.0]), []);
    }
}
