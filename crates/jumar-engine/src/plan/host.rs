//! How much memory this process may have.

use std::fs::read_to_string;
use std::path::Path;

use super::Bytes;

/// The host's memory, or the tightest limit of this process's cgroups if that is less. It is
/// `None` on a system without Linux's `/proc`.
pub fn host_memory() -> Option<Bytes> {
    memory_under(Path::new("/"))
}

fn memory_under(root: &Path) -> Option<Bytes> {
    let info = read_to_string(root.join("proc/meminfo")).ok()?;
    let total = info.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    let host = total.split_whitespace().next()?.parse::<u64>().ok()? << 10;

    let groups = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let limits = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        // Any ancestor may set the limit. A container sees its own group as the root.
        let limit = |group: &Path| read_to_string(root.join(mount).join(group).join(file)).ok();
        let ancestors = Path::new(path.trim_start_matches('/')).ancestors();
        ancestors.filter_map(|group| limit(group)?.trim().parse().ok()).min()
    });
    Some(Bytes(limits.fold(host, u64::min)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemTotal:   67108864 kB\n")].iter().chain(files) {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        memory_under(root.path()).map(|Bytes(bytes)| bytes >> 30)
    }

    #[test]
    fn the_tightest_cgroup_counts() {
        assert_eq!(memory(&[]), Some(64));
        let v2 = [
            ("proc/self/cgroup", "0::/pods/ours\n"),
            ("sys/fs/cgroup/pods/ours/memory.max", "max\n"),
            ("sys/fs/cgroup/pods/memory.max", "2147483648\n"),
        ];
        assert_eq!(memory(&v2), Some(2));
        let group = ("proc/self/cgroup", "5:cpu:/docker/a\n4:hugetlb,memory:/docker/a\n");
        let v1 = "sys/fs/cgroup/memory/memory.limit_in_bytes";
        assert_eq!(memory(&[group, (v1, "2147483648\n")]), Some(2));
        assert_eq!(memory(&[group, (v1, "9223372036854771712\n")]), Some(64));
    }
}
