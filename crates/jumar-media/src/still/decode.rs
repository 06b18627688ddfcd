//! What a worker process does with a file. An error here is the reason, worded for the client.

use image::metadata::Orientation;
use image::{DynamicImage, ImageFormat, RgbImage};
use serde::{Deserialize, Serialize};

use super::format::{self, Format};
use super::{jpeg, png, raster, tiff};
use crate::{Frame, Size};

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

pub(super) fn header(bytes: Vec<u8>) -> Result<Header, String> {
    match prepare(bytes)? {
        (ImageFormat::Jpeg, bytes) => jpeg::header(&bytes),
        (ImageFormat::Tiff, bytes) => tiff::header(&bytes),
        (format, bytes) => raster::header(&bytes, format),
    }
}

/// Decodes a file, and turns it upright from `orientation`.
pub(super) fn frame(bytes: Vec<u8>, orientation: u8) -> Result<Frame, String> {
    let (size, pixels) = match prepare(bytes)? {
        (ImageFormat::Jpeg, bytes) => jpeg::decode(bytes),
        (ImageFormat::Tiff, bytes) => tiff::decode(bytes),
        (format, bytes) => raster::decode(&bytes, format),
    }?;
    let stored = RgbImage::from_raw(size.width, size.height, pixels).ok_or(CUT_SHORT)?;
    let mut image = DynamicImage::from(stored);
    image.apply_orientation(
        Orientation::from_exif(orientation).unwrap_or(Orientation::NoTransforms),
    );
    let size = Size { width: image.width(), height: image.height() };
    Frame::new(size, image.into_bytes()).ok_or_else(|| "it has no pixels".into())
}

/// The format, and the bytes to give to its decoder.
fn prepare(mut bytes: Vec<u8>) -> Result<(ImageFormat, Vec<u8>), String> {
    let Ok(Format::Own(mut format)) = Format::of(&bytes) else {
        return Err("it is in no known format".into());
    };
    if format == ImageFormat::Ico
        && let Some(start) = format::png_in_icon(&bytes)
    {
        bytes.drain(..start);
        format = ImageFormat::Png;
    }
    match format {
        ImageFormat::Png => png::mend_end(&mut bytes),
        // Some writers leave out the byte that pads the last chunk.
        ImageFormat::WebP => bytes.resize(bytes.len().next_multiple_of(2), 0),
        _ => {}
    }
    Ok((format, bytes))
}
