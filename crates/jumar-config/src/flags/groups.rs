//! vLLM's way to put data-parallel groups on several hosts, which stands for `--nnodes` and its flags.

use anyhow::{Result, ensure};
use clap::Args;

use super::links::host;
use crate::Config;

#[derive(Args)]
pub struct GroupHostFlags {
    /// The groups on each host
    #[arg(long, hide = true)]
    data_parallel_size_local: Option<usize>,
    /// The first group on this host
    #[arg(long, hide = true)]
    data_parallel_start_rank: Option<usize>,
    /// The host of group 0
    #[arg(long, hide = true)]
    data_parallel_address: Option<String>,
    /// The port at which it waits for the others
    #[arg(long, hide = true, value_parser = clap::value_parser!(u16).range(1..))]
    data_parallel_rpc_port: Option<u16>,
}

impl GroupHostFlags {
    /// It comes after the flags of the split and of the links.
    pub fn finish(&self, config: &mut Config) -> Result<()> {
        let (groups, links) = (config.parallel.splits.data, &mut config.links);
        let all = groups * config.parallel.replicas;
        let (local, start) = (self.data_parallel_size_local, self.data_parallel_start_rank);
        let (local, start) = (local.unwrap_or(all), start.unwrap_or(0));
        const APART: &str = "replicas on several hosts are separate servers behind a router";
        ensure!(
            groups > 1 || local == all,
            "--data-parallel-size-local {local} is not supported, only all {all}: {APART}"
        );
        ensure!(
            groups > 1 || start == 0,
            "--data-parallel-start-rank {start} is not supported, only 0: {APART}"
        );
        ensure!(
            local > 0
                && all.is_multiple_of(local)
                && (local == all || [1, all / local].contains(&links.nodes)),
            "--data-parallel-size-local {local}: the {all} groups must be dealt equally to the hosts"
        );
        ensure!(
            start < all && start.is_multiple_of(local),
            "--data-parallel-start-rank {start}: it must be a multiple of --data-parallel-size-local, \
             and below {all}"
        );
        if local == all || links.uses_rank_table {
            let unused = [
                self.data_parallel_address.as_ref().map(|_| "--data-parallel-address"),
                self.data_parallel_rpc_port.map(|_| "--data-parallel-rpc-port"),
            ];
            config.notes.ignored.extend(unused.into_iter().flatten().map(String::from));
            return Ok(());
        }
        ensure!(
            self.data_parallel_start_rank.and(links.node_rank).is_none_or(|it| it == start / local),
            "--data-parallel-start-rank {start}: it makes this host number {}, but --node-rank differs",
            start / local
        );
        links.nodes = all / local;
        links.node_rank.get_or_insert(start / local);
        links.master = links.master.take().or(self.data_parallel_address.as_deref().map(host));
        links.master_port = links.master_port.or(self.data_parallel_rpc_port);
        Ok(())
    }
}
