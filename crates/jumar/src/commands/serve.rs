//! `jumar serve`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use jumar_engine::{Engine, Fault};
use jumar_server::{Addresses, Listeners};

use crate::flags::{EngineFlags, Http, Overlay};
use crate::launch::Launch;
use crate::settings::Settings;
use crate::{process, ranks};

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    http: Http,
    #[command(flatten)]
    engine: EngineFlags,
}

impl Serve {
    pub fn settings(&self) -> Result<Settings> {
        let mut settings = self.engine.settings()?;
        self.http.apply(&mut settings);
        Ok(settings)
    }

    pub fn run(self) -> Result<()> {
        let settings = self.settings()?;
        if ranks::lead_or_follow(&settings)?.is_break() {
            return Ok(());
        }
        let http = settings.http.clone();
        let listeners = Listeners::bind(&Addresses {
            host: http.host,
            port: http.port,
            management_port: http.management_port.unwrap_or(http.port),
            metrics_port: http.metrics_port.unwrap_or(http.port),
        })?;
        let engine = Launch::prepare(&settings)?.start()?;

        let mut model_names = http.model_names;
        if model_names.is_empty() {
            model_names.push(settings.source.model);
        }
        let settings = jumar_server::Settings {
            api_key: http.api_key,
            drain_timeout: http.drain_timeout,
            ..jumar_server::Settings::new(model_names)
        };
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
