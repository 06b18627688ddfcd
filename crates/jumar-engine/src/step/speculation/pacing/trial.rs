//! A cost or odds that are never measured could stay wrong for ever. So now and then, one step
//! guesses whatever that seems to cost. At worst it takes twice as long.

/// The steps without a measurement, after which a trial is wanted.
const INTERVAL: u32 = 256;
/// A trial has to wait for the step in flight, and its chance may pass meanwhile. After so many
/// steps it is given up, as steps do not overlap while it is due.
const ATTEMPTS: u32 = 4;

#[derive(Default)]
pub struct Trial {
    steps: u32,
}

impl Trial {
    /// Counts a step, and tells whether the trial is due. It falls due only when it `is_possible`.
    pub fn step(&mut self, is_possible: bool) -> bool {
        if self.steps != INTERVAL || is_possible {
            self.steps = (self.steps + 1) % (INTERVAL + 1 + ATTEMPTS);
        }
        self.is_due()
    }

    pub fn is_due(&self) -> bool {
        self.steps > INTERVAL
    }

    /// What it was for has been measured.
    pub fn reset(&mut self) {
        self.steps = 0;
    }
}
