//! The flags of the server.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Args};
use jumar_server::{Clients, Cors, Dialect, Given, Tls};

use super::values::{List, list, root_path, seconds, timeout};
use super::{FlagGroup, set_if_given};
use crate::{Config, Environment};

#[derive(Args)]
#[command(next_help_heading = "HTTP")]
pub struct HttpFlags {
    /// The address to listen on [default: 127.0.0.1]
    #[arg(long)]
    host: Option<String>,
    /// The port for inference [default: 8000]
    #[arg(long)]
    port: Option<u16>,
    /// A port for health, status and /stopService [default: --port, without /stopService]
    #[arg(long, value_name = "PORT")]
    management_port: Option<u16>,
    /// The port for /metrics [default: --port]
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,
    /// The path under which a proxy publishes the server, as in /llm
    #[arg(long, value_name = "PATH", value_parser = root_path)]
    root_path: Option<String>,
    /// The names that requests may use for the model [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1.., action = ArgAction::Set)]
    served_model_name: Option<Vec<String>>,
    /// Whose errors and defaults to give [default: mindie with MindIE's file, else openai]
    #[arg(long, value_name = "NAME", value_parser = dialect())]
    dialect: Option<Dialect>,
    /// The longest that a request may take
    #[arg(long, value_name = "SECONDS", value_parser = timeout)]
    request_timeout: Option<Duration>,
    /// The longest that it may wait for any one token
    #[arg(long, value_name = "SECONDS", value_parser = timeout)]
    token_timeout: Option<Duration>,
    /// After SIGTERM, go on serving for this long with /health at 503, for a router that does not retry [default: 0]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    shutdown_delay: Option<Duration>,
    /// The time that running requests get after SIGTERM [default: 120]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    drain_timeout: Option<Duration>,
    /// Send a comment when a stream has been silent for this long; 0 sends none [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    sse_keep_alive_interval: Option<Duration>,
}

#[derive(Args)]
#[command(next_help_heading = "Access")]
pub struct SecurityFlags {
    /// Require one of these keys, except for health, metrics and the page [default: JUMAR_API_KEY]
    #[arg(long, value_name = "KEY", num_args = 1.., action = ArgAction::Set)]
    api_key: Option<Vec<String>>,
    /// A file of more keys, with `NAME KEY` on each line. It is read again when it changes
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Let all keys use one prefix cache, through which they can test guesses at others' prompts
    #[arg(long)]
    share_prefix_cache: bool,
    /// Serve HTTPS with this PEM certificate chain
    #[arg(long, value_name = "FILE")]
    ssl_certfile: Option<PathBuf>,
    /// Its key [default: in --ssl-certfile]
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    ssl_keyfile: Option<PathBuf>,
    /// The passphrase of an encrypted key
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    ssl_keyfile_password_file: Option<PathBuf>,
    /// The authorities that sign clients' certificates
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    ssl_ca_certs: Option<PathBuf>,
    /// Whether clients show one: 0 no, 1 if they like, 2 always [default: 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(0..=2))]
    #[arg(requires_ifs = [("1", "ssl_ca_certs"), ("2", "ssl_ca_certs")])]
    ssl_cert_reqs: Option<u8>,
    /// The names under which a proxy passes requests on, as in 'llm.example' or '*'
    #[arg(long, value_name = "LIST", value_parser = list)]
    allowed_hosts: Option<List>,
    /// Let pages from these origins call, as in '["https://app.example"]' or '*'
    #[arg(long, value_name = "LIST", value_parser = list)]
    allowed_origins: Option<List>,
    #[arg(long, hide = true, value_parser = list, requires = "allowed_origins")]
    allowed_methods: Option<List>,
    #[arg(long, hide = true, value_parser = list, requires = "allowed_origins")]
    allowed_headers: Option<List>,
    #[arg(long, hide = true, requires = "allowed_origins")]
    allow_credentials: bool,
}

fn dialect() -> impl TypedValueParser<Value = Dialect> {
    let names = PossibleValuesParser::new(["openai", "mindie"]);
    names.map(|name| if name == "mindie" { Dialect::Mindie } else { Dialect::OpenAi })
}

fn given<T: Clone>(flag: &str, value: &Option<T>) -> Option<Given<T>> {
    value.clone().map(|value| Given::new(value, flag))
}

