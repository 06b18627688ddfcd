//! What a worker process does with a file. An error here is the reason, worded for the client.

use image::metadata::Orientation;
use image::{DynamicImage, ImageFormat, RgbImage};

use super::format::{self, Format};
use super::header::{CUT_SHORT, Header};
use super::{jpeg, png, raster, tiff};
use crate::{Frame, Size};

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
