//! The aclnn operators, which do what ATB has no operation for.

use std::collections::HashMap;
use std::ptr::null_mut;

use super::{Cann, Fault, Outcome, Tensor};
use crate::ffi::{Handle, aclnn, symbol};

/// An operator and its arguments.
#[derive(Clone, Copy, Debug)]
pub enum Operator<'a> {
    /// Rounds each row to int8, and gives its scale.
    DynamicQuant { x: Tensor<'a>, out: Tensor<'a>, scales: Tensor<'a> },
    /// Rounds each row to int8 and multiplies, on the 310P. The weight is NZ `[n, k]`.
    QuantMatmulDequant { x: Tensor<'a>, weight: Tensor<'a>, scale: Tensor<'a>, out: Tensor<'a> },
    /// `x * ((weight + offset) * scale)ᵀ`, for a weight `[n, k]`. A `group` of 0 is a whole row.
    WeightQuantMatmul {
        x: Tensor<'a>,
        weight: Tensor<'a>,
        scale: Tensor<'a>,
        offset: Tensor<'a>,
        group: usize,
        out: Tensor<'a>,
    },
    /// A product for each of the weights `[groups, n, k]`, with the rows up to its entry of `ends`.
    GroupedMatmul { x: Tensor<'a>, weights: Tensor<'a>, ends: Tensor<'a>, out: Tensor<'a> },
    /// The largest of each row in falling order, and their i64 columns.
    Topk { x: Tensor<'a>, values: Tensor<'a>, indices: Tensor<'a> },
}

/// The two functions of each operator that has been used.
#[derive(Default)]
pub(super) struct Operators(HashMap<&'static str, (Handle, aclnn::Launch)>);

/// The descriptors of one call, which are destroyed after its launch.
struct Descriptors {
    cann: &'static Cann,
    tensors: Vec<aclnn::Tensor>,
    lists: Vec<aclnn::List>,
}

impl Operator<'_> {
    pub fn name(&self) -> &'static str {
        match self {
            Self::DynamicQuant { .. } => "aclnnDynamicQuant",
            Self::QuantMatmulDequant { .. } => "aclnnQuantMatmulDequant",
            Self::WeightQuantMatmul { .. } => "aclnnWeightQuantBatchMatmulV2",
            Self::GroupedMatmul { .. } => "aclnnGroupedMatmulV4",
            Self::Topk { .. } => "aclnnTopk",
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
                    let [w, scale, offset] = [weight, scale, offset].map(|tensor| {
                        let view = if weight.is_nz { View::Plain } else { View::Transposed };
                        made.view(tensor, view)
                    });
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
        let mut made = Descriptors { cann, tensors: Vec::new(), lists: Vec::new() };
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

/// How an operator is to see a tensor.
#[derive(Clone, Copy, PartialEq)]
enum View {
    Plain,
    /// With its last two dimensions exchanged, if it has two.
    Transposed,
}

impl Descriptors {
    fn tensor(&mut self, tensor: Tensor) -> aclnn::Tensor {
        self.view(tensor, View::Plain)
    }

    fn view(&mut self, tensor: Tensor, view: View) -> aclnn::Tensor {
        let descriptor = self.create(tensor, view);
        self.tensors.push(descriptor);
        descriptor
    }

    /// A list of one.
    fn list(&mut self, tensor: Tensor, view: View) -> aclnn::List {
        let descriptor = self.create(tensor, view);
        // SAFETY: it reads one descriptor, which the list then owns.
        let list = unsafe { (self.cann.compute().nnopbase.aclCreateTensorList)(&descriptor, 1) };
        self.lists.push(list);
        list
    }

    fn create(&self, tensor: Tensor, view: View) -> aclnn::Tensor {
        let (mut dims, rank) = (tensor.dims().to_vec(), tensor.dims().len());
        let mut strides: Vec<i64> = (1..=rank).map(|next| dims[next..].iter().product()).collect();
        let stored = match tensor.is_nz && rank == 2 {
            true => int8_tiles(tensor).map(|size| size as i64).to_vec(),
            false => dims.clone(),
        };
        if view == View::Transposed && rank >= 2 {
            dims.swap(rank - 2, rank - 1);
            strides.swap(rank - 2, rank - 1);
        }
        // SAFETY: it copies the three arrays, whose lengths it is given.
        unsafe {
            (self.cann.compute().nnopbase.aclCreateTensor)(
                dims.as_ptr(),
                rank as u64,
                tensor.ty.code(),
                strides.as_ptr(),
                0,
                tensor.format(),
                stored.as_ptr(),
                stored.len() as u64,
                tensor.region.pointer(),
            )
        }
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        let functions = &self.cann.compute().nnopbase;
        // SAFETY: each was created here, and is destroyed once.
        unsafe {
            self.tensors.iter().for_each(|&tensor| _ = (functions.aclDestroyTensor)(tensor));
            self.lists.iter().for_each(|&list| _ = (functions.aclDestroyTensorList)(list));
        }
    }
}

/// The stored shape of an int8 matrix in the NZ layout.
fn int8_tiles(matrix: Tensor) -> [usize; 4] {
    [matrix.dim(1) / 32, matrix.dim(0) / 16, 16, 32]
}
