//! Running averages that start from a prior, and forget.

use std::collections::VecDeque;

/// How many samples a [`Mean`] remembers, roughly, and how many a [`Median`] does.
const MEAN_OF: f32 = 256.0;
const MEDIAN_OF: usize = 15;

#[derive(Clone, Copy, Debug)]
pub struct Mean {
    pub value: f32,
    weight: f32,
}

/// It is for times, of which any one may be far off because a thread lost its core.
pub struct Median {
    pub value: f32,
    /// Each with its weight.
    samples: VecDeque<(f32, f32)>,
}

impl Mean {
    pub fn new(prior: f32, weight: f32) -> Self {
        Self { value: prior, weight }
    }

    pub fn add(&mut self, sample: f32) {
        self.weight = MEAN_OF.min(self.weight + 1.0);
        self.value += (sample - self.value) / self.weight;
    }
}

impl Median {
    pub fn new(prior: f32, weight: f32) -> Self {
        Self { value: prior, samples: [(prior, weight)].into() }
    }

    pub fn add(&mut self, sample: f32, weight: f32) {
        self.samples.truncate(MEDIAN_OF - 1);
        self.samples.push_front((sample, weight));
        let mut sorted = Vec::from(self.samples.clone());
        sorted.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let mut above = sorted.iter().map(|(_, weight)| weight).sum::<f32>() / 2.0;
        let middle = sorted.into_iter().find(|(_, weight)| {
            above -= weight;
            above <= 0.0
        });
        self.value = middle.map_or(sample, |(sample, _)| sample);
    }
}
