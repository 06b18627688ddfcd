//! A mixture of experts. Rows are grouped by the experts that they pick, so that each expert's
//! weights are read once, and all the experts' products are one job.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use jumar_graph::{Activation, Exchange, Expert, Experts, Matrix, Result};

use super::matmul::{self, Finish, Term};
use super::panels::{Layout, Packed};
use super::routing::{Pick, Router};
use super::rows;
use super::staging::{self, Factor};
use crate::simd::Simd;
use crate::thread_pool::ThreadPool;

/// An [`Experts`], with its matrices numbered.
#[derive(Clone, Debug)]
pub struct Mixture {
    pub router: Router,
    pub held: Vec<Expert<Factor>>,
    /// The words that each pick needs in each buffer.
    pub widths: Work<usize>,
    activation: Activation,
    /// Whether each gate takes its input in the form that its up projection does.
    alike: bool,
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

#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub x: &'a [f32],
    /// With the width of a row.
    pub logits: (&'a [f32], usize),
    /// That of a sigmoid routing.
    pub bias: &'a [f32],
    pub matrix: &'a (dyn Fn(usize) -> Packed<'a> + Sync),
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
    pub fn new<S: Simd>(
        experts: &Experts,
        router: Router,
        find: impl Fn(&Matrix) -> (usize, Layout),
    ) -> Self {
        let (mut staged, mut products) = (0, 0);
        let mut factor = |matrix: &Matrix| {
            let (matrix, layout) = find(matrix);
            let factor = Factor::new::<S>((matrix, layout));
            staged = factor.form.stride::<S>(layout.inputs).max(staged);
            products = layout.outputs.max(products);
            factor
        };
        let held: Vec<_> = experts.held.iter().map(|expert| expert.map(&mut factor)).collect();
        let alike = held.iter().all(|expert| expert.gate.form == expert.up.form);
        let (picks, staged_apart) = (2 * size_of::<Pick>() / 4, if alike { 0 } else { staged });
        let widths = Work { picks, staged, staged_apart, products };
        Self { router, held, widths, activation: experts.activation, alike }
    }

    pub fn run<S: Simd>(
        &self,
        s: S,
        pool: &mut ThreadPool,
        operands: Operands,
        Work { picks, staged, staged_apart, products }: Work<&mut [f32]>,
        out: &mut [f32],
    ) {
        let (picks, room) = self.route(s, pool, operands, picks);
        let (grouped, groups) = self.group(picks, room);
        self.multiply(s, pool, operands, (grouped, &groups), [staged, staged_apart, products]);
        self.add_up(s, pool, picks, products, (out, self.hidden(operands)));
    }

    /// Like [`run`](Self::run), but each pick is computed by a rank that holds its expert, and this
    /// one computes those that come to it.
    pub fn run_exchanged<S: Simd>(
        &self,
        (s, pool): (S, &mut ThreadPool),
        (exchange, layer): (&Exchange, usize),
        operands: Operands,
        Work { picks, staged, staged_apart, products }: Work<&mut [f32]>,
        out: &mut [f32],
    ) -> Result<()> {
        let (hidden, (picks, room)) = (self.hidden(operands), self.route(s, pool, operands, picks));
        let chosen = Vec::from_iter(picks.iter().map(|pick| pick.expert as usize));
        let mut dispatch = exchange.dispatch(layer, (operands.x, hidden), &chosen)?;
        let starts = std::iter::once(&0).chain(&dispatch.ends);
        let groups = Vec::from_iter(starts.zip(&dispatch.ends).map(|(&start, &end)| start..end));
        for (expert, places) in (0..).zip(&groups) {
            for place in places.clone() {
                let row = dispatch.order[place] as u32;
                room[place] = Pick { row, expert, share: 0.0, place: place as u32 };
            }
        }
        let (matrix, grouped) =
            (&|number| (operands.matrix)(number), &room[..dispatch.order.len()]);
        let arrived = Operands { x: dispatch.rows(), logits: (&[], 0), bias: &[], matrix };
        self.multiply(s, pool, arrived, (grouped, &groups), [staged, staged_apart, products]);
        let (results, places) = dispatch.combine(products)?;
        for (pick, place) in picks.iter_mut().zip(places) {
            pick.place = place.map_or(Pick::NOWHERE, |place| place as u32);
        }
        self.add_up(s, pool, picks, results, (out, hidden));
        Ok(())
    }

