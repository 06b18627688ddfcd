//! `jumar plan`.

use anyhow::Result;
use clap::Args;
use jumar_config::{CommandLine, Config, ServeFlags};
use jumar_engine::{Bytes, DevicePlan, HostMemory, Part};
use jumar_frontend::Planned;
use serde_json::json;

use super::with_origins;
use crate::companions::Companion;
use crate::launch::Launch;
use crate::output::outln;
use crate::{process, ranks};

#[derive(Args)]
pub struct Plan {
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
    /// Plan for Ascend chips of this name, such as Ascend310P3, without asking a card
    #[arg(long, value_name = "NAME")]
    chip: Option<String>,
    /// The free memory of each such chip [default: its usual amount]
    #[arg(long, value_name = "BYTES", requires = "chip")]
    chip_memory: Option<Bytes>,
    #[command(flatten)]
    serve: ServeFlags,
}

impl Plan {
    pub fn run(self, line: &CommandLine) -> Result<()> {
        let mut config = self.serve.config(line, &process::environment())?;
        config.memory.for_any_machine = true;
        config.compute.chip = self.chip.map(|name| (name, self.chip_memory.map(|bytes| bytes.0)));
        if config.compute.chip.is_some() {
            ranks::on_one_host(&mut config)?;
        }
        let print = if self.json { print_json } else { print_table };
        show(&config, print).map_err(|error| with_origins(error, &config))
    }
}

fn show(config: &Config, print: fn(&Launch)) -> Result<()> {
    if ranks::lead_or_follow(config)?.is_break() {
        return Ok(());
    }
    config.notes.log();
    let launch = Launch::estimate(config)?;
    print(&launch);
    if launch.planned.plan.fits() { Ok(()) } else { Err(launch.does_not_fit()) }
}

fn print_table(launch: &Launch) {
    let plan = &launch.planned.plan;
    let (family, device) = (launch.model.family, launch.backends[0].describe());
    outln!("{family} on {device}, with a context of {} tokens\n", plan.context);
    plan.parts.iter().for_each(print_part);
    outln!("  {:<12}{:>12}  {}", "total", plan.total(), verdict(plan.total(), plan.limit));
    print_devices(&plan.devices);
    for Companion { spec, model, planned: Planned { plan, .. }, .. } in &launch.companions {
        let (name, family, context) = (&spec.name, model.family, plan.context);
        outln!("\nAmong those, {name}: {family}, with a context of {context} tokens\n");
        plan.parts.iter().filter(|part| part.bytes.0 > 0).for_each(print_part);
        print_devices(&plan.devices);
    }
    let notes = notes(&launch.planned);
    if !notes.is_empty() {
        outln!("\n{}", notes.join("\n"));
    }
    if launch.model.weights.is_assumed() {
        outln!("\nThe weights are not here, so their formats were taken from the configs.");
    }
}

fn print_part(Part { name, bytes, purpose }: &Part) {
    outln!("  {name:<12}{bytes:>12}  {purpose}");
}

fn notes(planned: &Planned) -> Vec<String> {
    let plan = &planned.plan;
    let smaller = HostMemory::find().filter(|host| host.bytes < plan.limit);
    let smaller = smaller.map(|HostMemory { bytes, set_by }| {
        format!(
            "This plan is for a machine with {}, but {set_by} allows only {bytes}. Here, `jumar \
             serve` would have to fit in that.",
            plan.limit
        )
    });
    plan.notes.iter().cloned().chain(planned.lowered_limits()).chain(smaller).collect()
}

/// A row for each rank or device.
fn print_devices(devices: &[DevicePlan]) {
    let Some(width) = devices.iter().map(|device| device.to_string().len()).max() else { return };
    let columns = |cells: [String; 4]| cells.map(|cell| format!("{cell:>12}")).concat();
    let heading = columns(["weights", "working", "kv_cache", "total"].map(Into::into));
    outln!("\n  {:width$}{heading}", "");
    for device in devices {
        let sizes = [device.weights, device.working, device.kv_cache, device.total()];
        let sizes = columns(sizes.map(|size| size.to_string()));
        let fit =
            device.limit.map_or("counted above".into(), |limit| verdict(device.total(), limit));
        outln!("  {:width$}{sizes}  {fit}", device.to_string());
    }
}

fn verdict(needed: Bytes, limit: Bytes) -> String {
    format!("{} in {limit}", if needed <= limit { "fits" } else { "does not fit" })
}

fn print_json(launch: &Launch) {
    let plan = &launch.planned.plan;
    let remedies = if plan.fits() { Vec::new() } else { launch.remedies() };
    let device = |device: &DevicePlan| {
        json!({
            "name": device.name,
            "replicas": device.replicas,
            "weights_bytes": device.weights.0,
            "working_bytes": device.working.0,
            "kv_cache_bytes": device.kv_cache.0,
            "total_bytes": device.total().0,
            "limit_bytes": device.limit.map(|limit| limit.0),
        })
    };
    let mut report = json!({
        "fits": plan.fits(),
        "total_bytes": plan.total().0,
        "limit_bytes": plan.limit.0,
        "max_model_len": plan.context,
        "max_num_seqs": plan.sequences,
        "kv_cache_tokens": plan.cache_tokens(),
        "max_body_size": launch.planned.budget.body,
        "max_connections": launch.planned.budget.connections,
        "weights_assumed": launch.model.weights.is_assumed(),
        "would_fit_with": remedies,
    });
    for part in &plan.parts {
        report[format!("{}_bytes", part.name)] = part.bytes.0.into();
    }
    report["places"] = plan.devices.iter().map(device).collect();
    let companion = |Companion { spec, planned: Planned { plan, .. }, .. }: &Companion| {
        json!({
            "name": spec.name,
            "total_bytes": plan.total().0,
            "max_model_len": plan.context,
            "kv_cache_tokens": plan.cache_tokens(),
        })
    };
    report["pooling_models"] = launch.companions.iter().map(companion).collect();
    report["notes"] = notes(&launch.planned).into();
    outln!("{report:#}");
}
