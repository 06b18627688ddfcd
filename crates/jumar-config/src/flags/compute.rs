//! The flags that choose a backend and its formats.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::Args;
use jumar_graph::{Partition, Setting};

use super::groups::GroupHostFlags;
use super::splits::SplitFlags;
use super::values::count;
use super::{FlagGroup, set_if_given};
use crate::{CacheDtype, Compute, Config, Device, Dtype, Environment, KernelSet, Quantization};

/// The flags that choose a device and its number formats.
#[derive(Args)]
#[command(next_help_heading = "Compute")]
pub struct ComputeFlags {
    /// Where to run: cpu, ascend:N, or through ggml, cann:N, cuda:N, vulkan:N or ggml-cpu [default: cpu]
    #[arg(long, value_parser = device)]
    device: Option<DeviceChoice>,
    /// The folder of ggml's libraries [default: the system loader's path]
    #[arg(long, value_name = "FOLDER")]
    ggml_path: Option<PathBuf>,
    /// Threads for the kernels [default: every CPU that this process may use]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    threads: Option<usize>,
    /// The CPU instructions to use [default: the fastest]
    #[arg(long, value_enum, value_name = "SET")]
    kernels: Option<KernelSet>,
    /// The least precision that products may use; float16 and float32 keep their inputs in f32
    #[arg(long, value_enum, default_value_t)]
    dtype: Dtype,
    /// w8a8 and w4a8 quantize a float model as it loads; quantized checkpoints need no flag
    #[arg(long, short, value_enum, value_name = "NAME")]
    quantization: Option<Quantization>,
    /// The format of the KV cache; auto is 16 bits, or int8 for the layers that fa_quant_type calibrated
    #[arg(long, value_enum, value_name = "DTYPE", default_value_t)]
    kv_cache_dtype: CacheDtype,
    /// Log the time, GB/s and GFLOP/s of each op whenever the engine runs out of work
    #[arg(long)]
    profile: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Scaling")]
pub struct ParallelFlags {
    /// Ranks that share one copy of the model, each on a device or a NUMA node [default: 1; on a CPU, one for each node]
    #[arg(long, value_name = "N", value_parser = count(512))]
    tensor_parallel_size: Option<usize>,
    /// Stages that each have some of the layers, on that many ranks [default: 1]
    #[arg(long, value_name = "N", value_parser = count(64))]
    pipeline_parallel_size: Option<usize>,
    /// Give each rank whole experts, rather than a slice of every one
    #[arg(long)]
    enable_expert_parallel: bool,
    /// Copies of the model behind the one port; with expert parallelism, groups of one model [default: 1]
    #[arg(long, value_name = "N", value_parser = count(64))]
    data_parallel_size: Option<usize>,
    #[command(flatten)]
    splits: SplitFlags,
    /// Let ranks on different hosts exchange prompts, pictures and activations in clear
    #[arg(long)]
    allow_unencrypted_ranks: bool,
    #[command(flatten)]
    hosts: GroupHostFlags,
    /// vLLM's way to spell the default
    #[arg(long, hide = true, overrides_with = "enable_expert_parallel")]
    no_enable_expert_parallel: bool,
}

/// `--device`, where `auto` is the same as leaving it out.
#[derive(Clone, Copy)]
struct DeviceChoice(Option<Device>);

fn device(text: &str) -> Result<DeviceChoice> {
    Ok(DeviceChoice((text != "auto").then(|| text.parse()).transpose()?))
}

impl ParallelFlags {
    /// Takes each stage's layers from vLLM's variable, once the number of stages is known.
    pub fn partition(config: &mut Config, environment: &Environment) -> Result<()> {
        const VARIABLE: &str = "VLLM_PP_LAYER_PARTITION";
        let stages = config.parallel.partition.stages();
        if let Some(text) = environment.get(VARIABLE).filter(|_| stages > 1) {
            let counts: Option<Vec<_>> = text.split(',').map(|it| it.trim().parse().ok()).collect();
            let counts = counts.filter(|counts| counts.len() == stages).ok_or_else(|| {
                anyhow!("{VARIABLE}: {text:?} is not a count of layers for each of {stages} stages")
            })?;
            config.parallel.partition = Partition::Layers(counts);
        }
        Ok(())
    }

    pub fn finish(&self, config: &mut Config) -> Result<()> {
        self.splits.balance(config)?;
        let splits = &mut config.parallel.splits;
        if !config.parallel.expert_parallel {
            (splits.exchanges, splits.families) = Default::default();
        }
        if splits.balances() && !config.parallel.expert_parallel {
            config.notes.ignored.push("expert load balancing, as no rank has whole experts".into());
            (splits.balancing, splits.counts_folder, splits.map_record) = Default::default();
        }
        self.hosts.finish(config)
    }
}

impl ComputeFlags {
    /// What these flags and the environment say, without the other flags.
    pub fn compute(&self, environment: &Environment) -> Result<Compute> {
        let mut config = Config::default();
        environment.apply(&mut config)?;
        self.apply(&mut config);
        Ok(config.compute)
    }
}

impl FlagGroup for ComputeFlags {
    fn apply(&self, config: &mut Config) {
        let compute = &mut config.compute;
        set_if_given(&mut compute.device, &self.device.map(|DeviceChoice(device)| device));
        set_if_given(&mut compute.ggml_path, &self.ggml_path);
        set_if_given(&mut compute.threads, &self.threads);
        set_if_given(&mut compute.kernels, &self.kernels);
        set_if_given(&mut compute.quantization, &self.quantization);
        (compute.dtype, compute.kv_cache_dtype) = (self.dtype, self.kv_cache_dtype);
        config.engine.profile = self.profile;
    }
}

impl FlagGroup for ParallelFlags {
    fn apply(&self, config: &mut Config) {
        let tensor =
            config.parallel.ranks.map(|ranks| ranks.div_ceil(config.parallel.splits.groups()));
        self.splits.apply(config);
        let parallel = &mut config.parallel;
        set_if_given(&mut parallel.partition, &self.pipeline_parallel_size.map(Partition::Even));
        parallel.expert_parallel |= self.enable_expert_parallel;
        parallel.expert_parallel &= !self.no_enable_expert_parallel;
        (parallel.replicas, parallel.splits.data) =
            match (self.data_parallel_size, parallel.expert_parallel) {
                (Some(groups), true) => (1, groups),
                (Some(replicas), false) => (replicas, 1),
                (None, true) => (parallel.replicas, parallel.splits.data),
                (None, false) => (parallel.replicas * parallel.splits.data, 1),
            };
        parallel.ranks =
            self.tensor_parallel_size.or(tensor).map(|it| it * parallel.splits.groups());
        parallel.allow_unencrypted |= self.allow_unencrypted_ranks;
        config.origins.set_flags(&[
            (Setting::TensorParallelSize, self.tensor_parallel_size.is_some()),
            (Setting::PipelineParallelSize, self.pipeline_parallel_size.is_some()),
            (Setting::DataParallelSize, self.data_parallel_size.is_some()),
            (
                Setting::EnableExpertParallel,
                self.enable_expert_parallel || self.no_enable_expert_parallel,
            ),
        ]);
        // The file's cards were chosen for the file's split.
        let ids = &mut config.compute.npu_ids;
        let each = parallel.ranks.map(|ranks| ranks * parallel.partition.stages());
        if ids.len() != parallel.replicas || ids.iter().any(|ids| Some(ids.len()) != each) {
            ids.clear();
        }
    }
}
