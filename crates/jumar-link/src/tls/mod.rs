//! TLS, ordinary or mutual. Every file is read and checked when a listener or a link opens, and again
//! when any of them changes.

mod any_name;
mod key;
mod pem;
mod refusal;

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::SystemTime;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig, version};
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::crl::CertificateList;
use x509_cert::der::{Decode, Encode};
use x509_cert::name::Name;

use self::any_name::AnyName;
pub use self::refusal::refusal;
use crate::file_watch::FileWatch;
use crate::{Given, SettingError};

type File = Given<PathBuf>;

/// The TLS of one listener or link. All files are PEM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tls {
    /// This side's certificate, followed by any intermediates.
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

/// Which client certificates are accepted. On a link, the same goes for a peer that is dialled.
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
    fn blame(&self, problem: impl Display) -> SettingError {
        SettingError::new(&self.by, self.value.display(), problem)
    }
}

/// What was made of a [`Tls`] when its files were last sound.
#[derive(Debug)]
pub struct Reloaded<T>(Arc<RwLock<Arc<T>>>);

impl<T> Reloaded<T> {
    /// The latest. Connections that began with an earlier one go on as they are.
    pub fn current(&self) -> Arc<T> {
        Arc::clone(&self.0.read().unwrap_or_else(PoisonError::into_inner))
    }
}

impl<T> From<T> for Reloaded<T> {
    fn from(first: T) -> Self {
        Self(Arc::new(RwLock::new(Arc::new(first))))
    }
}

impl<T> Clone for Reloaded<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl Tls {
    /// TLS 1.3 in which both sides must show a certificate.
    pub fn mutual(
        certificate: Given<PathBuf>,
        key: Given<PathBuf>,
        authorities: Vec<Given<PathBuf>>,
        revocations: Vec<Given<PathBuf>>,
    ) -> Self {
        let clients = Some(Clients { authorities, revocations, required: true });
        Self { certificate, key, passphrase: None, clients, only_1_3: true }
    }

    /// Calls `make` now, and again whenever a file has changed.
    pub fn load<T: Send + Sync + 'static>(
        &self,
        make: fn(&Self) -> Result<T, SettingError>,
    ) -> Result<Reloaded<T>, SettingError> {
        let watch = FileWatch::new(self.files().map(|file| file.value.clone()).collect());
        let latest = Reloaded::from(make(self)?);
        let (tls, shared) = (self.clone(), Arc::clone(&latest.0));
        let replace = move |new| *shared.write().unwrap_or_else(PoisonError::into_inner) = new;
        let reload = move || make(&tls).map(Arc::new).map(&replace);
        let cannot_watch = |error| self.certificate.blame(format!("cannot watch it: {error}"));
        watch.spawn("TLS files", reload).map_err(cannot_watch)?;
        Ok(latest)
    }

    fn files(&self) -> impl Iterator<Item = &File> {
        let clients =
            self.clients.iter().flat_map(|it| it.authorities.iter().chain(&it.revocations));
        [&self.certificate, &self.key].into_iter().chain(&self.passphrase).chain(clients)
    }

    /// The config of the side that listens.
    pub fn server_config(&self) -> Result<ServerConfig, SettingError> {
        let provider = provider();
        let identity = self.identity(&provider)?;
        let verifier = match &self.clients {
            Some(clients) => {
                let Trust { roots, lists } = self.trust(&provider)?;
                let builder = WebPkiClientVerifier::builder_with_provider(roots, provider.clone());
                let builder =
                    if clients.required { builder } else { builder.allow_unauthenticated() };
                // A list that expires while the server runs could be missing any later revocation.
                let built = builder.with_crls(lists).enforce_revocation_expiration().build();
                built.map_err(|error| clients.authorities[0].blame(error))?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let versions = if self.only_1_3 { &[&version::TLS13] } else { rustls::DEFAULT_VERSIONS };
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(versions)
            .expect("ring has cipher suites for every version")
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
        if self.clients.is_some() {
            // A resumed session shows no certificate, and so could outlive the one that began it.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
        }
        Ok(config)
    }

    /// The config of the side that dials.
    pub(crate) fn client_config(&self, name: crate::Name) -> Result<ClientConfig, SettingError> {
        let provider = provider();
        let (identity, Trust { roots, lists }) =
            (self.identity(&provider)?, self.trust(&provider)?);
        let builder = WebPkiServerVerifier::builder_with_provider(roots, provider.clone());
        let built = builder.with_crls(lists).enforce_revocation_expiration().build();
        let strict = built.map_err(|error| self.certificate.blame(error))?;
        let verifier: Arc<dyn ServerCertVerifier> = match name {
            crate::Name::Checked => strict,
            crate::Name::Any => Arc::new(AnyName(strict)),
        };
        Ok(ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&version::TLS13])
            .expect("ring has cipher suites for every version")
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))))
    }

    /// Checks what rustls leaves to the client, which could only report it as a failed handshake.
    fn identity(&self, provider: &CryptoProvider) -> Result<CertifiedKey, SettingError> {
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

    fn trust(&self, provider: &Arc<CryptoProvider>) -> Result<Trust, SettingError> {
        let clients = self.clients.as_ref().filter(|clients| !clients.authorities.is_empty());
        let clients = clients
            .ok_or_else(|| self.certificate.blame("mutual TLS needs a CA file beside it"))?;
        let mut roots = RootCertStore::empty();
        for file in &clients.authorities {
            for certificate in pem::all(file, "certificate")? {
                roots.add(certificate).map_err(|error| file.blame(error))?;
            }
        }
        let roots = Arc::new(roots);
        let builder = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let mut lists = Vec::new();
        let mut issuers: Vec<(Name, &File)> = Vec::new();
        for file in &clients.revocations {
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
        Ok(Trust { roots, lists })
    }
}

/// What the other side's certificate is checked against.
struct Trust {
    roots: Arc<RootCertStore>,
    lists: Vec<CertificateRevocationListDer<'static>>,
}

fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is light to build")]
    Arc::new(ring::default_provider())
}

/// Also refuses a list that is out of date.
fn issuer_of(list: &[u8], file: &File) -> Result<Name, SettingError> {
    let list =
        CertificateList::<Raw>::from_der(list).map_err(|error| unusable_list(file, error))?;
    let list = list.tbs_cert_list;
    if let Some(due) = list.next_update.filter(|due| due.to_system_time() < SystemTime::now()) {
        return Err(file.blame(format!("the revocation list expired at {due}; get a newer one")));
    }
    Ok(list.issuer)
}

fn unusable_list(file: &File, error: impl Display) -> SettingError {
    file.blame(format!(
        "{error}; it must be a version 2 list, which `openssl ca -gencrl` writes when its \
         configuration sets crlnumber"
    ))
}
