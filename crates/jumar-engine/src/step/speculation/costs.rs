//! What guessing costs on this device, measured on the steps that run anyway.
//!
//! A machine's speed drifts, and a step grows with its contexts. So no time is kept, only ratios
//! between neighbouring steps, for each size of batch.

use std::collections::BTreeMap;

use super::average::Median;

/// Until it is measured, a device is taken to read its weights in the time of so many rows.
const BALANCE: f32 = 8.0;
/// Two steps whose guesses per sequence differ by less tell nothing but noise.
const LEAST_CONTRAST: f32 = 0.05;
/// A prior counts for so many samples, so that one slow step at the start does not end all guessing.
const PRIOR: f32 = 2.5;

/// Costs in tokens: a step without guesses costs one for each sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct Prices {
    /// One more guess to check.
    pub row: f32,
    /// A pass of the drafter over the batch.
    pub pass: f32,
    /// The device's wait for a step that could not be planned while the one before it ran.
    pub wait: f32,
}

/// A step in which every sequence decoded.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub sequences: usize,
    pub guesses: usize,
    pub seconds: f32,
}

#[derive(Default)]
pub struct Costs {
    by_size: BTreeMap<u32, Shares>,
    latest: Option<Timing>,
}

/// [`Prices`], as shares of a step without guesses. `row` is for one more guess in every sequence.
struct Shares {
    row: Median,
    pass: Median,
    wait: Median,
    /// How often `row` has been measured, and the steps since.
    samples: u32,
    age: u32,
}

impl Timing {
    fn width(self) -> f32 {
        self.guesses as f32 / self.sequences as f32
    }
}

impl Costs {
    pub fn prices(&mut self, sequences: usize) -> Prices {
        let (Shares { row, pass, wait, .. }, count) = (self.shares(sequences), sequences as f32);
        Prices { row: row.value, pass: pass.value * count, wait: wait.value * count }
    }

    /// Fits `time = plain × (1 + row × width)` to this step and the one before.
    /// `None` is a step that read prompts, and so cannot be compared.
    pub fn record_step(&mut self, step: Option<Timing>) {
        let step = step.filter(|it| it.sequences > 0 && it.seconds > 0.0);
        let (Some(before), Some(now)) = (std::mem::replace(&mut self.latest, step), step) else {
            return;
        };
        let (from, to) = (before.width(), now.width());
        let Shares { row, samples, age, .. } = self.shares(now.sequences);
        *age = age.saturating_add(1);
        if before.sequences == now.sequences && (to - from).abs() >= LEAST_CONTRAST {
            (*samples, *age) = (samples.saturating_add(1), 0);
            let (narrow, wide) = if from < to { (before, now) } else { (now, before) };
            let per_guess = (wide.seconds - narrow.seconds) / (to - from).abs();
            let plain = narrow.seconds - per_guess * narrow.width();
            let share = if plain > 0.0 { per_guess / plain } else { f32::INFINITY };
            row.add(share.clamp(0.01, 2.0), (to - from).powi(2).min(1.0));
        }
    }

    /// The guesses per sequence in the latest step.
    pub fn width(&self) -> f32 {
        self.latest.map_or(0.0, Timing::width)
    }

    /// Whether the next step should go without guesses, because steps that all have the same number
    /// show nothing of their cost. That is asked for less often as the samples add up.
    pub fn wants_plain_step(&mut self) -> bool {
        let Some(step) = self.latest.filter(|it| it.width() >= LEAST_CONTRAST) else {
            return false;
        };
        let Shares { samples, age, .. } = self.shares(step.sequences);
        let is_due = *age >= 2 << (*samples / 2).min(6);
        *age *= u32::from(!is_due);
        is_due
    }

    /// Takes the time of a pass of the drafter over so many of the latest step's `sequences`.
    pub fn record_pass(&mut self, seconds: f32, sequences: usize) {
        if self.latest.is_some_and(|step| 2 * sequences >= step.sequences) {
            self.record(seconds, |shares| &mut shares.pass);
        }
    }

    /// Takes the time that the device stood idle before the latest step.
    pub fn record_wait(&mut self, seconds: f32) {
        self.record(seconds, |shares| &mut shares.wait);
    }

    fn record(&mut self, seconds: f32, of: impl FnOnce(&mut Shares) -> &mut Median) {
        let Some(step) = self.latest else { return };
        let shares = self.shares(step.sequences);
        let plain = step.seconds / (1.0 + shares.row.value * step.width());
        of(shares).add(seconds / plain, 1.0);
    }

    /// Two sizes of batch are told apart in each doubling.
    fn shares(&mut self, sequences: usize) -> &mut Shares {
        let count = sequences as f32;
        self.by_size.entry((sequences * sequences).ilog2()).or_insert(Shares {
            row: Median::new(count / (count + BALANCE), PRIOR / count),
            pass: Median::new(0.1, PRIOR),
            wait: Median::new(0.02, PRIOR),
            samples: 0,
            age: 0,
        })
    }
}
