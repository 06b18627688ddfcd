//! The hosts and ports that may be dialled. A request names its peer, and so could name any.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;

/// Those of an entry that names none. The system's own services are below them.
const USUAL_PORTS: RangeInclusive<u16> = 1024..=u16::MAX;

/// An entry of the list of peers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AllowedPeer {
    hosts: Hosts,
    ports: RangeInclusive<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Hosts {
    /// The addresses that share so many leading bits with this one.
    Network(IpAddr, u32),
    /// A host of this name. No other name is ever looked up.
    Name(String),
}

impl AllowedPeer {
    /// This machine alone.
    pub fn loopback() -> Vec<Self> {
        let (v4, v6) = (Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
        let all = [Hosts::Network(v4, 8), Hosts::Network(v6, 128), Hosts::Name("localhost".into())];
        all.map(|hosts| Self { hosts, ports: USUAL_PORTS }).into()
    }

    pub(super) fn is_loopback(&self) -> bool {
        match &self.hosts {
            Hosts::Network(ip, bits) => {
                ip.is_loopback() && *bits >= if ip.is_ipv4() { 8 } else { 128 }
            }
            Hosts::Name(name) => name.eq_ignore_ascii_case("localhost"),
        }
    }

    pub(super) fn admits(&self, host: &str, port: u16) -> bool {
        self.ports.contains(&port) && self.hosts.contains(host)
    }
}

impl Hosts {
    fn parse(text: &str) -> Option<Self> {
        let (host, bits) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
        let is_name = host.contains(|c: char| c.is_ascii_alphabetic())
            && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) => {
                let all = if ip.is_ipv4() { 32 } else { 128 };
                let bits = bits.map_or(Some(all), |bits| bits.parse().ok());
                bits.filter(|&bits| bits <= all).map(|bits| Self::Network(ip, bits))
            }
            Err(_) => (is_name && bits.is_none()).then(|| Self::Name(host.into())),
        }
    }

    fn contains(&self, host: &str) -> bool {
        match (self, host.parse().map(|ip: IpAddr| ip.to_canonical())) {
            (Self::Name(name), _) => name.eq_ignore_ascii_case(host),
            (Self::Network(IpAddr::V4(net), bits), Ok(IpAddr::V4(ip))) => {
                (net.to_bits() ^ ip.to_bits()).leading_zeros() >= *bits
            }
            (Self::Network(IpAddr::V6(net), bits), Ok(IpAddr::V6(ip))) => {
                (net.to_bits() ^ ip.to_bits()).leading_zeros() >= *bits
            }
            _ => false,
        }
    }
}

impl fmt::Display for AllowedPeer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.hosts {
            Hosts::Network(ip, bits) => write!(f, "{ip}/{bits}")?,
            Hosts::Name(name) => f.write_str(name)?,
        }
        match (self.ports.start(), self.ports.end()) {
            _ if self.ports == USUAL_PORTS => Ok(()),
            (first, last) if first == last => write!(f, ":{first}"),
            (first, last) => write!(f, ":{first}-{last}"),
        }
    }
}

impl FromStr for AllowedPeer {
    type Err = String;

    /// An IPv6 address takes brackets before a port, or it would be another address.
    fn from_str(text: &str) -> Result<Self, String> {
        let with_ports = || {
            let (hosts, ports) = text.trim().rsplit_once(':')?;
            let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
            let ports = first.parse().ok().filter(|&first| first > 0)?..=last.parse().ok()?;
            Hosts::parse(hosts).filter(|_| !ports.is_empty()).map(|hosts| Self { hosts, ports })
        };
        let without = Hosts::parse(text.trim()).map(|hosts| Self { hosts, ports: USUAL_PORTS });
        without.or_else(with_ports).ok_or_else(|| {
            format!(
                "{text:?} is not an IP address, a network such as 10.0.0.0/8 or a host's name, \
                 alone or with :PORT or :FIRST-LAST"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_hosts_are_admitted() {
        let listed = ["10.1.0.0/17", "fd00::/8", "192.0.2.7", "Prefill-0.svc"];
        let listed = listed.map(|text| text.parse::<AllowedPeer>().unwrap());
        let admits = |all: &[AllowedPeer], host| all.iter().any(|peer| peer.admits(host, 1024));
        for host in ["10.1.127.255", "::ffff:10.1.0.1", "fd12::1", "192.0.2.7", "prefill-0.svc"] {
            assert!(admits(&listed, host) && !admits(&AllowedPeer::loopback(), host), "{host}");
        }
        for host in ["10.1.128.0", "fe00::1", "192.0.2.8", "x.prefill-0.svc", "0x0a010001", ""] {
            assert!(!admits(&listed, host), "{host}");
        }
        assert!(
            ["127.0.0.2", "::1", "localhost"].iter().all(|it| admits(&AllowedPeer::loopback(), it))
        );
        for wrong in ["", "10.0.0.0/33", "10.0.0", "host/8", "http://host", "*"] {
            assert!(wrong.parse::<AllowedPeer>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn only_listed_ports_are_admitted_and_by_default_none_of_the_systems() {
        for (entry, host, expected) in [
            ("10.0.0.0/8", "10.0.0.1", &[1121, 8998, 8999, 65535][..]),
            ("10.0.0.0/8:8998", "10.0.0.1", &[8998]),
            ("prefill:22-1121", "prefill", &[22, 1023, 1121]),
            ("[fd00::1]:8998-8999", "fd00::1", &[8998, 8999]),
            ("fd00::/8:1121", "fd00::1", &[1121]),
            ("fd00::1:1121", "fd00::1", &[]),
        ] {
            let peer: AllowedPeer = entry.parse().unwrap();
            let ports = [0, 22, 1023, 1121, 8998, 8999, 65535].into_iter();
            assert_eq!(Vec::from_iter(ports.filter(|&port| peer.admits(host, port))), expected);
            assert_eq!(peer.to_string().parse(), Ok(peer));
        }
        assert!(!AllowedPeer::loopback().iter().any(|peer| peer.admits("127.0.0.1", 22)));
        for wrong in ["host:", "host:0", "host:65536", "host:9-8", "host:1-", ":80", "host:1:2"] {
            assert!(wrong.parse::<AllowedPeer>().is_err(), "{wrong}");
        }
    }
}
