//! How an aclnn operator is told of its arguments.

use super::{Cann, Strided, Tensor};
use crate::ffi::{acl, aclnn};

/// The descriptors of one call, which are destroyed after its launch.
pub struct Descriptors {
    cann: &'static Cann,
    tensors: Vec<aclnn::Tensor>,
    lists: Vec<aclnn::List>,
    scalars: Vec<aclnn::Scalar>,
    arrays: Vec<aclnn::IntArray>,
}

/// How an operator is to see a tensor.
#[derive(Clone, Copy, PartialEq)]
pub enum View {
    Plain,
    /// With its last two dimensions exchanged, if it has two.
    Transposed,
}

impl Descriptors {
    pub fn new(cann: &'static Cann) -> Self {
        let (tensors, lists, scalars, arrays) = Default::default();
        Self { cann, tensors, lists, scalars, arrays }
    }

    pub fn scalar(&mut self, mut value: f32) -> aclnn::Scalar {
        let create = self.cann.compute().nnopbase.aclCreateScalar;
        // SAFETY: it copies one f32.
        let scalar = unsafe { create((&raw mut value).cast(), acl::ACL_FLOAT) };
        self.scalars.push(scalar);
        scalar
    }

    /// A list of one axis.
    pub fn axis(&mut self, axis: i64) -> aclnn::IntArray {
        // SAFETY: it copies one number.
        let array = unsafe { (self.cann.compute().nnopbase.aclCreateIntArray)(&axis, 1) };
        self.arrays.push(array);
        array
    }

    pub fn strided(&mut self, view: Strided) -> aclnn::Tensor {
        let axes = view.axes().iter().map(|&(size, stride)| (size as i64, stride as i64));
        let (dims, strides): (Vec<_>, Vec<_>) = axes.unzip();
        let stored = (view.region.bytes() / view.ty.bytes()) as i64;
        // SAFETY: it copies the three arrays, whose lengths it is given.
        let descriptor = unsafe {
            (self.cann.compute().nnopbase.aclCreateTensor)(
                dims.as_ptr(),
                dims.len() as u64,
                view.ty.code(),
                strides.as_ptr(),
                view.offset as i64,
                acl::ACL_FORMAT_ND,
                &stored,
                1,
                view.region.pointer(),
            )
        };
        self.tensors.push(descriptor);
        descriptor
    }

    pub fn tensor(&mut self, tensor: Tensor) -> aclnn::Tensor {
        self.view(tensor, View::Plain)
    }

    pub fn view(&mut self, tensor: Tensor, view: View) -> aclnn::Tensor {
        let descriptor = self.create(tensor, view);
        self.tensors.push(descriptor);
        descriptor
    }

    /// A list of one.
    pub fn list(&mut self, tensor: Tensor, view: View) -> aclnn::List {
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
            self.scalars.iter().for_each(|&scalar| _ = (functions.aclDestroyScalar)(scalar));
            self.arrays.iter().for_each(|&array| _ = (functions.aclDestroyIntArray)(array));
        }
    }
}

/// The stored shape of an int8 matrix in the NZ layout.
pub fn int8_tiles(matrix: Tensor) -> [usize; 4] {
    [matrix.dim(1) / 32, matrix.dim(0) / 16, 16, 32]
}
