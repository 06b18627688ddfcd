//! The start of a TLS connection.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use jumar_link::{Reloaded, SettingError, Tls, refusal};
use rustls::ServerConfig;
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
    config: Reloaded<ServerConfig>,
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
    pub fn new(config: impl Into<Reloaded<ServerConfig>>) -> Self {
        Self { config: config.into(), signers: Arc::new(Semaphore::new(SIGNERS)) }
    }

    pub fn load(tls: &Tls) -> Result<Self, SettingError> {
        let config = tls.load(|tls| {
            let mut config = tls.server_config()?;
            config.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
            Ok(config)
        })?;
        Ok(Self::new(config))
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
        let config = self.config.current();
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
    let Some(error) = error.get_ref().and_then(|inner| inner.downcast_ref()) else {
        return tracing::debug!(%peer, "a TLS handshake ended early: {error}");
    };
    tracing::info!(%peer, "TLS refused: {}", refusal(error, "client"));
}
