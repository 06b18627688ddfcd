//! Which of ggml's devices a rank runs on, if any.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, bail, ensure};
use jumar_config::{CacheDtype, Compute, Device};
use jumar_ggml::{Ggml, Kind, Library, Scale};
use jumar_graph::{Float, Share};
use jumar_models::Model;
use serde::{Deserialize, Serialize};

use super::Placement;
use super::probe::{self, Verdict};

/// A device and its settings, in a form that a child process can be given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub kind: Kind,
    pub index: usize,
    pub ggml_path: Option<PathBuf>,
    pub threads: usize,
    pub quantize: bool,
    pub float: Option<Float>,
    pub memory_share: Option<f64>,
}

impl Target {
    /// `None` for our own kernels. Ranks take the devices that follow the one in `--device`.
    pub fn of(compute: &Compute, placement: Placement) -> Result<Option<Self>> {
        let nth = placement.replica * placement.ranks + placement.rank;
        let wants_npus = !compute.npu_ids.is_empty() || !compute.visible_npus.is_empty();
        let (kind, index) = match compute.device {
            Some(Device::GgmlCpu) => (Kind::Cpu, 0),
            Some(Device::Cann(first)) => (Kind::Cann, first + nth),
            Some(Device::Cuda(first)) => (Kind::Cuda, first + nth),
            Some(Device::Vulkan(first)) => (Kind::Vulkan, first + nth),
            None if wants_npus => {
                require_npus(compute)?;
                let listed =
                    compute.npu_ids.get(placement.replica).and_then(|ids| ids.get(placement.rank));
                (Kind::Cann, listed.copied().unwrap_or(nth))
            }
            None | Some(Device::Cpu) => {
                ensure!(
                    compute.ggml_path.is_none(),
                    "--ggml-path: the CPU's own kernels do not use it; give --device as well"
                );
                return Ok(None);
            }
        };
        let name = kind.name(index);
        ensure!(compute.kernels.is_none(), "--kernels: it is for --device cpu, not for {name}");
        ensure!(
            compute.kv_cache_dtype != CacheDtype::Int8,
            "--kv-cache-dtype: int8 is for --device cpu; on {name} the cache is in f16"
        );
        Ok(Some(Self {
            kind,
            index,
            ggml_path: compute.ggml_path.clone(),
            threads: placement.threads,
            quantize: false,
            float: compute.float(),
            memory_share: placement.memory_share,
        }))
    }

    /// What `--device` calls it.
    pub fn name(&self) -> String {
        self.kind.name(self.index)
    }

    pub fn library(&self) -> Result<&'static Library> {
        Ok(Library::open(self.ggml_path.as_deref())?)
    }

    /// The backend, on trust.
    pub fn open(&self) -> Result<Ggml> {
        let device = self.library()?.device(self.kind, self.index)?;
        let &Self { threads, quantize, float, memory_share, .. } = self;
        Ok(Ggml { device, threads, quantize, float, memory_share, observer: None })
    }

    /// The backend, once a child process has seen the device run each of the model's ops.
    pub fn prove(&self, model: &Model, share: Share) -> Result<Ggml> {
        static PROVEN: Mutex<Vec<String>> = Mutex::new(Vec::new());
        let (mut proven, name) =
            (PROVEN.lock().unwrap_or_else(PoisonError::into_inner), self.name());
        if proven.contains(&name) {
            return self.open();
        }
        let checks = probe::checks_of(model, share, Scale::Tiny)?;
        for (check, verdict) in checks.iter().zip(probe::run(self, &checks)) {
            let problem = match verdict? {
                Verdict::Ran { error, most } if error <= most => continue,
                Verdict::Ran { error, .. } => format!("its result is off by {error:.0e}"),
                Verdict::Refused(problem) => bail!(problem),
                Verdict::Failed(problem) => problem,
            };
            bail!(
                "{name} accepted {check}, but {problem}\n{}\n`jumar doctor --device {name} MODEL` \
                 tries every op, and writes a report",
                self.advice()
            );
        }
        proven.push(name);
        let backend = self.open()?;
        if backend.device.is_first_910() {
            tracing::warn!(
                "{} is a first-generation 910, which ggml does not list; it gets the 310P's \
                 lowering, with f16 weights and no flash attention",
                backend.device
            );
        }
        Ok(backend)
    }

    /// What to check when the device fails at an op that it accepted.
    pub fn advice(&self) -> &'static str {
        match self.kind {
            Kind::Cann => {
                "Check that this chip's CANN kernels package is installed, at the toolkit's \
                 version, that set_env.sh was sourced, and that ggml was built for this SOC_TYPE."
            }
            Kind::Cuda => {
                "Check that ggml was built for this card's architecture, and that the driver is \
                 as new as the CUDA that built it."
            }
            Kind::Vulkan => "Check that the Vulkan driver is recent, and that the card has room.",
            Kind::Cpu => "Check that ggml was built for this CPU.",
        }
    }
}

/// Cards that were asked for must be there. A server that fell back to the CPU would look healthy.
fn require_npus(compute: &Compute) -> Result<()> {
    let reason = match Library::open(compute.ggml_path.as_deref()) {
        Ok(library) if library.devices.iter().any(|device| device.kind == Kind::Cann) => {
            return Ok(());
        }
        Ok(library) => {
            format!("ggml {} finds none; check that it was built with CANN", library.version)
        }
        Err(error) => format!("they need ggml, which could not be loaded: {error}"),
    };
    let asker =
        if compute.npu_ids.is_empty() { "ASCEND_RT_VISIBLE_DEVICES" } else { "npuDeviceIds" };
    bail!("{asker} asks for Ascend cards, but {reason}\nTo run on the CPU, give --device cpu.")
}
