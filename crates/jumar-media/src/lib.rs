//! Turns a URL into bytes, and bytes into upright RGB frames of the size that the caller chooses.
//!
//! This crate is internal to jumar; its API changes without notice.
//!
//! The input comes from strangers, so every decoder runs in a child process that the kernel holds
//! to [`Limits::max_decode_bytes`]. Each step says beforehand how much [`Memory`] it should be
//! allowed. Every call blocks.

mod error;
mod frame;
mod limits;
mod program;
mod source;
mod still;
mod video;

pub use error::Error;
pub use frame::{Filter, Frame, Size};
pub use limits::{Limits, Memory};
pub use source::{Access, is_inline, read, read_frames};
pub use still::{Image, ImageDecoder};
pub use video::{Probe, Timeline, Video, ffmpeg_version};

const MIB: u64 = 1 << 20;
