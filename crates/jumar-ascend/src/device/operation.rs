//! ATB's operations: their parameters, and the context that launches them.

use std::ptr::null_mut;

use bytemuck::{Pod, Zeroable};
use jumar_graph::Activation;

use super::{Cann, Fault, Outcome, Tensor, Type};
use crate::ffi::{Handle, acl, atb, symbol};
use crate::half::Half;

/// An operation and its parameters. Each variant lists its inputs, and has one output unless it
/// says otherwise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// `x [m, k]`, `weight [n, k]`, and perhaps `bias [1, n]`.
    Linear { has_bias: bool },
    /// `x`, `weight` and an f32 `sum [m, n]`, which is its output too.
    Accumulate,
    /// Int8 `x` and `weight`, then i32 `bias [1, n]` and `scale [1, n]`.
    StaticLinear(Half),
    /// Int8 `x` and `weight`, then f32 `scale [n]` and `row_scale [m]`.
    PerTokenLinear(Half),
    /// `x [m, heads, k]` and `weight [heads, n, k]`.
    HeadLinear,
    /// `x`, `scale` and int8 `offset`, which have one element, or one for each column.
    Quantize,
    /// `x` and `gain`.
    RmsNorm { epsilon: f32 },
    /// `x [m, n]`, `gain` and `bias`.
    LayerNorm { epsilon: f32 },
    /// `x`.
    Swish,
    /// `x`.
    Sigmoid,
    /// `x`, in f32.
    Relu,
    /// `x`.
    Gelu { is_exact: bool },
    /// The gate and the gated value, side by side in each row.
    SwiGlu,
    /// `a` and `b`, which is broadcast.
    Add,
    /// `a` and `b`, which is broadcast.
    Multiply,
    /// `q`, `k`, `cos`, `sin`, and the number of rows. Its outputs are `q` and `k`.
    Rope,
    /// `x`, and indices along `axis`.
    Gather { axis: i64 },
    /// `k`, `v`, the cache's keys and values, and the slots. Its outputs are the keys and values.
    WriteCache,
    /// `k`, a cache that has only keys, and the slots. Its output is the cache.
    WriteKeys,
    /// As `WriteCache`, for int8 latents and their rotary keys, which a 910B keeps in NZ.
    WriteStrips,
    /// `q`, the cache's keys and values, the block table, and each row's length.
    Decode(Attention),
    /// The inputs of a decode, and then a mask for each row.
    MaskedDecode(Attention),
    /// The inputs of a decode but for the values, which are the first `rank` elements of the keys.
    LatentDecode { attention: Attention, rank: usize },
    /// The inputs of a decode over an int8 cache, and perhaps its mask. Then an f32 scale and an
    /// i32 offset for each channel of the keys, and those of the values: `x = (c + offset) * scale`.
    Int8Decode { attention: Attention, is_masked: bool },
    /// Int8 `q`, rotary `q`, the caches of both parts, the table and the lengths. Then for each head
    /// an f32 scale of its integer scores, and one of its result.
    Int8LatentDecode(Attention),
    /// `q`, the cache, a table row and a length for each sequence, the mask, and the query counts.
    Chunk(Attention),
    /// `q`, `k`, `v`, and each segment's length.
    Segments(Attention),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub scale: f32,
}

/// ATB's context on one stream, with the operations that have been created for it.
pub(super) struct Context {
    cann: &'static Cann,
    handle: Handle,
    operations: Vec<(Operation, Handle)>,
    pack: Box<atb::VariantPack>,
}

impl From<Activation> for Operation {
    fn from(activation: Activation) -> Self {
        match activation {
            Activation::Silu => Self::Swish,
            Activation::Gelu => Self::Gelu { is_exact: true },
            Activation::GeluTanh => Self::Gelu { is_exact: false },
            Activation::Sigmoid => Self::Sigmoid,
        }
    }
}