    fn hidden(&self, operands: Operands) -> usize {
        (operands.matrix)(self.held[0].up.matrix).layout.inputs
    }

    /// Gives the picks of every row, and the half of `buffer` that is for them when grouped.
    fn route<'a, S: Simd>(
        &self,
        s: S,
        pool: &mut ThreadPool,
        Operands { logits: (logits, count), bias, .. }: Operands,
        buffer: &'a mut [f32],
    ) -> (&'a mut [Pick], &'a mut [Pick]) {
        let (picks, room) = buffer.split_at_mut(buffer.len() / 2);
        let width = self.router.chosen * size_of::<Pick>() / 4;
        let picks = &mut picks[..logits.len() / count * width];
        rows::each(
            s,
            pool,
            (picks, width),
            #[inline(always)]
            |row, picks, scratch| {
                let logits = &logits[row * count..][..count];
                self.router.route(s, row, (logits, bias), cast_slice_mut(picks), scratch);
            },
        );
        (cast_slice_mut(picks), cast_slice_mut(room))
    }

    /// Leaves the result of each of the `grouped` picks in `products`. The `groups` are the places
    /// of each held expert's.
    fn multiply<S: Simd>(
        &self,
        s: S,
        pool: &mut ThreadPool,
        Operands { x, matrix, .. }: Operands,
        (grouped, groups): (&[Pick], &[Range<usize>]),
        [staged, staged_apart, products]: [&mut [f32]; 3],
    ) {
        let Layout { inputs: hidden, outputs: inner, .. } = matrix(self.held[0].up.matrix).layout;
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
                    let form = factor(&self.held[pick.expert as usize]).form;
                    let x = match source {
                        Source::Rows(x) => &x[pick.row as usize * hidden..][..hidden],
                        Source::Picks(x) => &x[place * inner..][..inner],
                    };
                    staging::stage(s, (form, matrix), x, out, scratch);
                },
            );
        };
        let term = |factor: Factor, staged, places: &Range<usize>| {
            let inputs: &[f32] = staged;
            Term { matrix: matrix(factor.matrix), inputs: &inputs[places.start * stride..], stride }
        };
        let used = || self.held.iter().zip(groups).filter(|(_, places)| !places.is_empty());

        stage(pool, |expert| expert.up, Source::Rows(x), staged);
        if !self.alike {
            stage(pool, |expert| expert.gate, Source::Rows(x), staged_apart);
        }
        let for_gates: &[f32] = if self.alike { staged } else { staged_apart };
        let gated = used().map(|(expert, places)| {
            let gate = Finish::Gate(self.activation, term(expert.gate, for_gates, places));
            (places.len(), term(expert.up, staged, places), gate)
        });
        matmul::one_after_another(s, pool, gated, products);

        stage(pool, |expert| expert.down, Source::Picks(products), staged);
        let down = used().map(|(expert, places)| {
            let inputs = &staged[places.start * stride..];
            (
                places.len(),
                Term { matrix: matrix(expert.down.matrix), inputs, stride },
                Finish::Keep,
            )
        });
        matmul::one_after_another(s, pool, down, products);
    }

    /// Each row adds up its `results` in the order in which it chose them.
    fn add_up<S: Simd>(
        &self,
        s: S,
        pool: &mut ThreadPool,
        picks: &[Pick],
        results: &[f32],
        (out, hidden): (&mut [f32], usize),
    ) {
        let chosen = self.router.chosen;
        rows::each(
            s,
            pool,
            (out, hidden),
            #[inline(always)]
            |row, out, _| {
                out.fill(0.0);
                for pick in &picks[row * chosen..][..chosen] {
                    if pick.place != Pick::NOWHERE {
                        let result = &results[pick.place as usize * hidden..][..hidden];
                        rows::add_share(pick.share, result, out);
                    }
                }
            },
        );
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
