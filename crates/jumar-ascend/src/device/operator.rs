//! The aclnn operators, which do what ATB has no operation for.

use std::collections::HashMap;
use std::ptr::null_mut;

use super::descriptors::{Descriptors, View, int8_tiles};
use super::{Cann, Fault, Outcome, Strided, Tensor};
use crate::ffi::{Handle, aclnn, symbol};

/// Lets a product round its f32 operands to 11 bits, without which only the 910B would take them.
const ALLOW_FP32_DOWN_PRECISION: i8 = 1;
/// Beyond this, the softplus of a number is that number in f32.
const SOFTPLUS_THRESHOLD: f32 = 20.0;

/// An operator and its arguments.
#[derive(Clone, Copy, Debug)]
pub enum Operator<'a> {
    /// Rounds each row to int8, and gives its scale.
    DynamicQuant { x: Tensor<'a>, out: Tensor<'a>, scales: Tensor<'a> },
    /// Rounds each row to int8 and multiplies, on the 310P. The weight is NZ `[n, k]`.
    QuantMatmulDequant { x: Tensor<'a>, weight: Tensor<'a>, scale: Tensor<'a>, out: Tensor<'a> },
    /// `x * ((weight + offset) * scale)ᵀ`, for an int8 weight `[n, k]`, or for i32 `[n, k / 8]` with
    /// four bits for each. A `group` of 0 is a whole row.
    WeightQuantMatmul {
        x: Tensor<'a>,
        weight: Tensor<'a>,
        scale: Tensor<'a>,
        offset: Option<Tensor<'a>>,
        group: usize,
        out: Tensor<'a>,
    },
    /// A product for each of the weights `[groups, n, k]`, with the rows up to its entry of `ends`.
    GroupedMatmul { x: Tensor<'a>, weights: Tensor<'a>, ends: Tensor<'a>, out: Tensor<'a> },
    /// The largest of each row in falling order, and their i64 columns.
    Topk { x: Tensor<'a>, values: Tensor<'a>, indices: Tensor<'a> },
    /// Broadcasts `from` to the shape of `to`, and converts it to that type.
    Copy { from: Strided, to: Strided },
    /// `a * b`, broadcast. ATB's own product takes no f32.
    Multiply { a: Strided, b: Strided, out: Tensor<'a> },
    /// `a + b`, broadcast. Unlike ATB's sum, it adds 16 bits to f32.
    Add { a: Tensor<'a>, b: Tensor<'a>, out: Tensor<'a> },
    /// `a / b`, broadcast.
    Divide { a: Tensor<'a>, b: Tensor<'a>, out: Tensor<'a> },
    /// `|x|`.
    Abs { x: Tensor<'a>, out: Tensor<'a> },
    /// `max(x, least)`.
    AtLeast { x: Tensor<'a>, least: f32, out: Tensor<'a> },
    /// The largest of each row of a matrix, as a column.
    RowMax { x: Tensor<'a>, out: Tensor<'a> },
    /// The softmax along the last axis.
    Softmax { x: Tensor<'a>, out: Tensor<'a> },
    /// `a [batch, m, k]` times `b [batch, k, n]`.
    BatchMatmul { a: Strided, b: Strided, out: Tensor<'a> },
    /// `exp(x)`.
    Exp { x: Tensor<'a>, out: Tensor<'a> },
    /// `ln(1 + exp(x))`.
    Softplus { x: Tensor<'a>, out: Tensor<'a> },
    /// The running totals of each row of a matrix.
    Cumsum { x: Tensor<'a>, out: Tensor<'a> },
    /// The largest of all elements.
    Max { x: Tensor<'a>, out: Tensor<'a> },
    /// The least of all elements.
    Min { x: Tensor<'a>, out: Tensor<'a> },
    /// Puts the rows of `from` at the `rows [m, 1]` of `to`.
    ScatterRows { from: Tensor<'a>, rows: Tensor<'a>, to: Tensor<'a> },
}

/// The two functions of each operator that has been used.
#[derive(Default)]
pub(super) struct Operators(HashMap<&'static str, (Handle, aclnn::Launch)>);

impl Operator<'_> {
    pub fn name(&self) -> &'static str {
        match self {
            Self::DynamicQuant { .. } => "aclnnDynamicQuant",
            Self::QuantMatmulDequant { .. } => "aclnnQuantMatmulDequant",
            Self::WeightQuantMatmul { .. } => "aclnnWeightQuantBatchMatmulV2",
            Self::GroupedMatmul { .. } => "aclnnGroupedMatmulV4",
            Self::Topk { .. } => "aclnnTopk",
            Self::Copy { .. } => "aclnnInplaceCopy",
            Self::Multiply { .. } => "aclnnMul",
            Self::Add { .. } => "aclnnAdd",
            Self::Divide { .. } => "aclnnDiv",
            Self::Abs { .. } => "aclnnAbs",
            Self::AtLeast { .. } => "aclnnClampMin",
            Self::RowMax { .. } => "aclnnAmax",
            Self::Softmax { .. } => "aclnnSoftmax",
            Self::BatchMatmul { .. } => "aclnnBatchMatMul",
            Self::Exp { .. } => "aclnnExp",
            Self::Softplus { .. } => "aclnnSoftplus",
            Self::Cumsum { .. } => "aclnnCumsum",
            Self::Max { .. } => "aclnnMax",
            Self::Min { .. } => "aclnnMin",
            Self::ScatterRows { .. } => "aclnnScatterNdUpdate",
        }
    }

    /// Has the operator check its arguments, and gives the status.
    ///
    /// # Safety
    /// `function` must be this operator's `GetWorkspaceSize`.
    unsafe fn plan(
        self,
        function: Handle,
        made: &mut Descriptors,
        (bytes, executor): (&mut u64, &mut Handle),
    ) -> i32 {
        use std::mem::transmute;
        let none = null_mut();
        // SAFETY: each arm gives the function its declared type, and descriptors that are alive.
        unsafe {
            match self {
                Self::DynamicQuant { x, out, scales } => {
                    let [x, out, scales] = [x, out, scales].map(|tensor| made.tensor(tensor));
                    let plan = transmute::<Handle, aclnn::aclnnDynamicQuant>(function);
                    plan(x, none, out, scales, bytes, executor)
                }
                Self::QuantMatmulDequant { x, weight, scale, out } => {
                    // It would take a weight of two dimensions to be ND, and reorder it.
                    let weight = weight.shaped(&int8_tiles(weight)).nz(true);
                    let [x, w, scale, out] = [x, weight, scale, out].map(|it| made.tensor(it));
                    let mode = c"pertoken".as_ptr().cast_mut();
                    let plan = transmute::<Handle, aclnn::aclnnQuantMatmulDequant>(function);
                    plan(x, w, scale, none, none, none, none, mode, true, out, bytes, executor)
                }
                Self::WeightQuantMatmul { x, weight, scale, offset, group, out } => {
                    // The 310P takes an NZ weight as it is, and the 910B its transpose.
                    let view = if weight.is_nz { View::Plain } else { View::Transposed };
                    let [w, scale] = [weight, scale].map(|tensor| made.view(tensor, view));
                    let offset = offset.map_or(none, |offset| made.view(offset, view));
                    let (x, out, group) = (made.tensor(x), made.tensor(out), group as i32);
                    let plan = transmute::<Handle, aclnn::aclnnWeightQuantBatchMatmulV2>(function);
                    plan(x, w, scale, offset, none, none, none, group, out, bytes, executor)
                }
                Self::GroupedMatmul { x, weights, ends, out } => {
                    let (x, out) = (made.list(x, View::Plain), made.list(out, View::Plain));
                    let (w, ends) = (made.list(weights, View::Transposed), made.tensor(ends));
                    // One output, with groups along the rows, given as running totals.
                    let (split, axis, kind, activation) = (2, 0, 0, 0);
                    transmute::<Handle, aclnn::aclnnGroupedMatmulV4>(function)(
                        x, w, none, none, none, none, none, none, ends, none, none, none, split,
                        axis, kind, activation, out, none, none, bytes, executor,
                    )
                }
                Self::Topk { x, values, indices } => {
                    let count = values.dim(1) as i64;
                    let [x, values, indices] = [x, values, indices].map(|it| made.tensor(it));
                    let plan = transmute::<Handle, aclnn::aclnnTopk>(function);
                    plan(x, count, 1, true, true, values, indices, bytes, executor)
                }
                Self::Copy { from, to } => {
                    let plan = transmute::<Handle, aclnn::aclnnInplaceCopy>(function);
                    plan(made.strided(to), made.strided(from), bytes, executor)
                }
                Self::Multiply { a, b, out } => {
                    let plan = transmute::<Handle, aclnn::aclnnMul>(function);
                    plan(made.strided(a), made.strided(b), made.tensor(out), bytes, executor)
                }
                Self::Add { a, b, out } => {
                    let [a, b, out] = [a, b, out].map(|tensor| made.tensor(tensor));
                    let plan = transmute::<Handle, aclnn::aclnnAdd>(function);
                    plan(a, b, made.scalar(1.0), out, bytes, executor)
                }
                Self::Divide { a, b, out } => {
                    let plan = transmute::<Handle, aclnn::aclnnDiv>(function);
                    plan(made.tensor(a), made.tensor(b), made.tensor(out), bytes, executor)
                }
                Self::Abs { x, out } => {
                    let plan = transmute::<Handle, aclnn::aclnnAbs>(function);
                    plan(made.tensor(x), made.tensor(out), bytes, executor)
                }
                Self::AtLeast { x, least, out } => {
                    let plan = transmute::<Handle, aclnn::aclnnClampMin>(function);
                    plan(made.tensor(x), made.scalar(least), made.tensor(out), bytes, executor)
                }
                Self::RowMax { x, out } => {
                    let plan = transmute::<Handle, aclnn::aclnnAmax>(function);
                    plan(made.tensor(x), made.axis(1), true, made.tensor(out), bytes, executor)
                }
                Self::Softmax { x, out } => {
                    let plan = transmute::<Handle, aclnn::aclnnSoftmax>(function);
                    plan(made.tensor(x), -1, made.tensor(out), bytes, executor)
                }
                Self::BatchMatmul { a, b, out } => {
                    let (a, b, out) = (made.strided(a), made.strided(b), made.tensor(out));
                    let plan = transmute::<Handle, aclnn::aclnnBatchMatMul>(function);
                    plan(a, b, out, ALLOW_FP32_DOWN_PRECISION, bytes, executor)
                }
                Self::Exp { x, out } => {
                    let plan = transmute::<Handle, aclnn::aclnnExp>(function);
                    plan(made.tensor(x), made.tensor(out), bytes, executor)
                }
                Self::Softplus { x, out } => {
                    let [beta, threshold] = [1.0, SOFTPLUS_THRESHOLD].map(|it| made.scalar(it));
                    let plan = transmute::<Handle, aclnn::aclnnSoftplus>(function);
                    plan(made.tensor(x), beta, threshold, made.tensor(out), bytes, executor)
                }
                Self::Cumsum { x, out } => {
                    let plan = transmute::<Handle, aclnn::aclnnCumsum>(function);
                    plan(made.tensor(x), 1, out.ty.code(), made.tensor(out), bytes, executor)
                }
                Self::Max { x, out } => {
                    let plan = transmute::<Handle, aclnn::aclnnMax>(function);
                    plan(made.tensor(x), made.tensor(out), bytes, executor)
                }
                Self::Min { x, out } => {
                    let plan = transmute::<Handle, aclnn::aclnnMin>(function);
                    plan(made.tensor(x), made.tensor(out), bytes, executor)
                }
                Self::ScatterRows { from, rows, to } => {
                    let plan = transmute::<Handle, aclnn::aclnnScatterNdUpdate>(function);
                    plan(made.tensor(to), made.tensor(rows), made.tensor(from), bytes, executor)
                }
            }
        }
    }
}

impl Operators {
    /// Queues one launch. `workspace` is asked for as many bytes as the launch needs.
    pub fn launch(
        &mut self,
        (cann, stream): (&'static Cann, Handle),
        operator: Operator,
        workspace: impl FnOnce(usize) -> Outcome<Handle>,
    ) -> Outcome {
        let name = operator.name();
        let (plan, launch) = self.find(cann, name)?;
        let mut made = Descriptors::new(cann);
        let (mut bytes, mut executor) = (0, null_mut());
        // SAFETY: the function was found by this operator's name.
        cann.check(name, unsafe { operator.plan(plan, &mut made, (&mut bytes, &mut executor)) })?;
        let space = workspace(bytes as usize)?;
        // SAFETY: the executor is new, and the workspace has that many bytes.
        cann.check(name, unsafe { launch(space, bytes, executor, stream) })
    }

    fn find(&mut self, cann: &Cann, name: &'static str) -> Outcome<(Handle, aclnn::Launch)> {
        if let Some(&functions) = self.0.get(name) {
            return Ok(functions);
        }
        let planner = format!("{name}GetWorkspaceSize");
        // SAFETY: the first is only kept as an address, and the second is every launch's type.
        let both =
            |&library| unsafe { symbol(library, &planner).ok().zip(symbol(library, name).ok()) };
        let found = cann.compute().operators.iter().find_map(both);
        Ok(*self.0.entry(name).or_insert(found.ok_or_else(|| Fault::missing(name.into()))?))
    }
}
