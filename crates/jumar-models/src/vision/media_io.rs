//! `media_io_kwargs`, with which vLLM's clients say which frames to take from a video.

use std::sync::Arc;

use serde::Deserialize;

pub(super) const MOST_FRAMES: u64 = 1 << 14;

/// `media_io_kwargs`, as it is written.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MediaIo {
    video: VideoIo,
    #[serde(rename = "image")]
    _image: NoOptions,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct NoOptions {}

/// Its `video` section, checked. Whatever it says yields to `mm_processor_kwargs` beside it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(try_from = "VideoFields")]
pub struct VideoIo {
    /// How many frames to take, or the most if there is a rate too. `Some(None)` sets no number.
    num_frames: Option<Option<usize>>,
    /// The rate to take frames at or, for a list of frames, the rate of the video they came from.
    fps: Option<Option<f64>>,
    /// For a list of frames, where each stood in that video.
    pub(super) frames_indices: Option<Arc<[u32]>>,
    /// For a list of frames, how many that video had.
    pub(super) total_num_frames: Option<u32>,
    pub(super) do_sample_frames: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VideoFields {
    num_frames: Option<i64>,
    fps: Option<f64>,
    frames_indices: Option<Vec<u32>>,
    total_num_frames: Option<u32>,
    do_sample_frames: Option<bool>,
    /// It follows from the others.
    #[serde(rename = "duration")]
    _duration: Option<f64>,
    #[serde(rename = "video_backend", alias = "backend")]
    _backend: Option<Backend>,
}

/// vLLM's decoders that give a file's frames as they are, as ours does.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Backend {
    Opencv,
    Pyav,
    Torchcodec,
}

impl TryFrom<VideoFields> for VideoIo {
    type Error = String;

    fn try_from(fields: VideoFields) -> Result<Self, String> {
        let VideoFields { num_frames, fps, frames_indices, total_num_frames, .. } = fields;
        if num_frames.is_some_and(|count| count != -1 && !(1..=MOST_FRAMES as i64).contains(&count))
        {
            return Err(format!("num_frames must be -1, or from 1 to {MOST_FRAMES}"));
        }
        if fps.is_some_and(|fps| fps != -1.0 && !(fps > 0.0 && fps.is_finite())) {
            return Err("fps must be -1, or above 0".into());
        }
        if frames_indices.as_ref().is_some_and(|indices| !indices.is_sorted()) {
            return Err("frames_indices must ascend".into());
        }
        Ok(Self {
            num_frames: num_frames.map(|count| count.try_into().ok()),
            fps: fps.map(|fps| (fps > 0.0).then_some(fps)),
            frames_indices: frames_indices.map(Arc::from),
            total_num_frames,
            do_sample_frames: fields.do_sample_frames,
        })
    }
}

impl From<MediaIo> for VideoIo {
    fn from(io: MediaIo) -> Self {
        io.video
    }
}

impl VideoIo {
    /// These options, with what they leave open taken from `other`. As in vLLM, either of `fps` and
    /// `num_frames` overrides both of the other's.
    pub(super) fn or(self, other: &Self) -> Self {
        let rate = if self.num_frames.is_some() || self.fps.is_some() { &self } else { other };
        Self {
            num_frames: rate.num_frames,
            fps: rate.fps,
            frames_indices: self.frames_indices.or_else(|| other.frames_indices.clone()),
            total_num_frames: self.total_num_frames.or(other.total_num_frames),
            do_sample_frames: self.do_sample_frames.or(other.do_sample_frames),
        }
    }

    pub(super) fn num_frames(&self) -> Option<usize> {
        self.num_frames.flatten()
    }

    pub(super) fn fps(&self) -> Option<f64> {
        self.fps.flatten()
    }

    pub(super) fn sets_rate(&self) -> bool {
        self.num_frames().is_some() || self.fps().is_some()
    }
}
