//! Binding the ports.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};

use socket2::{Domain, Socket, Type};

use crate::Error;

/// A crowd that arrives at once must wait in the kernel. Past the backlog its SYNs are dropped,
/// and each client loses a second to the retry.
const BACKLOG: i32 = 4096;

/// Where to listen. Equal ports share a listener, and port 0 lets the system choose.
#[derive(Clone, Debug)]
pub struct Addresses {
    /// A name or an IP address.
    pub host: String,
    /// For inference, and `/health`.
    pub port: u16,
    /// For `/health`.
    pub management_port: u16,
    /// For `/metrics`.
    pub metrics_port: u16,
}

/// A group of routes that can have a port to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plane {
    Inference,
    Management,
    Metrics,
}

/// Bound ports. Binding needs no runtime, so a port in use can be reported before weights load.
#[derive(Debug)]
pub struct Listeners(Vec<Bound>);

#[derive(Debug)]
struct Bound {
    asked_port: u16,
    address: SocketAddr,
    listener: TcpListener,
    planes: Vec<Plane>,
}

impl Listeners {
    /// Binds all the ports, or none.
    pub fn bind(addresses: &Addresses) -> Result<Self, Error> {
        let host = || addresses.host.clone();
        let mut address =
            resolve(&addresses.host).map_err(|problem| Error::Host { host: host(), problem })?;
        let mut all: Vec<Bound> = Vec::new();
        for (plane, flag, port) in [
            (Plane::Inference, "--port", addresses.port),
            (Plane::Management, "--management-port", addresses.management_port),
            (Plane::Metrics, "--metrics-port", addresses.metrics_port),
        ] {
            if let Some(shared) = all.iter_mut().find(|bound| bound.asked_port == port) {
                shared.planes.push(plane);
                continue;
            }
            address.set_port(port);
            let (listener, address) = listen(address).map_err(|problem| match problem.kind() {
                ErrorKind::AddrInUse => Error::PortInUse { flag, host: host(), port },
                _ => Error::Bind { flag, host: host(), port, problem },
            })?;
            all.push(Bound { asked_port: port, address, listener, planes: vec![plane] });
        }
        Ok(Self(all))
    }

    /// Where inference is served.
    pub fn address(&self) -> SocketAddr {
        self.0[0].address
    }

    /// Hands the listeners to the current runtime.
    pub(crate) fn register(self) -> io::Result<Vec<(tokio::net::TcpListener, Vec<Plane>)>> {
        let register = |bound: Bound| Ok((bound.listener.try_into()?, bound.planes));
        self.0.into_iter().map(register).collect()
    }
}

/// Prefers IPv4: `localhost` often lists `::1` first, where a client of 127.0.0.1 finds nothing.
fn resolve(host: &str) -> io::Result<SocketAddr> {
    let found = (host.trim_matches(['[', ']']), 0).to_socket_addrs()?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| io::Error::other("it has no address"))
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
