//! Lowers linear layers, gated MLPs and experts.

use std::collections::HashMap;

use jumar_graph::{Activation, Bits, Experts, Graph, Matrix, Result, Value};

use super::emitter::{Emitter, Placed};
use super::{Action, Routing, Slot};
use crate::columns::Columns;
use crate::device::{Operation, Type};
use crate::form::Form;
use crate::weights::{Kernel, Linear};

/// The bits of the scale and the offset with which a static layer quantizes its input.
type InputStep = Option<[u32; 2]>;

pub struct Products<'a> {
    /// What float matrices are quantized to while they load.
    asked: HashMap<&'a Matrix, Bits>,
    /// The integers and row scales that have been made of a buffer with rows of some width, for
    /// layers that share an input.
    quantized: HashMap<(usize, usize, InputStep), [Slot; 2]>,
}

/// Rows to multiply, by one matrix or by each row's expert.
#[derive(Clone, Copy)]
pub struct Input {
    pub x: Placed,
    pub routing: Option<Routing<Slot>>,
}

impl<'g> Products<'g> {
    pub fn new(graph: &'g Graph, quantize: Option<Bits>) -> Self {
        let asked = Bits::of_matrices(std::slice::from_ref(graph), |_| quantize);
        Self { asked, quantized: HashMap::new() }
    }

    /// Multiplies by `members`; see [`Linear::members`]. `outputs` is the layout of each product.
    pub fn linear(
        &mut self,
        e: &mut Emitter,
        Input { x, routing }: Input,
        members: Vec<Vec<Matrix>>,
        outputs: Columns,
    ) -> Result<Placed> {
        let kernel =
            self.common_kernel(e, members.iter().flatten(), x.columns)?.unwrap_or(Kernel::Float);
        let (name, rows) = (members[0][0].path.clone(), x.slot.rows);
        let step = if routing.is_none() { input_step(e, kernel, &members[0][0]) } else { None };
        let Type::Half(half) = x.slot.ty else { unreachable!("only values are multiplied") };
        let columns = outputs.repeat(members[0].len());
        let out = Placed { slot: e.slot(rows, columns.padded(), x.slot.ty), columns };
        let linear =
            Linear::new((e.backend.chip.family, half), members, [x.columns, outputs], kernel);
        let quantizes = linear.quantizes_apart();
        let number = e.catalogue.add_linear(linear);
        let quantized = |e: &mut Emitter| {
            let integers = e.slot(rows, x.slot.width, Type::I8);
            match kernel {
                Kernel::Rescaled => vec![integers, e.slot(rows, 1, x.slot.ty), e.like(x).slot],
                _ => vec![integers, e.slot(rows, 1, Type::F32)],
            }
        };

        if let Some(Routing { ends, experts, .. }) = routing {
            let space = if quantizes { quantized(e) } else { vec![e.like(out).slot] };
            let writes = [&[out.slot][..], &space].concat();
            e.emit(Action::ExpertLinear(number), &[x.slot, ends, experts], &writes);
            return Ok(out);
        }
        let reads = match quantizes {
            false => &[x.slot][..],
            true => {
                self.quantized.entry((x.slot.buffer, x.slot.width, step)).or_insert_with(|| {
                    let slots = quantized(e);
                    e.emit(Action::Quantize(number), &[x.slot], &slots);
                    [slots[0], slots[1]]
                })
            }
        };
        e.emit(Action::Linear(number), reads, &[out.slot]);
        e.stages[e.stage].last_mut().expect("it was just emitted").name = name;
        Ok(out)
    }

    /// `activation(gate(x)) * up(x)`, where `pairs` are each member's gate and up projection.
    pub fn gated(
        &mut self,
        e: &mut Emitter,
        input: Input,
        pairs: &[[&Matrix; 2]],
        activation: Activation,
    ) -> Result<Placed> {
        let inner = Columns::plain(pairs[0][0].outputs());
        let kernel = self.common_kernel(e, pairs.iter().flatten().copied(), input.x.columns)?;
        let can_stack = |kernel| {
            pairs.iter().all(|[gate, up]| input_step(e, kernel, gate) == input_step(e, kernel, up))
        };
        let members = |sides: &[usize]| {
            pairs
                .iter()
                .map(|pair| sides.iter().map(|&side| pair[side].clone()).collect())
                .collect()
        };
        if activation == Activation::Silu
            && e.backend.uses(Form::SwiGlu)
            && kernel.is_some_and(can_stack)
        {
            let both = self.linear(e, input, members(&[0, 1]), inner)?;
            let out = e.place(both.slot.rows, inner);
            return Ok(e.launch(Operation::SwiGlu, &[both.slot], out));
        }
        let gate = self.linear(e, input, members(&[0]), inner)?;
        let up = self.linear(e, input, members(&[1]), inner)?;
        Ok(glu(e, gate, up, activation))
    }

