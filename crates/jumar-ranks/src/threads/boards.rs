//! Long sums between ranks that share memory, on all the threads of each.
//!
//! Messages pass through one thread of a rank, which the others would wait for. Here a rank posts its
//! terms on a board that all can read, adds up one part of everyone's, and posts that too.

use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use jumar_graph::{Result, Workers};

/// The floats that are summed at a time. They keep dozens of threads busy, and stay in a node's cache.
const SLAB: usize = 1 << 19;

/// What one rank has posted. The ranks meet between writing and reading, so no lock is waited for.
#[derive(Default)]
pub struct Board {
    terms: Posted,
    sums: Posted,
}

#[derive(Default)]
struct Posted(RwLock<Vec<f32>>);

impl Board {
    /// Its memory, in a group of so many `ranks`.
    pub fn bytes(ranks: usize) -> u64 {
        if ranks > 1 { 4 * (SLAB + SLAB.div_ceil(ranks)) as u64 } else { 0 }
    }
}

/// Fills `out` with the sum in rank order, where rank number `own` of those that have these `boards`
/// has these `terms`. `meet` returns when all have called it.
pub fn add_up(
    (boards, own): (&[Board], usize),
    (terms, out): (&[f32], &mut [f32]),
    workers: &mut Workers,
    mut meet: impl FnMut() -> Result<()>,
) -> Result<()> {
    for (terms, out) in terms.chunks(SLAB).zip(out.chunks_mut(SLAB)) {
        boards[own].terms.post(terms.len(), workers, &|at, run| {
            run.copy_from_slice(&terms[at..][..run.len()]);
        });
        meet()?;

        let each = terms.len().div_ceil(boards.len());
        let first = (own * each).min(terms.len());
        let all = Vec::from_iter(boards.iter().map(|board| board.terms.read()));
        boards[own].sums.post(each.min(terms.len() - first), workers, &|at, sums| {
            sums.copy_from_slice(&all[0][first + at..][..sums.len()]);
            for terms in &all[1..] {
                sums.iter_mut().zip(&terms[first + at..]).for_each(|(sum, term)| *sum += term);
            }
        });
        drop(all);
        meet()?;

        let all = Vec::from_iter(boards.iter().map(|board| board.sums.read()));
        workers(out, &|mut at, mut rest| {
            while !rest.is_empty() {
                let len = rest.len().min(each - at % each);
                let run = rest.split_off_mut(..len).expect("it has that many");
                run.copy_from_slice(&all[at / each][at % each..][..len]);
                at += len;
            }
        });
    }
    Ok(())
}

impl Posted {
    fn post(&self, len: usize, workers: &mut Workers, fill: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        let mut floats = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if floats.len() < len {
            // The old floats go first, so that the two are never held together.
            *floats = Vec::new();
            *floats = vec![0.0; len];
        }
        workers(&mut floats[..len], fill);
    }

    fn read(&self) -> RwLockReadGuard<'_, Vec<f32>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }
}
