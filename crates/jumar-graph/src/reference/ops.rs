//! The arithmetic of each op on one row, as plainly as it can be written.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use crate::{
    Activation, Affine, Attention, Checkpoint, DeltaHeads, DeltaRule, Encoding, Experts, Heads,
    Indexer, Int4, LatentAttention, LowRank, Matrix, Norm, NormKind, NormWeights, Result, Routing,
    SigmoidRouting,
};

/// A linear layer or an embedding table.
pub struct Layer {
    encoding: Encoding,
    inputs: usize,
    /// Quantized weights are held as the numbers that they are, without their scales.
    weights: Vec<f32>,
    affine: Affine,
}

impl Layer {
    /// Reads the whole of `matrix`.
    pub fn read(checkpoint: &dyn Checkpoint, matrix: &Matrix) -> Result<Self> {
        let encoding = checkpoint.encoding(matrix)?;
        let mut weights = vec![0.0; matrix.outputs() * matrix.inputs()];
        let mut bytes = vec![0; weights.len() * encoding.bytes()];
        checkpoint.read_rows(matrix, 0..matrix.outputs(), &mut bytes)?;
        match encoding {
            Encoding::Float(float) => float.decode(&bytes, &mut weights),
            _ => weights = bytes.iter().map(|&byte| encoding.value(byte)).collect(),
        }
        let affine = checkpoint.read_affine(matrix)?;
        Ok(Self { encoding, inputs: matrix.inputs(), weights, affine })
    }

    /// The real numbers that a row of weights stands for.
    pub fn row(&self, row: usize) -> Vec<f32> {
        let Affine { scale, offset, input, group_of, .. } = &self.affine;
        let real = |at: usize| match self.encoding {
            Encoding::Float(_) => self.weights[at],
            Encoding::Dynamic => self.weights[at] * scale[row],
            Encoding::Static => self.weights[at] * scale[row] / input.scale,
            Encoding::WeightOnly { group } => {
                (self.weights[at] - offset[at / group]) * scale[at / group]
            }
            Encoding::Int4(int4) => {
                let group = row * int4.groups + int4.group_of(at % self.inputs, group_of);
                (self.weights[at] - offset[group]) * scale[group]
            }
            Encoding::Fp8 { group } => {
                self.weights[at]
                    * scale[row * self.inputs.div_ceil(group) + at % self.inputs / group]
            }
        };
        (row * self.inputs..(row + 1) * self.inputs).map(real).collect()
    }

