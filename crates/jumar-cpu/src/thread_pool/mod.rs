//! The threads that run a step.
//!
//! A step is hundreds of short jobs, and waking a parked thread takes longer than many of them,
//! so workers spin between jobs and park only when the engine is idle. The caller works too, and
//! waits only for items that have been begun: a worker that has lost its core to an HTTP thread
//! holds up nothing else, because the others take its share.
//!
//! Writes to one cache line take turns, so no line has many writers. The caller starts a job by
//! writing one line, and a worker writes only those of its team and its column in the [`Grid`].

#![expect(unsafe_code, reason = "workers borrow the caller's closure")]

mod board;
mod grid;
mod pinning;
mod sleepers;
#[cfg(test)]
mod tests;

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use jumar_graph::{Error, Result};

use self::board::{Board, Job, Work};
use self::grid::Grid;
use self::sleepers::Sleepers;
use crate::memory::Disjoint;

/// What to do with an item's number and the scratch space of the thread that took it.
type Task<'a> = dyn Fn(usize, &mut [f32]) + Sync + 'a;
/// What a thread does to its scratch space before its first item of a job.
type Prelude<'a> = dyn Fn(&mut [f32]) + Sync + 'a;

/// What a thread touches of its stack, and of the allocator's space for it.
pub const THREAD_BYTES: usize = 256 << 10;
/// How long a worker spins before it parks: longer than the engine takes between two steps.
const SPIN_TIME: Duration = Duration::from_millis(2);
/// Spins between offers of the core to other threads.
const SPINS: u32 = 256;

pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Scratch,
    jobs: u64,
}

struct Shared {
    grid: Grid,
    board: Board,
    sleepers: Sleepers,
    spin_time: Duration,
    quit: AtomicBool,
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
        Self::start(threads, scratch, SPIN_TIME, &pinning::cpus_for(threads))
    }

    /// A pool whose workers park as soon as a job is done.
    pub fn sleeping(threads: usize, scratch: usize) -> Result<Self> {
        Self::start(threads, scratch, Duration::ZERO, &[])
    }

    /// Each worker is pinned to its entry in `cpus`, if it has one.
    fn start(threads: usize, scratch: usize, spin_time: Duration, cpus: &[usize]) -> Result<Self> {
        let mut pool = Self::without_workers(Grid::new(threads), scratch, spin_time);
        for me in 1..pool.threads() {
            let (shared, cpu) = (Arc::clone(&pool.shared), cpus.get(me).copied());
            let serve = move || {
                if let Some(cpu) = cpu {
                    pinning::pin(cpu);
                }
                shared.serve(me, Scratch::new(scratch).floats());
            };
            let worker = thread::Builder::new().name(format!("jumar-cpu-{me}")).spawn(serve);
            let refused =
                |error| Error::at("--threads", format!("cannot start {threads}: {error}"));
            pool.workers.push(worker.map_err(refused)?);
        }
        Ok(pool)
    }

    fn without_workers(grid: Grid, scratch: usize, spin_time: Duration) -> Self {
        let (board, sleepers) = (Board::new(grid), Sleepers::new(grid));
        let shared = Shared { grid, board, sleepers, spin_time, quit: AtomicBool::new(false) };
        Self {
            shared: Arc::new(shared),
            workers: Vec::new(),
            scratch: Scratch::new(scratch),
            jobs: 0,
        }
    }

    pub fn threads(&self) -> usize {
        self.shared.grid.threads
    }

    /// How many jobs it has run, of one item or more.
    pub fn jobs(&self) -> u64 {
        self.jobs
    }

    /// Calls `task` once for each of `items`. After a panic in it no more are begun, and the panic
    /// is raised here when all have ended.
    pub fn run(&mut self, items: usize, task: &Task) {
        self.run_after(&|_| (), items, task);
    }

    /// Like [`run`](Self::run), but a thread that gets any item first calls `prelude`, once.
    pub fn run_after(&mut self, prelude: &Prelude, items: usize, task: &Task) {
        if items == 0 {
            return;
        }
        self.jobs += 1;
        let (Shared { grid, board, sleepers, .. }, scratch) =
            (&*self.shared, self.scratch.floats());
        if items == 1 || grid.threads == 1 {
            prelude(scratch);
            return (0..items).for_each(|item| task(item, scratch));
        }
        // SAFETY: this function has the pool to itself, and does not return until the job is
        // finished, since the board catches the task's panics.
        let job = unsafe { board.post(items, Work { prelude, task }) };
        sleepers.rouse();
        let turn = &mut job.turn(0, scratch);
        board.drain(turn, grid.neighbours(0));
        // A share is left over only if its owner and all its neighbours are away. That is rare, so
        // the caller looks for one only while it is kept waiting, a team at a time.
        let mut unsearched = grid.teams().skip(1);
        while !spin_until(|| board.is_finished(job)) {
            match unsearched.next() {
                Some(team) => board.drain(turn, grid.members(team)),
                None => thread::yield_now(),
            }
        }
        if let Some(panic) = board.take_panic() {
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
        let mut job = Job::default();
        while let Some(next) = self.job_after(job, me) {
            job = next;
            self.board.drain(&mut job.turn(me, scratch), self.grid.neighbours(me));
        }
    }

    /// Waits for a later job than `last`. `None` means that it is time to quit.
    fn job_after(&self, last: Job, me: usize) -> Option<Job> {
        let news = || self.board.latest().end != last.end || self.quit.load(SeqCst);
        let mut since = None;
        while !spin_until(news) {
            if since.get_or_insert_with(Instant::now).elapsed() < self.spin_time {
                thread::yield_now();
            } else {
                self.sleepers.sleep(me, news);
            }
        }
        (!self.quit.load(SeqCst)).then(|| self.board.latest())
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
