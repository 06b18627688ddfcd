//! The flags of the links between processes.

use std::path::PathBuf;

use clap::Args;
use jumar_server::{Given, Tls};

use super::FlagGroup;
use crate::Config;

#[derive(Args)]
#[command(next_help_heading = "Links between hosts")]
pub struct LinkFlags {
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

impl FlagGroup for LinkFlags {
    fn apply(&self, config: &mut Config) {
        if let Some(tls) = self.tls() {
            (config.links.rank_tls, config.links.kv_tls) = (Some(tls.clone()), Some(tls));
        }
    }
}

impl LinkFlags {
    fn tls(&self) -> Option<Tls> {
        let given = |flag, file: &Option<PathBuf>| Some(Given::new(file.clone()?, flag));
        let certificate = given("--link-certfile", &self.link_certfile)?;
        let key = given("--link-keyfile", &self.link_keyfile).unwrap_or(certificate.clone());
        let authorities = Vec::from_iter(given("--link-ca-certs", &self.link_ca_certs));
        let revocations = Vec::from_iter(given("--link-crl", &self.link_crl));
        Some(Tls {
            passphrase: given("--link-keyfile-password-file", &self.link_keyfile_password_file),
            ..Tls::mutual(certificate, key, authorities, revocations)
        })
    }
}
