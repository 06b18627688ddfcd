//! Keeps each worker on one CPU, where that can take nothing from anyone.
//!
//! A pinned worker keeps its caches, and its team are its neighbours on the chip. But two programs
//! that each chose some of the CPUs would choose the same ones. So only a pool that has a thread
//! for every CPU is pinned, which leaves out one under a smaller `--threads` or a cgroup's quota.
//! The first CPU is left for the caller, which stays free to move, as all other threads do.

/// With fewer CPUs than this, a core that HTTP has taken is too large a part to wait for.
const LEAST_CPUS: usize = 8;

/// The CPU of each thread in a pool that the calling thread starts, or none at all.
pub fn cpus_for(threads: usize) -> Vec<usize> {
    choose(threads, system::allowed())
}

fn choose(threads: usize, allowed: Vec<usize>) -> Vec<usize> {
    if threads == allowed.len() && threads >= LEAST_CPUS { allowed } else { Vec::new() }
}

pub use self::system::pin;

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "foreign calls")]
mod system {
    use libc::cpu_set_t;

    const BYTES: usize = size_of::<cpu_set_t>();

    /// Those that the calling thread may run on, or none if the host has too many for the set.
    pub fn allowed() -> Vec<usize> {
        // SAFETY: zeros are an empty set, the call writes at most `BYTES`, and so many bits exist.
        unsafe {
            let mut set: cpu_set_t = std::mem::zeroed();
            libc::sched_getaffinity(0, BYTES, &raw mut set);
            (0..8 * BYTES).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
        }
    }

    /// Moves the calling thread to one of those. If the system refuses, only speed is lost.
    pub fn pin(cpu: usize) {
        // SAFETY: zeros are an empty set, `CPU_SET` checks its index, and the call reads `BYTES`.
        unsafe {
            let mut set: cpu_set_t = std::mem::zeroed();
            libc::CPU_SET(cpu, &mut set);
            libc::sched_setaffinity(0, BYTES, &raw const set);
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub fn allowed() -> Vec<usize> {
        Vec::new()
    }

    pub fn pin(_: usize) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_pool_that_fills_its_cpus_is_pinned() {
        let node: Vec<_> = (24..48).collect();
        assert_eq!(choose(24, node.clone()), node);
        assert!([8, 23, 25].iter().all(|&threads| choose(threads, node.clone()).is_empty()));
        assert!(choose(2, vec![0, 1]).is_empty());
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn workers_stay_on_their_cpus_and_the_caller_is_left_free() {
        use super::super::{SPIN_TIME, ThreadPool, tests::on_every_thread};

        let all = system::allowed();
        let cpus: Vec<_> = all.iter().copied().cycle().take(4).collect();
        let mut pool = ThreadPool::start(4, 0, SPIN_TIME, &cpus).unwrap();
        let found = on_every_thread(&mut pool, || {
            let name = std::thread::current().name()?.strip_prefix("jumar-cpu-")?.parse::<usize>();
            Some(system::allowed() == [cpus[name.unwrap()]])
        });
        assert_eq!(found.into_iter().flatten().collect::<Vec<_>>(), [true; 3]);
        assert_eq!(system::allowed(), all);
    }
}
