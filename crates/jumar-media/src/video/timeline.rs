//! When each frame of a video is shown.

/// Matroska and FLV round their timestamps to this many seconds.
const ROUNDING: f64 = 0.001;

/// The frames of a video, in time. The first is shown at zero.
#[derive(Clone, Debug, PartialEq)]
pub struct Timeline {
    frames: usize,
    fps: f64,
    /// Each frame's own time, if `fps` does not give it.
    times: Option<Vec<f64>>,
}

impl Timeline {
    /// So many frames at a constant rate.
    pub fn steady(frames: usize, fps: f64) -> Self {
        Self { frames, fps, times: None }
    }

    /// Frames at the ascending `times`, in seconds. They count as steady if they agree with the
    /// `declared` rate, or if no time passes between them.
    pub fn measured(mut times: Vec<f64>, declared: f64) -> Self {
        let (frames, first) = (times.len(), times.first().copied().unwrap_or(0.0));
        times.iter_mut().for_each(|time| *time -= first);
        let agrees = |(index, time): (usize, &f64)| {
            (time - index as f64 / declared).abs() <= 0.5 / declared + ROUNDING
        };
        match times.last() {
            Some(&span) if span > 0.0 && !times.iter().enumerate().all(agrees) => {
                Self { frames, fps: (frames - 1) as f64 / span, times: Some(times) }
            }
            _ => Self::steady(frames, declared),
        }
    }

    /// How many frames there are.
    pub fn frames(&self) -> usize {
        self.frames
    }

    /// The average rate. For a steady clip it is the header's, which PyAV calls `average_rate`.
    pub fn fps(&self) -> f64 {
        self.fps
    }

    /// Whether frame `n` is shown at `n / fps`.
    pub fn is_steady(&self) -> bool {
        self.times.is_none()
    }

    /// When a frame is first shown, in seconds.
    pub fn time_of(&self, frame: usize) -> f64 {
        self.times.as_ref().map_or(frame as f64 / self.fps, |times| times[frame])
    }

    /// The frame that is showing when a steady clip of this rate would show frame `slot`.
    pub fn frame_in(&self, slot: usize) -> usize {
        let middle = (slot as f64 + 0.5) / self.fps;
        let showing = |times: &Vec<f64>| times.partition_point(|&time| time < middle).max(1) - 1;
        self.times.as_ref().map_or(slot, showing)
    }
}
