//! Opening the ports, and serving on all of them.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::time::Duration;

use axum::Router;
use axum::http::HeaderValue;
use futures_util::future::join_all;
use rustix::process::{Resource, getrlimit};
use socket2::{Domain, Socket, Type};
use tower_http::cors::CorsLayer;

use super::admission::{Capacity, accept};
use super::connections::{Limits, Service};
use super::drain::Drain;
use super::handshake::Acceptor;
use super::hosts::{self, HostCheck};
use super::{Cors, Endpoint, Endpoints, Plane, SettingError};
use crate::dialect::ErrorFormat;

/// A crowd that arrives at once must wait in the kernel. Past the backlog its SYNs are dropped,
/// and each client loses a second to the retry.
const BACKLOG: i32 = 4096;
/// The lowest limit on open files that leaves a few connections to each listener.
const MIN_FILES: usize = 64;

/// Bound ports with their certificates loaded. That needs no runtime, so a port in use or a bad
/// key can be reported before weights are read.
#[derive(Debug)]
pub struct Listeners {
    /// The first is for inference.
    all: Vec<Listener>,
    max_links: Option<usize>,
    cors: Option<CorsLayer>,
    /// Those that `cors` allows, or `None` for any.
    origins: Option<Vec<HeaderValue>>,
    allowed_hosts: Vec<String>,
    /// The process's limit on open files.
    max_files: usize,
}

#[derive(Debug)]
struct Listener {
    /// The name or address that the operator gave.
    host: String,
    /// Its port may be 0.
    asked: SocketAddr,
    address: SocketAddr,
    socket: TcpListener,
    tls: Option<Acceptor>,
    planes: Vec<Plane>,
}

/// What the listeners need to know of the server behind them.
pub struct ListenerOptions {
    /// Connections to inference that the memory plan has room for.
    pub connections: usize,
    /// Connections to any other listener, and on each listener those that are told it is full.
    pub side_connections: usize,
    /// The most sockets that the process has for KV blocks.
    pub kv_sockets: usize,
    /// Whether requests must show an API key.
    pub has_key: bool,
    /// How long requests in progress may go on after shutdown has begun.
    pub drain: Duration,
    /// For refusing a connection, which no route sees.
    pub error_format: ErrorFormat,
}

/// What the routes need to know of the listener in front of them.
pub struct ListenerInfo<'a> {
    pub planes: &'a [Plane],
    /// Only this machine can connect.
    pub is_loopback: bool,
    pub host_check: Option<HostCheck>,
    /// How many connections the listener for inference serves at once.
    pub connections: usize,
}

