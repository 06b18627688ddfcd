//! How a rank waits for another.

use std::time::{Duration, Instant};

/// Looks before the first offer of the core to other threads.
const SPINS: u32 = 64;
/// Longer than ranks differ within a step of decoding, or than the engine takes between two.
const SPIN_TIME: Duration = Duration::from_millis(2);

/// A wait that has lasted some time. Waking a sleeper costs ten times what a collective does, so
/// a rank first spins, and then yields, in case it has the core that the other needs.
#[derive(Default)]
pub struct Backoff {
    spins: u32,
    since: Option<Instant>,
}

impl Backoff {
    /// Spins or yields once. Returns false when the wait has lasted so long that the rank should sleep.
    pub fn snooze(&mut self) -> bool {
        if self.spins < SPINS {
            self.spins += 1;
            std::hint::spin_loop();
            return true;
        }
        let is_short = self.since.get_or_insert_with(Instant::now).elapsed() < SPIN_TIME;
        if is_short {
            std::thread::yield_now();
        }
        is_short
    }
}
