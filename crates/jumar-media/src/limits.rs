//! What one image or video may cost.

use std::time::Duration;

use crate::{Error, Size};

pub(crate) const MIB: u64 = 1 << 20;

/// Bounds on one image or video. The defaults sit above what phones and scanners produce.
#[derive(Clone, Debug)]
pub struct Limits {
    /// The size of an image file.
    pub max_image_bytes: u64,
    /// The size of a video file.
    pub max_video_bytes: u64,
    /// The pixels of an image or a video frame, before any resizing.
    pub max_pixels: u64,
    /// The memory that decoding an image or a video frame may take.
    pub max_decode_bytes: u64,
    /// The frames of a video, before any sampling.
    pub max_source_frames: u64,
    /// The time for a download, from the name lookup to the last byte, redirects included.
    pub fetch_timeout: Duration,
    /// The time for one pass over a video, or for a JPEG, whose many scans can make it slow.
    pub decode_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_image_bytes: 128 * MIB,
            max_video_bytes: 256 * MIB,
            // A 200-megapixel photo fits, and so do the two copies that turning it upright takes.
            max_pixels: 250_000_000,
            max_decode_bytes: 2048 * MIB,
            // Half an hour at 60 frames a second.
            max_source_frames: 108_000,
            fetch_timeout: Duration::from_secs(30),
            decode_timeout: Duration::from_secs(120),
        }
    }
}

impl Limits {
    /// The memory that an `ffmpeg` process may allocate, enforced on Linux. It counts against the
    /// server's cgroup but not its resident size.
    pub fn ffmpeg_bytes(&self) -> u64 {
        // Beyond the frame in hand, a decoder keeps up to sixteen for reference: 400 MB at 4K in
        // ten bits.
        self.max_decode_bytes.saturating_add(512 * MIB)
    }

    pub(crate) fn check_pixels(&self, what: &'static str, size: Size) -> Result<(), Error> {
        if size.pixels() > self.max_pixels {
            return Err(Error::TooManyPixels { what, size, limit: self.max_pixels });
        }
        Ok(())
    }

    pub(crate) fn check_memory(&self, what: &'static str, needed: u64) -> Result<(), Error> {
        if needed > self.max_decode_bytes {
            return Err(Error::TooMuchMemory { what, needed, limit: self.max_decode_bytes });
        }
        Ok(())
    }
}

/// Refuses a file that is empty or longer than `limit`.
pub(crate) fn check_length(bytes: u64, limit: u64) -> Result<(), Error> {
    match bytes {
        0 => Err(Error::Empty),
        _ if bytes > limit => Err(Error::TooManyBytes { bytes, limit }),
        _ => Ok(()),
    }
}
