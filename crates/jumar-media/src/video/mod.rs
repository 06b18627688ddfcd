//! Video, through the `ffmpeg` programs.
//!
//! Containers miscount their frames, and sampling needs the true count before it can choose. So a
//! clip is decoded twice: once to count, and once to deliver the chosen frames.

mod child;
mod ffmpeg;
mod probe;

use std::fs::File;
use std::io::{Read, Write};

use self::ffmpeg::Ffmpeg;
use crate::limits::check_length;
use crate::{Error, Filter, Frame, Limits, Size};

pub use self::probe::ffmpeg_version;

/// A video whose frames have been counted and found within the limits.
#[derive(Debug)]
pub struct Video {
    /// A pipe would not do: an MP4's index may be at its end. The file has no name, so it vanishes
    /// however the server ends.
    file: File,
    ffmpeg: Ffmpeg,
    limits: Limits,
    size: Size,
    frames: usize,
    fps: f64,
}

impl Video {
    /// Moves `bytes` to a temporary file, and counts the frames that decode.
    pub fn open(bytes: Vec<u8>, limits: &Limits) -> Result<Self, Error> {
        check_length(bytes.len() as u64, limits.max_video_bytes)?;
        let file = tempfile::tempfile()
            .and_then(|mut file| file.write_all(&bytes).map(|()| file))
            .map_err(|source| Error::System { doing: "write a temporary file", source })?;
        drop(bytes);

        let check = |size: Size| {
            limits.check_pixels("video frame", size)?;
            limits.check_memory("video frame", size.rgb_bytes())
        };
        let probe = probe::probe(&file, limits)?;
        check(probe.declared_size)?;
        let (size, frames) = probe.ffmpeg.count(&file, limits)?;
        check(size)?;
        Ok(Self {
            file,
            ffmpeg: probe.ffmpeg,
            limits: limits.clone(),
            size,
            frames,
            fps: probe.fps,
        })
    }

    /// The size of the first frame once upright. Later frames of another size are scaled to it.
    pub fn size(&self) -> Size {
        self.size
    }

    /// How many frames decode; at least one.
    pub fn frames(&self) -> usize {
        self.frames
    }

    /// The stream's average frame rate, which PyAV calls `average_rate`.
    pub fn fps(&self) -> f64 {
        self.fps
    }

    /// The memory that one source frame takes in this process. [`decode`](Self::decode) adds
    /// [`Frame::resize_bytes`] and its results; `ffmpeg` has [`Limits::ffmpeg_bytes`] of its own.
    pub fn decode_bytes(&self) -> u64 {
        self.size.rgb_bytes()
    }

    /// The frames at `indices`, which ascend and may repeat, each resized as it arrives.
    pub fn decode(&self, indices: &[usize], to: Size, filter: Filter) -> Result<Vec<Frame>, Error> {
        if !indices.is_sorted() || indices.last().is_some_and(|&last| last >= self.frames) {
            return Err(Error::BadIndices { frames: self.frames });
        }
        let sent = ffmpeg::frames_to_send(indices);
        if sent.is_empty() {
            return Ok(Vec::new());
        }
        self.ffmpeg.extract(&self.file, &self.limits, self.size, &sent, |output| {
            let mut frames = Vec::with_capacity(indices.len());
            for index in &sent {
                let mut pixels = vec![0; self.size.rgb_bytes() as usize];
                let missing = || Error::bad_video(format!("frame {index} is damaged"));
                output.read_exact(&mut pixels).map_err(|_| missing())?;
                let copies = indices[frames.len()..].iter().take_while(|&i| i == index).count();
                if copies > 0 {
                    let frame = Frame::new(self.size, pixels).ok_or_else(missing)?;
                    frames.extend(std::iter::repeat_n(frame.resized(to, filter), copies));
                }
            }
            Ok(frames)
        })
    }
}
