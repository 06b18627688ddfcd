//! Where on a host each rank runs and keeps its memory.

use std::fmt;
use std::fs::{read_dir, read_to_string};
use std::path::Path;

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
        let nodes: Vec<(usize, Vec<usize>)> = folders.filter_map(node).collect();
        let cpu = |id| {
            let node = nodes.iter().find(|(_, cpus)| cpus.contains(&id));
            let siblings = list(&system.join(format!("cpu/cpu{id}/topology/thread_siblings_list")));
            let core = siblings.first().copied().unwrap_or(id);
            Cpu { node: node.map_or(0, |(number, _)| *number), core, id }
        };
        let status = read_to_string(root.join("proc/thread-self/status")).unwrap_or_default();
        let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        // The mask may name CPUs that could be plugged in, but are not.
        let online = list(&system.join("cpu/online"));
        let allowed = numbers(allowed.unwrap_or_default()).into_iter();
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
        let nodes: Vec<&[Cpu]> = self.cpus.chunk_by(|a, b| a.node == b.node).collect();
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

    fn nodes(&self) -> Vec<usize> {
        self.cpus.chunk_by(|a, b| a.node == b.node).map(|cpus| cpus[0].node).collect()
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

/// Reads the kernel's form of a set, such as `0-3,8`.
fn numbers(list: &str) -> Vec<usize> {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().map(usize::from).collect()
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

    /// Neither policy is strict: a full node spills over, rather than having the process killed.
    /// One that the operator has set with `numactl` is left alone.
    pub fn allocate_on(nodes: &[usize]) {
        let (mask, mut current) = (mask(nodes.iter().copied()), DEFAULT);
        let policy = if nodes.len() == 1 { PREFERRED } else { INTERLEAVE };
        let (none, zero) = (null_mut::<c_ulong>(), 0 as c_ulong);
        // SAFETY: the first call writes one `int`. The second reads one bit fewer than it is told
        // of, which is all of `mask`.
        unsafe {
            libc::syscall(libc::SYS_get_mempolicy, &raw mut current, none, zero, none, zero);
            if current == DEFAULT {
                let bits = 8 * size_of_val(&*mask) + 1;
                libc::syscall(libc::SYS_set_mempolicy, policy, mask.as_ptr(), bits);
            }
        }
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
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The CPU sets of `parts` ranks on a host with these nodes, where CPU `n + 16` is the second
    /// thread of core `n`.
    fn cpu_sets(nodes: &[&str], allowed: &str, parts: usize) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        };
        write("proc/thread-self/status", &format!("Name:\tjumar\nCpus_allowed_list:\t{allowed}"));
        write("sys/devices/system/cpu/online", "0-31");
        write("sys/devices/system/node/possible", "0-3");
        for (node, cpus) in nodes.iter().enumerate() {
            write(&format!("sys/devices/system/node/node{node}/cpulist"), cpus);
        }
        for cpu in 0..32 {
            let file = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            write(&file, &format!("{},{}", cpu % 16, cpu % 16 + 16));
        }
        CpuSet::under(root.path()).divide(parts).iter().map(CpuSet::to_string).collect()
    }

    const TWO: [&str; 2] = ["0-7,16-23", "8-15,24-31"];

    #[test]
    fn ranks_get_whole_nodes_or_whole_cores_of_one() {
        let both = ["CPUs 0-7,16-23 of node 0", "CPUs 8-15,24-31 of node 1"];
        assert_eq!(cpu_sets(&TWO, "0-63", 2), both);
        let middle = ["CPUs 4-7,20-23 of node 0", "CPUs 8-11,24-27 of node 1"];
        assert_eq!(cpu_sets(&TWO, "0-31", 4)[1..3], middle);
        let four = ["0-3,16-19", "4-7,20-23", "8-11,24-27", "12-15,28-31"];
        assert_eq!(cpu_sets(&four, "0-31", 2)[1], "CPUs 8-15,24-31 of nodes 2-3");
        // A node of memory alone gets no rank.
        assert_eq!(cpu_sets(&[TWO[0], TWO[1], ""], "0-31", 2), both);
    }

    #[test]
    fn only_allowed_cpus_are_used() {
        assert_eq!(cpu_sets(&TWO, "8-11", 2), ["CPUs 8-9 of node 1", "CPUs 10-11 of node 1"]);
        assert_eq!(cpu_sets(&TWO, "3-11", 2), ["CPUs 3-7 of node 0", "CPUs 8-11 of node 1"]);
        // One CPU on a node is too few to set the pace.
        assert_eq!(cpu_sets(&TWO, "7-14", 2), ["CPUs 7-10 of nodes 0-1", "CPUs 11-14 of node 1"]);
        assert_eq!(cpu_sets(&TWO, "0-15", 3)[1], "CPUs 5-9 of nodes 0-1");
        assert_eq!(cpu_sets(&[], "2,5", 3), ["CPUs 2,5"; 3]);
        assert_eq!(cpu_sets(&[], "", 2), ["any CPU"; 2]);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn threads_inherit_a_cpu_set() {
        let last = CpuSet::allowed().divide(2).remove(1);
        let found = std::thread::scope(|scope| {
            let rank = scope.spawn(|| {
                last.settle();
                std::thread::spawn(CpuSet::allowed).join().unwrap()
            });
            rank.join().unwrap()
        });
        assert!(found.cpus().is_some());
        assert_eq!(found, last);
    }
}
