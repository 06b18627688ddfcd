//! MindIE's rank table, which says what hosts and cards a model is spread over.

use std::net::{IpAddr, UdpSocket};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

/// The hosts, that of rank 0 first, each with its cards in the order of their ranks.
#[derive(Debug)]
pub struct Table(Vec<Server>);

#[derive(Deserialize)]
struct File {
    status: Option<String>,
    server_count: Number,
    server_list: Vec<Server>,
}

#[derive(Debug, Deserialize)]
struct Server {
    server_id: Option<String>,
    container_ip: IpAddr,
    device: Vec<Device>,
}

#[derive(Debug, Deserialize)]
struct Device {
    device_id: Number,
    rank_id: Number,
}

/// The file writes them as strings.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
struct Number(usize);

impl TryFrom<String> for Number {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().map(Self).map_err(|_| format!("{text:?} is not a whole number"))
    }
}

impl Table {
    pub fn read(path: Option<&Path>) -> Result<Self> {
        let path = path.context(
            "multiNodesInferEnabled: it needs a rank table; set RANK_TABLE_FILE to that file",
        )?;
        let table = std::fs::read_to_string(path).map_err(Into::into).and_then(|t| Self::parse(&t));
        table.map_err(|error| anyhow!("RANK_TABLE_FILE: {}: {error}", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let File { status, server_count: Number(count), server_list: mut servers } =
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text))?;
        if let Some(status) = status {
            ensure!(status == "completed", "status: it is {status:?}, not yet \"completed\"");
        }
        let listed = servers.len();
        ensure!(count == listed, "server_count: it is {count}, but server_list has {listed}");
        ensure!((2..=60).contains(&count), "server_count: it must be 2 to 60, not {count}");

        let each = servers[0].device.len();
        for (index, Server { device: devices, .. }) in servers.iter_mut().enumerate() {
            let (place, found) = (format!("server_list[{index}].device"), devices.len());
            ensure!((1..=32).contains(&found), "{place}: it must have 1 to 32, not {found}");
            ensure!(found == each, "{place}: it has {found}, but the first server has {each}");
            devices.sort_by_key(|device| device.device_id.0);
            let distinct = devices.is_sorted_by(|a, b| a.device_id.0 < b.device_id.0);
            let known = devices[each - 1].device_id.0 < 64;
            ensure!(distinct && known, "{place}: each needs its own device_id, from 0 to 63");
            devices.sort_by_key(|device| device.rank_id.0);
        }
        let all = servers.iter().flat_map(|server| &server.device);
        let mut ranks: Vec<_> = all.map(|device| device.rank_id.0).collect();
        ranks.sort();
        let last = ranks.len() - 1;
        ensure!(ranks.into_iter().eq(0..=last), "rank_id: each of 0 to {last} must appear once");

        servers.sort_by_key(|server| server.device[0].rank_id.0);
        Ok(Self(servers))
    }

    /// The card of each rank, where the ranks are numbered host by host.
    pub fn cards(&self) -> Vec<usize> {
        self.0.iter().flat_map(|server| &server.device).map(|device| device.device_id.0).collect()
    }

    pub fn hosts(&self) -> usize {
        self.0.len()
    }

    /// The address of rank 0.
    pub fn master(&self) -> IpAddr {
        self.0[0].container_ip
    }

    /// The number of this host: the only one that is called by one of `names`, or else the only one
    /// whose address this machine has.
    pub fn find(&self, names: &[String]) -> Result<usize> {
        let only = |is_it: &dyn Fn(&Server) -> bool| {
            let mut found = (0..self.hosts()).filter(|&host| is_it(&self.0[host]));
            found.next().filter(|_| found.next().is_none())
        };
        let by_name = |name: &String| {
            only(&|it| name.parse() == Ok(it.container_ip))
                .or_else(|| only(&|it| it.server_id.as_ref() == Some(name)))
        };
        let by_address = || only(&|it| UdpSocket::bind((it.container_ip, 0)).is_ok());
        names.iter().find_map(by_name).or_else(by_address).context(
            "RANK_TABLE_FILE: it is not clear which of its servers this is; set MIES_CONTAINER_IP \
             to this one's container_ip, or give --node-rank",
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn table() -> Value {
        let server = |address, cards: [(&str, &str); 2]| {
            let device = |(card, rank)| json!({"device_id": card, "rank_id": rank});
            json!({"server_id": address, "container_ip": address, "device": cards.map(device)})
        };
        json!({"version": "1.0", "status": "completed", "server_count": "2", "server_list": [
            server("192.0.2.2", [("0", "2"), ("1", "3")]),
            server("192.0.2.1", [("4", "1"), ("6", "0")]),
        ]})
    }

    #[test]
    fn the_master_comes_first() -> Result<()> {
        let table = Table::parse(&table().to_string())?;
        assert_eq!(table.cards(), [6, 4, 0, 1]);
        assert_eq!(table.master().to_string(), "192.0.2.1");
        assert_eq!(table.find(&["other".into(), "192.0.2.2".into()])?, 1);
        Ok(())
    }

    #[test]
    fn a_fault_is_named() {
        let faults = [
            ("/status", json!("initializing"), "status"),
            ("/server_count", json!("3"), "server_count"),
            ("/server_list/1/container_ip", json!("a; b"), "server_list[1].container_ip"),
            ("/server_list/0/device", json!([]), "server_list[0].device"),
            ("/server_list/1/device", json!([{"device_id": "0", "rank_id": "0"}]), "first server"),
            ("/server_list/1/device/0/device_id", json!("6"), "device_id"),
            ("/server_list/1/device/0/device_id", json!("64"), "device_id"),
            ("/server_list/1/device/1/rank_id", json!("1"), "rank_id"),
            ("/server_list/1/device/1/rank_id", json!("-1"), "server_list[1].device[1].rank_id"),
        ];
        for (pointer, value, word) in faults {
            let mut table = table();
            *table.pointer_mut(pointer).unwrap() = value;
            let error = Table::parse(&table.to_string()).unwrap_err().to_string();
            assert!(error.contains(word), "{pointer}: {error}");
        }
    }
}
