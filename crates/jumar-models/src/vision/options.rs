//! `mm_processor_kwargs`.

use std::fmt;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::{self, SeqAccess, Unexpected, Visitor};

use super::{MediaIo, VideoIo};

use super::media_io::MOST_FRAMES;

const MOST_PIXELS: u64 = 1 << 32;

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
    /// Frames to take for each second of video. For frames that the client has picked, their rate.
    pub fps: Option<Fps>,
    /// Frames to take in all, in place of `fps`.
    pub num_frames: Option<u64>,
    /// The fewest frames that `fps` may give.
    pub min_frames: Option<u64>,
    /// The most frames that `fps` may give.
    pub max_frames: Option<u64>,
    /// Qwen: with false, the client has picked the frames, and all of them are shown.
    pub do_sample_frames: Option<bool>,
    /// Qwen: hold a video's frames to the sizes that Qwen's own utilities give them.
    pub cap_pixels_per_frame: Option<bool>,
    /// Qwen: with false, the client has already resized to a whole number of tokens.
    pub do_resize: Option<bool>,
    /// SmolVLM: show tiles as well as the whole picture.
    pub do_image_splitting: Option<bool>,
    /// What `media_io_kwargs` says about video.
    #[serde(skip)]
    pub io: VideoIo,
}

/// A rate for all of a prompt's videos, or a list with one for each, as Qwen's examples send it.
#[derive(Clone, Debug, PartialEq)]
pub struct Fps(Arc<[f64]>);

impl From<f64> for Fps {
    fn from(rate: f64) -> Self {
        Self([rate].into())
    }
}

impl<'de> Deserialize<'de> for Fps {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(FpsVisitor)
    }
}

struct FpsVisitor;

impl<'de> Visitor<'de> for FpsVisitor {
    type Value = Fps;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a number, or a list with a number for each video")
    }

    fn visit_f64<E>(self, rate: f64) -> Result<Fps, E> {
        Ok(rate.into())
    }

    fn visit_u64<E>(self, rate: u64) -> Result<Fps, E> {
        Ok((rate as f64).into())
    }

    fn visit_i64<E>(self, rate: i64) -> Result<Fps, E> {
        Ok((rate as f64).into())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Fps, E> {
        let rate = text.trim().parse::<f64>();
        rate.map(Fps::from).map_err(|_| E::invalid_type(Unexpected::Other("text"), &self))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Fps, A::Error> {
        let rates = std::iter::from_fn(|| list.next_element::<f64>().transpose());
        rates.take(MOST_FRAMES as usize).collect::<Result<_, _>>().map(Fps)
    }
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
        let rate = if self.sets_rate() { &self } else { other };
        let shortest_edge = lower.size.and_then(|size| size.shortest_edge);
        let longest_edge = upper.size.and_then(|size| size.longest_edge);
        Self {
            min_pixels: lower.min_pixels,
            max_pixels: upper.max_pixels,
            size: shortest_edge.or(longest_edge).map(|_| Edges { shortest_edge, longest_edge }),
            fps: rate.fps.clone(),
            num_frames: rate.num_frames,
            min_frames: self.min_frames.or(other.min_frames),
            max_frames: self.max_frames.or(other.max_frames),
            do_sample_frames: self.do_sample_frames.or(other.do_sample_frames),
            cap_pixels_per_frame: self.cap_pixels_per_frame.or(other.cap_pixels_per_frame),
            do_resize: self.do_resize.or(other.do_resize),
            do_image_splitting: self.do_image_splitting.or(other.do_image_splitting),
            io: self.io.or(&other.io),
        }
    }

    /// These options, with the `media_io_kwargs` that were given beside them.
    #[must_use]
    pub fn with_io(self, io: MediaIo) -> Self {
        Self { io: io.into(), ..self }
    }

    /// The options for video number `index` of a prompt's `count`.
    pub fn for_video(&self, index: usize, count: usize) -> Result<Self, String> {
        let fps = match self.rates() {
            [] => None,
            &[rate] => Some(rate),
            rates if rates.len() == count => Some(rates[index]),
            rates => {
                let given = rates.len();
                return Err(format!("fps lists {given} rates, and the prompt has {count} videos"));
            }
        };
        Ok(Self { fps: fps.map(Fps::from), ..self.clone() })
    }

    /// The one rate that is left after [`for_video`](Self::for_video).
    pub(super) fn rate(&self) -> Option<f64> {
        self.rates().first().copied()
    }

    pub(super) fn rates(&self) -> &[f64] {
        self.fps.as_ref().map_or(&[], |fps| &fps.0)
    }

    /// Whether these options say which frames to take, and so override all that others say of it.
    fn sets_rate(&self) -> bool {
        self.rate().is_some() || self.num_frames.is_some() || self.io.sets_rate()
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
            ("fps", self.rate().is_some()),
            ("do_sample_frames", self.do_sample_frames.is_some()),
            ("cap_pixels_per_frame", self.cap_pixels_per_frame.is_some()),
            ("do_resize", self.do_resize == Some(false)),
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
        if let Some(fps) = self.rates().iter().find(|&&fps| !(fps > 0.0 && fps.is_finite())) {
            return Err(format!("fps must be above 0, not {fps}"));
        }
        match (self.num_frames, self.rate(), self.do_sample_frames) {
            (Some(_), Some(_), _) => Err("give fps or num_frames, not both".into()),
            (Some(_), _, Some(false)) => Err("num_frames needs do_sample_frames to be true".into()),
            _ => Ok(()),
        }
    }
}
