//! What the header of a picture's file says, whatever its format.

use image::metadata::Orientation;
use serde::{Deserialize, Serialize};

use crate::Size;

pub(super) const CUT_SHORT: &str = "it is cut short";

/// What a file says about itself.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Header {
    /// As stored, before `orientation` is applied.
    pub size: Size,
    /// What a pixel takes as the decoder writes it.
    pub pixel_bytes: u64,
    /// As EXIF numbers it, from 1 to 8.
    pub orientation: u8,
    /// Whether it is a kind of TIFF that only `ffmpeg` reads.
    pub needs_ffmpeg: bool,
}

impl Header {
    pub fn new(size: Size, pixel_bytes: u64, orientation: Option<Orientation>) -> Self {
        let orientation = orientation.unwrap_or(Orientation::NoTransforms).to_exif();
        Self { size, pixel_bytes, orientation, needs_ffmpeg: false }
    }

    pub fn upright_size(&self) -> Size {
        let Size { width, height } = self.size;
        // The orientations from 5 on include a quarter turn.
        if self.orientation >= 5 { Size { width: height, height: width } } else { self.size }
    }
}
