//! How the processes of a job find each other.
//!
//! Rank 0 listens, and the others dial it and say who they are. When all have, it sends each the
//! roster, and each dials the ranks before it. Every pair ends with one connection for work and one
//! for pulses, so that a pulse never waits behind a long message.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::{cast_slice, try_cast_slice};
use jumar_graph::{Error, Result};
use jumar_link::{Connection, Link, Listener, Name};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::lobby::Lobby;
use super::watch::PULSE_BYTES;
use super::{Fingerprint, Launched};
use crate::wire::{garbled, pack, unpack};

/// The longest that one connection may take to be made.
pub const HANDSHAKE: Duration = Duration::from_secs(30);
/// The pause before a rank is dialled again.
const RETRY: Duration = Duration::from_millis(100);
/// The most refusals that are logged, each of another address or cause.
const WARNINGS: usize = 100;
/// The most bytes in which a rank introduces itself.
pub const HELLO_BYTES: usize = 64 << 10;

/// Where this process stands in a job, as its launcher or its settings have it.
pub struct Seat {
    /// Its rank.
    pub rank: usize,
    /// The host of each rank, as the first rank that is on it.
    pub hosts: Vec<usize>,
    /// The name or address of rank 0's host.
    pub master: String,
    /// How the ranks learn rank 0's port.
    pub venue: Venue,
    /// How the ranks connect.
    pub link: Link,
    /// How long to wait for the others.
    pub timeout: Duration,
}

/// How a job was started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Venue {
    /// By one command on each host, all of which name this port of rank 0.
    Port(u16),
    /// By a launcher, which passes on this port, or any free one if it is 0.
    Launcher(Launched, u16),
}

/// What each rank tells all the others.
#[derive(Clone, Serialize, Deserialize)]
pub struct RankInfo {
    /// The host's name, for messages. Several hosts may have the same one.
    pub host: String,
    pub cpus: String,
    pub settings: Fingerprint,
    /// Where it listens for the ranks after it.
    pub address: Option<SocketAddr>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Channel {
    Work,
    Pulse,
}

#[derive(Serialize, Deserialize)]
pub struct Hello {
    /// A random number that only the job's own processes were told, or 0 if none has been yet.
    secret: u128,
    rank: usize,
    hosts: Vec<usize>,
    channel: Channel,
    info: RankInfo,
}

#[derive(Serialize, Deserialize)]
struct Roster {
    secret: u128,
    ranks: Vec<RankInfo>,
}

/// All ranks, and this one's connections to the others, by rank.
pub struct Met {
    pub ranks: Vec<RankInfo>,
    pub work: BTreeMap<usize, Connection>,
    pub pulses: BTreeMap<usize, Connection>,
}

struct Meeting<'a> {
    seat: &'a Seat,
    own: RankInfo,
    secret: u128,
    began: Instant,
    connections: BTreeMap<(usize, Channel), Connection>,
}

/// Waits for all the other ranks.
pub fn meet(seat: &Seat, own: RankInfo) -> Result<Met> {
    let mut meeting =
        Meeting { seat, own, secret: 0, began: Instant::now(), connections: BTreeMap::new() };
    let ranks = if seat.rank == 0 { meeting.host()? } else { meeting.attend()? };
    let mut met = Met { ranks, work: BTreeMap::new(), pulses: BTreeMap::new() };
    for ((rank, channel), connection) in meeting.connections {
        let all = if channel == Channel::Work { &mut met.work } else { &mut met.pulses };
        all.insert(rank, connection);
    }
    Ok(met)
}

