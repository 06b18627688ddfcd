//! Every format but JPEG, through the `image` crate.

use std::io::{Cursor, ErrorKind};

use image::metadata::Orientation;
use image::{ImageDecoder, ImageError, ImageFormat, ImageReader};

use super::{Header, jpeg, tiff, webp};
use crate::limits::MIB;
use crate::{Error, Size};

pub(super) fn header(bytes: &[u8], format: ImageFormat) -> Result<Header, Error> {
    if format == ImageFormat::WebP && webp::is_cut_short(bytes) {
        return Err(Error::bad_image("it is cut short"));
    }
    let tags = if format == ImageFormat::Tiff { tiff::tag_bytes(bytes)? } else { 0 };
    let mut decoder = open(bytes, format)?;
    let (width, height) = decoder.dimensions();
    let size = Size { width, height };
    let colour = decoder.color_type();
    // A damaged EXIF block is no reason to refuse the picture.
    let orientation = match format {
        ImageFormat::WebP => webp::orientation(bytes),
        _ => decoder.orientation().ok(),
    };

    let stored = stored_bytes(&decoder);
    let by_format = match format {
        ImageFormat::WebP => webp::scratch_bytes(bytes, size),
        // The whole image is decoded as stored, then copied out.
        ImageFormat::Tiff => stored.saturating_add(jpeg::embedded_bytes(bytes) + tags),
        // A first frame smaller than the canvas is decoded apart, by way of its palette indices.
        ImageFormat::Gif => stored.saturating_add(size.pixels()),
        _ => 0,
    };
    let rows = 16 * u64::from(width) * u64::from(colour.bytes_per_pixel());
    Ok(Header {
        size,
        colour,
        orientation: orientation.unwrap_or(Orientation::NoTransforms),
        // What is read under the allowance is often copied once.
        scratch_bytes: by_format.saturating_add(rows + 2 * allowance(bytes, format)),
    })
}

pub(super) fn decode(bytes: &[u8], format: ImageFormat, samples: &mut [u8]) -> Result<(), Error> {
    let mut decoder = open(bytes, format)?;
    // TIFF and GIF count their own copy of the pixels against the limit.
    let limit = stored_bytes(&decoder).saturating_add(allowance(bytes, format));
    decoder.set_limits(at_most(limit)).map_err(explain)?;
    decoder.read_image(samples).map_err(explain)
}

fn open(bytes: &[u8], format: ImageFormat) -> Result<impl ImageDecoder, Error> {
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(at_most(allowance(bytes, format)));
    reader.into_decoder().map_err(explain)
}

/// What a decoder may spend on parts of the file that it reads whole.
fn allowance(bytes: &[u8], format: ImageFormat) -> u64 {
    let length = bytes.len() as u64;
    MIB + match format {
        // Text and colour profiles. The profile is compressed, and could swell a thousandfold.
        ImageFormat::Png => (4 * length).min(16 * MIB),
        // Compressed strips and partitions.
        ImageFormat::Tiff | ImageFormat::WebP => length,
        _ => 0,
    }
}

/// The size of the pixels before conversion, which for CMYK is more than the decoder's output.
fn stored_bytes(decoder: &impl ImageDecoder) -> u64 {
    let (width, height) = decoder.dimensions();
    let bytes_per_pixel = decoder.original_color_type().bits_per_pixel().div_ceil(8);
    let stored = Size { width, height }.pixels().saturating_mul(bytes_per_pixel.into());
    stored.max(decoder.total_bytes())
}

fn at_most(bytes: u64) -> image::Limits {
    let mut limits = image::Limits::no_limits();
    limits.max_alloc = Some(bytes);
    limits
}

fn explain(error: ImageError) -> Error {
    match error {
        ImageError::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => {
            Error::bad_image("it is cut short")
        }
        ImageError::Limits(_) => Error::bad_image("a part of it is too large for the whole"),
        other => Error::bad_image(other),
    }
}
