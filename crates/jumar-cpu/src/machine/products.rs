//! Runs the products of one input: stages it, applies any adapters, and multiplies.

use jumar_graph::AdapterRows;

use super::execute::Execution;
use crate::kernels::input::{Input, own_rows};
use crate::kernels::lora::{self, Update};
use crate::kernels::matmul::{self, Staged};
use crate::lower::{Adapted, Products, Target, Term};
use crate::memory::Disjoint;
use crate::simd::Simd;
use crate::thread_pool::ThreadPool;

impl<'a, S: Simd> Execution<'a, S> {
    pub fn multiply(
        &self,
        pool: &mut ThreadPool,
        Products { x, norm, staged, targets }: &Products,
    ) {
        let weights = self.weights;
        let input = Input {
            x: self.read(*x).all,
            width: x.width,
            norm: norm.map(|norm| &weights.norms[norm]),
            forms: staged.iter().map(|&(form, slot)| (form, slot.width)).collect(),
            matrix: &|number| weights.matrix(number),
        };
        let (own, mut shared) = ((input.rows() <= own_rows(x.width)).then_some(&input), Vec::new());
        if own.is_none() {
            shared.extend(staged.iter().map(|&(_, slot)| self.write(slot)));
            input.stage_shared(self.s, pool, &mut shared);
        }
        let term = |Term { matrix, form, .. }| matmul::Term {
            matrix: weights.matrix(matrix),
            inputs: shared
                .get(form)
                .map_or(Staged::Own(input.start(form)), |it| Staged::Shared(it)),
            stride: staged[form].1.width,
        };
        let target = |target: &Target| matmul::Target {
            rows: input.rows(),
            term: term(target.term),
            finish: target.finish.map(term, |rows| self.read(rows).all),
            out: Disjoint::new(self.write(target.out)),
            updates: Default::default(),
        };
        let mut all: Vec<_> = targets.iter().map(target).collect();
        if !self.step.adapters.is_empty() {
            for (ready, target) in all.iter_mut().zip(targets) {
                ready.updates =
                    target.adapted().map(|it| it.map_or_else(Vec::new, |it| self.updates(it)));
            }
            lora::shrink(self.s, pool, all.iter_mut().flat_map(|it| &mut it.updates).flatten());
        }
        matmul::matmul(self.s, pool, &all, own);
    }

    /// One for each run of rows whose adapter changes the product.
    fn updates(&self, Adapted { number, x, shrunk }: Adapted) -> Vec<Update<'a>> {
        let (input, mut room, weights) = (self.read(x).all, self.write(shrunk), self.weights);
        let update = |AdapterRows { slot, rows, .. }: &AdapterRows| {
            let [a, b] = weights.adapters.factors(*slot, number)?;
            let shrunk = room.split_off_mut(..rows.len() * lora::shrunk_width(b.inputs));
            let x = &input[rows.start * x.width..rows.end * x.width];
            Some(Update {
                rows: rows.clone(),
                x,
                a,
                b,
                shrunk: shrunk.expect("the step was checked"),
            })
        };
        self.step.adapted(x.rows).filter_map(update).collect()
    }
}
