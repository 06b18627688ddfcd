//! The two passes of `ffmpeg` over a clip. They share their options, so they number frames alike.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::ChildStdout;

use crate::program::Program;
use crate::{Error, Limits, Size};

/// The unit of the timestamps that `ffmpeg` is asked for.
const TICKS_A_SECOND: u32 = 90_000;

/// How `ffmpeg` and `ffprobe` open the clip.
#[rustfmt::skip]
pub(super) const INPUT: &[&str] = &[
    "-threads", "1",
    // No network, and only containers that hold their own frames: a playlist could name any file.
    "-protocol_whitelist", "file",
    "-format_whitelist", "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,ivf,gif,apng,h264,hevc",
    // Opened by name, standard input can seek; as `pipe:` it cannot.
    "-i", "file:/dev/stdin",
];

/// One run of `ffmpeg` over a clip.
pub(super) struct Pass<'a> {
    pub file: &'a File,
    pub limits: &'a Limits,
    /// The share of the packets read that may fail to decode. `ffmpeg` goes on past such packets,
    /// whether they are damaged or it is out of memory, and tells of them by its exit code.
    pub error_rate: f64,
}

impl Pass<'_> {
    /// Decodes the whole clip for its upright size and the time of each frame, in seconds.
    pub fn list(&self) -> Result<(Size, Vec<f64>), Error> {
        // A line for each frame, after a header of comments. No pixel is converted or copied.
        let tick = format!("1/{TICKS_A_SECOND}");
        let output = ["-c:v", "wrapped_avframe", "-enc_time_base", &tick, "-f", "framecrc"];
        let limit = self.limits.max_source_frames;
        let (size, times) = self.run(&output, |output| {
            let (mut size, mut times) = (None, Vec::new());
            for line in output.lines().map_while(Result::ok) {
                if let Some(dimensions) = line.strip_prefix("#dimensions 0: ") {
                    size = parse_size(dimensions);
                } else if !line.starts_with('#') {
                    let ticks = line.split(',').nth(2).and_then(|pts| pts.trim().parse().ok());
                    times.push(ticks.unwrap_or(0.0) / f64::from(TICKS_A_SECOND));
                }
                if times.len() as u64 > limit {
                    return Err(Error::TooManyFrames { limit });
                }
            }
            Ok((size, times))
        })?;
        let found = size.filter(|_| !times.is_empty()).map(|size| (size, times));
        found.ok_or_else(|| Error::bad_video("none of its frames is readable"))
    }

    /// Streams the frames at `indices`, from [`frames_to_send`], as packed RGB of `size`.
    pub fn extract<T>(
        &self,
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
        self.run(&output, consume)
    }

    pub fn failure(&self) -> Error {
        Error::DecoderFailed { what: "video", limit: self.limits.max_decode_bytes }
    }

    fn run<T>(
        &self,
        output: &[&str],
        consume: impl FnOnce(&mut BufReader<ChildStdout>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let error_rate = self.error_rate.min(1.0).to_string();
        let arguments = [
            &["-nostdin", "-max_error_rate", &error_rate][..],
            // Rebuilding the filters when the frame size changes would restart `select`'s count.
            &["-filter_threads", "1", "-reinit_filter", "0"],
            INPUT,
            // The first video that is not cover art, no frame dropped or doubled to fit a rate.
            &["-map", "0:V:0", "-fps_mode", "passthrough", "-threads", "1"],
            output,
            &["pipe:1"],
        ];
        let ffmpeg = Program::new("ffmpeg", &arguments.concat()).reading(self.file)?;
        ffmpeg.run(self.limits, consume)?.ok_or_else(|| self.failure())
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
