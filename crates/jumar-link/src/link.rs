//! Listening, dialling, and the start of a connection.
//!
//! Each side first sends a preamble in clear, which says whether it encrypts. So a difference in
//! settings is named on both. The TLS handshake follows, and then an empty frame from the side that
//! listens, because under TLS 1.3 the other cannot tell before that whether it was accepted.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection};
use socket2::{Domain, Socket, Type};

use crate::stream::{self, Interest, Stream};
use crate::{Connection, Error, Reloaded, Result, SettingError, Tls};

/// It is followed by one byte, which is 1 under TLS. The digit is the version of the protocol.
const PREAMBLE: &[u8; 7] = b"jumar1\n";
/// All the ranks of a job may dial one at the same moment.
const BACKLOG: i32 = 1024;
/// Closing a socket that has unread input resets it, which could destroy the alert that says why.
const LINGER: Duration = Duration::from_millis(500);

/// How this process connects to others: in clear, or with one certificate for both directions.
#[derive(Clone)]
pub struct Link {
    tls: Option<Reloaded<Configs>>,
}

struct Configs {
    server: Arc<ServerConfig>,
    /// For [`Name::Checked`] and [`Name::Any`].
    clients: [Arc<ClientConfig>; 2],
}

/// Whom the certificate of a peer that is dialled must name. A listed CA must have signed it anyway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Name {
    /// The host that was dialled.
    Checked,
    /// Anybody, as for a peer that dials us. It suits an address that a trusted peer has passed on.
    Any,
}

/// An open port.
pub struct Listener {
    link: Link,
    socket: TcpListener,
    address: SocketAddr,
}

/// A caller that has not been greeted yet.
pub struct Incoming {
    link: Link,
    pub(crate) socket: Arc<TcpStream>,
    peer: SocketAddr,
}

impl Link {
    /// Reads the files of `tls`, and again whenever they change. Without it, frames go in clear.
    pub fn new(tls: Option<&Tls>) -> Result<Self, SettingError> {
        let configs = |tls: &Tls| {
            let clients = [tls.client_config(Name::Checked)?, tls.client_config(Name::Any)?];
            Ok(Configs { server: Arc::new(tls.server_config()?), clients: clients.map(Arc::new) })
        };
        Ok(Self { tls: tls.map(|tls| tls.load(configs)).transpose()? })
    }

    /// Whether it uses TLS.
    pub fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }

    /// Opens a port, or any free one if the port is 0. The address `::` takes IPv4 too.
    pub fn listen(&self, address: SocketAddr) -> io::Result<Listener> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        socket.set_nonblocking(true)?;
        let socket = TcpListener::from(socket);
        Ok(Listener { link: self.clone(), address: socket.local_addr()?, socket })
    }

    /// Connects to `host`, which is a name or an IP address. `timeout` covers all but the lookup of a name.
    pub fn dial(&self, host: &str, port: u16, name: Name, timeout: Duration) -> Result<Connection> {
        let addresses = Vec::from_iter((host, port).to_socket_addrs().map_err(Error::Unreachable)?);
        let (began, each) = (Instant::now(), timeout / addresses.len().max(1) as u32);
        let mut reached = Err(io::Error::new(ErrorKind::NotFound, "its name has no address"));
        for address in addresses {
            reached =
                reached.or_else(|_| Ok((TcpStream::connect_timeout(&address, each)?, address)));
        }
        let (socket, peer) = reached.map_err(Error::Unreachable)?;
        let session = |configs: Arc<Configs>| {
            let host = ServerName::try_from(host.to_owned())
                .map_err(|_| Error::Refused(format!("no certificate can name {host:?}")))?;
            let config = Arc::clone(&configs.clients[name as usize]);
            Ok(ClientConnection::new(config, host)?.into())
        };
        let left = || timeout.saturating_sub(began.elapsed());
        self.open(socket.into(), peer, left(), session)
            .and_then(|mut open| open.receive(0, left()).map(drop).map(|()| open))
            .map_err(|error| timed_out_after(timeout, error))
    }

    /// Exchanges preambles, and begins the `session` of TLS if there is to be one.
    fn open(
        &self,
        socket: Arc<TcpStream>,
        peer: SocketAddr,
        timeout: Duration,
        session: impl FnOnce(Arc<Configs>) -> Result<rustls::Connection>,
    ) -> Result<Connection> {
        let mut connection = Connection::new(Stream::new(socket)?, peer);
        // A new socket has room for this much.
        connection.stream.write(&[&PREAMBLE[..], &[self.is_encrypted().into()]].concat())?;
        let (mut theirs, mut filled) = ([0; PREAMBLE.len() + 1], 0);
        connection.within(timeout, true, |connection| {
            filled += connection.stream.read(&mut theirs[filled..])?;
            Ok(filled == theirs.len())
        })?;
        let problem = match (theirs.strip_prefix(PREAMBLE), &self.tls) {
            (Some([0]), None) => return Ok(connection),
            (Some([1]), Some(configs)) => {
                connection.stream.tls = Some(session(configs.current())?);
                return Ok(connection);
            }
            (Some([0]), _) => "this side uses TLS and the peer does not",
            (Some([1]), _) => "the peer uses TLS and this side does not",
            _ => "the peer does not speak this version of jumar's link",
        };
        Err(Error::Refused(problem.into()))
    }
}

impl Listener {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The next caller, or `None` if none has come after `timeout` or a signal.
    pub fn accept(&self, timeout: Duration) -> io::Result<Option<Incoming>> {
        stream::wait([(&self.socket, Interest { read: true, write: false })], timeout);
        match self.socket.accept() {
            Ok((socket, peer)) => {
                let peer = SocketAddr::new(IpAddr::to_canonical(&peer.ip()), peer.port());
                Ok(Some(Incoming { link: self.link.clone(), socket: socket.into(), peer }))
            }
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::ConnectionAborted => Ok(None),
                _ => Err(error),
            },
        }
    }
}

impl Incoming {
    /// Who is calling.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// Completes the connection. A caller that stays silent holds this up for all of `timeout`.
    pub fn greet(self, timeout: Duration) -> Result<Connection> {
        let began = Instant::now();
        let left = || timeout.saturating_sub(began.elapsed());
        let session =
            |configs: Arc<Configs>| Ok(ServerConnection::new(Arc::clone(&configs.server))?.into());
        let mut connection = self.link.open(self.socket, self.peer, timeout, session)?;
        let shaken = connection.within(left(), true, |connection| {
            // The caller sends no frame before it has had ours.
            connection.push().and(connection.pull(0))?;
            Ok(!connection.stream.tls.as_ref().is_some_and(|tls| tls.is_handshaking()))
        });
        if let Err(Error::Refused(_)) = shaken {
            connection.stream.tls = None;
            _ = connection.within(LINGER.min(left()), true, |connection| {
                connection.stream.read(&mut [0; 4096]).map(|_| false)
            });
        }
        let greeted = shaken.and_then(|()| connection.send(&[], left()));
        greeted.map(|()| connection).map_err(|error| timed_out_after(timeout, error))
    }
}

/// Gives an error the time that the caller allowed, in place of what was left of it.
fn timed_out_after(timeout: Duration, error: Error) -> Error {
    if let Error::TimedOut(_) = error { Error::TimedOut(timeout) } else { error }
}
