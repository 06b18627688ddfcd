//! The hosts that may be dialled. A request names its peer, and so could name any.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

/// An entry of the list of peers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AllowedPeer {
    /// The addresses that share so many leading bits with this one.
    Network(IpAddr, u32),
    /// A host of this name. No other name is ever looked up.
    Name(String),
}

impl AllowedPeer {
    /// This machine alone.
    pub fn loopback() -> Vec<Self> {
        let (v4, v6) = (Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
        vec![Self::Network(v4, 8), Self::Network(v6, 128), Self::Name("localhost".into())]
    }

    pub(super) fn is_loopback(&self) -> bool {
        match self {
            Self::Network(ip, bits) => {
                ip.is_loopback() && *bits >= if ip.is_ipv4() { 8 } else { 128 }
            }
            Self::Name(name) => name.eq_ignore_ascii_case("localhost"),
        }
    }

    pub(super) fn admits(&self, host: &str) -> bool {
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
        match self {
            Self::Network(ip, bits) => write!(f, "{ip}/{bits}"),
            Self::Name(name) => f.write_str(name),
        }
    }
}

impl FromStr for AllowedPeer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, bits) =
            text.trim().split_once('/').map_or((text.trim(), None), |(a, b)| (a, Some(b)));
        let is_name = host.contains(|c: char| c.is_ascii_alphabetic())
            && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        let parsed = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) => {
                let all = if ip.is_ipv4() { 32 } else { 128 };
                let bits = bits.map_or(Some(all), |bits| bits.parse().ok());
                bits.filter(|&bits| bits <= all).map(|bits| Self::Network(ip, bits))
            }
            Err(_) => (is_name && bits.is_none()).then(|| Self::Name(host.into())),
        };
        let wrong =
            "is not an IP address, a network such as 10.0.0.0/8 or a host's name, with no port";
        parsed.ok_or_else(|| format!("{text:?} {wrong}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_hosts_are_admitted() {
        let listed = ["10.1.0.0/17", "fd00::/8", "192.0.2.7", "Prefill-0.svc"];
        let listed = listed.map(|text| text.parse::<AllowedPeer>().unwrap());
        let admits = |all: &[AllowedPeer], host| all.iter().any(|peer| peer.admits(host));
        for host in ["10.1.127.255", "::ffff:10.1.0.1", "fd12::1", "192.0.2.7", "prefill-0.svc"] {
            assert!(admits(&listed, host) && !admits(&AllowedPeer::loopback(), host), "{host}");
        }
        for host in ["10.1.128.0", "fe00::1", "192.0.2.8", "x.prefill-0.svc", "0x0a010001", ""] {
            assert!(!admits(&listed, host), "{host}");
        }
        assert!(
            ["127.0.0.2", "::1", "localhost"].iter().all(|it| admits(&AllowedPeer::loopback(), it))
        );
        for wrong in ["", "10.0.0.0/33", "10.0.0", "host/8", "10.0.0.1:80", "http://host", "*"] {
            assert!(wrong.parse::<AllowedPeer>().is_err(), "{wrong}");
        }
    }
}
