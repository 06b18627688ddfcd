//! How a rank waits for another.

use std::time::{Duration, Instant};

/// Looks before the first offer of the core to other threads.
const SPINS: u32 = 64;
/// Longer than ranks differ within a step of decoding, or than the engine takes between two.
const PATIENCE: Duration = Duration::from_millis(2);

/// A wait that has lasted some time. Waking a sleeper costs ten times what a collective does, so
/// a rank first spins, and then yields, in case it has the core that the other needs.
#[derive(Default)]
pub struct Wait {
    spins: u32,
    since: Option<Instant>,
}

impl Wait {
    /// Passes a moment, or returns false if it is time to sleep instead.
    pub fn a_little(&mut self) -> bool {
        if self.spins < SPINS {
            self.spins += 1;
            std::hint::spin_loop();
            return true;
        }
        let patient = self.since.get_or_insert_with(Instant::now).elapsed() < PATIENCE;
        if patient {
            std::thread::yield_now();
        }
        patient
    }

    /// The time since the spinning ended.
    pub fn so_far(&self) -> Duration {
        self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}
