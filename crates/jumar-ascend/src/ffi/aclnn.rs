//! The descriptors of `libnnopbase.so`, and the operators of the chip's kernels package.
//!
//! Operator `X` is two functions. `aclnnXGetWorkspaceSize`, whose type is named `aclnnX` here,
//! checks the arguments and gives an executor. `aclnnX` is a [`Launch`], and uses the executor up.

use std::ffi::c_char;

use super::Handle;

pub const ACLNN_ERR_INNER_FIND_KERNEL_ERROR: i32 = 561003;
pub const ACLNN_ERR_INNER_NULLPTR: i32 = 561103;
pub const ACLNN_ERR_INNER_OPP_KERNEL_PKG_NOT_FOUND: i32 = 561112;

/// An `aclTensor *`, which is null for an optional argument that is left out.
pub type Tensor = Handle;
/// An `aclTensorList *`.
pub type List = Handle;
/// An `aclScalar *`.
pub type Scalar = Handle;
/// An `aclIntArray *`.
pub type IntArray = Handle;

functions! {
    /// Destroying a list destroys its tensors too.
    Nnopbase {
        fn aclnnInit(*const c_char) -> i32;
        fn aclCreateTensor(*const i64, u64, i32, *const i64, i64, i32, *const i64, u64, Handle) -> Tensor;
        fn aclDestroyTensor(Tensor) -> i32;
        fn aclCreateTensorList(*const Tensor, u64) -> List;
        fn aclDestroyTensorList(List) -> i32;
        fn aclCreateScalar(Handle, i32) -> Scalar;
        fn aclDestroyScalar(Scalar) -> i32;
        fn aclCreateIntArray(*const i64, u64) -> IntArray;
        fn aclDestroyIntArray(IntArray) -> i32;
    }
}

/// Takes the workspace, its size, the executor and the stream.
pub type Launch = unsafe extern "C" fn(Handle, u64, Handle, Handle) -> i32;

pub type aclnnDynamicQuant = unsafe extern "C" fn(
    x: Tensor,
    smoothScales: Tensor,
    y: Tensor,
    scale: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnQuantMatmulDequant = unsafe extern "C" fn(
    x: Tensor,
    weight: Tensor,
    weightScale: Tensor,
    bias: Tensor,
    xScale: Tensor,
    xOffset: Tensor,
    smoothScale: Tensor,
    xQuantMode: *mut c_char,
    transposeWeight: bool,
    out: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnWeightQuantBatchMatmulV2 = unsafe extern "C" fn(
    x: Tensor,
    weight: Tensor,
    antiquantScale: Tensor,
    antiquantOffset: Tensor,
    quantScale: Tensor,
    quantOffset: Tensor,
    bias: Tensor,
    antiquantGroupSize: i32,
    y: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnGroupedMatmulV4 = unsafe extern "C" fn(
    x: List,
    weight: List,
    bias: List,
    scale: List,
    offset: List,
    antiquantScale: List,
    antiquantOffset: List,
    perTokenScale: List,
    groupList: Tensor,
    activationInput: List,
    activationQuantScale: List,
    activationQuantOffset: List,
    splitItem: i64,
    groupType: i64,
    groupListType: i64,
    actType: i64,
    out: List,
    activationFeatureOut: List,
    dynQuantScaleOut: List,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnTopk = unsafe extern "C" fn(
    x: Tensor,
    k: i64,
    dim: i64,
    largest: bool,
    sorted: bool,
    values: Tensor,
    indices: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnInplaceCopy = unsafe extern "C" fn(
    selfRef: Tensor,
    src: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnMul = unsafe extern "C" fn(
    x: Tensor,
    other: Tensor,
    out: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnAdd = unsafe extern "C" fn(
    x: Tensor,
    other: Tensor,
    alpha: Scalar,
    out: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnDiv = unsafe extern "C" fn(
    x: Tensor,
    other: Tensor,
    out: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnAbs = unsafe extern "C" fn(
    x: Tensor,
    out: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnClampMin = unsafe extern "C" fn(
    x: Tensor,
    clipValueMin: Scalar,
    out: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnAmax = unsafe extern "C" fn(
    x: Tensor,
    dim: IntArray,
    keepDim: bool,
    out: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnSoftmax = unsafe extern "C" fn(
    x: Tensor,
    dim: i64,
    out: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnExp = unsafe extern "C" fn(
    x: Tensor,
    out: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnCumsum = unsafe extern "C" fn(
    x: Tensor,
    dim: i64,
    dtype: i32,
    out: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnSoftplus = unsafe extern "C" fn(
    x: Tensor,
    beta: Scalar,
    threshold: Scalar,
    out: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnBatchMatMul = unsafe extern "C" fn(
    x: Tensor,
    mat2: Tensor,
    out: Tensor,
    cubeMathType: i8,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnMax = unsafe extern "C" fn(
    x: Tensor,
    out: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnMin = unsafe extern "C" fn(
    x: Tensor,
    out: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;

pub type aclnnScatterNdUpdate = unsafe extern "C" fn(
    varRef: Tensor,
    indices: Tensor,
    updates: Tensor,
    workspaceSize: *mut u64,
    executor: *mut Handle,
) -> i32;
