//! Routes rows to experts on the host, and runs the experts' products.

use jumar_graph::{Experts, Op, SigmoidRouting, Value};

use super::run::{Ran, Run};
use crate::columns::Columns;
use crate::device::{Operation, Operator, Tensor};
use crate::form::Form;
use crate::lower::Routing;
use crate::weights::{Kernel, Part};

/// The grouped product takes no more experts than this.
const MOST_GROUPS: usize = 128;

/// One of a row's experts.
pub struct Choice {
    /// Its number among all, until [`Run::route`] counts it among those that are held.
    pub expert: usize,
    /// Its place among the first choices of all rows, then the second, and so on.
    pub term: usize,
    pub share: f32,
}

impl Run<'_> {
    /// The choices of each row in turn, for the experts of the node `value`.
    pub fn choices(
        &mut self,
        value: Value,
        (logits, columns): (Tensor, Columns),
    ) -> Ran<Vec<Choice>> {
        let (op, rows) = (&self.routine.graph.node(value).op, logits.dim(0));
        let Op::Experts { experts, .. } = op else { unreachable!("only experts are routed") };
        let bias = op.parameters().pop().map_or(&[][..], |it| &self.weights.parameters[it]);
        let mut logits = self.on_host(logits, columns)?;
        Ok(if rows == 0 { Vec::new() } else { choose(experts, (&mut logits, bias), rows) })
    }

    pub fn route(&mut self, value: Value, logits: (Tensor, Columns), out: Routing<Tensor>) -> Ran {
        let op = &self.routine.graph.node(value).op;
        let Op::Experts { experts, .. } = op else { unreachable!("only experts are routed") };
        let (rows, held) = (logits.0.dim(0), experts.held.len());
        let mut choices = self.choices(value, logits)?;
        // Those of other ranks come last.
        choices
            .iter_mut()
            .for_each(|it| it.expert = it.expert.wrapping_sub(experts.first).min(held));
        choices.sort_by_key(|choice| choice.expert);

        let (mut places, mut shares) = (vec![0; choices.len()], vec![0; choices.len()]);
        for (place, choice) in (0i32..).zip(&choices) {
            (places[choice.term], shares[choice.term]) = (place, self.half().bits(choice.share));
        }
        let each = |number: &dyn Fn(&Choice) -> usize| -> Vec<i32> {
            choices.iter().map(|choice| number(choice) as i32).collect()
        };
        self.expert_ends =
            (0..held).map(|expert| choices.partition_point(|it| it.expert <= expert)).collect();
        self.upload(&each(&|choice| choice.term % rows), out.rows)?;
        self.upload(&each(&|choice| choice.expert), out.experts)?;
        self.upload_ends(out.ends)?;
        self.upload(&places, out.places)?;
        self.upload(&shares, out.shares)
    }

    /// Uploads where each expert's rows end. Each grouped product counts from its own first row.
    pub fn upload_ends(&mut self, ends: Tensor) -> Ran {
        let end = |(expert, end): (usize, &usize)| {
            (end - self.first_row(expert - expert % MOST_GROUPS)) as i64
        };
        self.upload(&Vec::from_iter(self.expert_ends.iter().enumerate().map(end)), ends)
    }

    /// Multiplies each row of `x` by its expert. Those whose expert is on another rank give zeros.
    pub fn expert_linear(
        &mut self,
        number: usize,
        [x, ends, experts, out]: [Tensor; 4],
        space: &[Tensor],
    ) -> Ran {
        let (linear, memory) = (&self.weights.catalogue.linears[number], self.weights.memory);
        let (count, used) = (linear.members.len(), self.expert_ends[self.expert_ends.len() - 1]);
        self.stream.zero(out.rows(used..out.dim(0)).region())?;
        let is_grouped = linear.kernel == Kernel::Float && self.backend.uses(Form::GroupedExperts);
        if is_grouped && used > 0 {
            let [x, experts, out, biases] = [x, experts, out, space[0]].map(|it| it.rows(0..used));
            let (weights, ends) = (linear.stack(memory, Part::Weight), ends.shaped(&[count]));
            for first in (0..count).step_by(MOST_GROUPS) {
                let group = first..count.min(first + MOST_GROUPS);
                let rows = self.first_row(group.start)..self.first_row(group.end);
                if !rows.is_empty() {
                    let [x, out] = [x, out].map(|it| it.rows(rows.clone()));
                    let [weights, ends] = [weights, ends].map(|it| it.rows(group.clone()));
                    self.stream.launch_operator(Operator::GroupedMatmul {
                        x,
                        weights,
                        ends,
                        out,
                    })?;
                }
            }
            if linear.has_bias {
                let table = linear.stack(memory, Part::Bias).shaped(&[count, linear.width()]);
                self.stream.launch(Operation::Gather { axis: 0 }, &[table, experts], &[biases])?;
                self.stream.launch(Operation::Add, &[out, biases], &[out])?;
            }
            return Ok(());
        }
        for expert in 0..count {
            let start = self.first_row(expert);
            let [x, out] = [x, out].map(|it| it.rows(start..self.expert_ends[expert]));
            if x.dim(0) == 0 {
                continue;
            }
            if linear.quantizes_apart() {
                let space: Vec<_> = space.iter().map(|it| it.rows(0..x.dim(0))).collect();
                self.quantize((number, expert), x, &space)?;
                self.linear((number, expert), &space[..2], out)?;
            } else {
                self.linear((number, expert), &[x], out)?;
            }
        }
        Ok(())
    }

    /// How many rows the experts before this one have.
    fn first_row(&self, expert: usize) -> usize {
        expert.checked_sub(1).map_or(0, |before| self.expert_ends[before])
    }

    /// Adds the last half of the terms to the first half, until one is left.
    pub fn sum_terms(&mut self, mut count: usize, terms: Tensor, out: Tensor) -> Ran {
        let rows = out.dim(0);
        if count == 1 {
            self.stream.copy(terms.region(), out.region())?;
        }
        while count > 1 {
            let half = count / 2;
            let (first, last) =
                (terms.rows(0..half * rows), terms.rows((count - half) * rows..count * rows));
            self.stream.launch(
                Operation::Add,
                &[first, last],
                &[if count == 2 { out } else { first }],
            )?;
            count -= half;
        }
        Ok(())
    }
}