impl Meeting<'_> {
    /// Rank 0's part.
    fn host(&mut self) -> Result<Vec<RankInfo>> {
        let (Seat { master, venue, hosts, .. }, secret) = (self.seat, rand::random());
        let (Venue::Port(port) | Venue::Launcher(_, port)) = *venue;
        let listener = self.listen_beside_master(port)?;
        match venue {
            Venue::Launcher(launcher, _) => {
                self.secret = secret;
                launcher.publish("port", &format!("{},{secret}", listener.address().port()))?;
            }
            Venue::Port(_) => {
                tracing::info!("waiting for {} ranks at {master}:{port}", hosts.len())
            }
        }
        let others = self.admit(&listener)?;
        let ranks = Vec::from_iter([self.own.clone()].into_iter().chain(others.into_values()));
        let roster = Ok::<_, Error>(Roster { secret, ranks: ranks.clone() });
        for (rank, info) in ranks.iter().enumerate().skip(1) {
            let connection = self.connections.get_mut(&(rank, Channel::Work)).expect("it joined");
            send(connection, &roster).map_err(|why| Error::at(info.name(rank), why))?;
        }
        Ok(ranks)
    }

    /// Any other rank's.
    fn attend(&mut self) -> Result<Vec<RankInfo>> {
        let Seat { rank, ref hosts, ref master, timeout, .. } = *self.seat;
        let port = self.master_port()?;
        let at_master = |why: String| Error::at(format!("rank 0 at {master}:{port}"), why);
        // On one host a launcher's ranks meet on loopback, which no certificate should have to name.
        let name = if hosts.iter().all(|&host| host == 0) { Name::Any } else { Name::Checked };
        let mut work = self.dial(0, (master, port), name).map_err(at_master)?;

        // Whoever reaches rank 0's host at an address also reaches the other ranks of that host there.
        let local = work.local().map_err(|why| at_master(why.to_string()))?.ip();
        let listener = match hosts[rank] {
            0 => self.listen_beside_master(0)?,
            _ => self.listen(&[local], 0)?,
        };
        let master_ip = work.peer().ip();
        self.own.address = Some(listener.address());
        send(&mut work, &self.hello(Channel::Work)).map_err(at_master)?;
        self.join(0, Channel::Pulse, (master, port), name).map_err(at_master)?;
        let roster = receive::<Result<Roster>>(&mut work, hosts.len() * HELLO_BYTES, timeout);
        let Roster { secret, ranks } = roster.map_err(at_master)??;
        self.connections.insert((0, Channel::Work), work);
        if ranks.len() != hosts.len() {
            return Err(garbled());
        }

        (self.secret, self.began) = (secret, Instant::now());
        for (other, info) in ranks.iter().enumerate().take(rank).skip(1) {
            let address = info.address.ok_or_else(garbled)?;
            let ip = if hosts[other] == 0 { master_ip } else { address.ip() };
            for channel in [Channel::Work, Channel::Pulse] {
                let place = format!("rank {other} at {}", SocketAddr::new(ip, address.port()));
                self.join(other, channel, (&ip.to_string(), address.port()), Name::Any)
                    .map_err(|why| Error::at(place, why))?;
            }
        }
        self.admit(&listener).map(|_| ranks)
    }

    /// Listens on rank 0's host. A name may stand for another address there than on the other hosts,
    /// or for none yet, so it means every address. Under TLS, so does an address that is only
    /// forwarded to this host.
    fn listen_beside_master(&self, port: u16) -> Result<Listener> {
        let Seat { master, link, .. } = self.seat;
        let given = if master == "localhost" { "127.0.0.1" } else { master }.parse::<IpAddr>().ok();
        let any = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        let others = any.into_iter().filter(|_| given.is_none() || link.is_encrypted());
        self.listen(&Vec::from_iter(given.into_iter().chain(others)), port)
    }

    /// Listens at the first of `addresses` that this host has.
    fn listen(&self, addresses: &[IpAddr], port: u16) -> Result<Listener> {
        let mut problem = String::new();
        for address in addresses.iter().map(|&ip| SocketAddr::new(ip, port)) {
            let why = match self.seat.link.listen(address) {
                Ok(listener) => return Ok(listener),
                Err(why) => why,
            };
            problem = format!("cannot listen at {address}: {why}");
            if why.kind() == ErrorKind::AddrInUse {
                break;
            }
        }
        Err(Error::at(format!("rank {}", self.seat.rank), problem))
    }

    fn master_port(&mut self) -> Result<u16> {
        let launcher = match self.seat.venue {
            Venue::Port(port) => return Ok(port),
            Venue::Launcher(launcher, _) => launcher,
        };
        launcher.publish("port", "none")?;
        let told = launcher.look_up("port", 0)?;
        let (port, secret) = told.split_once(',').ok_or_else(garbled)?;
        self.secret = secret.parse().map_err(|_| garbled())?;
        port.parse().map_err(|_| garbled())
    }

    /// Keeps trying, since rank 0 may start later than this rank, and any rank may be short of room
    /// for callers.
    fn dial(
        &mut self,
        to: usize,
        (host, port): (&str, u16),
        name: Name,
    ) -> Result<Connection, String> {
        let Seat { link, timeout, hosts, rank, .. } = self.seat;
        let mut should_say = hosts[*rank] == *rank;
        loop {
            match link.dial(host, port, name, HANDSHAKE.min(*timeout)) {
                Ok(connection) => return Ok(connection),
                Err(why @ jumar_link::Error::Refused(_)) => return Err(why.to_string()),
                Err(why) if self.began.elapsed() > *timeout => {
                    return Err(format!("{why}; gave up after {} s", timeout.as_secs()));
                }
                Err(why) if self.has_master_left() => return Err(why.to_string()),
                Err(why) if std::mem::take(&mut should_say) => {
                    tracing::info!("waiting for rank {to} at {host}:{port}, as {why}");
                }
                Err(_) => thread::sleep(RETRY),
            }
        }
    }

    /// Rank 0 sends pulses once it has sent the roster, and gives up on a rank that is long in sending
    /// its own.
    fn has_master_left(&mut self) -> bool {
        let Some(pulses) = self.connections.get_mut(&(0, Channel::Pulse)) else { return false };
        loop {
            match pulses.pull(PULSE_BYTES) {
                Ok(true) => _ = pulses.take(),
                outcome => return outcome.is_err(),
            }
        }
    }

    fn hello(&self, channel: Channel) -> Hello {
        let (Seat { rank, hosts, .. }, info) = (self.seat, self.own.clone());
        Hello { secret: self.secret, rank: *rank, hosts: hosts.clone(), channel, info }
    }

    /// Dials a rank before this one, and says who is calling.
    fn join(
        &mut self,
        to: usize,
        channel: Channel,
        at: (&str, u16),
        name: Name,
    ) -> Result<(), String> {
        let mut over = self.dial(to, at, name)?;
        send(&mut over, &self.hello(channel))?;
        self.connections.insert((to, channel), over);
        Ok(())
    }

    /// Takes both connections of every rank after this one. A caller that is refused does not end the
    /// wait, since it may have nothing to do with the job.
    fn admit(&mut self, listener: &Listener) -> Result<BTreeMap<usize, RankInfo>> {
        let (Seat { rank, hosts, timeout, .. }, mut lobby) = (self.seat, Lobby::new(listener));
        let (mut admitted, mut logged, mut refusal) =
            (BTreeMap::new(), HashSet::new(), String::new());
        loop {
            if *rank == 0 {
                // A rank that has ended since it joined is waited for again.
                self.connections.retain(|_, connection| connection.pull(0).is_ok());
            }
            if self.connections.len() == 2 * (hosts.len() - 1) {
                return Ok(admitted);
            } else if self.began.elapsed() > *timeout || self.has_master_left() {
                return Err(self.absence(&refusal));
            }
            for (peer, outcome) in
                lobby.greeted().map_err(|why| Error::at(listener.address(), why))?
            {
                match outcome.and_then(|(hello, connection)| self.seat(hello, connection)) {
                    Ok((rank, info)) => _ = admitted.insert(rank, info),
                    Err(why) => {
                        refusal = format!("; the last caller to fail was {peer}: {why}");
                        if logged.len() < WARNINGS && logged.insert((peer.ip(), why.clone())) {
                            tracing::warn!("a caller at {peer} did not join: {why}");
                        }
                    }
                }
            }
        }
    }

    /// Keeps a caller's connection, or tells it why not.
    fn seat(&mut self, hello: Hello, mut over: Connection) -> Result<(usize, RankInfo), String> {
        let (Hello { secret, rank, hosts, channel, info }, ours) = (hello, &self.seat.hosts);
        let problem = if secret != self.secret {
            "it belongs to another job".into()
        } else if hosts != *ours {
            let shape = |hosts: &[usize]| {
                let firsts = hosts.iter().enumerate().filter(|(rank, host)| rank == *host);
                format!("{} ranks on {} hosts", hosts.len(), firsts.count())
            };
            format!("it expects {}, but the job has {}", shape(&hosts), shape(ours))
        } else if !(self.seat.rank + 1..ours.len()).contains(&rank) {
            "no such rank is expected here".into()
        } else if let Entry::Vacant(place) = self.connections.entry((rank, channel)) {
            place.insert(over);
            return Ok((rank, info));
        } else {
            "another process has joined as that rank; give each host its own --node-rank".into()
        };
        let error = Error::at(format!("rank {rank}"), problem);
        _ = send(&mut over, &Err::<Roster, _>(&error));
        Err(error.to_string())
    }

    /// Names the ranks that have not come, to those that have too.
    fn absence(&mut self, refusal: &str) -> Error {
        let (Seat { rank, hosts, .. }, waited) = (self.seat, self.began.elapsed());
        let is_absent = |other: &usize| {
            [Channel::Work, Channel::Pulse]
                .iter()
                .any(|&it| !self.connections.contains_key(&(*other, it)))
        };
        let absent =
            Vec::from_iter((rank + 1..hosts.len()).filter(is_absent).map(|it| it.to_string()));
        let place =
            format!("rank{} {}", if absent.len() > 1 { "s" } else { "" }, absent.join(", "));
        let error =
            Error::at(place, format!("did not join within {} s{refusal}", waited.as_secs()));
        if *rank == 0 {
            self.connections.values_mut().for_each(|it| _ = send(it, &Err::<Roster, _>(&error)));
        }
        error
    }
}

impl RankInfo {
    /// What messages call it, if it is number `rank`.
    pub fn name(&self, rank: usize) -> String {
        format!("rank {rank} on {}", self.host.escape_debug())
    }
}

fn send(connection: &mut Connection, message: &impl Serialize) -> Result<(), String> {
    connection.send(&[cast_slice(&pack(message))], HANDSHAKE).map_err(|why| why.to_string())
}

pub fn receive<T: DeserializeOwned>(
    connection: &mut Connection,
    most: usize,
    timeout: Duration,
) -> Result<T, String> {
    let frame = connection.receive(most, timeout).map_err(|why| why.to_string())?;
    let words = try_cast_slice(frame).map_err(|_| garbled());
    words.and_then(unpack).map_err(|error| error.problem)
}
