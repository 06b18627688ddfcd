//! The ops that need the step's [`Exchange`](crate::Exchange).

use std::f64::consts::LOG2_E;

use super::past::Past;
use super::{Interpreter, ops, route};
use crate::{Attention, Graph, Heads, Op, Result, Step, Value};

impl Interpreter {
    pub(super) fn exchange(
        &mut self,
        graph: &Graph,
        value: Value,
        step: &Step,
    ) -> Result<Vec<f32>> {
        let (node, values) = (graph.node(value), &self.values[step.graph]);
        let (exchange, width) = (step.exchange(&node.name)?, node.shape.width);
        let all = |value: Value| &values[value.index()].data[..];
        let rows = |value: Value| all(value).chunks(graph.node(value).shape.width);
        let mut out = vec![0.0; node.shape.rows.within(step.spans).len() * width];
        // Both kinds of attention have one KV head here. A latent's value is the start of its key.
        let (q, entry, (heads, scale), value_start) = match node.op {
            Op::Redistribute { x, ref how } => {
                return exchange.redistribute(how, all(x), &mut out).map(|()| out);
            }
            Op::Experts { x, logits, ref experts } => {
                let bias = node.op.parameters().pop().map_or(&[][..], |it| &self.parameters[it]);
                let (chosen, shares): (Vec<_>, Vec<_>) =
                    rows(logits).flat_map(|logits| route(logits, bias, experts)).unzip();
                let layer = experts.exchanged.expect("it exchanges").layer;
                let mut dispatch = exchange.dispatch(layer, (all(x), width), &chosen)?;
                let result = |(place, number): (usize, &usize)| {
                    let expert = &experts.held[dispatch.ends.partition_point(|&end| end <= place)];
                    let x = &dispatch.rows()[number * width..][..width];
                    ops::expert_result(
                        x,
                        expert.all().map(|it| &self.layers[it]),
                        experts.activation,
                    )
                };
                let results: Vec<_> = dispatch.order.iter().enumerate().flat_map(result).collect();
                let (terms, places) = dispatch.combine(&results)?;
                for (pick, place) in places.iter().enumerate() {
                    let term = place.map_or(&[][..], |place| &terms[place * width..][..width]);
                    let sum = out[pick / experts.chosen * width..].iter_mut();
                    sum.zip(term).for_each(|(sum, y)| *sum += shares[pick] * y);
                }
                return Ok(out);
            }
            Op::PagedAttention { q, k, v, attention: it, .. } => {
                (vec![q], [k, v], (it.heads.query, it.scale), it.heads.size)
            }
            Op::LatentAttention { inputs: it, attention, .. } => {
                let (q, entry) = (vec![it.q_latent, it.q_rope], [it.latent, it.k_rope]);
                (q, entry, (attention.heads, attention.scale), 0)
            }
            _ => unreachable!("no other op exchanges"),
        };

        let (interleave, size) = (node.op.interleave().expect("it exchanges"), width / heads);
        let mut parts = Vec::new();
        for q in q {
            let (width, mut gathered) =
                (graph.node(q).shape.width, vec![0.0; interleave.ranks * all(q).len()]);
            exchange.gather_queries(all(q), width, &mut gathered)?;
            parts.push((gathered, width / heads));
        }
        let result = |query: usize, seen: &[&[f32]]| {
            let q = parts.iter().flat_map(|(all, size)| &all[query * size..][..*size]);
            let q: Vec<_> = q.copied().collect();
            let scores: Vec<_> = seen.iter().map(|key| ops::dot(&q, key) * scale).collect();
            let top = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let weight = top + scores.iter().map(|score| (score - top).exp()).sum::<f64>().ln();
            let seen: Vec<_> = seen.iter().map(|&entry| (entry, &entry[value_start..])).collect();
            let form = Attention { scale, ..Heads { query: 1, kv: 1, size: q.len() }.into() };
            let partial = ops::attend(&q, &seen, form).into_iter().take(size);
            std::iter::once((weight * LOG2_E) as f32).chain(partial).collect::<Vec<_>>()
        };
        let chosen = match node.op {
            Op::LatentAttention { inputs, .. } => inputs.chosen.map(|it| Vec::from_iter(rows(it))),
            _ => None,
        };
        let (block_size, queries) = (self.cache.block_size, interleave.ranks * heads);
        let results = Past { blocks: &mut self.blocks, block_size, step, value, node }.attend(
            |position| 0..position + 1,
            |at| entry.map(|part| rows(part).nth(at).expect("it has that row")).concat(),
            |at, seen| {
                let is_seen = |&(position, _): &(usize, _)| {
                    let lists =
                        |list: &[f32]| list.iter().any(|it| it.to_bits() as usize == position);
                    interleave.holds(position) && chosen.as_ref().is_none_or(|all| lists(all[at]))
                };
                let own = seen.into_iter().enumerate().filter(is_seen);
                let own: Vec<_> = own.map(|(_, entry)| entry).collect();
                (at * queries..(at + 1) * queries).flat_map(|query| result(query, &own)).collect()
            },
        );
        let weights: Vec<_> = results.iter().step_by(1 + size).copied().collect();
        let partial: Vec<_> = results.chunks(1 + size).flat_map(|it| &it[1..]).copied().collect();
        exchange.merge(heads, [&partial, &weights], &mut out).map(|()| out)
    }
}
