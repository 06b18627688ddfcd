//! `jumar doctor`.

use anyhow::{Result, ensure};
use clap::Args;
use jumar_cpu::{Cpu, Kernels};
use jumar_engine::host_memory;
use jumar_graph::conformance::{Case, Subject};
use jumar_hub::Fetch;

use crate::flags::ComputeFlags;
use crate::settings::Source;
use crate::{accuracy, process};

/// Random cases for each kernel.
const CASES: u64 = 8;

#[derive(Args)]
pub struct Doctor {
    /// Also measure how far this model strays from float32 under the flags below
    model: Option<String>,
    #[command(flatten)]
    compute: ComputeFlags,
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        let compute = self.compute.compute();
        describe_machine();
        check_kernels(compute.threads())?;
        if let Some(model) = self.model {
            let folder = Source { model, revision: None }.fetch(Fetch::Everything)?;
            println!();
            accuracy::report(&folder, &folder, &compute)?;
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
    println!("jumar       {}", env!("CARGO_PKG_VERSION"));
    println!("CPU         {}, {} usable", name.unwrap_or(std::env::consts::ARCH), process::cpus());
    println!("memory      {memory}, under any cgroup limit");
    println!("huge pages  {huge_pages}");
    println!("ffmpeg      {ffmpeg}");
}

/// Prints each set's worst error on each subject.
fn check_kernels(threads: usize) -> Result<()> {
    let sets: Vec<Kernels> = Kernels::available().collect();
    let heading: String = sets.iter().map(|kernels| format!("{kernels:>16}")).collect();
    println!("\n{:<18}{heading}", "worst error");
    let mut failures = 0;
    for subject in Subject::ALL {
        let mut worst = vec![0f32; sets.len()];
        for seed in 0..CASES {
            let case = Case::new(subject, seed)?;
            let expected = case.expected()?;
            for (worst, &kernels) in worst.iter_mut().zip(&sets) {
                let backend = Cpu { kernels, threads, quantize: false, int8_cache: false };
                *worst = worst.max(case.run(&backend)?.error(&expected));
            }
        }
        print!("{:<18}", format!("{subject:?}"));
        for (worst, kernels) in worst.iter().zip(&sets) {
            let passes = *worst <= kernels.tolerance(subject);
            failures += usize::from(!passes);
            print!("{:>16}", format!("{worst:.0e} {}", if passes { "ok" } else { "WRONG" }));
        }
        println!();
    }
    ensure!(failures == 0, "{failures} checks failed; --kernels chooses a set that passes");
    Ok(())
}
