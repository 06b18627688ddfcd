//! What is set once for the whole process: its allocator, its limits and its runtime.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use jumar_config::Environment;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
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
/// Its lock does not limit many cores: in a step, workers allocate nothing, and nearly all that a
/// rank does is small enough for its thread's own cache.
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
fn allow_more_files() {
    const WANTED: u64 = 1 << 16;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = current.map(|current| current.max(maximum.unwrap_or(WANTED).min(WANTED)));
    // If this fails, the limit stays as it was.
    _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

/// One thread carries all connections unless the machine is large: the kernels want the cores.
pub fn runtime() -> Result<Runtime> {
    let workers = cpus().div_ceil(16).min(4);
    Ok(Builder::new_multi_thread().worker_threads(workers).enable_all().build()?)
}

/// This process's environment variables.
pub fn environment() -> Environment {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
}

/// The CPUs that this process may use, under its affinity mask and its cgroup's quota.
pub fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Resolves on SIGTERM, Ctrl-C or SIGHUP, which from this call on no longer end the process.
/// Under `nohup`, SIGHUP stays ignored.
pub fn stop_signal() -> Result<impl Future<Output = ()> + Send + 'static> {
    let hangup = (!ignores_hangup()).then(SignalKind::hangup);
    let kinds = [SignalKind::terminate(), SignalKind::interrupt()].into_iter().chain(hangup);
    let mut signals = kinds.map(signal).collect::<Result<Vec<_>, _>>()?;
    Ok(std::future::poll_fn(move |context| {
        let arrived = signals.iter_mut().any(|signal| signal.poll_recv(context).is_ready());
        if arrived { Poll::Ready(()) } else { Poll::Pending }
    }))
}

#[expect(unsafe_code, reason = "a foreign call")]
fn ignores_hangup() -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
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
