//! The ops that work row by row.

use std::ops::Range;

use jumar_graph::{Activation, Matrix, Norm, NormKind, Op, Value};

use super::Lowering;
use crate::net::{Id, Kernel, Type};
use crate::weights::Clip;

/// Only keeps a row of zeros from being divided by zero.
const TINY_EPSILON: f32 = 1e-20;

impl Lowering<'_> {
    pub(super) fn linear(&mut self, x: Value, matrix: &Matrix) -> Id {
        // Attention gives an average of values that are stored in f16.
        let fits_f16 = matches!(
            self.layout.graph.node(x).op,
            Op::Norm { .. } | Op::PagedAttention { .. } | Op::SegmentAttention { .. }
        );
        let (mut x, product) = (self.value(x), self.catalogue.product(matrix));
        if let Some(Clip::Range(range)) = product.clip {
            x = self.net.clamp(x, range);
        }
        let weight = self.weight(product.weight);
        let multiply = |this: &mut Self, x| this.net.mul_mat(weight, x, false);
        let y = if fits_f16 { multiply(self, x) } else { self.at_unit_scale(x, multiply) };
        self.biased(y, product.bias)
    }

    /// Divides each row of `x` by its RMS, applies the linear function `multiply`, and scales the
    /// result back. Devices round a product's inputs to f16, and some its results too, while the
    /// inputs of a `down_proj` can be far beyond that range.
    pub(super) fn at_unit_scale(
        &mut self,
        x: Id,
        multiply: impl FnOnce(&mut Self, Id) -> Id,
    ) -> Id {
        let ([width, a, b, c], net) = (self.net[x].shape, &mut self.net);
        let unit = net.map(Kernel::Norm(NormKind::Rms, TINY_EPSILON), &[x]);
        // The mean of x * (x / rms) is the RMS.
        let squares = net.map(Kernel::Mul, &[x, unit]);
        let sums = net.compute(Kernel::SumRows, &[squares], Type::F32, &[1, a, b, c]);
        let rms = net.map(Kernel::Scale((width as f32).recip()), &[sums]);
        let y = multiply(self, unit);
        self.net.map(Kernel::Mul, &[y, rms])
    }

    pub(super) fn norm(&mut self, x: Value, norm: &Norm) -> Id {
        let ([width, rows], x) = (self.shape(x), self.value(x));
        let runs = self.net.reshape(x, &[norm.width, width / norm.width * rows]);
        let scaling = self.catalogue.norm(norm);
        let gain = self.weight(scaling.gain);
        let normalised = self.net.map(Kernel::Norm(norm.kind, norm.epsilon), &[runs]);
        let y = self.net.map(Kernel::Mul, &[normalised, gain]);
        self.biased(y, scaling.bias)
    }

    pub(super) fn glu(&mut self, activation: Activation, gate: Id, up: Id) -> Id {
        if self.layout.choices.fused_glu && activation != Activation::Sigmoid {
            return self.net.map(Kernel::Glu(activation), &[gate, up]);
        }
        let gate = self.net.map(Kernel::Activate(activation), &[gate]);
        self.net.map(Kernel::Mul, &[gate, up])
    }

    /// The result is `[taken, runs, rows]`.
    pub(super) fn slice(&mut self, x: Value, run: usize, taken: Range<usize>) -> Id {
        let ([width, rows], x) = (self.shape(x), self.value(x));
        let runs = self.net.reshape(x, &[run, width / run, rows]);
        let part = self.net.narrow(runs, 0, taken);
        self.net.copy(part)
    }

    pub(super) fn rope(&mut self, x: Value, angles: Value, head: usize) -> Id {
        let ([width, rows], [size, _]) = (self.shape(x), self.shape(angles));
        if size == head {
            let x = self.value(x);
            return self.turn(x, angles, width / head);
        }
        let [start, rest] = [0..size, size..head].map(|taken| self.slice(x, head, taken));
        let turned = self.turn(start, angles, width / head);
        self.net.compute(Kernel::Concat, &[turned, rest], Type::F32, &[head, width / head, rows])
    }

    /// ggml's own RoPE works out its angles from positions, in a few fixed ways, not all of which
    /// every device has. Products and sums take any angles, anywhere.
    fn turn(&mut self, x: Id, angles: Value, heads: usize) -> Id {
        let [size, rows] = self.shape(angles);
        let (angles, half) = (self.value(angles), size / 2);
        let net = &mut self.net;
        let x = net.reshape(x, &[half, 2, heads, rows]);
        let angles = net.reshape(angles, &[half, 2, 1, rows]);
        let [[a_cos, b_cos], [a_sin, b_sin]] = [0..1, 1..2].map(|which| {
            let factor = net.narrow(angles, 1, which);
            let scaled = net.map(Kernel::Mul, &[x, factor]);
            [0..1, 1..2].map(|part| net.narrow(scaled, 1, part))
        });
        let halves = [(Kernel::Sub, [a_cos, b_sin]), (Kernel::Add, [b_cos, a_sin])];
        // CUDA concatenates with one launch for each step along a fourth axis.
        let halves = halves.map(|(kernel, terms)| {
            let turned = net.map(kernel, &terms);
            net.reshape(turned, &[half, heads, rows])
        });
        net.compute(Kernel::Concat, &halves, net[x].ty, &[size, heads, rows])
    }

    pub(super) fn weight(&mut self, number: usize) -> Id {
        let weight = &self.catalogue.weights[number];
        self.net.weight(weight.ty, &weight.shape, number)
    }

    fn biased(&mut self, y: Id, bias: Option<usize>) -> Id {
        let Some(bias) = bias.map(|number| self.weight(number)) else { return y };
        self.net.map(Kernel::Add, &[y, bias])
    }
}
