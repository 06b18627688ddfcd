//! The trial at start: a device must run each of the model's ops, or fall back on a plainer way.

use std::sync::{Mutex, PoisonError};

use anyhow::{Result, anyhow, bail};
use jumar_ascend::Form;
use jumar_graph::conformance::Scale;
use jumar_graph::{KvFormat, Share};
use jumar_models::Model;

use super::chosen::Chosen;
use super::probe::{self, Check, Verdict};
use super::target::{Driver, Target};

/// A device, a family, and whether the model pools.
type Subject = (String, &'static str, bool);

/// The target to use, once a child process has seen it run each of the model's ops. An Ascend
/// card that cannot is tried through ggml. A plan that does not fit asks several times.
pub fn prove(target: Target, model: &Model, share: Share) -> Result<Target> {
    static PROVEN: Mutex<Vec<(Subject, Driver, Vec<Form>)>> = Mutex::new(Vec::new());
    let mut proven = PROVEN.lock().unwrap_or_else(PoisonError::into_inner);
    let subject = (target.name(), model.family, model.pooling.is_some());
    if target.assumed.is_some() {
        return Ok(target);
    }
    if let Some((_, driver, avoided)) = proven.iter().find(|(known, ..)| *known == subject) {
        return Ok(Target { driver: *driver, avoided: avoided.clone(), ..target });
    }
    // What an earlier rank's chip got wrong has been logged, and need not be found again.
    let avoided = proven.last().map_or(Vec::new(), |(.., avoided)| avoided.clone());
    let (target, checks) =
        (Target { avoided, ..target }, probe::checks_of(model, share, Scale::Tiny)?);
    let settled = settle(target.clone(), &checks).or_else(|error| {
        let other = target.through_ggml().and_then(|other| settle(other, &checks).ok());
        let other = other.ok_or_else(|| unavailable(&target, &error))?;
        let cause = error.to_string();
        tracing::warn!(
            "{}; running through ggml, which is slower",
            cause.lines().next().unwrap_or_default()
        );
        anyhow::Ok(other)
    })?;
    if let Chosen::Ggml(ggml) = settled.open(None)?
        && ggml.device.is_first_910()
    {
        tracing::warn!(
            "{} is a first-generation 910, which ggml does not list; it gets the 310P's lowering, \
             with f16 weights and no flash attention",
            ggml.device
        );
    }
    if settled.driver != Driver::Ascend && settled.kv_format != KvFormat::Wide {
        tracing::info!("on {} the KV cache has 16 bits, as ggml takes no scales", settled.name());
    }
    proven.push((subject, settled.driver, settled.avoided.clone()));
    Ok(settled)
}

/// `target`, with the forms that it must avoid to pass `checks`. Each of those is logged, but only
/// if all then pass, so that a broken installation gives one short message.
pub fn settle(mut target: Target, checks: &[Check]) -> Result<Target> {
    let is_ascend = target.driver == Driver::Ascend;
    let sums = (is_ascend && !target.group.is_empty()).then_some(Check::Sums);
    let checks: Vec<_> = checks.iter().cloned().chain(sums).collect();
    let (mut left, mut fallbacks) = (&checks[..], Vec::new());
    while let Some((at, problem)) = first_failure(&target, left)? {
        let (check, name) = (&left[at], target.name());
        let avoiding = |forms: &[Form]| Target {
            avoided: [&target.avoided[..], forms].concat(),
            ..target.clone()
        };
        let passes =
            |forms: &[Form]| matches!(first_failure(&avoiding(forms), &left[at..=at]), Ok(None));
        let suspects = check.suspects().iter().filter(|form| !target.avoided.contains(form));
        let Some(forms) = culprits(suspects.filter(|_| is_ascend).copied().collect(), passes)
        else {
            bail!(
                "{name} accepted {check}, but {problem}\n{}\n`jumar doctor --device {name} MODEL` \
                 tries every op, and writes a report",
                target.advice()
            );
        };
        let instead = Vec::from_iter(forms.iter().map(Form::to_string)).join(", and ");
        fallbacks.push(format!("{name} accepted {check}, but {problem}; so {instead}"));
        (target, left) = (avoiding(&forms), &left[at + 1..]);
    }
    fallbacks.iter().for_each(|line| tracing::warn!("{line}"));
    Ok(target)
}

/// The `suspects` that a check `passes` without. It takes several if one falls back on another that
/// is broken too, as four-bit and eight-bit weights do when their common kernel is.
fn culprits(mut suspects: Vec<Form>, passes: impl Fn(&[Form]) -> bool) -> Option<Vec<Form>> {
    if let Some(&form) = suspects.iter().find(|&&form| passes(&[form])) {
        return Some(vec![form]);
    }
    if suspects.len() < 2 || !passes(&suspects) {
        return None;
    }
    for at in (0..suspects.len()).rev() {
        if suspects.len() > 2 && passes(&[&suspects[..at], &suspects[at + 1..]].concat()) {
            suspects.remove(at);
        }
    }
    Some(suspects)
}

/// The first of `checks` that fails, and how.
fn first_failure(target: &Target, checks: &[Check]) -> Result<Option<(usize, String)>> {
    for (at, verdict) in probe::run(target, checks).enumerate() {
        match verdict? {
            Verdict::Ran { error, most } if error <= most => {}
            Verdict::Ran { error, .. } => {
                return Ok(Some((at, format!("its result is off by {error:.0e}"))));
            }
            Verdict::Refused(problem) => bail!(problem),
            Verdict::Failed(problem) => return Ok(Some((at, problem))),
        }
    }
    Ok(None)
}

/// Cards that were asked for must be there. A server that fell back to the CPU would look healthy.
fn unavailable(target: &Target, error: &anyhow::Error) -> anyhow::Error {
    match &target.asker {
        Some(asker) => {
            anyhow!("{error}\n{asker} asks for Ascend cards. To run on the CPU, give --device cpu.")
        }
        None => anyhow!("{error}"),
    }
}
