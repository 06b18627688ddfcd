//! What `ffprobe` learns from a clip's header and from the list of its packets.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead};
use std::str::FromStr;
use std::sync::Arc;

use super::ffmpeg::INPUT;
use crate::MIB;
use crate::limits::check_length;
use crate::program::{PROGRAM_BYTES, Program, temporary_file};
use crate::{Error, Limits, Memory, Size};

/// A clip that lacks no more frames than this is served as if it were whole.
const SPARE_FRAMES: usize = 2;
/// Containers state their length less exactly than this, in seconds, when they hold audio too.
const LENGTH_TOLERANCE: f64 = 0.07;
/// The version of libavformat in ffmpeg 5.1. Builds from git have no release number to go by.
const OLDEST_LIBAVFORMAT: (u32, u32) = (59, 27);
/// A decoder keeps up to sixteen frames for reference, a few more in hand, and tables for each.
const FRAMES_HELD: u64 = 32;
/// Cameras and common encoders refer to four frames at most.
const USUAL_FRAMES_HELD: u64 = 8;
/// The most streams that are told apart. `ffprobe` itself takes no more.
const MOST_STREAMS: usize = 1000;

const ENTRIES: &str = "packet=stream_index,codec_type,pts_time,dts_time,duration_time,flags\
    :stream=index,codec_type,width,height,pix_fmt,avg_frame_rate,r_frame_rate,time_base,duration,\
    nb_frames:stream_disposition=attached_pic:format=format_name,duration\
    :library_version=name,major,minor";

/// A clip that has been looked through, but not decoded.
#[derive(Debug)]
pub struct Probe {
    /// A pipe would not do: an MP4's index may be at its end.
    pub(super) file: Arc<File>,
    /// The rate that the header declares.
    pub(super) fps: f64,
    pub(super) packets: usize,
    /// How many packets may fail to decode.
    pub(super) spare_packets: usize,
    /// A decoded frame of the size that the header declares. The frames may differ from it.
    frame_bytes: u64,
    file_bytes: u64,
}

impl Probe {
    /// What [`new`](Self::new) takes for a file of this length.
    pub fn opening_memory(file_bytes: usize) -> Memory {
        // It reads the index, the largest packet, and perhaps the first frame.
        // With too little, it can stop early and report no failure, so it gets all at once.
        let ample = PROGRAM_BYTES + 48 * MIB + file_bytes as u64;
        Memory { least: PROGRAM_BYTES, usual: ample, ample }
    }

    /// Writes `bytes` to a temporary file, and refuses a clip that is too large or is cut short.
    pub fn new(bytes: impl AsRef<[u8]>, limits: &Limits) -> Result<Self, Error> {
        let file_bytes = bytes.as_ref().len() as u64;
        check_length(file_bytes, limits.max_video_bytes)?;
        let file = Arc::new(temporary_file(bytes.as_ref())?);

        let arguments = [INPUT, &["-show_entries", ENTRIES, "-of", "compact"]].concat();
        let ffprobe = Program::new("ffprobe", &arguments).reading(&file)?;
        let report = ffprobe.run(limits, |output| Report::read(output, limits))?;
        let (report, stream) = report.and_then(Report::with_video).ok_or_else(|| {
            Error::bad_video("no video stream was found in a supported container (MP4, WebM, ...)")
        })?;
        let side = |key| stream.get(key).unwrap_or(0);
        let size = Size { width: side("width"), height: side("height") };
        limits.check_pixels("video frame", size)?;

        // A stream too short to average still has a nominal rate, or else ffmpeg's default.
        let fps = stream.ratio("avg_frame_rate").or(stream.ratio("r_frame_rate")).unwrap_or(25.0);
        let packets = stream.get("index").and_then(|index| report.packets.get(&index));
        let packets = packets.ok_or_else(|| Error::bad_video("none of its frames is readable"))?;
        let interval = packets.interval().unwrap_or(fps.recip());
        let lost = report.lost_seconds(&stream, packets, interval).unwrap_or(0.0);
        if lost > ((SPARE_FRAMES as f64 + 0.5) * interval).max(LENGTH_TOLERANCE) {
            return Err(Error::CutShort { lost });
        }
        let is_compact = matches!(stream.text("pix_fmt"), Some("yuv420p" | "yuvj420p"));
        Ok(Self {
            file,
            fps,
            packets: packets.count,
            spare_packets: SPARE_FRAMES + packets.before_key_frame.unwrap_or(0),
            frame_bytes: if is_compact { size.pixels() * 3 / 2 } else { size.pixels() * 6 },
            file_bytes,
        })
    }

    /// What [`Video::open`](super::Video::open) takes, if the frames stay as large as they begin.
    pub fn memory(&self) -> Memory {
        let index = self.file_bytes.min(32 * MIB);
        Memory {
            least: PROGRAM_BYTES + self.frame_bytes / 2,
            usual: PROGRAM_BYTES + 8 * MIB + index / 4 + USUAL_FRAMES_HELD * self.frame_bytes,
            ample: PROGRAM_BYTES + 8 * MIB + index + FRAMES_HELD * self.frame_bytes,
        }
    }
}

/// A line of `ffprobe`'s, such as `stream|index=0|width=640`.
#[derive(Default)]
struct Record(String);

impl Record {
    fn text(&self, key: &str) -> Option<&str> {
        self.0.split('|').find_map(|field| field.strip_prefix(key)?.strip_prefix('='))
    }

    /// What is unknown is written `N/A`, which is no number.
    fn get<T: FromStr>(&self, key: &str) -> Option<T> {
        self.text(key)?.parse().ok()
    }