impl Listeners {
    /// Opens all the listeners, or none.
    pub fn open(endpoints: &Endpoints) -> Result<Self, SettingError> {
        let cors = endpoints.cors.as_ref().map(Cors::layer).transpose()?;
        let origins =
            endpoints.cors.as_ref().map_or(Ok(Some(Vec::new())), Cors::allowed_origins)?;
        let allowed_hosts = hosts::parse(&endpoints.allowed_hosts)?;
        let max_files = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |n| n as usize);
        if max_files < MIN_FILES {
            let problem = format!("the server needs a limit of at least {MIN_FILES} open files");
            return Err(SettingError::new("ulimit -n", max_files, problem));
        }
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
            let tls = endpoint.tls.as_ref().map(Acceptor::load).transpose()?;
            let (socket, address) =
                listen(asked).map_err(|error| cannot_bind(endpoint, error, &all))?;
            let host = endpoint.host.value.to_ascii_lowercase();
            all.push(Listener { host, asked, address, socket, tls, planes: vec![plane] });
        }
        Ok(Self { all, max_links: endpoints.max_links, cors, origins, allowed_hosts, max_files })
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

    /// Gives each listener its routes, and serves until `shutdown` and the drain after it.
    pub(crate) async fn serve(
        self,
        options: ListenerOptions,
        routes: impl Fn(ListenerInfo) -> Router,
        shutdown: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let capacity = self.capacity(&options);
        let connections = capacity[0].served;
        let checks: Vec<_> = self.all.iter().map(|it| self.host_check(it, &options)).collect();
        let (drain, mut serving) = (Drain::default(), Vec::new());
        for ((listener, capacity), host_check) in self.all.into_iter().zip(capacity).zip(checks) {
            let (is_loopback, infers) = (listener.is_loopback(), listener.infers());
            let Listener { socket, tls, planes, .. } = listener;
            let router =
                routes(ListenerInfo { planes: &planes, is_loopback, host_check, connections });
            let router = match &self.cors {
                Some(cors) if infers => router.layer(cors.clone()),
                _ => router,
            };
            let (error_format, limits) = (options.error_format, Limits::default());
            let service = Service { router, tls, error_format, limits };
            serving.push(accept(socket.try_into()?, service, capacity, drain.clone()));
        }
        let drained = async {
            shutdown.await;
            drain.run(options.drain).await;
        };
        tokio::select! {
            _ = join_all(serving) => {}
            () = drained => {}
        }
        Ok(())
    }

    /// The connections that each listener may hold. File descriptors are divided beforehand, or a
    /// crowd on one port would take those of the other ports, of files and of child processes.
    fn capacity(&self, options: &ListenerOptions) -> Vec<Capacity> {
        let ListenerOptions { connections, side_connections, kv_sockets, .. } = *options;
        let wanted = |listener: &Listener| {
            let room = if listener.infers() { connections } else { side_connections };
            Capacity::new(room, side_connections, self.max_links, listener.tls.is_some())
        };
        let wanted: Vec<_> = self.all.iter().map(wanted).collect();
        let files = self.max_files - (self.max_files / 4).clamp(MIN_FILES / 2, 1024) - kv_sockets;
        if wanted.iter().map(|capacity| capacity.total()).sum::<usize>() <= files {
            return wanted;
        }

        let sides: Vec<_> = wanted[1..].iter().map(|capacity| capacity.within(files / 8)).collect();
        let taken: usize = sides.iter().map(|capacity| capacity.total()).sum();
        let inference = wanted[0].within(files - taken);
        if inference.served < wanted[0].served {
            let (limit, served) = (self.max_files, inference.served);
            tracing::warn!("with {limit} open files (ulimit -n), {served} connections are served");
        }
        [vec![inference], sides].concat()
    }

    /// Headers are checked where only the address keeps strangers out, or if hosts are listed.
    fn host_check(&self, listener: &Listener, options: &ListenerOptions) -> Option<HostCheck> {
        let listed = &self.allowed_hosts;
        if listed.is_empty() && (options.has_key || !listener.is_loopback()) {
            return None;
        }
        // Under TLS, the browser itself checks the host's name against the certificate.
        let any_host =
            listed.iter().any(|host| host == "*") || listed.is_empty() && listener.tls.is_some();
        Some(HostCheck {
            hosts: (!any_host).then(|| listed.iter().chain([&listener.host]).cloned().collect()),
            proxies: listed.clone(),
            origins: if listener.infers() { self.origins.clone() } else { Some(Vec::new()) },
        })
    }
}

impl Listener {
    fn infers(&self) -> bool {
        self.planes.contains(&Plane::Inference)
    }

    fn is_loopback(&self) -> bool {
        self.address.ip().to_canonical().is_loopback()
    }
}

/// Prefers IPv4: `localhost` often lists `::1` first, where a client of 127.0.0.1 finds nothing.
fn resolve(Endpoint { host, port, .. }: &Endpoint) -> Result<SocketAddr, SettingError> {
    let found = (host.value.trim_matches(['[', ']']), port.value).to_socket_addrs();
    let best = found.and_then(|found| {
        found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| io::Error::other("it has no address"))
    });
    best.map_err(|error| SettingError::new(&host.by, &host.value, error))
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
fn cannot_bind(endpoint: &Endpoint, error: io::Error, open: &[Listener]) -> SettingError {
    let Endpoint { host, port, .. } = endpoint;
    let ours = open.iter().map(|listener| listener.address).find(|ours| ours.port() == port.value);
    let problem = match (error.kind(), ours) {
        (ErrorKind::AddrNotAvailable, _) => {
            return SettingError::new(&host.by, &host.value, "this machine has no such address");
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
    SettingError::new(&port.by, port.value, problem)
}
