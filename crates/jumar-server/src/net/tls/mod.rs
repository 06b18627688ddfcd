//! TLS, ordinary or mutual. Every file is read and checked when the listener opens, and again
//! when any of them changes.

mod handshake;
mod key;
mod pem;

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{RootCertStore, ServerConfig, version};
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::crl::CertificateList;
use x509_cert::der::{Decode, Encode};
use x509_cert::name::Name;

pub use self::handshake::{Acceptor, HandshakeOutcome};
use super::{Given, ListenError};
use crate::file_watch::FileWatch;

type File = Given<PathBuf>;

/// The TLS of one listener. All files are PEM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tls {
    /// The server's certificate, followed by any intermediates.
    pub certificate: Given<PathBuf>,
    /// Its private key.
    pub key: Given<PathBuf>,
    /// A file whose first line unlocks the key. It is opened only if the key is encrypted.
    pub passphrase: Option<Given<PathBuf>>,
    /// Without this, clients are asked for no certificate.
    pub clients: Option<Clients>,
    /// Refuse TLS 1.2, as MindIE does.
    pub only_1_3: bool,
}

/// Which client certificates are accepted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Clients {
    /// Files of the certificates that may sign a client's.
    pub authorities: Vec<Given<PathBuf>>,
    /// Files of revocation lists. If there are any, every issuer in a client's chain needs one.
    pub revocations: Vec<Given<PathBuf>>,
    /// Otherwise a client may show no certificate, though still not a bad one.
    pub required: bool,
}

impl File {
    fn blame(&self, problem: impl Display) -> ListenError {
        ListenError::new(&self.by, self.value.display(), problem)
    }
}

impl Tls {
    pub(super) fn load(&self) -> Result<Acceptor, ListenError> {
        let watch = FileWatch::new(self.files().map(|file| file.value.clone()).collect());
        let acceptor = Acceptor::new(self.server_config()?);
        let (tls, shared) = (self.clone(), acceptor.clone());
        let reload = move || tls.server_config().map(|config| shared.replace(config));
        let cannot_watch = |error| self.certificate.blame(format!("cannot watch it: {error}"));
        watch.spawn("TLS files", reload).map_err(cannot_watch)?;
        Ok(acceptor)
    }

    fn files(&self) -> impl Iterator<Item = &File> {
        let clients =
            self.clients.iter().flat_map(|it| it.authorities.iter().chain(&it.revocations));
        [&self.certificate, &self.key].into_iter().chain(&self.passphrase).chain(clients)
    }

    fn server_config(&self) -> Result<ServerConfig, ListenError> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is light to build")]
        let provider = Arc::new(ring::default_provider());
        let identity = self.identity(&provider)?;
        let verifier = match &self.clients {
            Some(clients) if clients.authorities.is_empty() => {
                return Err(self.certificate.blame("mutual TLS needs a CA file beside it"));
            }
            Some(clients) => clients.verifier(&provider)?,
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let versions = if self.only_1_3 { &[&version::TLS13] } else { rustls::DEFAULT_VERSIONS };
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(versions)
            .expect("ring has cipher suites for every version")
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
        config.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
        if self.clients.is_some() {
            // A resumed session shows no certificate, and so could outlive the one that began it.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
        }
        Ok(config)
    }

    /// Checks what rustls leaves to the client, which could only report it as a failed handshake.
    fn identity(&self, provider: &CryptoProvider) -> Result<CertifiedKey, ListenError> {
        let file = &self.certificate;
        let chain: Vec<CertificateDer> = pem::all(file, "certificate")?;
        let malformed = |error| file.blame(format!("the certificate is malformed: {error}"));
        let own = CertificateInner::<Raw>::from_der(&chain[0]).map_err(malformed)?;
        let (own, now) = (own.tbs_certificate(), SystemTime::now());
        let (from, until) = (own.validity().not_before, own.validity().not_after);
        if until.to_system_time() < now {
            return Err(file.blame(format!("the certificate expired at {until}; renew it")));
        }
        if now < from.to_system_time() {
            let problem = format!("the certificate is not valid until {from}; check the clock");
            return Err(file.blame(problem));
        }

        let key = key::read(&self.key, self.passphrase.as_ref())?;
        let key = provider.key_provider.load_private_key(key).map_err(|_| {
            self.key.blame("the key must be RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519")
        })?;
        let certified = own.subject_public_key_info().to_der().map_err(malformed)?;
        if key.public_key().is_some_and(|public| *public != *certified) {
            let (by, path) = (&file.by, file.value.display());
            let problem = format!("it is not the key of the first certificate in {by} {path}");
            return Err(self.key.blame(problem));
        }
        Ok(CertifiedKey::new(chain, key))
    }
}

impl Clients {
    fn verifier(
        &self,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Arc<dyn ClientCertVerifier>, ListenError> {
        let mut roots = RootCertStore::empty();
        for file in &self.authorities {
            for certificate in pem::all(file, "certificate")? {
                roots.add(certificate).map_err(|error| file.blame(error))?;
            }
        }
        let mut builder =
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        if !self.required {
            builder = builder.allow_unauthenticated();
        }
        let mut lists = Vec::new();
        let mut issuers: Vec<(Name, &File)> = Vec::new();
        for file in &self.revocations {
            for list in pem::all::<CertificateRevocationListDer>(file, "revocation list")? {
                // rustls parses lists only in building, and an error should name the file.
                let alone = builder.clone().with_crls([list.clone()]).build();
                alone.map_err(|error| unusable_list(file, error))?;
                let issuer = issuer_of(&list, file)?;
                // It also consults only an issuer's first list, whatever a later one revokes.
                if let Some((_, first)) = issuers.iter().find(|(earlier, _)| *earlier == issuer) {
                    let first = first.value.display();
                    return Err(file.blame(format!(
                        "{issuer} has a revocation list in {first} already; keep only its newest"
                    )));
                }
                issuers.push((issuer, file));
                lists.push(list);
            }
        }
        // A list that expires while the server runs could be missing any later revocation.
        builder
            .with_crls(lists)
            .enforce_revocation_expiration()
            .build()
            .map_err(|error| self.authorities[0].blame(error))
    }
}

/// Also refuses a list that is out of date.
fn issuer_of(list: &[u8], file: &File) -> Result<Name, ListenError> {
    let list =
        CertificateList::<Raw>::from_der(list).map_err(|error| unusable_list(file, error))?;
    let list = list.tbs_cert_list;
    if let Some(due) = list.next_update.filter(|due| due.to_system_time() < SystemTime::now()) {
        return Err(file.blame(format!("the revocation list expired at {due}; get a newer one")));
    }
    Ok(list.issuer)
}

fn unusable_list(file: &File, error: impl Display) -> ListenError {
    file.blame(format!(
        "{error}; it must be a version 2 list, which `openssl ca -gencrl` writes when its \
         configuration sets crlnumber"
    ))
}