/// The choices of every row, as [`Experts`] defines them. The `logits` are overwritten.
fn choose(experts: &Experts, (logits, bias): (&mut [f32], &[f32]), rows: usize) -> Vec<Choice> {
    let mut choices = Vec::with_capacity(rows * experts.chosen);
    let (mut order, mut ranks) = (Vec::new(), Vec::new());
    for (row, odds) in logits.chunks_mut(logits.len() / rows).enumerate() {
        ranks.clear();
        let (total, scale) = match &experts.routing {
            jumar_graph::Routing::Softmax => {
                ranks.extend_from_slice(odds);
                let largest = odds.iter().copied().fold(f32::MIN, f32::max);
                odds.iter_mut().for_each(|it| *it = (*it - largest).exp());
                (odds.iter().sum(), 1.0)
            }
            jumar_graph::Routing::Sigmoid(routing) => {
                odds.iter_mut().for_each(|it| *it = (1.0 / (1.0 + f64::from(-*it).exp())) as f32);
                ranks.extend(odds.iter().zip(bias).map(|(odds, bias)| odds + bias));
                keep_best_groups(routing, &mut ranks, &mut order);
                (1.0, routing.scale)
            }
        };
        let chosen = highest(&ranks, experts.chosen, &mut order);
        let sum = chosen.iter().map(|&number| odds[number]).sum::<f32>() + SigmoidRouting::EPSILON;
        choices.extend(chosen.iter().enumerate().map(|(rank, &number)| Choice {
            expert: number,
            term: rank * rows + row,
            share: odds[number] / if experts.normalise { sum } else { total } * scale,
        }));
    }
    choices
}

/// Sinks the `ranks` of the experts in all other groups.
fn keep_best_groups(routing: &SigmoidRouting, ranks: &mut [f32], order: &mut Vec<usize>) {
    let size = ranks.len() / routing.groups;
    let best_two = |group: &[f32]| highest(group, 2, order).iter().map(|&at| group[at]).sum();
    let sums: Vec<f32> = ranks.chunks(size).map(best_two).collect();
    let kept = highest(&sums, routing.kept_groups, order);
    let others = ranks.chunks_mut(size).enumerate().filter(|(group, _)| !kept.contains(group));
    others.for_each(|(_, ranks)| ranks.fill(f32::NEG_INFINITY));
}

/// The places of the `count` highest `ranks`, from the highest down. The earlier wins a tie.
fn highest<'a>(ranks: &[f32], count: usize, order: &'a mut Vec<usize>) -> &'a [usize] {
    let is_higher = |&a: &usize, &b: &usize| ranks[b].total_cmp(&ranks[a]).then(a.cmp(&b));
    order.clear();
    order.extend(0..ranks.len());
    order.select_nth_unstable_by(count - 1, is_higher);
    order[..count].sort_unstable_by(is_higher);
    &order[..count]
}
