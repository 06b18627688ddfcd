//! A mixture of experts, and how rows are routed to them.

use serde::{Deserialize, Serialize};

use crate::{Activation, Matrix, Parameter, Rows};

/// Gated MLPs, of which each row goes through a few.
///
/// Its `routing` turns a row's logits into a probability and a rank for each expert. The row takes
/// the `chosen` that rank highest, the lower number winning a tie, and its result is the sum of
/// theirs, weighted by probability. [`route`](crate::reference::route) spells that out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Experts {
    /// How rows choose.
    pub routing: Routing,
    /// How many each row takes.
    pub chosen: usize,
    /// Whether their probabilities are rescaled to add up to 1.
    pub normalise: bool,
    /// The activation of each expert's gate projection.
    pub activation: Activation,
    /// The number of the first that is held.
    pub first: usize,
    /// All of them, unless ranks share them. One that is not held adds nothing.
    pub held: Vec<Expert>,
    /// Set if rows are [dispatched](crate::Exchange::dispatch) to their experts' ranks. `held` is
    /// then what this rank's slots have at the start, and `first` is 0.
    pub exchanged: Option<Exchanged>,
}

/// A mixture whose rows go to the ranks that hold their experts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Exchanged {
    /// Its number among the mixtures of all graphs.
    pub layer: usize,
    /// The rows of all the ranks, any of which may come to this one.
    pub all: Rows,
}

impl Experts {
    /// The same mixture, of which the experts from number `first` on are `held`.
    pub(crate) fn holding(&self, first: usize, held: Vec<Expert>) -> Self {
        Self { routing: self.routing.clone(), first, held, ..*self }
    }
}

/// How a router's logits become probabilities and ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Routing {
    /// Probabilities are the softmax of the logits, and are the ranks too.
    Softmax,
    /// Each probability is the sigmoid of its own logit.
    Sigmoid(SigmoidRouting),
}

/// DeepSeek V3's routing. An expert ranks by its probability plus its bias, in f32. The experts are
/// cut into equal runs, and a row chooses only within the few groups whose two highest ranks have the
/// largest sum, the lower number winning a tie.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SigmoidRouting {
    /// One for each expert, held or not. It has no part in the weights of the sum.
    pub bias: Parameter,
    /// The runs. Each has at least two experts.
    pub groups: usize,
    /// How many of them a row chooses within.
    pub kept_groups: usize,
    /// Multiplies the probabilities, after they are normalised.
    pub scale: f32,
}

impl SigmoidRouting {
    /// Added to the sum of the chosen probabilities, since all of them may be 0.
    pub const EPSILON: f32 = 1e-20;
}

/// `down(activation(gate(x)) * up(x))`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the formula covers the fields")]
pub struct Expert<M = Matrix> {
    pub gate: M,
    pub up: M,
    pub down: M,
}

impl<M> Expert<M> {
    /// The gate, the up and the down projection.
    pub fn all(&self) -> [&M; 3] {
        [&self.gate, &self.up, &self.down]
    }

    /// The same expert, with each matrix in another form.
    pub fn map<N>(&self, convert: impl FnMut(&M) -> N) -> Expert<N> {
        let [gate, up, down] = self.all().map(convert);
        Expert { gate, up, down }
    }
}
