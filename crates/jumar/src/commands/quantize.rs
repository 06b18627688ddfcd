//! `jumar quantize`.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use jumar_engine::{Bytes, Planned, Settings, host_memory};
use jumar_graph::Error;
use jumar_hub::Fetch;
use jumar_models::{Exported, Model, export_w8a8};

use crate::flags::SourceFlags;
use crate::settings::Compute;
use crate::{accuracy, process};

#[derive(Args)]
#[command(mut_arg("model", |model| model.required(true)))]
pub struct Quantize {
    #[command(flatten)]
    source: SourceFlags,
    /// The folder to create
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Do not run both models over a text afterwards, which takes long for a large one
    #[arg(long)]
    skip_accuracy: bool,
}

impl Quantize {
    pub fn run(self) -> Result<()> {
        let out = self.out.display();
        let vacant = std::fs::read_dir(&self.out)
            .map_or(!self.out.exists(), |mut files| files.next().is_none());
        ensure!(vacant, "--out: {out} exists already, and will not be overwritten");
        let (folder, compute) =
            (self.source.source().fetch(Fetch::Everything)?, Compute::default());
        let (model, backend) = compute.exact().open(&folder)?;
        // Planning checks every tensor, and tells whether the float model can be run here.
        let mut settings = Settings::new(host_memory().unwrap_or(Bytes(u64::MAX)));
        settings.max_model_len = Some(jumar_engine::accuracy::WINDOW.min(model.text.context));
        let runs_here = Planned::new(&model, &[&*backend], &settings)?.plan.fits();

        let exported = write(&model, &self.out)?;
        let (layers, size) = (exported.layers, Bytes(exported.bytes));
        println!("Wrote {out}: {size}, with {layers} layers in int8.");
        println!("Rounding changed their weights by {:.2}% RMS.", 100.0 * exported.weight_error());
        if !runs_here {
            println!("The float model does not fit in memory, so the outputs were not compared.");
        } else if !self.skip_accuracy {
            accuracy::report(&folder, &self.out, &compute)?;
        }
        Ok(())
    }
}

/// Writes into a hidden folder beside `out`, which takes that name only when it is whole.
fn write(model: &Model, out: &Path) -> Result<Exported> {
    let failed = |error: std::io::Error| anyhow!("--out: {}: {error}", out.display());
    let absolute = std::path::absolute(out).map_err(failed)?;
    let parent = absolute.parent().unwrap_or(&absolute);
    std::fs::create_dir_all(parent).map_err(failed)?;

    // Catching Ctrl-C lets the hidden folder be removed.
    let runtime = process::runtime()?;
    let interrupt = runtime.spawn(runtime.block_on(async { process::stop_signal() })?);
    let everyone = std::fs::Permissions::from_mode(0o777); // Less the umask.
    let mut hidden = tempfile::Builder::new();
    let mut hidden = hidden
        .prefix(".jumar-partial-")
        .permissions(everyone)
        .tempdir_in(parent)
        .map_err(failed)?;

    let total = model.weights.tensors().iter().map(|tensor| tensor.bytes() as u64).sum();
    let bar = process::progress("quantizing", total);
    let exported = export_w8a8(model, hidden.path(), &|bytes| {
        bar.inc(bytes);
        match interrupt.is_finished() {
            true => Err(Error::at(out.display(), "interrupted, so nothing was written")),
            false => Ok(()),
        }
    })?;
    bar.finish_and_clear();
    // This fails, rather than replace it, if `out` has gained files in the meantime.
    std::fs::rename(hidden.path(), out).map_err(failed)?;
    hidden.disable_cleanup(true);
    std::thread::spawn(move || {
        // Nothing is left to tidy, so from here on a signal ends the process at once.
        let _ = runtime.block_on(interrupt);
        std::process::exit(130);
    });
    Ok(exported)
}
