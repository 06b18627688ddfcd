//! Builds a mixture of experts.

use super::{Projection, Scope};
use crate::{Activation, Expert, Experts, Op, Result, Routing, Shape, SigmoidRouting, Value};

/// The form of a mixture of experts.
#[derive(Clone, Copy, Debug)]
pub struct Mixture {
    /// The width of each expert's inner layer.
    pub width: usize,
    /// See [`Experts::chosen`].
    pub chosen: usize,
    /// See [`Experts::normalise`].
    pub normalise: bool,
    /// The activation of each expert's gate projection.
    pub activation: Activation,
}

impl Mixture {
    /// What most checkpoints call an expert's gate, up and down projections.
    pub const LAYERS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
}

impl Scope<'_> {
    /// A mixture with softmax routing, whose experts have the [usual layers](Mixture::LAYERS).
    pub fn experts(&self, x: Value, logits: Value, mixture: Mixture) -> Result<Value> {
        self.routed_experts(x, logits, mixture, Routing::Softmax, Mixture::LAYERS)
    }

    /// A mixture with an expert for each of a router's `logits`; see [`Experts`]. Each has its
    /// `layers` under its number.
    pub fn routed_experts(
        &self,
        x: Value,
        logits: Value,
        mixture: Mixture,
        routing: Routing,
        [gate, up, down]: [&str; 3],
    ) -> Result<Value> {
        let (shape, count) = (self.float_shape("the input", x)?, self.width(logits));
        self.expect("the logits", logits, Shape { width: count, ..shape })?;
        let Mixture { width, chosen, normalise, activation } = mixture;
        let candidates = match &routing {
            Routing::Softmax => count,
            Routing::Sigmoid(routing) => self.candidates(routing, count)?,
        };
        if !(1..=candidates).contains(&chosen) {
            return Err(self.error(format!("a row cannot take {chosen} of {candidates} experts")));
        }
        let expert = |number| {
            let layer = |name, from, to| self.at(number).at(name).matrix(from, Projection::to(to));
            Ok(Expert {
                gate: layer(gate, shape.width, width)?,
                up: layer(up, shape.width, width)?,
                down: layer(down, width, shape.width)?,
            })
        };
        let held = (0..count).map(expert).collect::<Result<_>>()?;
        let experts =
            Experts { routing, chosen, normalise, activation, first: 0, held, exchanged: None };
        self.push(Op::Experts { x, logits, experts }, shape)
    }

    /// How many of `count` experts are in the groups that a row keeps.
    fn candidates(&self, routing: &SigmoidRouting, count: usize) -> Result<usize> {
        let &SigmoidRouting { ref bias, groups, kept_groups, .. } = routing;
        self.divides(groups, count)?;
        if count < 2 * groups || kept_groups > groups {
            let problem = format!("{kept_groups} of {groups} groups of {count} experts");
            return Err(self.error(format!("a row cannot keep {problem}")));
        }
        if (bias.rows.len(), bias.width) != (count, 1) {
            return Err(self.error("its bias does not have one element for each expert"));
        }
        Ok(count / groups * kept_groups)
    }
}
