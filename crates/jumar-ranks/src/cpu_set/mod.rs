//! Where on a host each rank runs and keeps its memory.

#[cfg(test)]
mod tests;

use std::fmt;
use std::fs::{read_dir, read_to_string};
use std::path::Path;

/// A rank of fewer threads would gain too little to pay for two collectives in each layer.
const LEAST_THREADS: usize = 4;

/// Some CPUs, and the NUMA nodes that they are on. The default is anywhere.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuSet {
    cpus: Vec<Cpu>,
    /// Whether the host has more than one node.
    numa: bool,
}

/// In this order, the threads of a core and the cores of a node are neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Cpu {
    node: usize,
    core: usize,
    id: usize,
    /// Whether its node has memory that this process may use.
    has_memory: bool,
}

impl CpuSet {
    /// All that the calling thread may run on.
    pub fn allowed() -> Self {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Self {
        let list = |path: &Path| numbers(&read_to_string(path).unwrap_or_default());
        let system = root.join("sys/devices/system");
        let node = |folder: std::fs::DirEntry| {
            let number = folder.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
            Some((number, list(&folder.path().join("cpulist"))))
        };
        let folders = read_dir(system.join("node")).into_iter().flatten().flatten();
        let mut nodes: Vec<(usize, Vec<usize>)> = folders.filter_map(node).collect();
        nodes.sort();
        let status = read_to_string(root.join("proc/thread-self/status")).unwrap_or_default();
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(numbers);
        let memories = field("Mems_allowed_list:");
        let cpu = |id| {
            let node = nodes.iter().find(|(_, cpus)| cpus.contains(&id)).map_or(0, |node| node.0);
            let siblings = list(&system.join(format!("cpu/cpu{id}/topology/thread_siblings_list")));
            let has_memory = memories.as_ref().is_none_or(|nodes| nodes.contains(&node));
            Cpu { node, core: siblings.first().copied().unwrap_or(id), id, has_memory }
        };
        // The mask may name CPUs that could be plugged in, but are not.
        let online = list(&system.join("cpu/online"));
        let allowed = field("Cpus_allowed_list:").into_iter().flatten();
        let mut cpus: Vec<_> =
            allowed.filter(|id| online.is_empty() || online.contains(id)).map(cpu).collect();
        cpus.sort();
        Self { cpus, numa: nodes.len() > 1 }
    }

    /// Divides it into `parts`, along the borders of nodes if that leaves none of them much
    /// smaller than the rest, since the slowest rank sets the pace. With too few CPUs, all share.
    pub fn divide(&self, parts: usize) -> Vec<Self> {
        if self.cpus.len() < parts {
            return vec![self.clone(); parts];
        }
        let nodes: Vec<&[Cpu]> = self.by_node().collect();
        let by_node: Vec<Vec<Cpu>> = if parts.is_multiple_of(nodes.len()) {
            let within = |node| runs(node, parts / nodes.len()).map(<[Cpu]>::to_vec);
            nodes.iter().copied().flat_map(within).collect()
        } else {
            runs(&nodes, parts).map(<[&[Cpu]]>::concat).collect()
        };
        let fair = |cpus: &Vec<Cpu>| 4 * cpus.len() * parts >= 3 * self.cpus.len();
        let shares = match by_node.iter().all(fair) {
            true => by_node,
            false => runs(&self.cpus, parts).map(<[Cpu]>::to_vec).collect(),
        };
        shares.into_iter().map(|cpus| Self { cpus, numa: self.numa }).collect()
    }

    /// How many CPUs it has, if that is known.
    pub fn cpus(&self) -> Option<usize> {
        (!self.cpus.is_empty()).then_some(self.cpus.len())
    }

    /// Whether `numactl` or the like has said where the calling thread's memory goes.
    pub fn has_memory_policy() -> bool {
        system::has_policy()
    }

    /// Whether so many threads need the cores of more than one node.
    pub fn spans_nodes(&self, threads: usize) -> bool {
        let cores = |node: &[Cpu]| node.chunk_by(|a, b| a.core == b.core).count();
        self.numa && self.nodes().len() > 1 && self.by_node().all(|node| cores(node) < threads)
    }

    /// The numbers of ranks above one, most first, among which so many threads are worth dividing.
    /// Each rank then has as many whole nodes as the next, and memory on them.
    pub fn ranks_by_node(&self, threads: usize) -> Vec<usize> {
        let nodes = self.nodes().len();
        let suits = |&ranks: &usize| {
            let suited = |rank: &Self| {
                rank.nodes().len() * ranks == nodes && rank.cpus.iter().any(|cpu| cpu.has_memory)
            };
            self.divide(ranks).iter().all(suited)
        };
        let most = if self.spans_nodes(threads) { nodes.min(threads / LEAST_THREADS) } else { 1 };
        (2..=most).rev().filter(suits).collect()
    }

    fn by_node(&self) -> impl Iterator<Item = &[Cpu]> {
        self.cpus.chunk_by(|a, b| a.node == b.node)
    }

    fn nodes(&self) -> Vec<usize> {
        self.by_node().map(|cpus| cpus[0].node).collect()
    }

    /// Moves the calling thread here, with the memory that it touches and the threads that it
    /// starts from now on. Where the system refuses, only speed is lost.
    pub fn settle(&self) {
        if !self.cpus.is_empty() {
            system::run_on(self.cpus.iter().map(|cpu| cpu.id));
            if self.numa {
                system::allocate_on(&self.nodes());
            }
        }
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut ids: Vec<_> = self.cpus.iter().map(|cpu| cpu.id).collect();
        ids.sort();
        match (ids.is_empty(), self.numa) {
            (true, _) => f.write_str("any CPU"),
            (false, false) => f.write_str(&listed("CPU", &ids)),
            (false, true) => {
                write!(f, "{} of {}", listed("CPU", &ids), listed("node", &self.nodes()))
            }
        }
    }
}

/// `parts` consecutive runs, as even as can be.
fn runs<T>(items: &[T], parts: usize) -> impl Iterator<Item = &[T]> {
    let border = move |part: usize| part * items.len() / parts;
    (0..parts).map(move |part| &items[border(part)..border(part + 1)])
}

/// Reads the kernel's form of a set, such as `0-3,8`. Some kernels put a NUL after the line.
fn numbers(list: &str) -> Vec<usize> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    list.trim_end_matches('\0')
        .trim()
        .split(',')
        .filter_map(range)
        .flatten()
        .map(usize::from)
        .collect()
}

