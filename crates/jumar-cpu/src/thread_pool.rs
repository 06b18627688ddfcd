//! The threads that run a step.
//!
//! A step is hundreds of short jobs, and waking a parked thread takes longer than many of them,
//! so workers spin between jobs and park only when the engine is idle. The caller works too, and
//! waits only for workers that joined in: one that has lost its core to an HTTP thread holds up
//! nothing, because the others take its items.

#![expect(unsafe_code, reason = "workers borrow the caller's closure")]

use std::any::Any;
use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use jumar_graph::{Error, Result};

use crate::memory::Disjoint;

/// What to do with an item's number and the scratch space of the thread that took it.
type Task<'a> = dyn Fn(usize, &mut [f32]) + Sync + 'a;

/// What a thread touches of its stack, and of the allocator's space for it.
pub const THREAD_BYTES: usize = 256 << 10;
/// How long a worker spins before it parks: longer than the engine takes between two steps.
const SPIN_TIME: Duration = Duration::from_millis(2);
/// Spins between offers of the core to other threads.
const SPINS: u32 = 256;

// The state word: workers inside the job, whether more may enter, and the job's number.
const INSIDE: u64 = 0xffff;
const OPEN: u64 = 1 << 16;
const JOB: u64 = 1 << 17;

pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Scratch,
}

struct Shared {
    state: AtomicU64,
    /// Written only while the job is closed and empty; read only by those who entered it open.
    task: UnsafeCell<Option<*const Task<'static>>>,
    shares: Box<[Share]>,
    spin_time: Duration,
    parked: AtomicUsize,
    quit: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `state` orders all access to `task`, and what it points to is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

/// The consecutive items that one thread starts on, so that its reads form one stream.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: AtomicUsize,
}

/// Floats that start on a cache line.
struct Scratch(Vec<f32>);

impl Scratch {
    fn new(len: usize) -> Self {
        Self(vec![0.0; len + 16])
    }

    fn floats(&mut self) -> &mut [f32] {
        let start = self.0.as_ptr().align_offset(64);
        &mut self.0[start..]
    }
}

impl ThreadPool {
    /// `threads` in all, each with `scratch` floats of its own.
    pub fn new(threads: usize, scratch: usize) -> Result<Self> {
        Self::start(threads, scratch, SPIN_TIME)
    }

    /// A pool whose workers park as soon as a job is done.
    pub fn sleeping(threads: usize, scratch: usize) -> Result<Self> {
        Self::start(threads, scratch, Duration::ZERO)
    }

