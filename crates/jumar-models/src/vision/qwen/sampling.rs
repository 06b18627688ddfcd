//! Which frames of a video Qwen is shown, and the times that it is told.

use jumar_media::Timeline;

use crate::vision::MediaOptions;

/// The frames to show.
pub struct Sample {
    /// Their numbers in the video, ascending.
    pub frames: Vec<usize>,
    /// The time of each.
    pub seconds: Vec<f64>,
    /// How many there are to a second, if they are evenly spaced.
    pub even_rate: Option<f64>,
}

pub struct Sampler<'a> {
    /// The request's own options.
    pub asked: &'a MediaOptions,
    /// Those, over the server's and the model's.
    pub options: &'a MediaOptions,
    /// The model's own rate.
    pub fps: f64,
    /// Qwen2.5-VL takes whole groups of this many frames, each the first of an equal share of the
    /// video. Qwen3-VL takes any number, from the first frame to the last.
    pub group: Option<usize>,
}

impl Sampler<'_> {
    /// A file is sampled, unless the client says that it has picked the frames.
    pub fn of_file(&self, timeline: &Timeline) -> Result<Sample, String> {
        let (options, io) = (self.options, &self.options.io);
        if io.frames_indices.is_some() || io.total_num_frames.is_some() {
            return Err("frames_indices and total_num_frames are only for a list of frames".into());
        }
        if self.does_sample() != Some(false) {
            return Ok(self.take(timeline, self.count(timeline, options.rate().or(io.fps()))));
        }
        let at_rate = self.asked.rate().map(|fps| Timeline::steady(timeline.frames(), fps));
        self.picked(at_rate.as_ref().unwrap_or(timeline), io.fps())
    }

    /// A list of frames is shown whole, unless the client asks for it to be sampled.
    pub fn of_list(&self, count: usize) -> Result<Sample, String> {
        let (options, io) = (self.options, &self.options.io);
        let does_sample = self.does_sample().unwrap_or(self.asked.num_frames.is_some());
        let own_rate = options.rate().filter(|_| !does_sample);
        let timeline = match (&io.frames_indices, io.total_num_frames) {
            (Some(indices), _) if indices.len() != count => {
                let listed = indices.len();
                return Err(format!("frames_indices lists {listed} frames, and there are {count}"));
            }
            (Some(indices), _) => {
                let fps = io.fps().ok_or("frames_indices needs the video's fps beside it")?;
                let times = indices.iter().map(|&index| f64::from(index) / fps);
                Timeline::measured(times.collect(), fps)
            }
            (None, Some(total)) if (total as usize) < count => {
                return Err(format!("total_num_frames is {total}, and there are {count} frames"));
            }
            (None, total) => {
                let share = total.map_or(1.0, |total| count as f64 / f64::from(total));
                let source_rate = io.fps().map(|fps| fps * share);
                Timeline::steady(count, own_rate.or(source_rate).unwrap_or(self.fps))
            }
        };
        let mut sample = match does_sample {
            true => self.take(&timeline, self.count(&timeline, options.rate())),
            false => self.picked(&timeline, None)?,
        };
        // A timeline starts at zero, but the first frame need not have been the video's first.
        if let (Some([first, ..]), Some(fps)) = (io.frames_indices.as_deref(), io.fps()) {
            sample.seconds.iter_mut().for_each(|time| *time += f64::from(*first) / fps);
        }
        Ok(sample)
    }

    fn does_sample(&self) -> Option<bool> {
        let said =
            |options: &MediaOptions| options.do_sample_frames.or(options.io.do_sample_frames);
        said(self.asked).or(said(self.options))
    }

    /// How many frames to take, if the `rate` of sampling that was asked for is this.
    fn count(&self, timeline: &Timeline, rate: Option<f64>) -> usize {
        let (options, total) = (self.options, timeline.frames());
        let (group, loaded) = (self.group.unwrap_or(1), options.io.num_frames());
        let count = match (options.num_frames, rate, loaded) {
            (Some(count), ..) => group * (count as f64 / group as f64).round_ties_even() as usize,
            (None, None, Some(count)) => return count.min(total),
            (None, ..) => {
                let wanted = total as f64 / timeline.fps() * rate.unwrap_or(self.fps);
                // The reference rounds down, which a length that was measured could fall short of.
                let wanted = if timeline.is_steady() { wanted } else { wanted.round() } as u64;
                let wanted = wanted.max(options.min_frames.unwrap_or(1));
                total.min(wanted.min(options.max_frames.unwrap_or(u64::MAX)) as usize) / group
                    * group
            }
        };
        let count = count.max(group).min(loaded.unwrap_or(usize::MAX));
        if self.group.is_some() { count.min(total) } else { count }
    }

    /// All the frames, or those of them that `media_io_kwargs` lets through at `rate`.
    fn picked(&self, timeline: &Timeline, rate: Option<f64>) -> Result<Sample, String> {
        let total = timeline.frames();
        let by_rate = rate.map_or(total, |rate| (total as f64 / timeline.fps() * rate) as usize);
        let count = by_rate.clamp(1, total).min(self.options.io.num_frames().unwrap_or(total));
        match self.options.max_frames {
            Some(most) if count as u64 > most => {
                Err(format!("it has {count} frames to show, and max_frames is {most}"))
            }
            _ => Ok(self.take(timeline, count)),
        }
    }

    /// `count` frames that are evenly spread in time, or else every frame at its own time.
    fn take(&self, timeline: &Timeline, count: usize) -> Sample {
        let (total, fps) = (timeline.frames(), timeline.fps());
        if count == total && !timeline.is_steady() {
            let seconds = (0..total).map(|frame| timeline.time_of(frame)).collect();
            return Sample { frames: (0..total).collect(), seconds, even_rate: None };
        }
        let step = (total - 1) as f64 / (count - 1).max(1) as f64;
        let slots = (0..count).map(|index| match self.group {
            Some(_) => index * total / count,
            None => (index as f64 * step).round_ties_even() as usize,
        });
        Sample {
            frames: slots.clone().map(|slot| timeline.frame_in(slot)).collect(),
            seconds: slots.map(|slot| slot as f64 / fps).collect(),
            even_rate: Some(count as f64 / total as f64 * fps),
        }
    }
}
