//! `jumar doctor`.

mod report;
mod timing;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use jumar_config::{ComputeFlags, Source};
use jumar_cpu::{Cpu, Kernels};
use jumar_engine::host_memory;
use jumar_graph::KvFormat;
use jumar_graph::conformance::{Case, Subject};
use jumar_hub::Fetch;

use crate::device::{self, Placement, Target};
use crate::output::{out, outln};
use crate::{accuracy, model, process};

/// Random cases for each kernel.
const CASES: u64 = 8;

#[derive(Args)]
pub struct Doctor {
    /// Also measure how far this model strays from float32, or with --device, try its every op
    model: Option<String>,
    /// Measure on this text, of up to 64 KiB, rather than on the built-in prose
    #[arg(long, value_name = "FILE", requires = "model")]
    text: Option<PathBuf>,
    #[command(flatten)]
    compute: ComputeFlags,
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        let compute = self.compute.compute(&process::environment())?;
        let source = self.model.map(|model| Source { model, revision: None });
        let text = self.text.as_deref().map(accuracy::read_text).transpose()?;
        describe_machine();
        if let Some(target) = Target::of(&compute, Placement::alone(&compute))? {
            ensure!(text.is_none(), "--text: accuracy is measured only with --device cpu");
            return report::check_device(target, source, &compute);
        }
        check_kernels(device::threads(&compute))?;
        if let Some(source) = source {
            let folder = model::fetch_source(&source, Fetch::Everything)?;
            outln!();
            accuracy::report(&folder, &compute, text.as_deref().unwrap_or(accuracy::PROSE))?;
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
    let plain = |kernels| Cpu { kernels, threads, quantize: None, kv_format: KvFormat::Wide };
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