    /// The layer applied to one row.
    pub fn apply(&self, x: &[f32]) -> Vec<f32> {
        let Affine { bias, scale, sum_bias, input, .. } = &self.affine;
        let step = x.iter().fold(0.0f32, |most, x| most.max(x.abs())) / 127.0;
        let quantize = |&x: &f32| match self.encoding {
            Encoding::Dynamic | Encoding::Int4(Int4 { per_token: true, .. }) if step > 0.0 => {
                (x / step).round_ties_even()
            }
            Encoding::Static => {
                let q = (x / input.scale + input.offset).round_ties_even().clamp(-128.0, 127.0);
                q - input.zero as f32
            }
            _ => x,
        };
        let q: Vec<f32> = x.iter().map(quantize).collect();
        let output = |(row, whole): (usize, &[f32])| {
            let product = match self.encoding {
                Encoding::Int4(Int4 { per_token: true, .. }) => {
                    dot(&self.row(row), &q) as f32 * step
                }
                Encoding::Float(_)
                | Encoding::WeightOnly { .. }
                | Encoding::Int4(_)
                | Encoding::Fp8 { .. } => dot(&self.row(row), x) as f32,
                Encoding::Dynamic => dot(whole, &q) as f32 * step * scale[row],
                Encoding::Static => (dot(whole, &q) + f64::from(sum_bias[row])) as f32 * scale[row],
            };
            product + bias[row]
        };
        self.weights.chunks(self.inputs).enumerate().map(output).collect()
    }
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Normalises one run of `norm.width` elements.
pub fn normalise(x: &[f32], norm: &Norm, NormWeights { gain, bias }: &NormWeights) -> Vec<f32> {
    let count = x.len() as f64;
    let mean = match norm.kind {
        NormKind::Rms => 0.0,
        NormKind::Layer => (x.iter().map(|&x| f64::from(x)).sum::<f64>() / count) as f32,
    };
    let centred: Vec<f32> = x.iter().map(|x| x - mean).collect();
    let root = ((dot(&centred, &centred) / count) as f32 + norm.epsilon).sqrt();
    (0..x.len()).map(|i| centred[i] / root * gain[i] + bias[i]).collect()
}

/// Applies an activation.
pub fn activate(activation: Activation, x: f32) -> f32 {
    let x = f64::from(x);
    let gate = match activation {
        Activation::Silu => 1.0 / (1.0 + (-x).exp()),
        Activation::Sigmoid => return (1.0 / (1.0 + (-x).exp())) as f32,
        Activation::Gelu => 0.5 * (1.0 + libm::erf(x * FRAC_1_SQRT_2)),
        Activation::GeluTanh => {
            0.5 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
    };
    (x * gate) as f32
}

/// The experts that a row with these `logits` takes, highest in rank first, each with the weight of
/// its result. `bias` is that of a sigmoid routing, and is otherwise not read.
pub fn route(logits: &[f32], bias: &[f32], experts: &Experts) -> Vec<(usize, f32)> {
    let (order, probabilities, scale, epsilon): (_, Vec<f64>, _, _) = match &experts.routing {
        Routing::Softmax => {
            let order = ranked(logits);
            let odds = logits.iter().map(|logit| f64::from(logit - logits[order[0]]).exp());
            let total: f64 = odds.clone().sum();
            let probabilities = odds.map(|odds| odds / total).collect();
            (order, probabilities, 1.0, 0.0)
        }
        Routing::Sigmoid(routing) => {
            let probabilities = logits.iter().map(|&logit| activate(Activation::Sigmoid, logit));
            let ranks: Vec<f32> =
                probabilities.clone().zip(bias).map(|(p, bias)| p + bias).collect();
            let best_two = |group: &[f32]| ranked(group)[..2].iter().map(|&at| group[at]).sum();
            let size = ranks.len() / routing.groups;
            let groups = ranked(&ranks.chunks(size).map(best_two).collect::<Vec<f32>>());
            let mut order = ranked(&ranks);
            order.retain(|number| groups[..routing.kept_groups].contains(&(number / size)));
            (order, probabilities.map(f64::from).collect(), routing.scale, SigmoidRouting::EPSILON)
        }
    };
    let chosen = &order[..experts.chosen];
    let sum: f64 = chosen.iter().map(|&number| probabilities[number]).sum();
    let total = if experts.normalise { sum + f64::from(epsilon) } else { 1.0 };
    chosen.iter().map(|&number| (number, (probabilities[number] / total) as f32 * scale)).collect()
}

/// The places of `ranks`, from the highest down. The earlier wins a tie.
pub fn ranked(ranks: &[f32]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..ranks.len()).collect();
    order.sort_by(|&a, &b| ranks[b].total_cmp(&ranks[a]));
    order
}

/// A mixture of experts applied to one row, which has been routed to the `chosen`.
pub fn mix<'a>(
    x: &[f32],
    chosen: &[(usize, f32)],
    experts: &Experts,
    layer: impl Fn(&Matrix) -> &'a Layer,
) -> Vec<f32> {
    let mut sum = vec![0.0; x.len()];
    for (number, expert) in (experts.first..).zip(&experts.held) {
        if let Some((_, share)) = chosen.iter().find(|(chosen, _)| *chosen == number) {
            let result = expert_result(x, expert.all().map(&layer), experts.activation);
            sum.iter_mut().zip(result).for_each(|(sum, y)| *sum += share * y);
        }
    }
    sum
}

/// One expert applied to one row.
pub fn expert_result(x: &[f32], [gate, up, down]: [&Layer; 3], activation: Activation) -> Vec<f32> {
    let pairs = gate.apply(x).into_iter().zip(up.apply(x));
    down.apply(&Vec::from_iter(pairs.map(|(gate, up)| activate(activation, gate) * up)))
}

/// Turns one head.
pub fn rope(head: &[f32], angles: &[f32]) -> Vec<f32> {
    let (half, (head, rest)) = (angles.len() / 2, head.split_at(angles.len()));
    let ((a, b), (cos, sin)) = (head.split_at(half), angles.split_at(half));
    let first = (0..half).map(|i| a[i] * cos[i] - b[i] * sin[i]);
    let second = (0..half).map(|i| b[i] * cos[i] + a[i] * sin[i]);
    first.chain(second).chain(rest.iter().copied()).collect()
}

/// Attention of one row of queries over rows of keys and of values.
pub fn attend(q: &[f32], seen: &[(&[f32], &[f32])], attention: Attention) -> Vec<f32> {
    let (Attention { heads, scale, .. }, mut out) = (attention, Vec::with_capacity(q.len()));
    for (head, q) in q.chunks(heads.size).enumerate() {
        let first = head / heads.group() * heads.size;
        let score = |(key, _): &(&[f32], _)| dot(q, &key[first..]) * scale;
        let scores: Vec<f64> = seen.iter().map(score).collect();
        let most = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let shares: Vec<f64> = scores.iter().map(|score| (score - most).exp()).collect();
        let total: f64 = shares.iter().sum();
        out.extend((first..first + heads.size).map(|i| {
            let parts = seen.iter().zip(&shares).map(|((_, value), p)| p * f64::from(value[i]));
            (parts.sum::<f64>() / total) as f32
        }));
    }
    out
}

