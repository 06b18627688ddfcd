//! What one image or video may cost.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::MIB;
use crate::{Error, Size};

/// How often a wait for a child process looks at its [`Deadline`].
pub(crate) const POLL: Duration = Duration::from_millis(20);

/// Bounds on one image or video. The defaults sit above what phones and scanners produce.
#[derive(Clone, Debug)]
pub struct Limits {
    /// The size of an image file.
    pub max_image_bytes: u64,
    /// The size of a video file.
    pub max_video_bytes: u64,
    /// The pixels of an image or a video frame, before any resizing.
    pub max_pixels: u64,
    /// The memory that one call may take. The child processes that it runs are held to this.
    pub max_decode_bytes: u64,
    /// The call will be made again with more memory if it fails, so it need not make do.
    pub may_retry: bool,
    /// The frames of a video, before any sampling.
    pub max_source_frames: u64,
    /// The frames of a video that is sent as a list of pictures.
    pub max_listed_frames: usize,
    /// The time for a download, from the name lookup to the last byte, redirects included.
    pub fetch_timeout: Duration,
    /// The time for one pass over a video, or for an image.
    pub decode_timeout: Duration,
    /// Set this to end a call's child process, and make the call return.
    pub cancelled: Arc<AtomicBool>,
}

/// What a step of decoding needs as its [`Limits::max_decode_bytes`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    /// With less, the step is sure to fail.
    pub least: u64,
    /// Enough for most files. More is worth waiting for only once this has failed.
    pub usual: u64,
    /// Enough for any file that is as large as its header says.
    pub ample: u64,
}

impl Memory {
    /// The most to allow the step out of `available`, or a refusal if that cannot be enough.
    pub fn within(self, what: &'static str, available: u64) -> Result<u64, Error> {
        if self.least > available {
            return Err(Error::TooMuchMemory { what, needed: self.least, limit: available });
        }
        Ok(self.ample.min(available))
    }

    /// Enough for either step.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        Self {
            least: self.least.max(other.least),
            usual: self.usual.max(other.usual),
            ample: self.ample.max(other.ample),
        }
    }

    /// This memory, with `bytes` more.
    #[must_use]
    pub fn plus(self, bytes: u64) -> Self {
        Self { least: self.least + bytes, usual: self.usual + bytes, ample: self.ample + bytes }
    }
}

/// Tells when to give up on a child process.
pub(crate) struct Deadline<'a> {
    limits: &'a Limits,
    began: Instant,
}

impl Deadline<'_> {
    pub fn check(&self) -> Result<(), Error> {
        let limit = self.limits.decode_timeout;
        if self.limits.cancelled.load(Ordering::Relaxed) {
            Err(Error::Cancelled)
        } else if self.began.elapsed() >= limit {
            Err(Error::TimedOut { doing: "decoding the file", limit })
        } else {
            Ok(())
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_image_bytes: 128 * MIB,
            max_video_bytes: 256 * MIB,
            // A 200-megapixel photo fits, and so do the two copies that turning it upright takes.
            max_pixels: 250_000_000,
            max_decode_bytes: 2048 * MIB,
            may_retry: false,
            // Half an hour at 60 frames a second.
            max_source_frames: 108_000,
            max_listed_frames: 2048,
            fetch_timeout: Duration::from_secs(30),
            decode_timeout: Duration::from_secs(120),
            cancelled: Arc::default(),
        }
    }
}

impl Limits {
    /// These limits, with `bytes` of memory.
    #[must_use]
    pub fn with_memory(&self, bytes: u64) -> Self {
        Self { max_decode_bytes: bytes, ..self.clone() }
    }

    pub(crate) fn deadline(&self) -> Deadline<'_> {
        Deadline { limits: self, began: Instant::now() }
    }

    pub(crate) fn check_pixels(&self, what: &'static str, size: Size) -> Result<(), Error> {
        if size.pixels() > self.max_pixels {
            return Err(Error::TooManyPixels { what, size, limit: self.max_pixels });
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
