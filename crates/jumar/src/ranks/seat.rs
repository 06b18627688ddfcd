//! Whether this process is part of a job, and where in it: by `mpiexec`, a rank table or `--nnodes`.

use anyhow::{Result, bail, ensure};
use jumar_config::Config;
use jumar_graph::{Error, Setting};
use jumar_link::Link;
use jumar_ranks::{Launched, Seat, Venue, child_rank};

use super::table::Table;

const LOOPBACK: &str = "127.0.0.1";
/// vLLM's.
const MASTER_PORT: u16 = 29501;

/// How the job's ranks lie, before anything has been checked.
struct Layout {
    rank: usize,
    /// As in [`Seat::hosts`].
    hosts: Vec<usize>,
    master: String,
    venue: Venue,
}

/// `None` if the process runs the whole model. `table` is the rank table, if the config names one.
pub fn find(config: &Config, table: Option<&Table>) -> Result<Option<Seat>> {
    let links = &config.links;
    let Layout { rank, hosts, master, venue } = match (Launched::detect(), table) {
        (Some(launched), _) => by_launcher(config, launched)?,
        (None, Some(table)) => {
            let (nodes, ranks) = (table.hosts(), table.cards().len());
            ensure!(
                [1, nodes].contains(&links.nodes),
                "--nnodes: it is {}, but the rank table has {nodes} hosts",
                links.nodes
            );
            let node = links.node_rank.map_or_else(|| table.find(&links.own_addresses), Ok)?;
            by_nodes(config, (node, nodes), ranks, table.master().to_string())?
        }
        (None, None) => {
            let (nodes, stages) = (links.nodes, config.parallel.partition.stages());
            // Unless it is given, a stage has a rank on each of its hosts, or in each of its groups.
            let usual = nodes.div_ceil(stages).max(config.parallel.splits.groups());
            let each = config.parallel.ranks.unwrap_or(usual);
            let node = links.node_rank.unwrap_or(0);
            let layout = by_nodes(config, (node, nodes), stages * each, LOOPBACK.into())?;
            if nodes == 1 {
                return Ok(None);
            }
            layout
        }
    };
    let count = hosts.iter().enumerate().filter(|(rank, host)| rank == *host).count();
    ensure!(
        count == 1 || links.rank_tls.is_some() || config.parallel.allow_unencrypted,
        "the ranks are on {count} hosts, so prompts, picture patches and activations would cross \
         the network in clear. Encrypt them with --link-certfile or interNodeTLSEnabled or, if it \
         is a private or an encrypted network, add --allow-unencrypted-ranks."
    );
    // Nearly all of MindIE's files ask for TLS, and one host has no certificates.
    let tls = links.rank_tls.as_ref().filter(|_| count > 1);
    let (link, timeout) = (Link::new(tls)?, links.join_timeout);
    Ok(Some(Seat { rank, hosts, master, venue, link, timeout }))
}

/// The rank table, if the config names one.
pub fn table(config: &Config) -> Result<Option<Table>> {
    let links = &config.links;
    links.uses_rank_table.then(|| Table::read(links.rank_table.as_deref())).transpose()
}

/// Puts the ranks of all hosts in this process, so that one machine can plan for a cluster's chips.
pub fn on_one_host(config: &mut Config) -> Result<()> {
    let (table, stages) = (table(config)?, config.parallel.partition.stages());
    let ranks = table.map_or(config.links.nodes, |table| table.cards().len());
    if ranks > 1 && config.parallel.ranks.is_none() {
        config.parallel.ranks = Some(ranks.div_ceil(stages));
    }
    config.links = Default::default();
    Ok(())
}

fn by_launcher(config: &Config, launched: Launched) -> Result<Layout> {
    let links = &config.links;
    if links.nodes > 1 || links.node_rank.is_some_and(|node| node > 0) {
        bail!(
            "--nnodes and --node-rank: under mpiexec, it says where the ranks are; leave them out"
        );
    }
    let names = launched.hosts()?;
    let first_on = |name| names.iter().take_while(|&other| other != name).count();
    let hosts: Vec<_> = names.iter().map(first_on).collect();
    let master = match hosts.iter().all(|&host| host == 0) {
        true => LOOPBACK.into(),
        false => links.master.as_ref().unwrap_or(&names[0]).clone(),
    };
    Ok(Layout {
        rank: launched.rank,
        hosts,
        master,
        venue: Venue::Launcher(launched, links.master_port.unwrap_or(0)),
    })
}

/// Each of the `nodes` has an equal run of the `ranks`.
fn by_nodes(
    config: &Config,
    (node, nodes): (usize, usize),
    ranks: usize,
    usual_master: String,
) -> Result<Layout> {
    let (links, each) = (&config.links, ranks / nodes);
    ensure!(
        node < nodes,
        "--node-rank: it is {node}, but it must be below --nnodes, which is {nodes}"
    );
    ensure!(
        ranks.is_multiple_of(nodes),
        Error::of_setting(
            Setting::TensorParallelSize,
            format!("the model would have {ranks} ranks, which {nodes} hosts cannot share equally")
        )
    );
    Ok(Layout {
        rank: child_rank().unwrap_or(node * each),
        hosts: (0..ranks).map(|rank| rank - rank % each).collect(),
        master: links.master.clone().unwrap_or(usual_master),
        venue: Venue::Port(links.master_port.unwrap_or(MASTER_PORT)),
    })
}
