//! The flags of the server.

use std::time::Duration;

use clap::Args;

use super::values::seconds;
use super::{Overlay, lay};
use crate::settings::Settings;

#[derive(Args)]
#[command(next_help_heading = "HTTP")]
pub struct Http {
    /// The address to listen on [default: 127.0.0.1]
    #[arg(long)]
    host: Option<String>,
    /// The port for inference [default: 8000]
    #[arg(long)]
    port: Option<u16>,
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
    /// Seconds that running requests get to finish after SIGTERM [default: 120]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    drain_timeout: Option<Duration>,
}

impl Overlay for Http {
    fn apply(&self, settings: &mut Settings) {
        let http = &mut settings.http;
        lay(&mut http.host, &self.host);
        lay(&mut http.port, &self.port);
        lay(&mut http.management_port, &self.management_port);
        lay(&mut http.metrics_port, &self.metrics_port);
        lay(&mut http.api_key, &self.api_key);
        lay(&mut http.drain_timeout, &self.drain_timeout);
        if !self.served_model_name.is_empty() {
            http.model_names.clone_from(&self.served_model_name);
        }
    }
}