    fn start(threads: usize, scratch: usize, spin_time: Duration) -> Result<Self> {
        let shared = Arc::new(Shared {
            state: AtomicU64::new(0),
            task: UnsafeCell::new(None),
            shares: (0..threads.clamp(1, INSIDE as usize)).map(|_| Share::default()).collect(),
            spin_time,
            parked: AtomicUsize::new(0),
            quit: AtomicBool::new(false),
            panic: Mutex::new(None),
        });
        let mut pool = Self { shared, workers: Vec::new(), scratch: Scratch::new(scratch) };
        for me in 1..pool.threads() {
            let shared = Arc::clone(&pool.shared);
            let serve = move || shared.serve(me, Scratch::new(scratch).floats());
            let worker = thread::Builder::new().name(format!("jumar-cpu-{me}")).spawn(serve);
            let refused =
                |error| Error::at("--threads", format!("cannot start {threads}: {error}"));
            pool.workers.push(worker.map_err(refused)?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    /// Calls `task` once for each of `items`. A panic in it is raised here when all have ended.
    pub fn run(&mut self, items: usize, task: &Task) {
        let (shared, threads) = (&*self.shared, self.shared.shares.len());
        if items <= 1 || threads == 1 {
            return (0..items).for_each(|item| task(item, self.scratch.floats()));
        }
        for (index, share) in shared.shares.iter().enumerate() {
            share.next.store((index * items).div_ceil(threads), Relaxed);
            share.end.store(((index + 1) * items).div_ceil(threads), Relaxed);
        }
        // SAFETY: no job is open, so nobody reads `task`. The erased lifetime is safe because this
        // function does not return, even by a panic, until the job is closed and empty.
        unsafe {
            *shared.task.get() = Some(std::mem::transmute::<*const Task, *const Task>(task));
        }
        shared.state.fetch_add(JOB + OPEN, SeqCst);
        if shared.parked.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        shared.drain(0, task, self.scratch.floats());
        shared.state.fetch_sub(OPEN, SeqCst);
        while !spin_until(|| shared.state.load(Acquire) & INSIDE == 0) {
            thread::yield_now();
        }
        if let Some(panic) = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take() {
            resume_unwind(panic);
        }
    }

    /// Calls `task` with each run of `len` elements of `out` (the last may be shorter), its
    /// number, and scratch space.
    pub fn chunks(
        &mut self,
        out: &mut [f32],
        len: usize,
        task: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
    ) {
        let (total, out) = (out.len(), Disjoint::new(out));
        self.run(total.div_ceil(len), &|item, scratch| {
            // SAFETY: each item is taken once, and has its own run.
            task(item, unsafe { out.part(item * len, len.min(total - item * len)) }, scratch);
        });
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.quit.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch the panics of their tasks, so there is none to report.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, me: usize, scratch: &mut [f32]) {
        let mut seen = 0;
        while self.await_job(seen) {
            let state = self.state.fetch_add(1, SeqCst);
            seen = state / JOB;
            if state & OPEN != 0 {
                // SAFETY: we entered an open job, so `run` keeps the task alive until we leave.
                if let Some(task) = unsafe { (*self.task.get()).map(|task| &*task) } {
                    self.drain(me, task, scratch);
                }
            }
            self.state.fetch_sub(1, Release);
        }
    }

    /// Waits for a job after number `seen`. False means that it is time to quit.
    fn await_job(&self, seen: u64) -> bool {
        let news = || self.state.load(SeqCst) / JOB != seen || self.quit.load(Relaxed);
        let mut since = None;
        while !spin_until(news) {
            if since.get_or_insert_with(Instant::now).elapsed() < self.spin_time {
                thread::yield_now();
                continue;
            }
            self.parked.fetch_add(1, SeqCst);
            if !news() {
                thread::park();
            }
            self.parked.fetch_sub(1, SeqCst);
        }
        !self.quit.load(SeqCst)
    }

    /// Takes items until none is left: first those of share `me`, then everybody else's.
    fn drain(&self, me: usize, task: &Task, scratch: &mut [f32]) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for share in self.shares[me..].iter().chain(&self.shares[..me]) {
                let end = share.end.load(Relaxed);
                while share.next.load(Relaxed) < end {
                    let item = share.next.fetch_add(1, Relaxed);
                    if item < end {
                        task(item, scratch);
                    }
                }
            }
        }));
        if let Err(panic) = outcome {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }
}

fn spin_until(condition: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if condition() {
            return true;
        }
        std::hint::spin_loop();
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_runs_once_even_after_parking() -> Result<()> {
        let mut pool = ThreadPool::new(5, 0)?;
        for round in 0..3000 {
            if round % 1000 == 0 {
                thread::sleep(3 * SPIN_TIME);
            }
            let mut counts = vec![0.0; round % 67];
            pool.chunks(&mut counts, 3, |_, run, _| run.iter_mut().for_each(|n| *n += 1.0));
            assert!(counts.iter().all(|&count| count == 1.0));
        }
        Ok(())
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() -> Result<()> {
        let mut pool = ThreadPool::new(3, 0)?;
        let failed =
            catch_unwind(AssertUnwindSafe(|| pool.run(50, &|item, _| assert!(item != 40))));
        assert!(failed.is_err());
        let done = AtomicUsize::new(0);
        pool.run(50, &|_, _| _ = done.fetch_add(1, Relaxed));
        assert_eq!(done.into_inner(), 50);
        Ok(())
    }
}
