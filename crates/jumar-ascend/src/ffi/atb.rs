//! The C++ interface of `libatb.so`. What is used of it takes no type of the standard library, so
//! it is the same under both C++ ABIs.
//!
//! A parameter struct names only the fields that we set. The others must be zero, because newer
//! versions take their new fields from the reserved bytes.

use bytemuck::{Pod, Zeroable};

use super::Handle;

pub const ERROR_OUT_OF_DEVICE_MEMORY: i32 = 26;

pub const ACTIVATION_RELU: i32 = 1;
pub const ACTIVATION_GELU: i32 = 2;
pub const ACTIVATION_SWISH: i32 = 4;
pub const ACTIVATION_SWIGLU_FORWARD: i32 = 6;
pub const ACTIVATION_SIGMOID: i32 = 8;
pub const TANH_MODE: i32 = 0;
pub const NONE_MODE: i32 = 1;
pub const ELEWISE_ADD: i32 = 8;
pub const ELEWISE_MUL: i32 = 9;
pub const ELEWISE_QUANT_PER_CHANNEL: i32 = 17;
pub const PER_TOKEN: u8 = 2;
pub const MATMUL_EIN_SUM: u8 = 1;
pub const RMS_NORM_NORM: i32 = 1;
pub const LAYER_NORM_NORM: i32 = 1;
pub const K_CACHE_V_BYPASS: i32 = 1;
pub const K_CACHE_V_CACHE_NZ: i32 = 2;
pub const TYPE_DEQUANT_FUSION: i32 = 1;
pub const INT8_NZCACHE: u8 = 2;
pub const MASK_TYPE_NORM: i32 = 1;
pub const MASK_TYPE_SPEC: i32 = 3;
pub const CALC_TYPE_SPEC: i32 = 1;
pub const PA_ENCODER: i32 = 3;

pub const CREATE_CONTEXT: &str = "_ZN3atb13CreateContextEPPNS_7ContextE";
pub const DESTROY_CONTEXT: &str = "_ZN3atb14DestroyContextEPNS_7ContextE";
pub const DESTROY_OPERATION: &str = "_ZN3atb16DestroyOperationEPNS_9OperationE";

/// The symbol of `CreateOperation` for the parameter struct of this name.
pub fn create_operation(param: &str) -> String {
    format!("_ZN3atb15CreateOperationINS_5infer{}{param}EEEiRKT_PPNS_9OperationE", param.len())
}

pub type CreateContext = unsafe extern "C" fn(context: *mut Handle) -> i32;
pub type Destroy = unsafe extern "C" fn(object: Handle) -> i32;
pub type CreateOperation = unsafe extern "C" fn(param: *const u64, operation: *mut Handle) -> i32;

/// The start of the table of a `Context`'s virtual functions.
#[repr(C)]
pub struct ContextTable {
    pub destructors: [usize; 2],
    pub SetExecuteStream: unsafe extern "C" fn(context: Handle, stream: Handle) -> i32,
}

/// The start of the table of an `Operation`'s virtual functions.
#[repr(C)]
pub struct OperationTable {
    pub earlier: [usize; 6],
    pub Setup: unsafe extern "C" fn(Handle, *const VariantPack, *mut u64, Handle) -> i32,
    pub Execute: unsafe extern "C" fn(Handle, *const VariantPack, Handle, u64, Handle) -> i32,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Tensor {
    pub dtype: i32,
    pub format: i32,
    pub dims: [i64; 8],
    pub dimNum: u64,
    pub deviceData: usize,
    pub hostData: usize,
    pub dataSize: u64,
}

/// `SVector<Tensor>`. With no capacity and no heap, its elements are in `storage`.
#[derive(Zeroable)]
#[repr(C)]
pub struct SVector {
    pub capacity: usize,
    pub size: usize,
    pub storage: [Tensor; 65],
    pub heap: usize,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct VariantPack {
    pub inTensors: SVector,
    pub outTensors: SVector,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LinearParam {
    pub transposeA: u8,
    pub transposeB: u8,
    pub hasBias: u8,
    pub zero0: u8,
    pub outDataType: i32,
    pub enAccum: u8,
    pub matmulType: u8,
    pub quantMode: u8,
    pub zero1: [u8; 21],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RmsNormParam {
    pub layerType: i32,
    pub zero0: [u32; 2],
    pub epsilon: f32,
    pub layerNormEps: f64,
    pub zero1: [u32; 13],
    pub preNormEpsilon: f32,
    pub zero2: [u32; 7],
    pub postNormEpsilon: f32,
    pub zero3: [u32; 8],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LayerNormParam {
    pub layerType: i32,
    pub zero0: u32,
    pub epsilon: f32,
    pub beginNormAxis: i32,
    pub beginParamsAxis: i32,
    pub zero1: [u32; 29],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ActivationParam {
    pub activationType: i32,
    pub scale: f32,
    pub dim: i32,
    pub geluMode: i32,
    pub zero0: [u32; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ElewiseParam {
    pub elewiseType: i32,
    pub inputScale: f32,
    pub zero0: [u32; 11],
    pub outTensorType: i32,
    pub zero1: [u32; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RopeParam {
    pub rotaryCoeff: i32,
    pub zero0: [u32; 3],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct GatherParam {
    pub axis: i64,
    pub zero0: [u32; 6],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ReshapeAndCacheParam {
    pub zero0: u32,
    pub kvCacheCfg: i32,
    pub zero1: [u32; 4],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PagedAttentionParam {
    pub headNum: i32,
    pub qkScale: f32,
    pub kvHeadNum: i32,
    pub maskType: i32,
    pub zero0: u32,
    pub quantType: i32,
    pub outDataType: i32,
    pub hasQuantOffset: u8,
    pub zero1: [u8; 7],
    pub calcType: i32,
    pub zero2: [u32; 2],
    pub mlaVHeadSize: u32,
    pub zero3: [u32; 17],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct MultiLatentAttentionParam {
    pub headNum: i32,
    pub qkScale: f32,
    pub kvHeadNum: i32,
    pub zero0: [u32; 2],
    pub cacheMode: u8,
    pub zero1: [u8; 3],
    pub zero2: [u32; 10],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SelfAttentionParam {
    pub zero0: u32,
    pub outDataType: i32,
    pub headNum: i32,
    pub kvHeadNum: i32,
    pub qScale: f32,
    pub qkScale: f32,
    pub zero1: [u32; 2],
    pub calcType: i32,
    pub zero2: [u32; 27],
}
