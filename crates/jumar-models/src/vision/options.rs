//! `mm_processor_kwargs`.

use serde::Deserialize;

const MOST_PIXELS: u64 = 1 << 32;
const MOST_FRAMES: u64 = 1 << 14;

/// Limits on how large a picture or a video is made. What is `None` is left to the model.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct MediaOptions {
    /// Qwen: smaller pictures are scaled up to this area.
    pub min_pixels: Option<u64>,
    /// Qwen: larger ones are scaled down to this.
    pub max_pixels: Option<u64>,
    /// For Qwen, another spelling of those two. For SmolVLM, the length of the longer side.
    pub size: Option<Edges>,
    /// Frames to take for each second of video.
    pub fps: Option<f64>,
    /// Frames to take in all, in place of `fps`.
    pub num_frames: Option<u64>,
    /// The fewest frames that `fps` may give.
    pub min_frames: Option<u64>,
    /// The most frames that `fps` may give.
    pub max_frames: Option<u64>,
    /// SmolVLM: show tiles as well as the whole picture.
    pub do_image_splitting: Option<bool>,
}

/// The `size` of a processor.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Edges {
    /// The lower limit.
    pub shortest_edge: Option<u64>,
    /// The upper limit.
    pub longest_edge: Option<u64>,
}

impl MediaOptions {
    /// These options, with what they leave open taken from `other`. A limit in either of its
    /// spellings overrides both of the other's.
    pub fn or(self, other: &Self) -> Self {
        let lower = if self.lower().is_some() { &self } else { other };
        let upper = if self.upper().is_some() { &self } else { other };
        let rate = if self.fps.is_some() || self.num_frames.is_some() { &self } else { other };
        let shortest_edge = lower.size.and_then(|size| size.shortest_edge);
        let longest_edge = upper.size.and_then(|size| size.longest_edge);
        Self {
            min_pixels: lower.min_pixels,
            max_pixels: upper.max_pixels,
            size: shortest_edge.or(longest_edge).map(|_| Edges { shortest_edge, longest_edge }),
            fps: rate.fps,
            num_frames: rate.num_frames,
            min_frames: self.min_frames.or(other.min_frames),
            max_frames: self.max_frames.or(other.max_frames),
            do_image_splitting: self.do_image_splitting.or(other.do_image_splitting),
        }
    }

    pub(super) fn lower(&self) -> Option<u64> {
        self.min_pixels.or(self.size.and_then(|size| size.shortest_edge))
    }

    pub(super) fn upper(&self) -> Option<u64> {
        self.max_pixels.or(self.size.and_then(|size| size.longest_edge))
    }

    /// Refuses values that are out of range, and options that `applies` rejects.
    pub(super) fn check(&self, applies: impl Fn(&str) -> bool) -> Result<(), String> {
        let edges = self.size.unwrap_or_default();
        let counts = [
            ("min_pixels", self.min_pixels, MOST_PIXELS),
            ("max_pixels", self.max_pixels, MOST_PIXELS),
            ("size.shortest_edge", edges.shortest_edge, MOST_PIXELS),
            ("size.longest_edge", edges.longest_edge, MOST_PIXELS),
            ("num_frames", self.num_frames, MOST_FRAMES),
            ("min_frames", self.min_frames, MOST_FRAMES),
            ("max_frames", self.max_frames, MOST_FRAMES),
        ];
        let others = [
            ("fps", self.fps.is_some()),
            ("do_image_splitting", self.do_image_splitting.is_some()),
        ];
        let mut given =
            counts.iter().map(|&(name, value, _)| (name, value.is_some())).chain(others);
        if let Some((name, _)) = given.find(|&(name, given)| given && !applies(name)) {
            return Err(format!("{name} does not apply to this model"));
        }
        for (name, value, most) in counts {
            if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
                return Err(format!("{name} must be from 1 to {most}, not {value}"));
            }
        }
        match (self.fps, self.num_frames) {
            (Some(_), Some(_)) => Err("give fps or num_frames, not both".into()),
            (Some(fps), _) if fps <= 0.0 => Err(format!("fps must be above 0, not {fps}")),
            _ => Ok(()),
        }
    }
}