impl Operation {
    /// ATB's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Linear { .. } | Self::Accumulate | Self::HeadLinear => "Linear",
            Self::StaticLinear(_) | Self::PerTokenLinear(_) => "Linear",
            Self::Quantize | Self::Add | Self::Multiply => "Elewise",
            Self::RmsNorm { .. } => "RmsNorm",
            Self::LayerNorm { .. } => "LayerNorm",
            Self::Swish | Self::Sigmoid | Self::Relu | Self::Gelu { .. } | Self::SwiGlu => {
                "Activation"
            }
            Self::Rope => "Rope",
            Self::Gather { .. } => "Gather",
            Self::WriteCache | Self::WriteKeys | Self::WriteStrips => "ReshapeAndCache",
            Self::Decode(_)
            | Self::MaskedDecode(_)
            | Self::LatentDecode { .. }
            | Self::Int8Decode { .. }
            | Self::Chunk(_) => "PagedAttention",
            Self::Int8LatentDecode(_) => "MultiLatentAttention",
            Self::Segments(_) => "SelfAttention",
        }
    }

    /// Its parameter struct, aligned as C++ would have it.
    fn parameters(self) -> Vec<u64> {
        fn words(parameters: impl Pod) -> Vec<u64> {
            let bytes = bytemuck::bytes_of(&parameters);
            bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect()
        }
        let linear = |has_bias: bool, out: Option<Half>, quant_mode| {
            words(atb::LinearParam {
                transposeB: 1,
                hasBias: has_bias.into(),
                outDataType: out.map_or(acl::ACL_DT_UNDEFINED, |half| Type::Half(half).code()),
                quantMode: quant_mode,
                ..Zeroable::zeroed()
            })
        };
        let elementwise = |kind| {
            words(atb::ElewiseParam {
                elewiseType: kind,
                inputScale: 1.0,
                outTensorType: acl::ACL_DT_UNDEFINED,
                ..Zeroable::zeroed()
            })
        };
        let activation = |kind, gelu| {
            words(atb::ActivationParam {
                activationType: kind,
                scale: 1.0,
                dim: -1,
                geluMode: gelu,
                ..Zeroable::zeroed()
            })
        };
        let paged = |attention: Attention, mask| atb::PagedAttentionParam {
            headNum: attention.heads as i32,
            qkScale: attention.scale,
            kvHeadNum: attention.kv_heads as i32,
            maskType: mask,
            outDataType: acl::ACL_DT_UNDEFINED,
            ..Zeroable::zeroed()
        };
        let write =
            |kind| words(atb::ReshapeAndCacheParam { kvCacheCfg: kind, ..Zeroable::zeroed() });
        match self {
            Self::Linear { has_bias } => linear(has_bias, None, 0),
            Self::StaticLinear(out) => linear(true, Some(out), 0),
            Self::PerTokenLinear(out) => linear(false, Some(out), atb::PER_TOKEN),
            Self::Accumulate => words(atb::LinearParam {
                transposeB: 1,
                outDataType: acl::ACL_DT_UNDEFINED,
                enAccum: 1,
                ..Zeroable::zeroed()
            }),
            Self::HeadLinear => words(atb::LinearParam {
                transposeB: 1,
                outDataType: acl::ACL_DT_UNDEFINED,
                matmulType: atb::MATMUL_EIN_SUM,
                ..Zeroable::zeroed()
            }),
            Self::Quantize => elementwise(atb::ELEWISE_QUANT_PER_CHANNEL),
            Self::Add => elementwise(atb::ELEWISE_ADD),
            Self::Multiply => elementwise(atb::ELEWISE_MUL),
            // The other three epsilons are not used, but ATB refuses zeros there.
            Self::RmsNorm { epsilon } => words(atb::RmsNormParam {
                layerType: atb::RMS_NORM_NORM,
                epsilon,
                layerNormEps: 1e-5,
                preNormEpsilon: 1e-5,
                postNormEpsilon: 1e-5,
                ..Zeroable::zeroed()
            }),
            Self::LayerNorm { epsilon } => words(atb::LayerNormParam {
                layerType: atb::LAYER_NORM_NORM,
                epsilon,
                beginNormAxis: 1,
                beginParamsAxis: 1,
                ..Zeroable::zeroed()
            }),
            Self::Swish => activation(atb::ACTIVATION_SWISH, 0),
            Self::Sigmoid => activation(atb::ACTIVATION_SIGMOID, 0),
            Self::Relu => activation(atb::ACTIVATION_RELU, 0),
            Self::Gelu { is_exact: true } => activation(atb::ACTIVATION_GELU, atb::NONE_MODE),
            Self::Gelu { is_exact: false } => activation(atb::ACTIVATION_GELU, atb::TANH_MODE),
            Self::SwiGlu => activation(atb::ACTIVATION_SWIGLU_FORWARD, 0),
            // Each head turns as two halves.
            Self::Rope => words(atb::RopeParam { rotaryCoeff: 2, ..Zeroable::zeroed() }),
            Self::Gather { axis } => words(atb::GatherParam { axis, ..Zeroable::zeroed() }),
            Self::WriteCache => write(0),
            Self::WriteKeys => write(atb::K_CACHE_V_BYPASS),
            Self::WriteStrips => write(atb::K_CACHE_V_CACHE_NZ),
            Self::Decode(attention) => words(paged(attention, 0)),
            Self::MaskedDecode(attention) => words(paged(attention, atb::MASK_TYPE_NORM)),
            Self::LatentDecode { attention, rank } => {
                words(atb::PagedAttentionParam { mlaVHeadSize: rank as u32, ..paged(attention, 0) })
            }
            Self::Int8Decode { attention, is_masked } => words(atb::PagedAttentionParam {
                quantType: atb::TYPE_DEQUANT_FUSION,
                hasQuantOffset: 1,
                ..paged(attention, if is_masked { atb::MASK_TYPE_NORM } else { 0 })
            }),
            Self::Int8LatentDecode(attention) => words(atb::MultiLatentAttentionParam {
                headNum: attention.heads as i32,
                qkScale: attention.scale,
                kvHeadNum: attention.kv_heads as i32,
                cacheMode: atb::INT8_NZCACHE,
                ..Zeroable::zeroed()
            }),
            Self::Chunk(attention) => words(atb::PagedAttentionParam {
                calcType: atb::CALC_TYPE_SPEC,
                ..paged(attention, atb::MASK_TYPE_SPEC)
            }),
            Self::Segments(attention) => words(atb::SelfAttentionParam {
                outDataType: acl::ACL_DT_UNDEFINED,
                headNum: attention.heads as i32,
                kvHeadNum: attention.kv_heads as i32,
                qScale: 1.0,
                qkScale: attention.scale,
                calcType: atb::PA_ENCODER,
                ..Zeroable::zeroed()
            }),
        }
    }
}

