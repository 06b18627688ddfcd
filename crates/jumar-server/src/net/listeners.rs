//! Opening the ports, and serving on all of them.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::time::Duration;

use axum::Router;
use futures_util::FutureExt;
use futures_util::future::join_all;
use jumar_engine::SIDE_CONNECTIONS;
use socket2::{Domain, Socket, Type};
use tower_http::cors::CorsLayer;

use super::admission::{Places, accept};
use super::connections::{Limits, Service};
use super::tls::Acceptor;
use super::{Cors, Endpoint, Endpoints, ListenError, Plane, Tls};
use crate::dialect::Voice;

/// A crowd that arrives at once must wait in the kernel. Past the backlog its SYNs are dropped,
/// and each client loses a second to the retry.
const BACKLOG: i32 = 4096;

/// Bound ports with their certificates loaded. That needs no runtime, so a port in use or a bad
/// key can be reported before weights are read.
#[derive(Debug)]
pub struct Listeners {
    /// The first is for inference.
    all: Vec<Listener>,
    max_links: Option<usize>,
    cors: Option<CorsLayer>,
}

#[derive(Debug)]
struct Listener {
    /// Its port may be 0.
    asked: SocketAddr,
    address: SocketAddr,
    socket: TcpListener,
    tls: Option<Acceptor>,
    planes: Vec<Plane>,
}

/// What the listeners need to know of the server behind them.
pub struct Manner {
    /// Connections to inference that the memory plan has room for.
    pub room: usize,
    /// How long requests in progress may go on after shutdown has begun.
    pub drain: Duration,
    /// For refusing a connection, which no route sees.
    pub voice: Voice,
}

impl Listeners {
    /// Opens all the listeners, or none.
    pub fn open(endpoints: &Endpoints) -> Result<Self, ListenError> {
        let cors = endpoints.cors.as_ref().map(Cors::layer).transpose()?;
        let mut all: Vec<Listener> = Vec::new();
        for (plane, endpoint) in [
            (Plane::Inference, &endpoints.inference),
            (Plane::Management, &endpoints.management),
            (Plane::Metrics, &endpoints.metrics),
        ] {
            let asked = resolve(endpoint)?;
            if let Some(shared) = all.iter_mut().find(|listener| listener.asked == asked) {
                shared.planes.push(plane);
                continue;
            }
            let tls = endpoint.tls.as_ref().map(Tls::load).transpose()?;
            let (socket, address) =
                listen(asked).map_err(|error| cannot_bind(endpoint, error, &all))?;
            all.push(Listener { asked, address, socket, tls, planes: vec![plane] });
        }
        Ok(Self { all, max_links: endpoints.max_links, cors })
    }

    /// Where inference is served.
    pub fn address(&self) -> SocketAddr {
        self.all[0].address
    }

    /// A line for each listener, which says what it is for and gives its URL.
    pub fn describe(&self) -> Vec<String> {
        let describe = |listener: &Listener| {
            let purpose = match listener.planes[..] {
                [Plane::Inference, ..] => "listening",
                [Plane::Management] => "management",
                [Plane::Metrics] => "metrics",
                _ => "management and metrics",
            };
            let scheme = if listener.tls.is_some() { "https" } else { "http" };
            format!("{purpose} on {scheme}://{}", listener.address)
        };
        self.all.iter().map(describe).collect()
    }

    /// Gives each listener the routes of its planes until `shutdown`, and then drains.
    pub(crate) async fn serve(
        self,
        Manner { room, drain, voice }: Manner,
        routes: impl Fn(&[Plane]) -> Router,
        shutdown: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let shutdown = shutdown.shared();
        let mut serving = Vec::new();
        for Listener { socket, tls, planes, .. } in self.all {
            let infers = planes.contains(&Plane::Inference);
            let room = if infers { room } else { SIDE_CONNECTIONS };
            let places = Places::new(room, self.max_links, tls.is_some());
            let router = match &self.cors {
                Some(cors) if infers => routes(&planes).layer(cors.clone()),
                _ => routes(&planes),
            };
            let service = Service { router, tls, voice, limits: Limits::new(drain) };
            serving.push(accept(socket.try_into()?, service, places, shutdown.clone()));
        }
        join_all(serving).await;
        Ok(())
    }
}

/// Prefers IPv4: `localhost` often lists `::1` first, where a client of 127.0.0.1 finds nothing.
fn resolve(Endpoint { host, port, .. }: &Endpoint) -> Result<SocketAddr, ListenError> {
    let found = (host.value.trim_matches(['[', ']']), port.value).to_socket_addrs();
    let best = found.and_then(|found| {
        found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| io::Error::other("it has no address"))
    });
    best.map_err(|error| ListenError::new(&host.by, &host.value, error))
}

fn listen(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // A restart need not wait for old connections to leave TIME_WAIT. On Windows the same option
    // would let two servers share a port.
    socket.set_reuse_address(cfg!(unix))?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    let listener = TcpListener::from(socket);
    let address = listener.local_addr()?;
    Ok((listener, address))
}

/// Blames the port or the host, whichever the operator has to change.
fn cannot_bind(endpoint: &Endpoint, error: io::Error, open: &[Listener]) -> ListenError {
    let Endpoint { host, port, .. } = endpoint;
    let ours = open.iter().map(|listener| listener.address).find(|ours| ours.port() == port.value);
    let problem = match (error.kind(), ours) {
        (ErrorKind::AddrNotAvailable, _) => {
            return ListenError::new(&host.by, &host.value, "this machine has no such address");
        }
        (ErrorKind::AddrInUse, Some(ours)) => format!(
            "on {} it overlaps this server's own {ours}; use that address or another port",
            host.value
        ),
        (ErrorKind::AddrInUse, None) => {
            format!("the port is in use on {}; stop its user or choose another", host.value)
        }
        _ => format!("cannot bind it on {} {}: {error}", host.by, host.value),
    };
    ListenError::new(&port.by, port.value, problem)
}
