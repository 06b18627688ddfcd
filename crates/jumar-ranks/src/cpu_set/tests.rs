use super::*;

/// What a process that is allowed these CPUs and memory nodes finds among `files`, which are
/// written as in `fixtures/hosts`.
fn host(files: &str, cpus: &str, memories: &str) -> CpuSet {
    let root = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text.replace(r"\n", "\n").replace(r"\0", "\0")).unwrap();
    };
    let status = format!("Cpus_allowed_list:\t{cpus}\nMems_allowed_list:\t{memories}\n");
    write("proc/thread-self/status", &status);
    for (name, text) in files.lines().map(|line| line.split_once(':').unwrap()) {
        write(&format!("sys/devices/system/{name}"), text);
    }
    CpuSet::under(root.path())
}

/// A real host, as hwloc's authors recorded it.
fn recorded(name: &str, cpus: &str, memories: &str) -> CpuSet {
    let path = format!("{}/../../fixtures/hosts/{name}.txt", env!("CARGO_MANIFEST_DIR"));
    host(&read_to_string(path).unwrap(), cpus, memories)
}

fn shown(host: &CpuSet, parts: usize) -> Vec<String> {
    host.divide(parts).iter().map(CpuSet::to_string).collect()
}

/// The CPU sets of `parts` ranks on a made-up host with these nodes, where CPU `n + 16` is the
/// second thread of core `n`.
fn cpu_sets(nodes: &[&str], allowed: &str, parts: usize) -> Vec<String> {
    let mut files = String::from("cpu/online:0-31\nnode/possible:0-3\n");
    for (node, cpus) in nodes.iter().enumerate() {
        files += &format!("node/node{node}/cpulist:{cpus}\n");
    }
    for (cpu, core) in (0..32).zip((0..16).cycle()) {
        files += &format!("cpu/cpu{cpu}/topology/thread_siblings_list:{core},{}\n", core + 16);
    }
    shown(&host(&files, allowed, "0-3"), parts)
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

const ALL: &str = "0-1023";

#[test]
fn a_kunpeng_920_gets_a_rank_for_each_node() {
    let host = recorded("kunpeng-920", ALL, "0-3");
    assert_eq!(host.ranks_by_node(128), [4, 2]);
    assert_eq!(shown(&host, 4)[1..3], ["CPUs 32-63 of node 1", "CPUs 64-95 of node 2"]);
    assert_eq!(shown(&host, 2), ["CPUs 0-63 of nodes 0-1", "CPUs 64-127 of nodes 2-3"]);
}

#[test]
fn threads_that_fit_in_one_node_are_one_rank() {
    let ranks = |name, threads| recorded(name, ALL, ALL).ranks_by_node(threads).len();
    assert_eq!([32, 33].map(|threads| ranks("kunpeng-920", threads)), [0, 2]);
    // Each node has 16 CPUs, but only 8 cores.
    assert_eq!([8, 16].map(|threads| ranks("xeon-silver-4108", threads)), [0, 1]);
    assert_eq!(recorded("opteron", ALL, ALL).ranks_by_node(16), [4, 2]);
}

#[test]
fn a_container_gets_ranks_only_where_it_has_even_cpus_and_memory() {
    let ranks = |cpus, memories| {
        let host = recorded("kunpeng-920", cpus, memories);
        host.ranks_by_node(host.cpus().unwrap())
    };
    assert_eq!(ranks("32-127", "0-3"), [3]);
    assert_eq!(ranks("16-47", "0-3"), [2]);
    assert_eq!(ranks(ALL, "0,2"), [2]);
    for (cpus, memories) in [("32-63", "0-3"), ("0-35", "0-3"), (ALL, "0-1")] {
        assert!(ranks(cpus, memories).is_empty(), "CPUs {cpus}, memory {memories}");
    }
}

#[test]
fn cpus_and_nodes_may_be_numbered_in_any_way() {
    let last = |name, threads| {
        let host = recorded(name, ALL, ALL);
        let ranks = host.ranks_by_node(threads)[0];
        (ranks, shown(&host, ranks).pop().unwrap())
    };
    assert_eq!(last("opteron", 48), (8, "CPUs 42-47 of node 73".into()));
    assert_eq!(last("xeon-silver-4108", 32), (2, "CPUs 8-15,24-31 of node 1".into()));
    assert_eq!(last("xeon-e7-4870", 40), (4, "CPUs 3,7,11,15,19,23,27,31,35,39 of node 3".into()));
    // Six more nodes are the memory of GPUs, and most CPUs are offline.
    assert_eq!(last("power9", 32), (2, "CPUs 88-103 of node 8".into()));
}

#[test]
fn nodes_that_make_no_sense_give_one_rank() {
    // The first has eight nodes that each claim every CPU, and the second has lost its node 0.
    for name in ["xeon-e5472", "xeon-e5-2680-v3"] {
        let host = recorded(name, ALL, ALL);
        assert!(host.cpus().is_some() && !host.spans_nodes(64), "{name}");
        assert!(host.ranks_by_node(64).is_empty(), "{name}");
    }
}

/// This one is made up, in the shape of an Ascend server's host.
#[test]
fn eight_nodes_of_24_cores_get_eight_ranks() {
    let node = |n: usize| format!("node/node{n}/cpulist:{}-{}\n", 24 * n, 24 * n + 23);
    let host = host(&(0..8).map(node).collect::<String>(), "0-191", "0-7");
    assert_eq!(host.ranks_by_node(192), [8, 4, 2]);
    assert_eq!(shown(&host, 8)[7], "CPUs 168-191 of node 7");
}
