//! The backend's settings.

use jumar_graph::conformance::{Observer, Subject};
use jumar_graph::{Bits, Float, KvFormat};

use crate::chip::Chip;
use crate::form::Form;
use crate::half::Half;

/// The Ascend backend.
#[derive(Clone)]
pub struct Ascend {
    /// Where it runs.
    pub chip: Chip,
    /// Threads for reading weights, and for sampling from whole rows of logits.
    pub threads: usize,
    /// What float linear layers are quantized to while they load.
    pub quantize: Option<Bits>,
    /// Which layers of the KV cache are to have 8 bits. Here only those that have scales can.
    pub kv_format: KvFormat,
    /// The model's float type. Values are in bf16 if it is that and the chip has it, else in f16.
    pub float: Float,
    /// The most of the device's memory to plan for, if not all that is free.
    pub memory_share: Option<f64>,
    /// The forms that this chip has got wrong.
    pub avoided: Vec<Form>,
    /// With one, each kernel is waited for.
    pub observer: Option<Observer>,
}

impl Ascend {
    /// The backend for a model of this `float` type, with nothing else changed.
    pub fn on(chip: Chip, float: Float) -> Self {
        let (quantize, kv_format, memory_share, avoided, observer) = Default::default();
        Self { chip, threads: 1, quantize, kv_format, float, memory_share, avoided, observer }
    }

    /// Whether it runs `form`, where a model calls for it.
    pub fn uses(&self, form: Form) -> bool {
        form.exists_on(self.chip.family) && !self.avoided.contains(&form)
    }

    /// The error, as conformance measures it, that rounding to 16 bits can explain.
    pub fn tolerance(&self, subject: Subject) -> f32 {
        let step = match self.half() {
            Half::F16 => half::f16::EPSILON.to_f32(),
            Half::Bf16 => half::bf16::EPSILON.to_f32(),
        };
        match subject {
            // Its logits are exact at 16 bits, and the host draws from them.
            Subject::Sample => 2e-5,
            // A rounded input can land on the next int8 step.
            Subject::StaticInt8 | Subject::DynamicInt8 => 4e-2,
            // The reference has the weights before they were rounded.
            Subject::Linear | Subject::Experts | Subject::SigmoidRouting
                if self.quantize == Some(Bits::Four) && self.uses(Form::Int4) =>
            {
                0.25
            }
            Subject::Embed | Subject::Linear | Subject::Experts | Subject::SigmoidRouting
                if self.quantize.is_some() =>
            {
                4e-2
            }
            // Grouped weights take float inputs, even where their checkpoint would round them.
            Subject::Int4 => 4e-2,
            // Its weights are rounded to int8.
            Subject::Fp8 if self.uses(Form::WeightOnlyInt8) => 4e-2,
            // Keys and values are rounded to int8, and with latents, queries and softmax weights too.
            Subject::PagedAttention | Subject::WindowAttention | Subject::LatentAttention
                if self.kv_format != KvFormat::Wide && self.uses(Form::Int8Cache) =>
            {
                (4.0 * step).max(2e-2)
            }
            // The kernels of the 310P and the 910 keep scores and sums in f16 too.
            Subject::PagedAttention | Subject::WindowAttention | Subject::SegmentAttention => {
                (4.0 * step).max(1e-2)
            }
            _ => 4.0 * step,
        }
    }

    pub(crate) fn half(&self) -> Half {
        match self.float {
            Float::Bf16 if !self.chip.family.is_nz() => Half::Bf16,
            _ => Half::F16,
        }
    }
}
