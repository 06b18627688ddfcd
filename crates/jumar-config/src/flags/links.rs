//! The flags of the links between processes.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use jumar_server::{Given, Tls};

use super::values::{count, seconds};
use super::{FlagGroup, set_if_given};
use crate::Config;

#[derive(Args)]
#[command(next_help_heading = "Links between hosts")]
pub struct LinkFlags {
    /// The hosts that share the model's ranks; run the same command on each [default: 1]
    #[arg(long, value_name = "N", value_parser = count(512))]
    nnodes: Option<usize>,
    /// Which of them this is. Number 0 serves [default: 0]
    #[arg(long, value_name = "N")]
    node_rank: Option<usize>,
    /// The name or address of number 0 [default: 127.0.0.1]
    #[arg(long, value_name = "HOST")]
    master_addr: Option<String>,
    /// The port at which it waits for the others [default: 29501]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    master_port: Option<u16>,
    /// How long the hosts wait for each other at the start [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    distributed_timeout_seconds: Option<Duration>,
    /// vLLM's way to say that this host does not serve
    #[arg(long, hide = true)]
    headless: bool,
    /// Use mutual TLS between ranks and for KV blocks, with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "link_ca_certs")]
    link_certfile: Option<PathBuf>,
    /// Its key [default: in --link-certfile]
    #[arg(long, value_name = "FILE", requires = "link_certfile")]
    link_keyfile: Option<PathBuf>,
    /// The passphrase of an encrypted key
    #[arg(long, value_name = "FILE", requires = "link_certfile")]
    link_keyfile_password_file: Option<PathBuf>,
    /// The authorities that sign the other hosts' certificates
    #[arg(long, value_name = "FILE", requires = "link_certfile")]
    link_ca_certs: Option<PathBuf>,
    /// Their revocation lists
    #[arg(long, value_name = "FILE", requires = "link_certfile")]
    link_crl: Option<PathBuf>,
}

/// A name or an address, without the brackets that an IPv6 one may have.
pub fn host(text: &str) -> String {
    text.trim_matches(['[', ']']).to_owned()
}

impl FlagGroup for LinkFlags {
    fn apply(&self, config: &mut Config) {
        let links = &mut config.links;
        let master = self.master_addr.as_deref().map(host);
        set_if_given(&mut links.nodes, &self.nnodes);
        set_if_given(&mut links.node_rank, &self.node_rank);
        set_if_given(&mut links.master, &master);
        set_if_given(&mut links.master_port, &self.master_port);
        set_if_given(&mut links.join_timeout, &self.distributed_timeout_seconds);
        for tls in [&mut links.rank_tls, &mut links.kv_tls] {
            *tls = self.tls(tls.as_ref()).or(tls.take());
        }
    }
}

impl LinkFlags {
    pub fn check(&self, config: &Config) -> Result<()> {
        let links = &config.links;
        ensure!(
            !self.headless || links.node_rank.is_some_and(|node| node > 0),
            "--headless: it needs a --node-rank above 0. Replicas on several hosts are separate \
             servers behind a router"
        );
        ensure!(!links.join_timeout.is_zero(), "--distributed-timeout-seconds: it must be above 0");
        Ok(())
    }

    /// The revocation lists of the file's TLS stay, unless a flag gives others.
    fn tls(&self, of_file: Option<&Tls>) -> Option<Tls> {
        let given = |flag, file: &Option<PathBuf>| Some(Given::new(file.clone()?, flag));
        let certificate = given("--link-certfile", &self.link_certfile)?;
        let key = given("--link-keyfile", &self.link_keyfile).unwrap_or(certificate.clone());
        let authorities = Vec::from_iter(given("--link-ca-certs", &self.link_ca_certs));
        let kept = || Some(of_file?.clients.as_ref()?.revocations.clone());
        let revocations = given("--link-crl", &self.link_crl).map(|list| vec![list]);
        let revocations = revocations.or_else(kept).unwrap_or_default();
        Some(Tls {
            passphrase: given("--link-keyfile-password-file", &self.link_keyfile_password_file),
            ..Tls::mutual(certificate, key, authorities, revocations)
        })
    }
}
