//! The start of a TLS connection.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, PoisonError, RwLock};

use rustls::{CertificateError, ServerConfig};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;

use crate::net::BUFFER_BYTES;

/// Handshakes that one listener signs at once. The kernels want the other cores.
const SIGNERS: usize = 2;
/// The first byte that a client of TLS sends.
const HANDSHAKE_RECORD: u8 = 22;

#[derive(Clone, Debug)]
pub struct Acceptor {
    config: Arc<RwLock<Arc<ServerConfig>>>,
    signers: Arc<Semaphore>,
}

/// How a handshake ended.
pub enum HandshakeOutcome {
    Secure(Box<TlsStream<TcpStream>>),
    /// The client does not speak TLS. Nothing has been read from it.
    Plain(TcpStream),
    /// An alert is on its way, which closing at once might destroy.
    Refused(TcpStream),
    Gone,
}

impl Acceptor {
    pub fn new(config: ServerConfig) -> Self {
        let config = Arc::new(RwLock::new(Arc::new(config)));
        Self { config, signers: Arc::new(Semaphore::new(SIGNERS)) }
    }

    /// Later handshakes use `config`. Connections that are open go on as they are.
    pub fn replace(&self, config: ServerConfig) {
        *self.config.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(config);
    }

    /// The caller sets the time limit.
    pub async fn greet(self, stream: TcpStream) -> HandshakeOutcome {
        let mut first = [0];
        let (Ok(peer), Ok(1..)) = (stream.peer_addr(), stream.peek(&mut first).await) else {
            return HandshakeOutcome::Gone;
        };
        if first != [HANDSHAKE_RECORD] {
            return HandshakeOutcome::Plain(stream);
        }
        let hello = match LazyConfigAcceptor::new(Default::default(), stream).await {
            Ok(hello) => hello,
            Err(error) => {
                report(peer, &error);
                return HandshakeOutcome::Gone;
            }
        };

        // Answering the hello takes a signature, which is milliseconds of RSA. On the reactor, a
        // crowd of them would halt every stream. A slow client holds no signer while it dawdles.
        let signer = self.signers.acquire_owned().await;
        let config = Arc::clone(&self.config.read().unwrap_or_else(PoisonError::into_inner));
        let answered = tokio::task::spawn_blocking(move || {
            let _signer = signer;
            hello.into_stream_with(config, |tls| tls.set_buffer_limit(Some(BUFFER_BYTES)))
        });
        let Ok(rest) = answered.await else { return HandshakeOutcome::Gone };
        match rest.into_fallible().await {
            Ok(stream) => HandshakeOutcome::Secure(Box::new(stream)),
            Err((error, stream)) => {
                report(peer, &error);
                HandshakeOutcome::Refused(stream)
            }
        }
    }
}

/// A client learns only the name of an alert, so the log has to say the rest.
fn report(peer: SocketAddr, error: &io::Error) {
    use CertificateError::*;
    use rustls::Error::{InvalidCertificate, NoCertificatesPresented};

    let Some(error) = error.get_ref().and_then(|inner| inner.downcast_ref()) else {
        return tracing::debug!(%peer, "a TLS handshake ended early: {error}");
    };
    let reason = match error {
        NoCertificatesPresented => "the client sent no certificate",
        InvalidCertificate(UnknownIssuer | BadSignature) => {
            "the client's certificate is not from a listed CA"
        }
        InvalidCertificate(Expired | ExpiredContext { .. }) => {
            "the client's certificate has expired"
        }
        InvalidCertificate(Revoked) => "the client's certificate is revoked",
        InvalidCertificate(ExpiredRevocationList | ExpiredRevocationListContext { .. }) => {
            "the revocation list of the client's issuer has expired; get a newer one"
        }
        InvalidCertificate(UnknownRevocationStatus) => {
            "an issuer of the client's certificate has no revocation list here"
        }
        InvalidCertificate(Other(cause)) if cause.to_string() == "UnsupportedCertVersion" => {
            "the client's certificate is X.509 version 1; sign it again, with extensions"
        }
        other => &other.to_string(),
    };
    tracing::info!(%peer, "TLS refused: {reason}");
}
