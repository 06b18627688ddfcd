//! A mixture of experts. Rows are grouped by the experts that they pick, so that each expert's
//! weights are read once, and all the experts' products are one job.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use jumar_graph::{Activation, Expert, Experts, Matrix};

use super::matmul::{self, Finish, Target, Term};
use super::panels::{Layout, Packed};
use super::rows;
use super::staging::{self, Form};
use crate::memory::Disjoint;
use crate::simd::Simd;
use crate::thread_pool::ThreadPool;

/// An [`Experts`], with its matrices numbered.
#[derive(Clone, Debug)]
pub struct Mixture {
    pub chosen: usize,
    pub held: Vec<Expert<Factor>>,
    /// The words that each pick needs in each buffer.
    pub widths: Work<usize>,
    normalise: bool,
    activation: Activation,
    first: usize,
    /// Whether each gate takes its input in the form that its up projection does.
    alike: bool,
}

/// A matrix, by its number in the catalogue, and the form of what it multiplies.
#[derive(Clone, Copy, Debug)]
pub struct Factor {
    pub matrix: usize,
    form: Form,
}

/// Buffers with a row for each pick.
#[derive(Clone, Copy, Debug)]
pub struct Work<T> {
    /// [`Pick`]s by row, and then the same by expert.
    picks: T,
    /// The inputs of the up projections, and later of the down projections.
    staged: T,
    /// Those of the gates, unless they are alike.
    staged_apart: T,
    /// The results of the gated projections, and later of the down projections.
    products: T,
}

pub struct Operands<'a> {
    pub x: &'a [f32],
    /// With the width of a row.
    pub logits: (&'a [f32], usize),
    pub matrix: &'a (dyn Fn(usize) -> Packed<'a> + Sync),
}

/// A row's choice of one expert.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Pick {
    row: u32,
    /// Counted from the first that is held.
    expert: u32,
    share: f32,
    /// Where it stands when picks are grouped by expert.
    place: u32,
}

impl<T: Copy> Work<T> {
    pub fn all(self) -> [T; 4] {
        [self.picks, self.staged, self.staged_apart, self.products]
    }

    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Work<U> {
        let [picks, staged, staged_apart, products] = self.all().map(convert);
        Work { picks, staged, staged_apart, products }
    }
}

impl Mixture {
    pub fn new<S: Simd>(experts: &Experts, find: impl Fn(&Matrix) -> (usize, Layout)) -> Self {
        let (mut staged, mut products) = (0, 0);
        let mut factor = |matrix: &Matrix| {
            let (matrix, layout) = find(matrix);
            let form = Form::of::<S>(matrix, layout);
            staged = form.stride::<S>(layout.inputs).max(staged);
            products = layout.outputs.max(products);
            Factor { matrix, form }
        };
        let held: Vec<_> = experts.held.iter().map(|expert| expert.map(&mut factor)).collect();
        let alike = held.iter().all(|expert| expert.gate.form == expert.up.form);
        let (picks, staged_apart) = (2 * size_of::<Pick>() / 4, if alike { 0 } else { staged });
        let widths = Work { picks, staged, staged_apart, products };
        let &Experts { chosen, normalise, activation, first, .. } = experts;
        Self { chosen, held, widths, normalise, activation, first, alike }
    }

