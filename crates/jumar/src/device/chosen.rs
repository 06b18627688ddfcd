//! The kinds of backend, and what differs between them when they are checked.

use jumar_ascend::Ascend;
use jumar_cpu::Cpu;
use jumar_ggml::Ggml;
use jumar_graph::Backend;
use jumar_graph::conformance::{Magnitudes, Subject};

/// A rank's backend, by its kind.
pub enum Chosen {
    Cpu(Cpu),
    Ggml(Ggml),
    Ascend(Ascend),
}

impl Chosen {
    pub fn backend(&self) -> &dyn Backend {
        match self {
            Self::Cpu(cpu) => cpu,
            Self::Ggml(ggml) => ggml,
            Self::Ascend(ascend) => ascend,
        }
    }

    pub fn into_backend(self) -> Box<dyn Backend> {
        match self {
            Self::Cpu(cpu) => Box::new(cpu),
            Self::Ggml(ggml) => Box::new(ggml),
            Self::Ascend(ascend) => Box::new(ascend),
        }
    }

    /// The error, as conformance measures it, that its rounding can explain.
    pub fn tolerance(&self, subject: Subject) -> f32 {
        match self {
            Self::Cpu(cpu) => cpu.tolerance(subject),
            Self::Ggml(ggml) => ggml.tolerance(subject),
            Self::Ascend(ascend) => ascend.tolerance(subject),
        }
    }

    /// Only Ascend keeps its values at 16 bits.
    pub fn magnitudes(&self) -> Magnitudes {
        if matches!(self, Self::Ascend(_)) { Magnitudes::Modest } else { Magnitudes::Extreme }
    }
}
