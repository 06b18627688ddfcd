//! Which device a rank runs on, if any, and through which libraries.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use jumar_ascend::{Ascend, Cann, Chip, Form};
use jumar_config::{CacheDtype, Compute, Device};
use jumar_ggml::{Ggml, Kind, Library};
use jumar_graph::conformance::Observer;
use jumar_graph::{Bits, Float, KvFormat};
use jumar_models::Model;
use serde::{Deserialize, Serialize};

use super::chosen::Chosen;
use super::placement::Placement;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Driver {
    Ascend,
    Ggml(Kind),
}

/// A device and its settings, in a form that a child process can be given.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub driver: Driver,
    pub index: usize,
    /// The key or the variable that chose it, if `--device` did not.
    pub asker: Option<String>,
    /// The devices of all its replica's ranks, if it is the last and all are in this process.
    pub group: Vec<usize>,
    /// The chip to plan for, if none is to be asked.
    pub assumed: Option<Chip>,
    /// The forms that an Ascend chip has got wrong.
    pub avoided: Vec<Form>,
    pub ggml_path: Option<PathBuf>,
    pub threads: usize,
    pub quantize: Option<Bits>,
    pub kv_format: KvFormat,
    /// What `--dtype` says.
    pub float: Option<Float>,
    /// That, or else the model's own type.
    pub model_float: Float,
    pub memory_share: Option<f64>,
}

impl Target {
    /// `None` for our own kernels. Ranks take the devices that follow the one in `--device`.
    pub fn of(compute: &Compute, placement: Placement) -> Result<Option<Self>> {
        let Placement { replica, rank, ranks, .. } = placement;
        let asker = match compute.device {
            None if !compute.npu_ids.is_empty() => Some("npuDeviceIds"),
            None if !compute.visible_npus.is_empty() => Some("ASCEND_RT_VISIBLE_DEVICES"),
            _ => None,
        };
        let (driver, first) = match compute.device {
            Some(Device::Ascend(first)) => (Some(Driver::Ascend), first),
            Some(Device::GgmlCpu) => (Some(Driver::Ggml(Kind::Cpu)), 0),
            Some(Device::Cann(first)) => (Some(Driver::Ggml(Kind::Cann)), first),
            Some(Device::Cuda(first)) => (Some(Driver::Ggml(Kind::Cuda)), first),
            Some(Device::Vulkan(first)) => (Some(Driver::Ggml(Kind::Vulkan)), first),
            None if asker.is_some() || compute.chip.is_some() => (Some(Driver::Ascend), 0),
            None | Some(Device::Cpu) => (None, 0),
        };
        ensure!(
            compute.chip.is_none() || driver == Some(Driver::Ascend),
            "--chip: it is for --device ascend:N"
        );
        let Some(driver) = driver else {
            ensure!(
                compute.ggml_path.is_none(),
                "--ggml-path: the CPU's own kernels do not use it; give --device as well"
            );
            return Ok(None);
        };
        let listed = compute.npu_ids.get(replica).filter(|_| asker.is_some());
        let device = |rank: usize| match listed.and_then(|ids| ids.get(rank)) {
            _ if driver == Driver::Ggml(Kind::Cpu) => 0,
            Some(&id) => id,
            None => first + replica * ranks + rank,
        };
        let is_last = rank > 0 && rank + 1 == ranks && !placement.is_process;
        let assume = |(name, free): &(String, _)| Chip::assumed(device(rank), name, *free);
        let target = Self {
            driver,
            index: device(rank),
            asker: asker.map(Into::into),
            group: (0..ranks).filter(|_| is_last).map(device).collect(),
            assumed: compute.chip.as_ref().map(assume).transpose()?,
            avoided: Vec::new(),
            ggml_path: compute.ggml_path.clone(),
            threads: placement.threads,
            quantize: None,
            kv_format: match compute.kv_cache_dtype {
                CacheDtype::Int8 => KvFormat::Int8,
                _ => KvFormat::Wide,
            },
            float: compute.float(),
            model_float: compute.float().unwrap_or(Float::F16),
            memory_share: placement.memory_share,
        };
        let name = target.name();
        ensure!(compute.kernels.is_none(), "--kernels: it is for --device cpu, not for {name}");
        ensure!(
            compute.kv_cache_dtype != CacheDtype::Int8 || driver == Driver::Ascend,
            "--kv-cache-dtype: int8 is for the CPU and the Ascend 910B; on {name} the cache has 16 bits"
        );
        Ok(Some(target))
    }

    /// This target, set up for running `model`.
    pub fn for_model(self, compute: &Compute, model: &Model) -> Result<Self> {
        let (quantize, kv_format) =
            (super::quantizes(compute, model)?, super::kv_format(compute, model));
        ensure!(
            kv_format != KvFormat::Int8 || model.weights.may_have_cache_scales(),
            "--kv-cache-dtype: on {} an int8 cache needs calibrated scales, and this checkpoint has none",
            self.name()
        );
        Ok(Self { quantize, kv_format, model_float: model.weights.float(), ..self })
    }

    /// What `--device` calls it.
    pub fn name(&self) -> String {
        match self.driver {
            Driver::Ascend => format!("ascend:{}", self.index),
            Driver::Ggml(kind) => kind.name(self.index),
        }
    }

    /// The same Ascend card through ggml, if a ggml is installed that finds it.
    pub fn through_ggml(&self) -> Option<Self> {
        let is_found = || self.ggml().is_ok_and(|it| it.device(Kind::Cann, self.index).is_ok());
        (self.driver == Driver::Ascend && self.assumed.is_none() && is_found())
            .then(|| Self { driver: Driver::Ggml(Kind::Cann), ..self.clone() })
    }

    pub fn ggml(&self) -> Result<&'static Library> {
        Ok(Library::open(self.ggml_path.as_deref())?)
    }

    /// The backend, on trust.
    pub fn open(&self, observer: Option<Observer>) -> Result<Chosen> {
        let &Self { threads, quantize, kv_format, float, memory_share, .. } = self;
        if let Driver::Ggml(kind) = self.driver {
            let device = self.ggml()?.device(kind, self.index)?;
            return Ok(Chosen::Ggml(Ggml {
                device,
                threads,
                quantize,
                float,
                memory_share,
                observer,
            }));
        }
        ensure!(
            float != Some(Float::F32),
            "--dtype: {} computes at 16 bits; give float16 or bfloat16, or leave it out",
            self.name()
        );
        let (chip, float, avoided) = (self.chip()?, self.model_float, self.avoided.clone());
        ensure!(
            kv_format != KvFormat::Int8 || Form::Int8Cache.exists_on(chip.family),
            "--kv-cache-dtype: {chip} has no attention over an int8 cache; leave the flag out"
        );
        Ok(Chosen::Ascend(Ascend {
            chip,
            threads,
            quantize,
            kv_format,
            float,
            memory_share,
            avoided,
            observer,
        }))
    }

    /// What to check when the device fails at an op that it accepted.
    pub fn advice(&self) -> String {
        let Driver::Ggml(kind) = self.driver else {
            return self.chip().map_or_else(|error| error.to_string(), |chip| chip.advice());
        };
        String::from(match kind {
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
        })
    }

    fn chip(&self) -> jumar_graph::Result<Chip> {
        self.assumed.clone().map_or_else(|| Cann::open()?.chip(self.index), Ok)
    }
}