/// Latent attention of one row over cached entries, each a latent and then a rotary key.
pub fn attend_to_latents(
    [q_latent, q_rope]: [&[f32]; 2],
    seen: &[&[f32]],
    LatentAttention { rank, rope, scale, .. }: LatentAttention,
) -> Vec<f32> {
    // It is attention over a single KV head, whose value is the start of its key.
    let heads = Heads { query: 1, kv: 1, size: rank + rope };
    let seen: Vec<_> = seen.iter().map(|&entry| (entry, entry)).collect();
    let head = |(latent, rope): (&[f32], &[f32])| {
        let whole = attend(&[latent, rope].concat(), &seen, Attention { scale, ..heads.into() });
        whole.into_iter().take(rank)
    };
    q_latent.chunks(rank).zip(q_rope.chunks(rope)).flat_map(head).collect()
}

/// How an indexer ranks each of the keys that one row sees.
pub fn rank_keys(q: &[f32], weights: &[f32], seen: &[&[f32]]) -> Vec<f32> {
    let rank = |key: &&[f32]| {
        let heads = q.chunks(key.len()).zip(weights);
        let terms =
            heads.map(|(q, &weight)| f64::from(weight) * dot(q, key).clamp(0.0, f64::INFINITY));
        // Starting from +0 keeps -0, which would rank below it, out of the result.
        terms.fold(0.0, |sum, term| sum + term) as f32
    };
    seen.iter().map(rank).collect()
}

/// The row of an indexer's result for keys of these `ranks`.
pub fn choose_keys(ranks: &[f32], keys: usize) -> Vec<u32> {
    let is_spoilt = ranks.len() > keys && !ranks.iter().all(|rank| rank.is_finite());
    let best = ranked(ranks).into_iter().take(if is_spoilt { 0 } else { keys });
    let mut chosen: Vec<u32> = best.map(|position| position as u32).collect();
    chosen.sort_unstable();
    chosen.resize(keys, Indexer::NONE);
    chosen
}

/// One token of a causal convolution. `history` is the rows before `x`, the oldest first.
pub fn convolve(history: &mut [f32], x: &[f32], kernel: &[f32]) -> Vec<f32> {
    let rows = [history, x].concat();
    history.copy_from_slice(&rows[x.len()..]);
    let column = |(column, weights): (usize, &[f32])| {
        let seen: Vec<f32> = rows[column..].iter().step_by(x.len()).copied().collect();
        activate(Activation::Silu, dot(weights, &seen) as f32)
    };
    kernel.chunks(rows.len() / x.len()).enumerate().map(column).collect()
}

/// One token of the gated delta rule. Each head's state is kept a column at a time.
pub fn delta(
    states: &mut [f32],
    [q, k, v, a, b]: [&[f32]; 5],
    [a_log, dt_bias]: [&[f32]; 2],
    heads: DeltaHeads,
) -> Vec<f32> {
    let size = heads.key_size;
    let mut out = Vec::with_capacity(v.len());
    for (head, state) in states.chunks_mut(size * heads.value_size).enumerate() {
        let [q, k] = [q, k].map(|all| {
            let own = &all[head / heads.group() * size..][..size];
            let length = (dot(own, own) as f32 + DeltaRule::EPSILON).sqrt();
            own.iter().map(|x| x / length).collect::<Vec<_>>()
        });
        let softplus = f64::from(a[head] + dt_bias[head]).exp().ln_1p();
        let decay = (-f64::from(a_log[head]).exp() * softplus).exp() as f32;
        let strength = activate(Activation::Sigmoid, b[head]);
        for (column, v) in state.chunks_mut(size).zip(&v[head * heads.value_size..]) {
            column.iter_mut().for_each(|s| *s *= decay);
            let correction = strength * (v - dot(column, &k) as f32);
            column.iter_mut().zip(&k).for_each(|(s, k)| *s += k * correction);
            out.push((dot(column, &q) / (size as f64).sqrt()) as f32);
        }
    }
    out
}

/// Adds an adapter's `B (A x)` to `y`, which is the product of `x` by `matrix`.
pub fn adapt(layer: &LowRank, matrix: &Matrix, x: &[f32], y: &mut [f32]) {
    let [a, b] = layer.part(matrix, layer.rank);
    let shrunk: Vec<_> = a.chunks(x.len()).map(|row| dot(row, x) as f32).collect();
    for (y, row) in y.iter_mut().zip(b.chunks(layer.rank.max(1))) {
        *y += dot(row, &shrunk) as f32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delta_rule_gives_a_worked_example() {
        let heads = DeltaHeads { key: 1, value: 1, key_size: 2, value_size: 2 };
        // With `a` at 0 the state halves, and a `b` of 0 or 50 is a strength of 0.5 or 1.
        let (mut state, zero) = ([0.0; 4], &[0.0][..]);
        let first =
            delta(&mut state, [&[1., 0.], &[3., 4.], &[1., 2.], zero, zero], [zero; 2], heads);
        let second =
            delta(&mut state, [&[0., 1.], &[1., 0.], &[2., 0.], zero, &[50.]], [zero; 2], heads);
        let expected = [0.2121, 0.4243, 0.1414, 0.2828, 2.0, 0.2, 0.0, 0.4];
        let found = [&first[..], &second, &state].concat();
        assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{found:?}");
    }
}