impl Context {
    pub fn new(cann: &'static Cann, stream: Handle) -> Outcome<Self> {
        let mut handle = null_mut();
        // SAFETY: that is the function's type, and it writes one pointer.
        let status = unsafe { find::<atb::CreateContext>(cann, atb::CREATE_CONTEXT)?(&mut handle) };
        cann.check("ATB's CreateContext", status)?;
        let pack = Box::new(Zeroable::zeroed());
        let context = Self { cann, handle, operations: Vec::new(), pack };
        // SAFETY: the handle is a context, and the stream outlives it.
        let status =
            unsafe { (table::<atb::ContextTable>(handle).SetExecuteStream)(handle, stream) };
        cann.check("ATB's SetExecuteStream", status).map(|()| context)
    }

    /// Queues one launch. `workspace` is asked for as many bytes as the launch needs.
    pub fn launch(
        &mut self,
        operation: Operation,
        [inputs, outputs]: [&[Tensor]; 2],
        workspace: impl FnOnce(usize) -> Outcome<Handle>,
    ) -> Outcome {
        let handle = self.create(operation)?;
        describe(inputs, &mut self.pack.inTensors);
        describe(outputs, &mut self.pack.outTensors);
        // SAFETY: the handle is an operation.
        let functions = unsafe { table::<atb::OperationTable>(handle) };
        let mut bytes = 0;
        // SAFETY: the pack's host pointers are borrowed until this function returns, and ATB reads
        // them only in these two calls.
        let status = unsafe { (functions.Setup)(handle, &*self.pack, &mut bytes, self.handle) };
        self.check("Setup", operation, status)?;
        let space = workspace(bytes as usize)?;
        // SAFETY: as above, and the workspace has that many bytes.
        let status = unsafe { (functions.Execute)(handle, &*self.pack, space, bytes, self.handle) };
        self.check("Execute", operation, status)
    }

    fn create(&mut self, operation: Operation) -> Outcome<Handle> {
        if let Some(&(_, handle)) = self.operations.iter().find(|(known, _)| *known == operation) {
            return Ok(handle);
        }
        let name = atb::create_operation(&format!("{}Param", operation.name()));
        let (parameters, mut handle) = (operation.parameters(), null_mut());
        // SAFETY: the symbol names the struct that the parameters are, and it writes one pointer.
        let status = unsafe {
            find::<atb::CreateOperation>(self.cann, &name)?(parameters.as_ptr(), &mut handle)
        };
        self.check("CreateOperation", operation, status)?;
        self.operations.push((operation, handle));
        Ok(handle)
    }

    fn check(&self, step: &str, operation: Operation, status: i32) -> Outcome {
        let named =
            |fault| Fault { call: format!("{step} of ATB's {}", operation.name()), ..fault };
        self.cann.check(step, status).map_err(named)
    }

    /// Frees it. Nothing that it launched may still be running.
    pub fn destroy(&mut self) {
        let operations = self.operations.drain(..).map(|(_, it)| (atb::DESTROY_OPERATION, it));
        for (name, object) in operations.chain([(atb::DESTROY_CONTEXT, self.handle)]) {
            // SAFETY: that is the type of both functions, and each object is destroyed once.
            _ = unsafe { find::<atb::Destroy>(self.cann, name).map(|destroy| destroy(object)) };
        }
    }
}

fn describe(tensors: &[Tensor], list: &mut atb::SVector) {
    list.size = tensors.len();
    for (tensor, out) in tensors.iter().zip(&mut list.storage) {
        *out = atb::Tensor {
            dtype: tensor.ty.code(),
            format: tensor.format(),
            dims: [0; 8],
            dimNum: tensor.dims().len() as u64,
            deviceData: tensor.region.pointer() as usize,
            hostData: tensor.on_host.map_or(0, |numbers| numbers.as_ptr() as usize),
            dataSize: tensor.region.bytes() as u64,
        };
        out.dims[..tensor.dims().len()].copy_from_slice(tensor.dims());
    }
}

/// # Safety
/// `F` must be the type of ATB's function `name`.
unsafe fn find<F: Copy>(cann: &Cann, name: &str) -> Outcome<F> {
    // SAFETY: the caller vouches for the type.
    unsafe { symbol(cann.compute().atb, name) }.map_err(Fault::missing)
}

/// # Safety
/// `object` must be of a C++ class whose table of virtual functions starts as `T` does.
unsafe fn table<T>(object: Handle) -> &'static T {
    // SAFETY: the first word of such an object points to its table, which is in the library.
    unsafe { *object.cast::<&'static T>() }
}
