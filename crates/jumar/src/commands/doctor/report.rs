//! A report that says all there is to know about a device. It reads no weights.

use anyhow::{Result, ensure};
use jumar_ascend::Cann;
use jumar_config::{Compute, Source};
use jumar_engine::Bytes;
use jumar_graph::conformance::{Scale, Subject};
use jumar_hub::Fetch;
use jumar_models::{Model, Options};

use super::timing;
use crate::device::probe::{self, Check, Verdict};
use crate::device::{Chosen, Driver, Placement, Target, proof};
use crate::model;
use crate::output::outln;

/// How the environment variables that steer a device begin.
const STEERING: [&str; 6] = ["GGML_", "ASCEND_", "ATB_", "HCCL_", "CUDA_", "VK_"];

pub fn check_device(mut target: Target, source: Option<Source>, compute: &Compute) -> Result<()> {
    describe_variables();
    if target.driver == Driver::Ascend
        && let Err(error) = describe_cann(&target)
    {
        target = target.through_ggml().ok_or_else(|| anyhow::anyhow!("{error}"))?;
        outln!("not native  {}", error.to_string().replace('\n', " "));
    }
    if target.driver != Driver::Ascend {
        describe_ggml(&target)?;
    }
    let options = Options { dtype: compute.float(), weights_optional: true, ..Options::default() };
    let (mut model, share) = (None, Placement::alone(compute).share);
    if let Some(source) = source {
        let opened = Model::open(&model::fetch_source(&source, Fetch::WithoutWeights)?, &options)?;
        outln!("model       {}, {}", source.model, opened.family);
        target = target.for_model(compute, &opened)?;
        model = Some(opened);
    }

    let backend = target.open(None)?;
    let mut checks = Vec::from(Subject::ALL.map(Check::Table));
    if let Some(model) = &model {
        checks.extend(probe::checks_of(model, share, Scale::Real)?);
    }
    let failures = print_verdicts(&target, &checks)?;
    let is_timed = |model: &&Model| target.driver == Driver::Ascend && model.pooling.is_none();
    if let Some(model) = model.as_ref().filter(is_timed) {
        // A server would fall back from what has failed, so that is what is timed.
        let settled = proof::settle(target.clone(), &probe::checks_of(model, share, Scale::Tiny)?);
        let timed = settled.and_then(|settled| {
            settled.avoided.iter().for_each(|form| outln!("\nWhen serving, {form}."));
            timing::report(settled.open(None)?.backend(), model)
        });
        timed.inspect_err(|error| outln!("\nNot timed: {error}")).or_else(|it| match failures {
            0 => Err(it),
            _ => Ok(()),
        })?;
    }

    let (name, advice) = (target.name(), target.advice());
    ensure!(failures == 0, "{failures} of {} checks failed on {name}. {advice}", checks.len());
    let [free, total] = match backend {
        Chosen::Ascend(ascend) => [ascend.chip.free, ascend.chip.total],
        Chosen::Ggml(ggml) => ggml.device.memory(),
        Chosen::Cpu(_) => unreachable!("a target is a device"),
    };
    outln!("\nAll passed. {name} has {} free, of {}.", Bytes(free), Bytes(total));
    Ok(())
}

fn describe_variables() {
    let mut variables: Vec<_> = std::env::vars_os().collect();
    variables.sort();
    for (name, value) in variables {
        if STEERING.iter().any(|start| name.to_string_lossy().starts_with(start)) {
            outln!("variable    {}={}", name.display(), value.display());
        }
    }
}

fn describe_cann(target: &Target) -> Result<()> {
    let cann = Cann::open()?;
    cann.versions().into_iter().for_each(|(name, version)| outln!("{name:<12}{version}"));
    let chip = cann.chip(target.index)?;
    outln!("device      {chip}, one of {}", cann.count()?);
    Ok(())
}

fn describe_ggml(target: &Target) -> Result<()> {
    let library = target.ggml()?;
    outln!("ggml        {} in {}", library.version, library.folder.display());
    for device in &library.devices {
        let note =
            if device.is_first_910() { ", first generation, not listed by ggml" } else { "" };
        outln!("device      {device}{note}");
    }
    Ok(())
}

/// Returns how many have failed.
fn print_verdicts(target: &Target, checks: &[Check]) -> Result<usize> {
    outln!("\nThe worst error on {}, against the reference:", target.name());
    let mut failures = 0;
    for (check, verdict) in checks.iter().zip(probe::run(target, checks)) {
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
    Ok(failures)
}
