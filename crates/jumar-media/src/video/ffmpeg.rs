//! The two passes of `ffmpeg` over a clip. They share their options, so they number frames alike.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::ChildStdout;

use super::child;
use crate::{Error, Limits, Size};

/// How `ffmpeg` and `ffprobe` open the clip.
#[rustfmt::skip]
pub(super) const INPUT: &[&str] = &[
    "-v", "error",
    "-threads", "1",
    // No network, and only containers that hold their own frames: a playlist could name any file.
    "-protocol_whitelist", "file",
    "-format_whitelist", "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,ivf,gif,apng,h264,hevc",
    // Opened by name, standard input can seek; as `pipe:` it cannot.
    "-i", "file:/dev/stdin",
];

/// The installed `ffmpeg`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ffmpeg {
    /// Version 5.1 renamed `-vsync` to `-fps_mode`.
    pub has_fps_mode: bool,
}

impl Ffmpeg {
    /// Decodes the whole clip for its upright size and its number of frames.
    pub fn count(self, file: &File, limits: &Limits) -> Result<(Size, usize), Error> {
        // A line for each frame, after a header of comments. No pixel is converted or copied.
        let output = ["-c:v", "wrapped_avframe", "-f", "framecrc"];
        self.run(file, limits, &output, |output| {
            let (mut size, mut frames) = (None, 0);
            for line in output.lines().map_while(Result::ok) {
                if let Some(dimensions) = line.strip_prefix("#dimensions 0: ") {
                    size = parse_size(dimensions);
                } else if !line.starts_with('#') {
                    frames += 1;
                }
                if frames as u64 > limits.max_source_frames {
                    return Err(Error::TooManyFrames { limit: limits.max_source_frames });
                }
            }
            let found = size.filter(|_| frames > 0).map(|size| (size, frames));
            found.ok_or_else(|| Error::bad_video("none of its frames is readable"))
        })
    }

    /// Streams the frames at `indices`, from [`frames_to_send`], as packed RGB of `size`.
    pub fn extract<T>(
        self,
        file: &File,
        limits: &Limits,
        Size { width, height }: Size,
        indices: &[usize],
        consume: impl FnOnce(&mut BufReader<ChildStdout>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        // `scale` converts the colours, with PyAV's interpolation. It resizes only frames that
        // differ from the first.
        let filters =
            format!("select='{}',scale={width}:{height}:flags=bilinear", is_one_of(indices));
        let count = indices.len().to_string();
        let output = ["-vf", &filters, "-frames:v", &count, "-pix_fmt", "rgb24", "-f", "rawvideo"];
        self.run(file, limits, &output, consume)
    }

    fn run<T>(
        self,
        file: &File,
        limits: &Limits,
        output: &[&str],
        consume: impl FnOnce(&mut BufReader<ChildStdout>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let timing = if self.has_fps_mode { "-fps_mode" } else { "-vsync" };
        let arguments = [
            // Rebuilding the filters when the frame size changes would restart `select`'s count.
            &["-nostdin", "-filter_threads", "1", "-reinit_filter", "0"],
            INPUT,
            // The first video that is not cover art, no frame dropped or doubled to fit a rate.
            &["-map", "0:V:0", timing, "passthrough", "-threads", "1"],
            output,
            &["pipe:1"],
        ];
        child::run("ffmpeg", &arguments.concat(), Some(file), limits, consume)
    }
}

/// The frames to ask for so as to get those at the ascending `indices`: each of them once, or every
/// frame in their span if the list would outgrow the 128 KiB that Linux allows an argument.
pub(super) fn frames_to_send(indices: &[usize]) -> Vec<usize> {
    let mut distinct = indices.to_vec();
    distinct.dedup();
    match distinct[..] {
        [first, .., last] if distinct.len() > 2048 => (first..=last).collect(),
        _ => distinct,
    }
}

/// An expression that holds when the frame number `n` is among the strictly ascending `indices`.
/// It is a binary search, which keeps it shallow for ffmpeg's recursive parser and quick per frame.
fn is_one_of(indices: &[usize]) -> String {
    match *indices {
        [] => "0".to_owned(),
        [only] => format!("eq(n,{only})"),
        [first, .., last] if last - first + 1 == indices.len() => {
            format!("between(n,{first},{last})")
        }
        _ => {
            let (low, high) = indices.split_at(indices.len() / 2);
            format!("if(lt(n,{}),{},{})", high[0], is_one_of(low), is_one_of(high))
        }
    }
}

fn parse_size(text: &str) -> Option<Size> {
    let (width, height) = text.split_once('x')?;
    Some(Size { width: width.parse().ok()?, height: height.parse().ok()? })
}
