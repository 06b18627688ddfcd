//! What `ffprobe` reads from a clip's header.

use std::fs::File;
use std::io::{BufRead, Read};

use serde::Deserialize;

use super::child;
use super::ffmpeg::{Ffmpeg, INPUT};
use crate::limits::MIB;
use crate::{Error, Limits, Size};

pub(super) struct Probe {
    /// Good for an early refusal only: the frames may differ from it.
    pub declared_size: Size,
    pub fps: f64,
    pub ffmpeg: Ffmpeg,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Report {
    library_versions: Vec<Library>,
    streams: Vec<Stream>,
}

#[derive(Deserialize)]
struct Library {
    name: String,
    major: u32,
    minor: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stream {
    width: u32,
    height: u32,
    avg_frame_rate: String,
    r_frame_rate: String,
}

pub(super) fn probe(file: &File, limits: &Limits) -> Result<Probe, Error> {
    let entries = "stream=width,height,avg_frame_rate,r_frame_rate:library_version";
    let query = ["-select_streams", "V:0", "-show_entries", entries, "-of", "json"];
    let report: Report =
        child::run("ffprobe", &[INPUT, &query].concat(), Some(file), limits, |output| {
            Ok(serde_json::from_reader(output.take(MIB)).unwrap_or_default())
        })?;

    let stream = report.streams.first().ok_or_else(|| {
        Error::bad_video("no video stream was found in a supported container (MP4, WebM, AVI, ...)")
    })?;
    let avformat = report.library_versions.iter().find(|library| library.name == "libavformat");
    Ok(Probe {
        declared_size: Size { width: stream.width, height: stream.height },
        // A stream too short to average still has a nominal rate, or else ffmpeg's default.
        fps: rate(&stream.avg_frame_rate).or(rate(&stream.r_frame_rate)).unwrap_or(25.0),
        // That library's version in ffmpeg 5.1. Builds from git have no release number to go by.
        ffmpeg: Ffmpeg { has_fps_mode: avformat.is_none_or(|v| (v.major, v.minor) >= (59, 27)) },
    })
}

/// The version of the installed `ffmpeg`, or [`Error::FfmpegMissing`] if video would not work.
pub fn ffmpeg_version() -> Result<String, Error> {
    let version = |program| {
        child::run(program, &["-version"], None, &Limits::default(), |output| {
            // "ffmpeg version 5.1.9 Copyright ...", and more lines that must be read for it to end.
            let lines: Vec<_> = output.lines().map_while(Result::ok).collect();
            let version = lines.first().and_then(|line| line.split(' ').nth(2));
            Ok(version.unwrap_or("unknown").to_owned())
        })
    };
    version("ffprobe").and_then(|_| version("ffmpeg"))
}

/// Parses `30000/1001`. An unknown rate is written `0/0`.
fn rate(fraction: &str) -> Option<f64> {
    let (frames, seconds) = fraction.split_once('/')?;
    let rate = frames.parse::<f64>().ok()? / seconds.parse::<f64>().ok()?;
    (rate.is_finite() && rate > 0.0).then_some(rate)
}