    /// The host routes the rows, which keeps the reference's rule for ties and costs one wait.
    pub fn experts(
        &mut self,
        e: &mut Emitter,
        value: Value,
        [x, logits]: [Placed; 2],
        experts: &Experts,
    ) -> Result<Placed> {
        let (rows, columns) = (x.slot.rows, Columns::plain(x.columns.width()));
        let all = experts.exchanged.map_or(rows, |exchanged| exchanged.all);
        let [pairs, all_pairs] = [rows, all].map(|it| it.dim.times(it.times * experts.chosen));
        let routing = Routing {
            rows: e.slot(pairs, 1, Type::I32),
            experts: e.slot(all_pairs, 1, Type::I32),
            ends: e.slot(all, experts.held.len(), Type::I64),
            places: e.slot(pairs, 1, Type::I32),
            shares: e.slot(pairs, 1, e.half()),
        };
        if let jumar_graph::Routing::Sigmoid(routing) = &experts.routing {
            e.checkpoint.check_parameter(&routing.bias)?;
            e.catalogue.add_host_parameter(&routing.bias);
        }
        let (gather, sorted) = (Operation::Gather { axis: 0 }, e.place(all_pairs, x.columns));
        if experts.exchanged.is_some() {
            let action = Action::Dispatch { value, columns: [x.columns, logits.columns] };
            let writes = [sorted.slot, routing.experts, routing.ends, routing.shares];
            e.emit(action, &[x.slot, logits.slot], &writes);
        } else {
            let writes =
                [routing.rows, routing.experts, routing.ends, routing.places, routing.shares];
            e.emit(Action::Route { value, logits: logits.columns }, &[logits.slot], &writes);
            e.launch(gather, &[x.slot, routing.rows], sorted);
        }

        let routed = |x| Input { x, routing: Some(routing) };
        let gates: Vec<_> = experts.held.iter().map(|expert| [&expert.gate, &expert.up]).collect();
        let inner = self.gated(e, routed(sorted), &gates, experts.activation)?;
        let downs = experts.held.iter().map(|expert| vec![expert.down.clone()]).collect();
        let results = self.linear(e, routed(inner), downs, columns)?;

        let (terms, sum) = (e.place(pairs, columns), e.place(rows, columns));
        if experts.exchanged.is_some() {
            e.emit(
                Action::Combine { chosen: experts.chosen, columns },
                &[results.slot],
                &[terms.slot],
            );
        } else {
            e.launch(gather, &[results.slot, routing.places], terms);
        }
        e.launch(Operation::Multiply, &[terms.slot, routing.shares], terms);
        e.emit(Action::SumTerms(experts.chosen), &[terms.slot], &[sum.slot]);
        Ok(sum)
    }

    /// The kernel of all these matrices, unless they need different ones.
    fn common_kernel<'a>(
        &self,
        e: &Emitter,
        matrices: impl Iterator<Item = &'a Matrix>,
        inputs: Columns,
    ) -> Result<Option<Kernel>> {
        let kernel = |matrix: &Matrix| {
            let (encoding, asked) = (e.checkpoint.encoding(matrix)?, self.asked.get(matrix));
            Ok(Kernel::choose(e.backend, (matrix, inputs), encoding, asked.copied()))
        };
        let mut kernels = matrices.map(kernel).collect::<Result<Vec<_>>>()?;
        kernels.dedup();
        Ok(Some(kernels[0]).filter(|_| kernels.len() == 1))
    }
}

/// Each head of `x` times its own matrix. The kernel has no int8 form, so such weights are widened.
pub fn head_linear(e: &mut Emitter, x: Value, heads: &[Matrix]) -> Result<Placed> {
    heads.iter().try_for_each(|matrix| e.checkpoint.encoding(matrix).map(drop))?;
    let [inputs, outputs] = [heads[0].inputs(), heads[0].outputs()].map(Columns::plain);
    let members = heads.iter().map(|matrix| vec![matrix.clone()]).collect();
    let form = (e.backend.chip.family, e.backend.half());
    let mut linear = Linear::new(form, members, [inputs, outputs], Kernel::Float);
    // The chips that use NZ lack that kernel. They run a batched product, whose weights are ND,
    // and whose result has each head's rows together.
    let is_batched = std::mem::take(&mut linear.is_nz);
    let (number, x) = (e.catalogue.add_linear(linear), e.laid_out(x, inputs.repeat(heads.len())));
    let out = e.place(x.slot.rows, outputs.repeat(heads.len()));
    let writes: Vec<_> =
        [out.slot].into_iter().chain(is_batched.then(|| e.like(out).slot)).collect();
    e.emit(Action::HeadLinear(number), &[x.slot], &writes);
    Ok(out)
}

/// `activation(gate) * up`, for two values of one layout.
pub fn glu(e: &mut Emitter, gate: Placed, up: Placed, activation: Activation) -> Placed {
    let out = e.like(gate);
    e.launch(activation.into(), &[gate.slot], out);
    e.launch(Operation::Multiply, &[out.slot, up.slot], out)
}

/// Layers with equal steps can share one quantized input, as those of msModelSlim do. This is the
/// one thing that compiling reads beyond headers. A plan may be made without the weights, and then
/// takes all steps to be equal; a tensor that cannot be read fails the load.
fn input_step(e: &Emitter, kernel: Kernel, matrix: &Matrix) -> InputStep {
    (kernel == Kernel::Static).then(|| {
        let input = e.checkpoint.read_affine(matrix).unwrap_or_default().input;
        [input.scale, input.offset].map(f32::to_bits)
    })
}
