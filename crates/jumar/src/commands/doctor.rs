//! `jumar doctor`.

use anyhow::{Result, ensure};
use clap::Args;
use jumar_config::{Compute, ComputeFlags, Source};
use jumar_cpu::{Cpu, Kernels};
use jumar_engine::{Bytes, host_memory};
use jumar_ggml::Scale;
use jumar_graph::conformance::{Case, Subject};
use jumar_hub::Fetch;
use jumar_models::{Model, Options};

use crate::device::probe::{self, Check, Verdict};
use crate::device::{self, Placement, Target};
use crate::output::{out, outln};
use crate::{accuracy, model, process};

/// Random cases for each kernel.
const CASES: u64 = 8;
/// How the environment variables that steer a device begin.
const STEERING: [&str; 4] = ["GGML_", "ASCEND_", "CUDA_", "VK_"];

#[derive(Args)]
pub struct Doctor {
    /// Also measure how far this model strays from float32, or with --device, try its every op
    model: Option<String>,
    #[command(flatten)]
    compute: ComputeFlags,
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        let compute = self.compute.compute(&process::environment())?;
        let source = self.model.map(|model| Source { model, revision: None });
        describe_machine();
        if let Some(target) = Target::of(&compute, Placement::alone(&compute))? {
            return check_device(target, source, &compute);
        }
        check_kernels(device::threads(&compute))?;
        if let Some(source) = source {
            let folder = model::fetch_source(&source, Fetch::Everything)?;
            outln!();
            accuracy::report(&folder, &compute)?;
        }
        Ok(())
    }
}

fn describe_machine() {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let info = read("/proc/cpuinfo");
    let name =
        info.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let huge_pages = read("/sys/kernel/mm/transparent_hugepage/enabled");
    let huge_pages = match huge_pages.contains("[always]") || huge_pages.contains("[madvise]") {
        true => "available",
        false => "off, which slows decoding",
    };
    let memory = host_memory().map_or("unknown".into(), |bytes| bytes.to_string());
    let ffmpeg = jumar_media::ffmpeg_version().unwrap_or("missing; only video needs it".into());
    outln!("jumar       {}", env!("CARGO_PKG_VERSION"));
    outln!("CPU         {}, {} usable", name.unwrap_or(std::env::consts::ARCH), process::cpus());
    outln!("memory      {memory}, under any cgroup limit");
    outln!("huge pages  {huge_pages}");
    outln!("ffmpeg      {ffmpeg}");
}

/// Prints each set's worst error on each subject.
fn check_kernels(threads: usize) -> Result<()> {
    let plain = |kernels| Cpu { kernels, threads, quantize: false, int8_cache: false };
    let sets: Vec<_> = Kernels::available().map(plain).collect();
    let heading: String = sets.iter().map(|cpu| format!("{:>16}", cpu.kernels)).collect();
    outln!("\n{:<18}{heading}", "worst error");
    let mut failures = 0;
    for subject in Subject::ALL {
        let mut worst = vec![0f32; sets.len()];
        for seed in 0..CASES {
            let case = Case::new(subject, seed)?;
            let expected = case.expected()?;
            for (worst, cpu) in worst.iter_mut().zip(&sets) {
                *worst = worst.max(case.run(cpu)?.error(&expected));
            }
        }
        out!("{:<18}", format!("{subject:?}"));
        for (worst, cpu) in worst.iter().zip(&sets) {
            let passes = *worst <= cpu.tolerance(subject);
            failures += usize::from(!passes);
            out!("{:>16}", format!("{worst:.0e} {}", if passes { "ok" } else { "WRONG" }));
        }
        outln!();
    }
    ensure!(failures == 0, "{failures} checks failed; --kernels chooses a set that passes");
    Ok(())
}

/// Prints a report that says all there is to know about a device, and reads no weights.
fn check_device(mut target: Target, source: Option<Source>, compute: &Compute) -> Result<()> {
    let library = target.library()?;
    outln!("ggml        {} in {}", library.version, library.folder.display());
    for device in &library.devices {
        let note =
            if device.is_first_910() { ", first generation, not listed by ggml" } else { "" };
        outln!("device      {device}{note}");
    }
    let mut variables: Vec<_> = std::env::vars_os().collect();
    variables.sort();
    for (name, value) in variables {
        if STEERING.iter().any(|start| name.to_string_lossy().starts_with(start)) {
            outln!("variable    {}={}", name.display(), value.display());
        }
    }

    let subjects = (0..Subject::ALL.len()).filter(|&at| jumar_ggml::Ggml::lowers(Subject::ALL[at]));
    let mut checks: Vec<_> = subjects.map(Check::Table).collect();
    if let Some(source) = source {
        let options =
            Options { dtype: compute.float(), weights_optional: true, ..Options::default() };
        let model = Model::open(&model::fetch_source(&source, Fetch::WithoutWeights)?, &options)?;
        outln!("model       {}, {}", source.model, model.family);
        target.quantize = device::quantizes(compute, &model)?;
        checks.extend(probe::checks_of(&model, Placement::alone(compute).share, Scale::Real)?);
    }
    outln!("\nThe worst error on {}, against the reference:", target.name());
    let mut failures = 0;
    for (check, verdict) in checks.iter().zip(probe::run(&target, &checks)) {
        let verdict = verdict?;
        let passes = matches!(verdict, Verdict::Ran { error, most } if error <= most);
        failures += usize::from(!passes);
        match verdict {
            Verdict::Ran { error, .. } => {
                outln!("{error:>8.0e} {:<6}{check}", if passes { "ok" } else { "WRONG" });
            }
            Verdict::Refused(why) => outln!("{:>14} {check}: {why}", "REFUSED"),
            Verdict::Failed(why) => outln!("{:>14} {check}: {why}", "FAILED"),
        }
    }
    let (name, advice) = (target.name(), target.advice());
    ensure!(failures == 0, "{failures} of {} checks failed on {name}. {advice}", checks.len());
    let [free, total] = target.open()?.device.memory().map(Bytes);
    outln!("\nAll passed. {name} has {free} free, of {total}.");
    Ok(())
}
