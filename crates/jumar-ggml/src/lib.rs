//! Runs an op graph on an accelerator, through ggml. Internal to jumar.
//!
//! ggml is loaded at run time. Compiling lowers each graph to ggml's ops and asks the device about
//! every one, choosing other ops where it says no. A step is rounded up to one of a few forms, and
//! the ggml graph of each form is built once. Weights, values and the KV cache stay on the device.
//! Logits come to the host, and are sampled there by the CPU backend's kernel.
//!
//! Results depend slightly on what else is in a step, and the memory is an estimate with a reserve.

mod blueprint;
mod cache;
mod ffi;
mod form;
mod load;
mod lower;
mod machine;
mod net;
mod recurrence;
mod weights;

use jumar_graph::conformance::{Observer, Subject};
use jumar_graph::{Backend, Bits, Checkpoint, Compiled, Float, Graph, Result};

use crate::blueprint::Blueprint;
pub use crate::ffi::{Device, Kind, Library};

/// The ggml backend.
#[derive(Clone)]
pub struct Ggml {
    /// Where it runs.
    pub device: &'static Device,
    /// Threads for reading weights, and for the kernels of ggml's CPU device.
    pub threads: usize,
    /// What float linear layers are quantized to while they load.
    pub quantize: Option<Bits>,
    /// With f16 or f32, float weights are converted to that. Otherwise they keep their type, if
    /// it suits the device.
    pub float: Option<Float>,
    /// The most of the device's memory to plan for, if not all that is free.
    pub memory_share: Option<f64>,
    /// With one, each of ggml's ops runs alone.
    pub observer: Option<Observer>,
}

impl Ggml {
    /// The backend with nothing changed.
    pub fn on(device: &'static Device, threads: usize) -> Self {
        Self { device, threads, quantize: None, float: None, memory_share: None, observer: None }
    }

    /// The error, as conformance measures it, that a device's rounding can explain.
    pub fn tolerance(&self, subject: Subject) -> f32 {
        match subject {
            Subject::MoveRows => 1e-5,
            // It runs on the host.
            Subject::Sample => 2e-5,
            // GELU comes from a table in f16.
            Subject::Elementwise | Subject::Columns | Subject::Gate => 2e-3,
            // Keys, values and often queries are in f16, and on some devices so are the sums.
            Subject::PagedAttention
            | Subject::WindowAttention
            | Subject::LatentAttention
            | Subject::IndexedAttention
            | Subject::SegmentAttention => 1e-2,
            // The state is kept in f32, but CANN rounds the operands of a product to f16.
            Subject::GatedDelta => 1e-2,
            // Inputs are rounded to the type of the weights.
            Subject::HeadLinear => 2e-2,
            Subject::Embed | Subject::Linear | Subject::Experts | Subject::SigmoidRouting
                if self.quantize.is_none() =>
            {
                2e-2
            }
            // The reference has the weights before they were rounded.
            Subject::Linear | Subject::Experts | Subject::SigmoidRouting
                if self.quantize == Some(Bits::Four) =>
            {
                0.25
            }
            // Inputs are quantized in the device's way, if at all, and not in the checkpoint's.
            _ => 4e-2,
        }
    }
}

impl Backend for Ggml {
    fn describe(&self) -> String {
        match (self.device.kind, self.threads) {
            (Kind::Cpu, 1) => format!("{}, 1 thread", self.device),
            (Kind::Cpu, threads) => format!("{}, {threads} threads", self.device),
            _ => self.device.to_string(),
        }
    }

    fn compile(&self, graphs: &[Graph], checkpoint: &dyn Checkpoint) -> Result<Box<dyn Compiled>> {
        Ok(Box::new(Blueprint::new(self, graphs, checkpoint)?))
    }
}

fn size(bytes: usize) -> String {
    format!("{} MiB", bytes.div_ceil(1 << 20))
}
