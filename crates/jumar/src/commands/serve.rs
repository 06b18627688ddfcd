//! `jumar serve`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use jumar_engine::{Engine, Fault};
use jumar_server::{Addresses, Listeners, Settings};

use crate::flags::{EngineFlags, seconds};
use crate::launch::Launch;
use crate::process;

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    http: Http,
    #[command(flatten)]
    pub engine: EngineFlags,
}

#[derive(Args)]
#[command(next_help_heading = "HTTP")]
struct Http {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port for inference
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// A further port for /health [default: --port]
    #[arg(long, value_name = "PORT")]
    management_port: Option<u16>,
    /// The port for /metrics [default: --port]
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,
    /// The names that requests may use for the model [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// Require this bearer token, except for health and metrics
    #[arg(long, value_name = "KEY", env = "JUMAR_API_KEY", hide_env_values = true)]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Seconds that running requests get to finish after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    drain_timeout: Duration,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let Self { http, engine: flags } = self;
        let settings = flags.settings()?;
        let listeners = Listeners::bind(&Addresses {
            host: http.host,
            port: http.port,
            management_port: http.management_port.unwrap_or(http.port),
            metrics_port: http.metrics_port.unwrap_or(http.port),
        })?;
        let engine = Launch::prepare(&flags, settings)?.start()?;

        let mut model_names = http.served_model_name;
        if model_names.is_empty() {
            model_names.push(flags.source.model);
        }
        let settings =
            Settings { model_names, api_key: http.api_key, drain_timeout: http.drain_timeout };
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
            tracing::info!("listening on http://{}", listeners.address());
            jumar_server::serve(listeners, engine.clone(), settings, stop).await?;
            ensure!(engine.health() != Err(Fault::Stopped), Fault::Stopped);
            Ok(())
        });
        // Whatever is still decoding belongs to a client that has gone.
        runtime.shutdown_background();
        served
    }
}

async fn death_of(engine: &Engine) {
    while engine.health() != Err(Fault::Stopped) {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
