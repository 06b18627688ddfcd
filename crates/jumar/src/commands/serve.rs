//! `jumar serve`.

use std::time::Duration;

use anyhow::Result;
use jumar_config::{CommandLine, Config, ServeFlags};
use jumar_frontend::Fault;
use jumar_server::{Listeners, Models};

use super::with_origins;
use crate::launch::Launch;
use crate::{log, output, process, ranks};

pub fn run(flags: ServeFlags, line: &CommandLine) -> Result<()> {
    let config = flags.config(line, &process::environment())?;
    log::start(&config.log);
    serve(&config).map_err(|error| with_origins(error, &config))
}

fn serve(config: &Config) -> Result<()> {
    if ranks::lead_or_follow(config)?.is_break() {
        return Ok(());
    }
    log::open_file(&config.log);
    config.notes.log();
    let listeners = Listeners::open(&config.listen.endpoints())?;
    let keys = config.api_keys.open()?;
    let launch = Launch::prepare(config)?;
    let context = launch.planned.plan.context;
    if let Some(asked) = config.engine.max_model_len.filter(|&asked| asked > context) {
        tracing::warn!("maxSeqLen is {asked}, but the model's context is {context}; using that");
    }
    let server =
        jumar_server::Settings { deployment: launch.deployment(), ..config.server.clone() };
    let models = launch.start()?;

    let runtime = process::runtime()?;
    let served = runtime.block_on(async {
        let (signal, watched) = (process::stop_signal()?, models.clone());
        // Without one of its engines the process is of no use, and should be restarted.
        let stop = async move {
            tokio::select! {
                () = signal => {}
                () = death_of(&watched) => {}
            }
        };
        listeners.describe().iter().for_each(|line| tracing::info!("{line}"));
        if config.file.is_some() {
            // MindIE's start scripts wait for this line, and may have stopped reading.
            output::announce("Daemon start success!");
        }
        jumar_server::serve(listeners, keys, models.clone(), server, stop).await?;
        final_fault(&models).map_or(Ok(()), |fault| Err(fault.into()))
    });
    // Whatever is still decoding belongs to a client that has gone.
    runtime.shutdown_background();
    models.first.flush();
    served
}

fn final_fault(models: &Models) -> Option<Fault> {
    models.engines().find_map(|engine| engine.health().err().filter(Fault::is_final))
}

async fn death_of(models: &Models) {
    while final_fault(models).is_none() {
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
