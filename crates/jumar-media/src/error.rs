//! Refusals, worded for the client that sent the image or video.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use crate::MIB;
use crate::Size;

/// Why an image or video was not served. No message repeats the URL, which may be megabytes long or
/// carry a signature.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum Error {
    #[error("expected an http(s), data or file URL, an absolute path, or base64")]
    NotAUrl,
    #[error("the data URL does not hold valid base64")]
    BadBase64,
    #[error("the URL holds no data")]
    Empty,
    #[error("the file has {} bytes; the limit is {}", grouped(*bytes), grouped(*limit))]
    TooManyBytes { bytes: u64, limit: u64 },
    #[error("the file runs past the limit of {} bytes", grouped(*limit))]
    Overrun { limit: u64 },

    #[error("local files are not allowed unless the server has --allowed-local-media-path")]
    LocalFilesOff,
    #[error("no such file in the folder allowed by --allowed-local-media-path")]
    NoSuchFile,
    #[error("{host} is not a public address, and is not allowed by --allowed-media-domains")]
    PrivateHost { host: String },
    #[error("{host} is not allowed by --allowed-media-domains or ALLOWED_MEDIA_DOMAINS_ENV")]
    UnlistedHost { host: String },
    #[error("the URL redirects more than {limit} times")]
    TooManyRedirects { limit: u32 },
    #[error("the URL could not be read: {reason}")]
    Unreachable { reason: String },
    #[error("{doing} took longer than the limit of {limit:?}")]
    TimedOut { doing: &'static str, limit: Duration },
    #[error("the request was cancelled")]
    Cancelled,

    #[error("the data is not a PNG, JPEG, WebP, GIF, BMP, TIFF, HEIC, AVIF or other known image")]
    NotAnImage,
    #[error("{format} is not a supported image format; convert it to PNG or JPEG")]
    UnsupportedFormat { format: &'static str },
    #[error(
        "this {format} image needs {program}, which the server lacks; install {package} there, or \
         convert the image to PNG or JPEG"
    )]
    ConverterMissing { format: &'static str, program: &'static str, package: &'static str },
    #[error("the {what} could not be decoded: {reason}")]
    Undecodable { what: &'static str, reason: String },
    #[error(
        "the {what} has {} pixels ({size}); the limit is {}",
        grouped(size.pixels()),
        grouped(*limit)
    )]
    TooManyPixels { what: &'static str, size: Size, limit: u64 },
    #[error(
        "decoding the {what} takes at least {} MiB; the limit is {} MiB (--media-memory)",
        grouped(needed.div_ceil(MIB)),
        grouped(limit / MIB)
    )]
    TooMuchMemory { what: &'static str, needed: u64, limit: u64 },
    #[error(
        "the {what} is damaged, or decoding it takes more than the {} MiB that its size and \
         --media-memory allow",
        grouped(limit / MIB)
    )]
    DecoderFailed { what: &'static str, limit: u64 },
    #[error(
        "the image could not be decoded: the server's {program} did not read this {format} file \
         within {} MiB (--media-memory); convert it to PNG or JPEG",
        limit / MIB
    )]
    ConverterFailed { format: &'static str, program: &'static str, limit: u64 },
    #[error("the video runs past the limit of {} frames", grouped(*limit))]
    TooManyFrames { limit: u64 },
    #[error("the video is cut short: the last {lost:.1} s that its header declares are missing")]
    CutShort { lost: f64 },

    #[error(
        "video needs ffmpeg 5.1 or later, and the server has no `{program}` program on its PATH"
    )]
    ProgramMissing { program: &'static str },
    #[error("video needs ffmpeg 5.1 or later, and the server's is older")]
    FfmpegTooOld,
    #[error("the server could not {doing}: {source}")]
    System { doing: &'static str, source: io::Error },
    #[error("frame indices must ascend and stay below the video's {frames} frames")]
    BadIndices { frames: usize },
}

impl Error {
    /// Whether the server, rather than the request, has to change: a 5xx instead of a 4xx.
    pub fn is_server_fault(&self) -> bool {
        matches!(
            self,
            Self::ProgramMissing { .. }
                | Self::FfmpegTooOld
                | Self::System { .. }
                | Self::BadIndices { .. }
        )
    }

    /// Whether the same call could succeed with more memory.
    pub fn may_be_for_memory(&self) -> bool {
        matches!(self, Self::DecoderFailed { .. } | Self::ConverterFailed { .. })
    }

    pub(crate) fn bad_image(reason: impl Display) -> Self {
        Self::Undecodable { what: "image", reason: brief(reason) }
    }

    pub(crate) fn bad_video(reason: impl Display) -> Self {
        Self::Undecodable { what: "video", reason: brief(reason) }
    }

    pub(crate) fn unreachable(reason: impl Display) -> Self {
        Self::Unreachable { reason: brief(reason) }
    }
}

/// The start of a text that may quote the input at any length.
pub(crate) fn brief(text: impl Display) -> String {
    text.to_string().trim().chars().take_while(|&c| c != '\n').take(160).collect()
}

/// `1234567` as `1,234,567`.
fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}