    /// Parses `30000/1001`. An unknown ratio is written `0/0`.
    fn ratio(&self, key: &str) -> Option<f64> {
        let (above, below) = self.text(key)?.split_once('/')?;
        let ratio = above.parse::<f64>().ok()? / below.parse::<f64>().ok()?;
        (ratio.is_finite() && ratio > 0.0).then_some(ratio)
    }

    fn is_video(&self) -> bool {
        self.text("codec_type") == Some("video") && self.get("disposition:attached_pic") != Some(1)
    }
}

/// A summary of one stream's packets. Times are in seconds.
#[derive(Default)]
struct Packets {
    count: usize,
    /// A recording that joins a broadcast begins with packets that cannot be decoded.
    before_key_frame: Option<usize>,
    /// When the earliest and the latest are shown.
    shown: Option<(f64, f64)>,
    /// When the last one ends.
    end: f64,
}

impl Packets {
    fn add(&mut self, packet: &Record) {
        if packet.text("flags").is_some_and(|flags| flags.starts_with('K')) {
            self.before_key_frame.get_or_insert(self.count);
        }
        self.count += 1;
        if let Some(time) = packet.get::<f64>("pts_time").or(packet.get("dts_time")) {
            let (first, last) = self.shown.unwrap_or((time, time));
            self.shown = Some((first.min(time), last.max(time)));
            self.end = self.end.max(time + packet.get("duration_time").unwrap_or(0.0));
        }
    }

    /// The average time from one to the next.
    fn interval(&self) -> Option<f64> {
        let (first, last) = self.shown.filter(|(first, last)| last > first)?;
        Some((last - first) / (self.count - 1) as f64)
    }
}

#[derive(Default)]
struct Report {
    format: Record,
    /// The first stream of video that is not cover art.
    video: Option<Record>,
    packets: BTreeMap<usize, Packets>,
}

impl Report {
    fn read(output: impl BufRead, limits: &Limits) -> Result<Self, Error> {
        let (mut report, limit) = (Self::default(), limits.max_source_frames);
        for record in output.lines().map_while(Result::ok).map(Record) {
            match record.0.split('|').next() {
                Some("library_version") if record.text("name") == Some("libavformat") => {
                    let version = record.get("major").zip(record.get("minor"));
                    if version.is_some_and(|version| version < OLDEST_LIBAVFORMAT) {
                        return Err(Error::FfmpegTooOld);
                    }
                }
                Some("packet") => {
                    let index = record.get("stream_index").unwrap_or(0).min(MOST_STREAMS);
                    let packets = report.packets.entry(index).or_default();
                    packets.add(&record);
                    // An interlaced frame may be two packets.
                    if record.is_video() && packets.count as u64 / 2 > limit {
                        return Err(Error::TooManyFrames { limit });
                    }
                }
                Some("stream") if record.is_video() => _ = report.video.get_or_insert(record),
                Some("format") => report.format = record,
                _ => {}
            }
        }
        Ok(report)
    }

    fn with_video(mut self) -> Option<(Self, Record)> {
        self.video.take().map(|stream| (self, stream))
    }

    /// How much longer the header says the clip is than its packets last. A container that is
    /// written as a stream, such as MPEG-TS or a browser's WebM, declares no length.
    fn lost_seconds(&self, stream: &Record, packets: &Packets, interval: f64) -> Option<f64> {
        let (first, last) = packets.shown?;
        let end = packets.end.max(last + interval);
        let (frames, duration) = (stream.get::<usize>("nb_frames"), stream.get::<f64>("duration"));
        match self.format.text("format_name")?.split(',').next()? {
            // An edit list makes either measure too long by itself, but not both.
            "mov" => {
                let unread = frames.map(|frames| frames.saturating_sub(packets.count));
                let by_count = unread.map_or(f64::INFINITY, |unread| unread as f64 * interval);
                Some(by_count.min(duration? - (end - first.max(0.0))))
            }
            // `ffmpeg` declares 2^30 frames in an AVI that it writes to a pipe.
            "avi" => {
                Some(frames.filter(|&n| n < 1 << 30)? as f64 * stream.ratio("time_base")? - end)
            }
            // These declare the length of their longest stream. If the video has a duration of its
            // own, it is only `ffprobe`'s guess from the bit rate.
            "matroska" | "flv" if duration.is_none() => {
                let end = self.packets.values().map(|packets| packets.end).fold(end, f64::max);
                Some(self.format.get::<f64>("duration")? - end)
            }
            _ => None,
        }
    }
}

/// The version of the installed `ffmpeg`, or [`Error::ProgramMissing`] if there is none.
pub fn ffmpeg_version() -> Result<String, Error> {
    let version = |program| {
        let text = Program::new(program, &["-version"])
            .run(&Limits::default(), |output| Ok(io::read_to_string(output).unwrap_or_default()))?;
        // The text begins "ffmpeg version 5.1.9 Copyright".
        Ok(text.unwrap_or_default().split(' ').nth(2).unwrap_or("unknown").to_owned())
    };
    version("ffprobe").and_then(|_| version("ffmpeg"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ffmpeg_before_5_1_is_refused_as_the_servers_fault() {
        let read = |version: &str| {
            let line = format!("library_version|name=libavformat|{version}\n");
            Report::read(line.as_bytes(), &Limits::default()).err()
        };
        assert!(read("major=59|minor=27").is_none() && read("major=61|minor=1").is_none());
        let error = read("major=58|minor=76").unwrap();
        assert!(error.is_server_fault() && error.to_string().contains("5.1 or later"), "{error}");
    }
}
