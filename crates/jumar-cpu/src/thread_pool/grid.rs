//! Which threads deal with which.

use std::ops::Range;

/// The most threads in a pool, since a team's sleepers are the bits of one word.
const MOST_THREADS: usize = 64 * 64;

/// Threads in rows, which are called *teams*. It is about square, so that neither a team nor a
/// column has many: 192 threads are 12 teams of 16.
#[derive(Clone, Copy)]
pub struct Grid {
    pub threads: usize,
    width: usize,
}

/// Has a cache line to itself. That is 128 bytes on some Arm CPUs, and x86 fetches lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub struct Alone<T>(pub T);

impl Grid {
    pub fn new(threads: usize) -> Self {
        let threads = threads.clamp(1, MOST_THREADS);
        // Cores share a cache in fours or eights.
        Self { threads, width: threads.isqrt().next_multiple_of(8) }
    }

    pub fn teams(self) -> Range<usize> {
        0..self.threads.div_ceil(self.width)
    }

    pub fn team_of(self, thread: usize) -> usize {
        thread / self.width
    }

    pub fn members(self, team: usize) -> Range<usize> {
        team * self.width..self.threads.min((team + 1) * self.width)
    }

    /// Whose items `me` takes, in order: its own, its team's, and then its column's. So a team
    /// with too much to do gets help from all the others.
    pub fn neighbours(self, me: usize) -> impl Iterator<Item = usize> {
        let team = self.members(self.team_of(me));
        let below = (me + self.width..self.threads).step_by(self.width);
        let above = (me - team.start..me).step_by(self.width);
        (me..team.end).chain(team.start..me).chain(below).chain(above)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The most threads that can write one word in a job: a team's count, or a share's.
    fn most_writers(threads: usize) -> [usize; 2] {
        let (grid, mut visitors) = (Grid::new(threads), vec![0; threads]);
        for me in 0..threads {
            assert_eq!(grid.neighbours(me).next(), Some(me));
            grid.neighbours(me).for_each(|share| visitors[share] += 1);
        }
        assert!(grid.teams().flat_map(|team| grid.members(team)).eq(0..threads));
        [grid.members(0).len(), visitors.into_iter().max().unwrap()]
    }

    #[test]
    fn the_writers_of_a_word_grow_as_the_root_of_the_threads() {
        let writers = [2, 24, 67, 192, MOST_THREADS].map(most_writers);
        assert_eq!(writers, [[2, 2], [8, 10], [8, 16], [16, 27], [64, 127]]);
    }
}
