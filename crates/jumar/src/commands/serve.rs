//! `jumar serve`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jumar_engine::{Engine, Fault};
use jumar_server::Listeners;
use tracing::level_filters::LevelFilter;

use crate::flags::{EngineFlags, Http, Overlay, Pasted, Security};
use crate::launch::Launch;
use crate::settings::{Environment, Settings};
use crate::{mindie, output, process, ranks};

#[derive(Args)]
pub struct Serve {
    /// MindIE's config.json, in place of MODEL; flags override it
    #[arg(long, value_name = "FILE", alias = "config-file")]
    config: Option<PathBuf>,
    /// vLLM's older way to give MODEL
    #[arg(long = "model", value_name = "MODEL", hide = true, conflicts_with = "model")]
    model_flag: Option<String>,
    /// Makes the same requests, in the same order, sample alike after a restart
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The least that is logged [default: info]
    #[arg(long, value_name = "LEVEL", value_parser = level(), ignore_case = true)]
    log_level: Option<LevelFilter>,
    #[command(flatten)]
    http: Http,
    #[command(flatten)]
    security: Security,
    #[command(flatten)]
    engine: EngineFlags,
}

fn level() -> impl TypedValueParser<Value = LevelFilter> {
    let names = ["debug", "info", "warn", "warning", "error", "critical"];
    PossibleValuesParser::new(names).try_map(|name| match name.to_lowercase().as_str() {
        "warning" => Ok(LevelFilter::WARN),
        "critical" => Ok(LevelFilter::ERROR),
        name => name.parse(),
    })
}

impl Serve {
    pub fn settings(mut self, line: &Pasted, environment: &Environment) -> Result<Settings> {
        let model = &mut self.engine.source.model;
        *model = model.take().or(self.model_flag);
        let base = match (self.config, model) {
            (Some(file), _) => mindie::read(&file, environment)?,
            (None, Some(_)) => Settings::default(),
            (None, None) => {
                let file = mindie::usual_file(environment);
                mindie::read(&file.context("give a MODEL, or --config FILE")?, environment)?
            }
        };
        let mut settings = self.engine.over(base, environment)?;
        self.http.apply(&mut settings);
        self.security.check(&settings)?;
        self.security.apply(&mut settings);
        if let (Some(address), None) =
            (settings.listen.exposed_management(), &settings.server.api_key)
        {
            let warning = format!(
                "/stopService is off, since anyone who can reach {address} could call it; \
                 to use it, set --api-key"
            );
            settings.notes.warnings.push(warning);
        }
        line.account(&mut settings);
        settings.engine.seed = self.seed;
        settings.log.level = self.log_level.unwrap_or(settings.log.level);
        if settings.server.model_names.is_empty() {
            settings.server.model_names.push(settings.source.model.clone());
        }
        Ok(settings)
    }

    pub fn run(self, line: &Pasted) -> Result<()> {
        let settings = self.settings(line, &Environment::of_process())?;
        settings.log.start();
        serve(&settings).map_err(|error| settings.keys.translate(error))
    }
}

fn serve(settings: &Settings) -> Result<()> {
    if ranks::lead_or_follow(settings)?.is_break() {
        return Ok(());
    }
    settings.log.open_file();
    settings.notes.log();
    let listeners = Listeners::open(&settings.listen.endpoints())?;
    let launch = Launch::prepare(settings)?;
    let context = launch.planned.plan.context;
    if let Some(asked) = settings.engine.max_model_len.filter(|&asked| asked > context) {
        tracing::warn!("maxSeqLen is {asked}, but the model's context is {context}; using that");
    }
    let server =
        jumar_server::Settings { deployment: launch.deployment(), ..settings.server.clone() };
    let engine = launch.start()?;

    let runtime = process::runtime()?;
    let served = runtime.block_on(async {
        let (signal, watched) = (process::stop_signal()?, engine.clone());
        // Without its engine the process is of no use, and should be restarted.
        let stop = async move {
            tokio::select! {
                () = signal => {}
                () = death_of(&watched) => {}
            }
        };
        listeners.describe().iter().for_each(|line| tracing::info!("{line}"));
        if settings.file.is_some() {
            // MindIE's start scripts wait for this line, and may have stopped reading.
            output::announce("Daemon start success!");
        }
        jumar_server::serve(listeners, engine.clone(), server, stop).await?;
        final_fault(&engine).map_or(Ok(()), |fault| Err(fault.into()))
    });
    // Whatever is still decoding belongs to a client that has gone.
    runtime.shutdown_background();
    served
}

fn final_fault(engine: &Engine) -> Option<Fault> {
    engine.health().err().filter(Fault::is_final)
}

async fn death_of(engine: &Engine) {
    while final_fault(engine).is_none() {
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