    pub fn run<S: Simd>(
        &self,
        s: S,
        pool: &mut ThreadPool,
        Operands { x, logits, matrix }: Operands,
        Work { picks, staged, staged_apart, products }: Work<&mut [f32]>,
        out: &mut [f32],
    ) {
        let Layout { inputs: hidden, outputs: inner, .. } = matrix(self.held[0].up.matrix).layout;
        let (picks, grouped) = picks.split_at_mut(picks.len() / 2);
        self.route(s, pool, logits, picks);
        let picks: &mut [Pick] = cast_slice_mut(picks);
        let (grouped, groups) = self.group(picks, cast_slice_mut(grouped));

        let stride = self.widths.staged;
        // Gives each pick its row of `source`, in the form that its expert's `factor` multiplies.
        let stage = |pool: &mut ThreadPool, factor: Which, source: Source, out: &mut [f32]| {
            rows::each(
                s,
                pool,
                (&mut out[..grouped.len() * stride], stride),
                #[inline(always)]
                |place, out, scratch| {
                    let pick = &grouped[place];
                    let Factor { matrix: number, form } = factor(&self.held[pick.expert as usize]);
                    let x = match source {
                        Source::Rows(x) => &x[pick.row as usize * hidden..][..hidden],
                        Source::Picks(x) => &x[place * inner..][..inner],
                    };
                    staging::stage(s, (form, matrix(number).input), x, out, scratch);
                },
            );
        };
        let term = |factor: Factor, staged, places: &Range<usize>| {
            let inputs: &[f32] = staged;
            Term { matrix: matrix(factor.matrix), inputs: &inputs[places.start * stride..], stride }
        };
        let used = || self.held.iter().zip(&groups).filter(|(_, places)| !places.is_empty());

        stage(pool, |expert| expert.up, Source::Rows(x), staged);
        if !self.alike {
            stage(pool, |expert| expert.gate, Source::Rows(x), staged_apart);
        }
        let for_gates: &[f32] = if self.alike { staged } else { staged_apart };
        let gated = used().map(|(expert, places)| {
            let gate = Finish::Gate(self.activation, term(expert.gate, for_gates, places));
            (places.len(), term(expert.up, staged, places), gate)
        });
        multiply(s, pool, gated, products);

        stage(pool, |expert| expert.down, Source::Picks(products), staged);
        let down = used().map(|(expert, places)| {
            let inputs = &staged[places.start * stride..];
            (
                places.len(),
                Term { matrix: matrix(expert.down.matrix), inputs, stride },
                Finish::Keep,
            )
        });
        multiply(s, pool, down, products);

        rows::each(
            s,
            pool,
            (out, hidden),
            #[inline(always)]
            |row, out, _| {
                out.fill(0.0);
                for pick in &picks[row * self.chosen..][..self.chosen] {
                    if (pick.expert as usize) < self.held.len() {
                        let result = &products[pick.place as usize * hidden..][..hidden];
                        rows::add_share(pick.share, result, out);
                    }
                }
            },
        );
    }

    /// Gives each row its picks, the likeliest first.
    fn route<S: Simd>(
        &self,
        s: S,
        pool: &mut ThreadPool,
        logits: (&[f32], usize),
        picks: &mut [f32],
    ) {
        let ((logits, count), width) = (logits, self.chosen * size_of::<Pick>() / 4);
        rows::each(s, pool, (picks, width), |row, picks, _| {
            let (logits, picks) = (&logits[row * count..][..count], cast_slice_mut(picks));
            let order = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
            let (mut last, mut best, mut total) = (None, None, 0.0);
            for pick in &mut *picks {
                let left = (0..count).filter(|n| last.is_none_or(|last| order(&last, n).is_lt()));
                let number = left.min_by(order).expect("no more are chosen than there are");
                let share = (logits[number] - *best.get_or_insert(logits[number])).exp();
                let expert = number.wrapping_sub(self.first) as u32;
                *pick = Pick { row: row as u32, expert, share, place: 0 };
                (last, total) = (Some(number), total + share);
            }
            if let (Some(best), false) = (best, self.normalise) {
                total = logits.iter().map(|logit| (logit - best).exp()).sum();
            }
            picks.iter_mut().for_each(|pick: &mut Pick| pick.share /= total);
        });
    }

    /// Sorts the picks of held experts into `room`. Returns them, and the places of each expert's.
    fn group<'a>(
        &self,
        picks: &mut [Pick],
        room: &'a mut [Pick],
    ) -> (&'a [Pick], Vec<Range<usize>>) {
        let mut counts = vec![0; self.held.len()];
        let held = |pick: &&mut Pick| (pick.expert as usize) < self.held.len();
        picks.iter_mut().filter(held).for_each(|pick| counts[pick.expert as usize] += 1);
        let mut total = 0;
        let begin = |count| {
            total += count;
            total - count..total - count
        };
        let mut groups: Vec<Range<usize>> = counts.into_iter().map(begin).collect();
        for pick in picks.iter_mut().filter(held) {
            let group = &mut groups[pick.expert as usize];
            pick.place = group.end as u32;
            room[group.end] = *pick;
            group.end += 1;
        }
        (&room[..total], groups)
    }
}

type Which = fn(&Expert<Factor>) -> Factor;

/// Where a pick's input is.
#[derive(Clone, Copy)]
enum Source<'a> {
    /// At its row.
    Rows(&'a [f32]),
    /// At its place.
    Picks(&'a [f32]),
}

/// Computes products, each of so many rows, into one buffer, one after another.
fn multiply<'a, S: Simd>(
    s: S,
    pool: &mut ThreadPool,
    products: impl Iterator<Item = (usize, Term<'a>, Finish<Term<'a>, &'a [f32]>)>,
    mut out: &'a mut [f32],
) {
    let target = |(rows, term, finish): (usize, Term<'a>, _)| {
        let own = out.split_off_mut(..rows * term.matrix.layout.outputs);
        Target {
            rows,
            term,
            finish,
            out: Disjoint::new(own.expect("there is a row for each pick")),
        }
    };
    matmul::matmul(s, pool, &products.map(target).collect::<Vec<_>>());
}
