//! Launches the kernels of a linear layer.

use jumar_graph::{AdapterRows, Rows};

use super::run::{Ran, Run};
use crate::device::{Operation, Operator, Strided, Tensor};
use crate::form::Form;
use crate::weights::{Kernel, Part};

/// The number of a linear layer, and which of its members.
pub type Member = (usize, usize);

impl Run<'_> {
    /// Rounds `x` to the integers that begin `space`. A dynamic layer also gives each row's scale.
    pub fn quantize(&mut self, (number, member): Member, x: Tensor, space: &[Tensor]) -> Ran {
        let linear = &self.weights.catalogue.linears[number];
        let part = |part| linear.tensor(self.weights.memory, part, member);
        let x = match (linear.kernel, space) {
            (Kernel::Static, _) => x,
            (Kernel::Rescaled, &[_, peaks, unit]) => {
                // A row of zeros must not be divided by zero.
                let least = half::f16::MIN_POSITIVE.to_f32();
                for operator in [
                    Operator::Abs { x, out: unit },
                    Operator::RowMax { x: unit, out: peaks },
                    Operator::AtLeast { x: peaks, least, out: peaks },
                    Operator::Divide { a: x, b: peaks, out: unit },
                ] {
                    self.stream.launch_operator(operator)?;
                }
                unit
            }
            // ATB's own operation takes no row of more than 7,552 in bf16, and most MLPs have one.
            (_, &[out, scales]) => {
                return Ok(self.stream.launch_operator(Operator::DynamicQuant {
                    x,
                    out,
                    scales,
                })?);
            }
            _ => unreachable!("lowering gives each kernel its space"),
        };
        let inputs = [x, part(Part::InputScale), part(Part::InputOffset)];
        Ok(self.stream.launch(Operation::Quantize, &inputs, &space[..1])?)
    }

    /// Adds the product of `x` by a float layer to an f32 `sum`.
    pub fn accumulate(&mut self, number: usize, x: Tensor, sum: Tensor) -> Ran {
        let linear = &self.weights.catalogue.linears[number];
        let [weight, bias] =
            [Part::Weight, Part::Bias].map(|part| linear.tensor(self.weights.memory, part, 0));
        self.stream.launch(Operation::Accumulate, &[x, weight, sum], &[sum])?;
        if linear.has_bias { self.add_wide(sum, bias) } else { Ok(()) }
    }

    /// Adds a `term` of 16 bits to an f32 `sum`.
    pub fn add_wide(&mut self, sum: Tensor, term: Tensor) -> Ran {
        Ok(self.stream.launch_operator(Operator::Add { a: sum, b: term, out: sum })?)
    }

    /// With `space` for the result, it runs as a batched product.
    pub fn head_linear(
        &mut self,
        number: usize,
        [x, out]: [Tensor; 2],
        space: Option<Tensor>,
    ) -> Ran {
        let (linear, memory) = (&self.weights.catalogue.linears[number], self.weights.memory);
        let (heads, weights) = (linear.members.len(), linear.stack(memory, Part::Weight));
        let by_head = |it: Tensor| it.shaped(&[it.dim(0), heads, it.dim(1) / heads]);
        if let Some(space) = space {
            let exchanged = |it: Tensor| Strided::from(it).permuted(&[1, 0, 2]);
            let products = space.shaped(&[heads, out.dim(0), linear.width()]);
            self.matmul(exchanged(by_head(x)), Strided::from(weights).transposed(), products)?;
            self.copy(exchanged(products), by_head(out))?;
        } else {
            self.stream.launch(Operation::HeadLinear, &[by_head(x), weights], &[by_head(out)])?;
        }
        match linear.has_bias {
            true => self.add(out, linear.stack(memory, Part::Bias).shaped(&[1, out.dim(1)])),
            false => Ok(()),
        }
    }

    /// One launch for each run of `rows` that takes an adapter.
    pub fn adapter(&mut self, number: usize, rows: Rows, [x, out]: [Tensor; 2]) -> Ran {
        let (factor, memory) = (&self.weights.catalogue.factors[number], self.weights.memory);
        self.stream.zero(out.region())?;
        for AdapterRows { slot, rows, .. } in self.step.adapted(rows) {
            let [x, out] = [x, out].map(|it| it.rows(rows.clone()));
            let inputs = [x, factor.tensor(memory, Part::Weight, *slot)];
            self.stream.launch(Operation::Linear { has_bias: false }, &inputs, &[out])?;
        }
        Ok(())
    }

    /// `x` is the input, or what [`Self::quantize`] made of it if the layer quantizes apart.
    pub fn linear(&mut self, (number, member): Member, x: &[Tensor], out: Tensor) -> Ran {
        let (linear, memory) = (&self.weights.catalogue.linears[number], self.weights.memory);
        let (part, stream) = (|part| linear.tensor(memory, part, member), &mut *self.stream);
        let (weight, half) = (part(Part::Weight), linear.half);
        match (linear.kernel, x) {
            (Kernel::Float, &[x]) if linear.has_bias && self.backend.uses(Form::FusedBias) => {
                let inputs = [x, weight, part(Part::Bias)];
                return Ok(stream.launch(Operation::Linear { has_bias: true }, &inputs, &[out])?);
            }
            (Kernel::Float, &[x]) => {
                stream.launch(Operation::Linear { has_bias: false }, &[x, weight], &[out])
            }
            (Kernel::Static | Kernel::Rescaled, &[q, peaks]) => {
                let inputs = [q, weight, part(Part::Offset), part(Part::Scale)];
                stream.launch(Operation::StaticLinear(half), &inputs, &[out])?;
                match linear.kernel {
                    Kernel::Rescaled => stream.launch(Operation::Multiply, &[out, peaks], &[out]),
                    _ => Ok(()),
                }
            }
            (Kernel::Dynamic, &[q, scales]) => {
                let inputs = [q, weight, part(Part::Scale), scales];
                stream.launch(Operation::PerTokenLinear(half), &inputs, &[out])
            }
            (Kernel::Dynamic, &[x]) => {
                let scale = part(Part::Scale);
                stream.launch_operator(Operator::QuantMatmulDequant { x, weight, scale, out })
            }
            (Kernel::WeightOnly { group, has_offsets, .. }, &[x]) => {
                let (scale, offset) = (part(Part::Scale), has_offsets.then(|| part(Part::Offset)));
                stream.launch_operator(Operator::WeightQuantMatmul {
                    x,
                    weight,
                    scale,
                    offset,
                    group,
                    out,
                })
            }
            _ => unreachable!("lowering gives each kernel its operands"),
        }?;
        if linear.has_bias {
            stream.launch(Operation::Add, &[out, part(Part::Bias)], &[out])?;
        }
        Ok(())
    }
}
