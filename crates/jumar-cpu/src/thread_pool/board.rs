//! Where a job is posted, and its items are taken and counted.
//!
//! Items are numbered through the life of the pool, and each job goes on where the last one ended.
//! So nothing is reset between jobs, and a thread need not say that it has joined one: if it acts
//! on a job that is over, it finds every item taken. The barrier waits for items, not for threads.

#![expect(unsafe_code, reason = "workers borrow the caller's closure")]

use std::any::Any;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, PoisonError};

use super::grid::{Alone, Grid};
use super::{Prelude, Task};

type Panic = Box<dyn Any + Send>;

/// The numbers of a job's items.
#[derive(Clone, Copy, Default)]
pub struct Job {
    start: u64,
    pub end: u64,
}

/// One thread's part in one job.
pub struct Turn<'a> {
    me: usize,
    job: Job,
    scratch: &'a mut [f32],
    /// Whether it has run the prelude.
    has_begun: bool,
}

/// What a job runs.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub prelude: &'a Prelude<'a>,
    pub task: &'a Task<'a>,
}

pub struct Board {
    grid: Grid,
    posted: Alone<Posted>,
    /// Each thread has a *share* of consecutive items, so that its reads form one stream. This is
    /// the job's start plus how many of those are taken, or anything lower while none is.
    taken: Box<[Alone<AtomicU64>]>,
    /// All the items that each team has ever finished.
    finished: Box<[Alone<AtomicU64>]>,
    has_panicked: AtomicBool,
    panic: Mutex<Option<Panic>>,
}

/// All that the caller writes to start a job.
struct Posted {
    start: AtomicU64,
    end: AtomicU64,
    /// Written between jobs, and read only by a thread that holds an unfinished item.
    work: UnsafeCell<MaybeUninit<Work<'static>>>,
}

// SAFETY: `end` and `finished` order all access to `work`, and what it points to is `Sync`.
unsafe impl Sync for Posted {}

impl Job {
    pub fn turn(self, me: usize, scratch: &mut [f32]) -> Turn<'_> {
        Turn { me, job: self, scratch, has_begun: false }
    }
}

impl Board {
    pub fn new(grid: Grid) -> Self {
        let ((start, end), work) = (Default::default(), UnsafeCell::new(MaybeUninit::uninit()));
        Self {
            grid,
            posted: Alone(Posted { start, end, work }),
            taken: (0..grid.threads).map(|_| Alone::default()).collect(),
            finished: grid.teams().map(|_| Alone::default()).collect(),
            has_panicked: AtomicBool::new(false),
            panic: Mutex::new(None),
        }
    }

    /// # Safety
    ///
    /// Until this job [is finished](Self::is_finished), `work` must live and no other be posted.
    pub unsafe fn post(&self, items: usize, work: Work) -> Job {
        let Alone(posted) = &self.posted;
        let start = posted.end.load(Relaxed);
        let job = Job { start, end: start + items as u64 };
        // SAFETY: nobody holds an item, so nobody reads it. The caller answers for the lifetime.
        unsafe { posted.work.get().cast::<Work>().write(work) };
        posted.start.store(job.start, Relaxed);
        posted.end.store(job.end, SeqCst);
        job
    }

    /// The latest job. If another is posted while it looks, that is one without items.
    pub fn latest(&self) -> Job {
        let end = self.posted.0.end.load(SeqCst);
        Job { start: self.posted.0.start.load(Relaxed).min(end), end }
    }

    pub fn is_finished(&self, job: Job) -> bool {
        self.finished.iter().map(|Alone(count)| count.load(Acquire)).sum::<u64>() >= job.end
    }

    /// Runs what is left of these shares.
    pub fn drain(&self, turn: &mut Turn, shares: impl Iterator<Item = usize>) {
        let Turn { me, job, .. } = *turn;
        let items = (job.end - job.start) as usize;
        let edge = |share: usize| (share * items).div_ceil(self.grid.threads);
        for share in shares {
            let (first, end, mut count) = (edge(share), edge(share + 1), 0);
            while let Some(index) = self.take(job, share, end - first) {
                // SAFETY: it has just been taken, and is counted below.
                unsafe { self.run(turn, first + index) };
                count += 1;
            }
            // Counting at once means that a thread holds nothing while it looks for more.
            if count > 0 {
                self.finished[self.grid.team_of(me)].0.fetch_add(count, Release);
            }
        }
    }

    /// The next of a share's `len` items.
    fn take(&self, job: Job, share: usize, len: usize) -> Option<usize> {
        if len == 0 {
            return None;
        }
        let index = |word: u64| word.saturating_sub(job.start);
        let next = |word| (index(word) < len as u64).then(|| job.start + index(word) + 1);
        let word = self.taken[share].0.fetch_update(Relaxed, Relaxed, next).ok()?;
        Some(index(word) as usize)
    }

    /// Runs an item, unless another has panicked.
    ///
    /// # Safety
    ///
    /// This thread has taken it, and not yet counted it as finished.
    unsafe fn run(&self, turn: &mut Turn, item: usize) {
        // SAFETY: the job cannot finish without this item, so its work is posted and alive.
        let Work { prelude, task } = unsafe { (*self.posted.0.work.get()).assume_init() };
        let run = || {
            if !std::mem::replace(&mut turn.has_begun, true) {
                prelude(turn.scratch);
            }
            task(item, turn.scratch);
        };
        if !self.has_panicked.load(Relaxed)
            && let Err(panic) = catch_unwind(AssertUnwindSafe(run))
        {
            self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(panic);
            self.has_panicked.store(true, Relaxed);
        }
    }

    /// The first panic of the job that has just finished.
    pub fn take_panic(&self) -> Option<Panic> {
        // Workers read this line for each item, so it is written only if it must be.
        if !self.has_panicked.load(Relaxed) {
            return None;
        }
        self.has_panicked.store(false, Relaxed);
        self.panic.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_comes_back_late_takes_nothing_of_a_later_job() {
        let (board, ran) = (Board::new(Grid::new(20)), Mutex::new(Vec::new()));
        let task = |item, _: &mut [f32]| ran.lock().unwrap().push(item);
        let mut earlier = Vec::new();
        for items in [100, 3, 20, 7, 1000, 2] {
            // SAFETY: the task outlives the loop, and each round finishes its job.
            let job = unsafe { board.post(items, Work { prelude: &|_| (), task: &task }) };
            earlier.iter().for_each(|old: &Job| board.drain(&mut old.turn(19, &mut []), 0..20));
            assert!(ran.lock().unwrap().is_empty() && !board.is_finished(job));

            board.drain(&mut board.latest().turn(9, &mut []), 0..20);
            assert!(ran.lock().unwrap().drain(..).eq(0..items) && board.is_finished(job));
            earlier.push(job);
        }
    }
}
