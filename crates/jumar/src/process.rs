//! What is set once for the whole process: its allocator, its limits and its runtime.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};

/// Whether the process is ours, and not that of a program that uses the Rust API.
static OURS: AtomicBool = AtomicBool::new(false);

pub fn prepare() {
    OURS.store(true, Ordering::Relaxed);
    tame_allocator();
    allow_more_files();
}

/// Left alone, glibc keeps freed blocks of up to 32 MiB in each of many arenas, and resident
/// memory then creeps past any plan. With one arena, what a thread frees is what the next reuses.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "a foreign call")]
fn tame_allocator() {
    // SAFETY: no other thread exists yet, and both are valid settings.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn tame_allocator() {}

/// The usual soft limit of 1,024 is too few for a full queue of connections and some shards.
#[expect(unsafe_code, reason = "a foreign call")]
fn allow_more_files() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a valid `rlimit`. If either fails, the limit stays as it was.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) == 0 {
            limit.rlim_cur = limit.rlim_cur.max(limit.rlim_max.min(1 << 16));
            libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
        }
    }
}

/// One thread carries all connections unless the machine is large: the kernels want the cores.
pub fn runtime() -> Result<Runtime> {
    let workers = cpus().div_ceil(16).min(4);
    Ok(Builder::new_multi_thread().worker_threads(workers).enable_all().build()?)
}

/// The CPUs that this process may use, under its affinity mask and its cgroup's quota.
pub fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Resolves on SIGTERM or Ctrl-C, which from this call on no longer end the process.
pub fn stop_signal() -> Result<impl Future<Output = ()> + Send + 'static> {
    let (mut term, mut int) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = term.recv() => {}
            _ = int.recv() => {}
        }
    })
}

/// A bar on a terminal, and nothing in a log.
pub fn progress(doing: &'static str, total: u64) -> ProgressBar {
    if !(OURS.load(Ordering::Relaxed) && std::io::stderr().is_terminal()) {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}% {eta}");
    let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
    bar.with_message(doing).with_finish(indicatif::ProgressFinish::AndClear)
}