impl FlagGroup for HttpFlags {
    fn apply(&self, config: &mut Config) {
        let (listen, server) = (&mut config.listen, &mut config.server);
        set_if_given(&mut listen.host, &given("--host", &self.host));
        set_if_given(&mut listen.port, &given("--port", &self.port));
        set_if_given(
            &mut listen.management_port,
            &given("--management-port", &self.management_port),
        );
        set_if_given(&mut listen.metrics_port, &given("--metrics-port", &self.metrics_port));
        set_if_given(&mut server.model_names, &self.served_model_name);
        server.root_path = self.root_path.clone().filter(|path| !path.is_empty());
        set_if_given(&mut server.dialect, &self.dialect);
        set_if_given(&mut server.e2e_timeout, &self.request_timeout);
        set_if_given(&mut server.token_timeout, &self.token_timeout);
        set_if_given(&mut server.shutdown_delay, &self.shutdown_delay);
        set_if_given(&mut server.drain_timeout, &self.drain_timeout);
        if let Some(interval) = self.sse_keep_alive_interval {
            server.sse_keep_alive = (!interval.is_zero()).then_some(interval);
        }
    }
}

impl FlagGroup for SecurityFlags {
    fn apply(&self, config: &mut Config) {
        set_if_given(
            &mut config.listen.tls,
            &self.tls().map(|tls| [tls.clone(), tls.clone(), tls]),
        );
        set_if_given(&mut config.listen.cors, &self.cors());
        set_if_given(
            &mut config.listen.allowed_hosts,
            &self.allowed_hosts.clone().map(|list| list.0),
        );
    }
}

impl SecurityFlags {
    /// `--api-key` takes any number of values, so in `--api-key KEY MODEL` it has taken the model.
    /// This gives that back, if the last of several values is a folder or a hub's id. A key can look
    /// like an id, so that is refused, without quoting it, if a config file may name the model.
    pub fn take_model(&mut self, has_file: bool) -> Result<Option<String>> {
        let Some(keys @ [_, .., last]) = self.api_key.as_deref() else { return Ok(None) };
        let is_folder = Path::new(last).is_dir();
        let is_id = last.matches('/').count() == 1 && !last.contains(['+', '=']);
        ensure!(
            is_folder || !(is_id && has_file),
            "the last of the {} values of --api-key could be a key or a model; put MODEL before \
             --api-key, or put the keys in --api-key-file",
            keys.len()
        );
        Ok(self.api_key.as_mut().and_then(|keys| keys.pop_if(|_| is_folder || is_id)))
    }

    /// `--api-key`, or else its variable. An empty key is a mistake, such as an unset variable.
    pub fn apply_keys(&self, config: &mut Config, environment: &Environment) -> Result<()> {
        let variable = environment.verbatim("JUMAR_API_KEY").map(|key| vec![key.to_owned()]);
        let keys = &mut config.api_keys;
        set_if_given(&mut keys.listed, &self.api_key.clone().or(variable));
        ensure!(
            keys.listed.iter().all(|key| !key.trim().is_empty()),
            match self.api_key {
                Some(_) => "--api-key: a key is empty",
                None => "JUMAR_API_KEY is empty; give a key there or in --api-key, or unset it",
            }
        );
        keys.file.clone_from(&self.api_key_file);
        keys.share_prefix_cache = self.share_prefix_cache;
        Ok(())
    }

    /// Refuses flags that would check clients less than they seem to.
    pub fn check(&self, config: &Config) -> Result<()> {
        ensure!(
            self.ssl_ca_certs.is_none() || self.ssl_cert_reqs.is_some_and(|demand| demand > 0),
            "--ssl-ca-certs: no client would be asked for a certificate; add --ssl-cert-reqs 2 to \
             require one, or leave this flag out"
        );
        // The flags cannot say all that the file does, so letting them override it would weaken it.
        ensure!(
            self.ssl_certfile.is_none() || config.listen.tls.is_none(),
            "--ssl-certfile: the file has httpsEnabled, whose checks of clients would be lost; \
             change its tlsCert and tlsPk instead"
        );
        Ok(())
    }

    fn tls(&self) -> Option<Tls> {
        let certificate = given("--ssl-certfile", &self.ssl_certfile)?;
        let demand = self.ssl_cert_reqs.filter(|&demand| demand > 0);
        let clients = demand.map(|demand| Clients {
            authorities: given("--ssl-ca-certs", &self.ssl_ca_certs).into_iter().collect(),
            revocations: Vec::new(),
            required: demand == 2,
        });
        Some(Tls {
            key: given("--ssl-keyfile", &self.ssl_keyfile).unwrap_or_else(|| certificate.clone()),
            certificate,
            passphrase: given("--ssl-keyfile-password-file", &self.ssl_keyfile_password_file),
            clients,
            only_1_3: false,
        })
    }

    fn cors(&self) -> Option<Cors> {
        let or_any = |list: &Option<List>| list.clone().map_or(vec!["*".into()], |list| list.0);
        Some(Cors {
            origins: self.allowed_origins.clone()?.0,
            methods: or_any(&self.allowed_methods),
            headers: or_any(&self.allowed_headers),
            credentials: self.allow_credentials,
        })
    }
}