/// Writes it, after a noun.
fn listed(noun: &str, numbers: &[usize]) -> String {
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let ranges: Vec<_> = numbers.chunk_by(|a, b| a + 1 == *b).map(range).collect();
    format!("{noun}{} {}", if numbers.len() == 1 { "" } else { "s" }, ranges.join(","))
}

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "foreign calls")]
mod system {
    use std::ffi::{c_int, c_ulong};
    use std::ptr::null_mut;

    const DEFAULT: c_int = 0;
    const PREFERRED: c_int = 1;
    const INTERLEAVE: c_int = 3;

    pub fn run_on(cpus: impl Iterator<Item = usize>) {
        let mask = mask(cpus);
        // SAFETY: the kernel reads no more of `mask` than the size given.
        unsafe { libc::sched_setaffinity(0, size_of_val(&*mask), mask.as_ptr().cast()) };
    }

    pub fn has_policy() -> bool {
        let (mut current, none, zero) = (DEFAULT, null_mut::<c_ulong>(), 0 as c_ulong);
        // SAFETY: it writes one `int`.
        unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut current, none, zero, none, zero) };
        current != DEFAULT
    }

    /// Neither policy is strict: a full node spills over, rather than having the process killed.
    /// One that the operator has set with `numactl` is left alone.
    pub fn allocate_on(nodes: &[usize]) {
        if has_policy() {
            return;
        }
        let policy = if nodes.len() == 1 { PREFERRED } else { INTERLEAVE };
        let mask = mask(nodes.iter().copied());
        let bits = 8 * size_of_val(&*mask) + 1;
        // SAFETY: it reads one bit fewer than it is told of, which is all of `mask`.
        unsafe { libc::syscall(libc::SYS_set_mempolicy, policy, mask.as_ptr(), bits) };
    }

    fn mask(members: impl Iterator<Item = usize>) -> Vec<c_ulong> {
        let (mut mask, bits) = (Vec::new(), c_ulong::BITS as usize);
        for member in members {
            mask.resize(mask.len().max(member / bits + 1), 0);
            mask[member / bits] |= 1 << (member % bits);
        }
        mask
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub fn run_on(_: impl Iterator<Item = usize>) {}
    pub fn allocate_on(_: &[usize]) {}
    pub fn has_policy() -> bool {
        false
    }
}
