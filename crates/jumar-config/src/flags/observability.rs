//! The flags for the log and for traces.

use anyhow::{Result, anyhow, bail};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jumar_server::{Collector, OtlpProtocol};
use tracing::level_filters::LevelFilter;

use super::set_if_given;
use crate::{Config, Environment, LogFormat};

const PROTOCOL: &str = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL";
/// The first of these that is set counts.
const HEADERS: [&str; 2] = ["OTEL_EXPORTER_OTLP_TRACES_HEADERS", "OTEL_EXPORTER_OTLP_HEADERS"];

#[derive(Args)]
#[command(next_help_heading = "Log and traces")]
pub struct ObservabilityFlags {
    /// The least that is logged [default: info]
    #[arg(long, value_name = "LEVEL", value_parser = level(), ignore_case = true)]
    log_level: Option<LevelFilter>,
    /// The form of the log's lines [default: text]
    #[arg(long, value_name = "FORMAT", value_enum)]
    log_format: Option<LogFormat>,
    /// Send a span for each request to this OpenTelemetry collector, as in grpc://localhost:4317
    #[arg(long, value_name = "URL")]
    otlp_traces_endpoint: Option<String>,
}

fn level() -> impl TypedValueParser<Value = LevelFilter> {
    let names = ["debug", "info", "warn", "warning", "error", "critical"];
    PossibleValuesParser::new(names).try_map(|name| match name.to_lowercase().as_str() {
        "warning" => Ok(LevelFilter::WARN),
        "critical" => Ok(LevelFilter::ERROR),
        name => name.parse(),
    })
}

impl ObservabilityFlags {
    pub fn apply(&self, config: &mut Config, environment: &Environment) -> Result<()> {
        set_if_given(&mut config.log.level, &self.log_level);
        set_if_given(&mut config.log.format, &self.log_format);
        let endpoint = self.otlp_traces_endpoint.as_deref();
        config.server.traces = endpoint.map(|it| collector(it, environment)).transpose()?;
        Ok(())
    }
}

fn collector(endpoint: &str, environment: &Environment) -> Result<Collector> {
    let protocol = match environment.get(PROTOCOL) {
        None | Some("grpc") => OtlpProtocol::Grpc,
        Some("http/protobuf") => OtlpProtocol::Http,
        Some(other) => bail!("{PROTOCOL}: {other} is not supported, only grpc or http/protobuf"),
    };
    let collector = Collector::new(endpoint, protocol)
        .map_err(|problem| anyhow!("--otlp-traces-endpoint: {problem}"))?;
    match HEADERS.into_iter().find_map(|name| Some((name, environment.get(name)?))) {
        Some((name, list)) => collector.with_headers(list).map_err(|why| anyhow!("{name}: {why}")),
        None => Ok(collector),
    }
}
