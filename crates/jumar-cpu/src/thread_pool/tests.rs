use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::{Condvar, Mutex};

use super::*;

/// Runs a job that cannot end until every thread of the pool holds one of its items.
pub fn on_every_thread<T: Send>(pool: &mut ThreadPool, look: impl Fn() -> T + Sync) -> Vec<T> {
    let (threads, found, arrival) = (pool.threads(), Mutex::new(Vec::new()), Condvar::new());
    pool.run(threads, &|_, _| {
        let mut found = found.lock().unwrap();
        found.push(look());
        if found.len() == threads {
            arrival.notify_all();
        }
        let too_few = |found: &mut Vec<T>| found.len() < threads;
        let waited = arrival.wait_timeout_while(found, Duration::from_secs(60), too_few);
        assert!(!waited.unwrap().1.timed_out(), "a thread never came");
    });
    found.into_inner().unwrap()
}

/// Runs jobs of many sizes. Each item must run once, and see what the job before wrote elsewhere.
fn count_items(pool: &mut ThreadPool, rounds: usize) {
    let (mut before, mut after) = (vec![0.0; 701], vec![0.0; 701]);
    for round in 0..rounds {
        if round % 100 == 99 {
            thread::sleep(3 * SPIN_TIME);
        }
        let (len, calls) = (1 + round * round % 401, AtomicUsize::new(0));
        pool.chunks(&mut after, len, |item, run, _| {
            calls.fetch_add(1, SeqCst);
            let mirrored = before.iter().rev().skip(item * len);
            run.iter_mut().zip(mirrored).for_each(|(after, before)| *after = before + 1.0);
        });
        assert_eq!(calls.into_inner(), after.len().div_ceil(len));
        assert!(after.iter().all(|&count| count == (round + 1) as f32));
        std::mem::swap(&mut before, &mut after);
    }
}

#[test]
fn every_item_runs_once_even_after_parking() -> Result<()> {
    for (threads, rounds) in [(2, 3000), (5, 1000), (27, 500), (192, 300)] {
        count_items(&mut ThreadPool::new(threads, 0)?, rounds);
        count_items(&mut ThreadPool::sleeping(threads, 0)?, rounds);
    }
    Ok(())
}

#[test]
fn workers_that_never_get_a_core_hold_up_nothing() {
    count_items(&mut ThreadPool::without_workers(Grid::new(192), 0, SPIN_TIME), 200);
}

#[test]
fn one_job_wakes_every_sleeper() -> Result<()> {
    let mut pool = ThreadPool::sleeping(192, 0)?;
    for pause in [0, 1, 20, 0, 50] {
        thread::sleep(Duration::from_millis(pause));
        assert_eq!(on_every_thread(&mut pool, || ()).len(), 192);
    }
    Ok(())
}

#[test]
fn a_thread_runs_the_prelude_once_and_only_if_it_gets_an_item() -> Result<()> {
    let absent = ThreadPool::without_workers(Grid::new(192), 1, SPIN_TIME);
    for mut pool in [ThreadPool::new(1, 1)?, ThreadPool::new(27, 1)?, absent] {
        for items in 0..200 {
            let (prepared, worked) = (Mutex::new(Vec::new()), Mutex::new(HashSet::new()));
            let prelude = |scratch: &mut [f32]| {
                scratch[0] = items as f32;
                prepared.lock().unwrap().push(thread::current().id());
            };
            pool.run_after(&prelude, items, &|_, scratch| {
                assert_eq!(scratch[0], items as f32);
                worked.lock().unwrap().insert(thread::current().id());
            });
            assert_eq!(prepared.lock().unwrap().len(), worked.lock().unwrap().len());
        }
        assert_eq!(pool.jobs(), 199);
    }
    Ok(())
}

#[test]
fn a_panic_reaches_the_caller_and_spares_the_pool() -> Result<()> {
    for threads in [3, 40] {
        let mut pool = ThreadPool::new(threads, 0)?;
        let job = || pool.run(50, &|item, _| assert!(item != 40));
        assert!(catch_unwind(AssertUnwindSafe(job)).is_err());
        count_items(&mut pool, 10);
    }
    Ok(())
}
