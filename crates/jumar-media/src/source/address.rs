//! Which addresses a client may have the server connect to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Whether `host`, found at `addresses`, may be fetched. One private address taints the rest: which
/// of them answers is not ours to choose.
pub(super) fn may_connect(
    host: &str,
    addresses: impl IntoIterator<Item = IpAddr>,
    listed: &[String],
) -> bool {
    is_listed(host, listed)
        || addresses.into_iter().all(|address| match address {
            IpAddr::V4(address) => is_public_v4(address),
            IpAddr::V6(address) => is_public_v6(address),
        })
}

pub(super) fn is_listed(host: &str, listed: &[String]) -> bool {
    listed.iter().any(|entry| plain(entry).eq_ignore_ascii_case(plain(host)))
}

/// A host without the brackets of an IPv6 literal or the dot of a rooted name.
fn plain(host: &str) -> &str {
    host.trim_start_matches('[').trim_end_matches([']', '.'])
}

fn is_public_v4(address: Ipv4Addr) -> bool {
    let special = match address.octets() {
        [0, ..] => true,             // "this network", which reaches loopback
        [100, 64..=127, ..] => true, // carrier NAT, and some clouds' metadata
        [192, 0, 0, _] => true,      // protocol assignments
        [192, 88, 99, _] => true,    // 6to4 relays
        [198, 18..=19, ..] => true,  // benchmarking
        [224..=255, ..] => true,     // multicast, reserved and broadcast
        _ => false,
    };
    !(special
        || address.is_loopback()
        || address.is_private()
        || address.is_link_local()
        || address.is_documentation())
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    match address.segments() {
        // IPv4-mapped, NAT64 and 6to4 addresses lead to the IPv4 address inside them.
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => is_public_v4((u32::from(high) << 16 | u32::from(low)).into()),
        // Protocol assignments, Teredo among them, and documentation.
        [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x3fff, 0..=0xfff, ..] => false,
        // Global unicast. Loopback, link-local, unique local and multicast all lie outside it.
        [first, ..] => (0x2000..=0x3fff).contains(&first),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed(host: &str, addresses: &str, listed: &[&str]) -> bool {
        let listed: Vec<_> = listed.iter().map(|entry| entry.to_string()).collect();
        may_connect(host, addresses.split(' ').map(|text| text.parse().unwrap()), &listed)
    }

    #[test]
    fn refuses_addresses_that_are_not_public() {
        let addresses = "0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.0 100.127.255.255 127.0.0.1 127.9.9.9
            169.254.0.1 172.16.0.0 172.31.255.255 192.0.0.8 192.0.2.1 192.168.1.1 198.19.0.1
            203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255
            :: ::1 ::10.0.0.1 ::ffff:127.0.0.1 ::ffff:169.254.0.1 64:ff9b::10.0.0.1
            64:ff9b:1::1.2.3.4 2002:c0a8:101:: 2001::1 2001:db8::1 fc00::1 fd12::1 fe80::1 ff02::1";
        for address in addresses.split_whitespace() {
            assert!(!allowed("a.example", address, &[]), "{address}");
        }
    }

    #[test]
    fn allows_their_public_neighbours() {
        let addresses = "1.2.3.4 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0
            198.20.0.0 223.255.255.255 ::ffff:1.2.3.4 64:ff9b::1.2.3.4 2002:102:304:: 2001:200::1";
        for address in addresses.split_whitespace() {
            assert!(allowed("a.example", address, &[]), "{address}");
        }
    }

    #[test]
    fn one_private_address_among_public_ones_is_refused() {
        assert!(!allowed("a.example", "1.2.3.4 10.0.0.1", &[]));
    }

    #[test]
    fn a_listed_host_is_exempt_and_its_lookalikes_are_not() {
        assert!(allowed("Files.Example.", "10.0.0.1", &["files.example"]));
        assert!(allowed("[::1]", "::1", &["::1"]));
        for host in ["myfiles.example", "a.files.example", "files.example.test"] {
            assert!(!allowed(host, "10.0.0.1", &["files.example"]), "{host}");
        }
    }
}
