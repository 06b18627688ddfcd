//! Lowers sums, and keeps a decoder's residual in f32 if its values are in bf16.
//!
//! A layer adds small terms to a residual that can be in the thousands. Rounding each sum to eight
//! bits loses those terms for good, and cost SmolVLM more than all its other roundings together.
//! So the sums go on in f32, and only the copy that the next norm reads is rounded.

use std::collections::HashSet;

use jumar_graph::{Graph, Op, Value};

use super::emitter::Placed;
use super::{Action, Instruction, Lowering, Source};
use crate::backend::Ascend;
use crate::device::{Operation, Type};
use crate::form::Form;
use crate::half::Half;
use crate::weights::Kernel;

/// The values that a later sum adds to, in their stage or in the next of a pipeline. An encoder has
/// none: a tower gains too little, and BERT normalises each sum.
pub fn residuals(backend: &Ascend, graph: &Graph) -> HashSet<Value> {
    if backend.half() != Half::Bf16 || !backend.uses(Form::WideResidual) || graph.is_encoder() {
        return HashSet::new();
    }
    let added_to = graph.nodes().filter_map(|(_, node)| match node.op {
        Op::Add { a, .. } if graph.node(a).stage == node.stage => Some(a),
        _ => None,
    });
    // The last stage gives only the rows that were kept, and nothing is added to those.
    let tokens = graph.nodes().find_map(|(_, node)| node.op.pool().and(Some(node.shape.rows)));
    let handed_on = graph.outputs().iter().copied().filter(|&value| {
        let node = graph.node(value);
        matches!(node.op, Op::Add { .. }) && Some(node.shape.rows) == tokens
    });
    added_to.chain(handed_on).collect()
}

impl Lowering<'_> {
    pub(super) fn add(&mut self, value: Value, [a, b]: [Value; 2]) -> Placed {
        // The f32 sum is changed in place, so only one reader can have it.
        let (earlier, goes_on) = (self.wide.remove(&a), self.residuals.contains(&value));
        let (x, is_first) = (self.e.any(a), self.residuals.remove(&a));
        let term = self.e.laid_out(b, x.columns);
        if earlier.is_none() && !goes_on {
            let out = self.e.like(x);
            return self.e.launch(Operation::Add, &[x.slot, term.slot], out);
        }
        let sum = earlier.unwrap_or_else(|| match self.e.graph.node(a).op {
            Op::Input if is_first => {
                let (source, width) = (Source::Wide(a, x.columns), x.columns.padded());
                Placed { slot: self.e.feed(a, source, width, Type::F32), ..x }
            }
            _ => self.e.cast(x, Type::F32),
        });
        match self.take_product(b, term) {
            Some((number, Instruction { name, reads, .. })) => {
                let (reads, writes) = (vec![reads[0], sum.slot], vec![sum.slot]);
                let action = Action::Accumulate(number);
                self.e.stages[self.e.stage].push(Instruction { name, action, reads, writes });
            }
            None => self.e.emit(Action::AddWide, &[term.slot, sum.slot], &[sum.slot]),
        }
        self.wide.extend(goes_on.then_some((value, sum)));
        self.e.cast(sum, x.slot.ty)
    }

    /// Takes back the product that makes `value`, if it can add to a sum in place of that.
    fn take_product(&mut self, value: Value, placed: Placed) -> Option<(usize, Instruction)> {
        let (e, is_alone) = (&mut self.e, self.readers[value.index()] == 1);
        let is_product = matches!(e.graph.node(value).op, Op::Linear { .. });
        let stage = &mut e.stages[e.stage];
        let makes = |it: &Instruction| it.writes.iter().any(|it| it.buffer == placed.slot.buffer);
        let at = stage.iter().rposition(makes)?;
        let Action::Linear(number) = stage[at].action else { return None };
        let is_float = e.catalogue.linears[number].kernel == Kernel::Float;
        (is_alone && is_product && is_float && e.backend.uses(Form::Accumulation))
            .then(|| (number, stage.remove(at)))
    }
}
