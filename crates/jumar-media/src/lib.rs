//! Turns a URL into bytes, and bytes into upright RGB frames of the size that the caller chooses.
//!
//! This crate is internal to jumar; its API changes without notice.
//!
//! The input comes from strangers, so each step can be priced before it is taken: [`read`] stops at
//! a byte count, [`Image::open`] and [`Video::open`] say what decoding will cost, and
//! [`Frame::resize_bytes`] does the same for resizing. Every call blocks.

mod error;
mod frame;
mod limits;
mod source;
mod still;
mod video;

pub use error::Error;
pub use frame::{Filter, Frame, Size};
pub use limits::Limits;
pub use source::{Access, is_inline, read};
pub use still::Image;
pub use video::{Video, ffmpeg_version};
