//! Every format but JPEG and TIFF, through the `image` crate.

use std::io::{Cursor, ErrorKind};

use image::metadata::Orientation;
use image::{ImageDecoder, ImageError, ImageFormat, ImageReader};

use super::colour;
use super::header::{CUT_SHORT, Header};
use crate::Size;

pub(super) fn header(bytes: &[u8], format: ImageFormat) -> Result<Header, String> {
    if format == ImageFormat::WebP && webp_is_cut_short(bytes) {
        return Err(CUT_SHORT.into());
    }
    let mut decoder = open(bytes, format)?;
    // A damaged EXIF block is no reason to refuse the picture. Some writers leave JPEG's prefix on.
    let exif = decoder.exif_metadata().ok().flatten().unwrap_or_default();
    let orientation = Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(&exif));
    Ok(Header::new(size(&decoder), decoder.color_type().bytes_per_pixel().into(), orientation))
}

pub(super) fn decode(bytes: &[u8], format: ImageFormat) -> Result<(Size, Vec<u8>), String> {
    let decoder = open(bytes, format)?;
    let (size, colour, length) = (size(&decoder), decoder.color_type(), decoder.total_bytes());
    // One buffer serves both the decoder's layout and RGB.
    let mut buffer = vec![0; length.max(size.rgb_bytes()) as usize];
    decoder.read_image(&mut buffer[..length as usize]).map_err(explain)?;
    colour::to_rgb(&mut buffer, size.pixels() as usize, colour)?;
    Ok((size, buffer))
}

fn open(bytes: &[u8], format: ImageFormat) -> Result<impl ImageDecoder, String> {
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    // The process has a limit of its own.
    reader.no_limits();
    reader.into_decoder().map_err(explain)
}

fn size(decoder: &impl ImageDecoder) -> Size {
    let (width, height) = decoder.dimensions();
    Size { width, height }
}

/// The decoder would not notice if only the orientation, which comes last, were lost.
fn webp_is_cut_short(bytes: &[u8]) -> bool {
    let declared = bytes.get(4..).and_then(<[u8]>::first_chunk).map(|&n| u32::from_le_bytes(n));
    // The length leaves out the first eight bytes.
    declared.is_none_or(|declared| (bytes.len() as u64) < u64::from(declared) + 8)
}

fn explain(error: ImageError) -> String {
    match error {
        ImageError::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => CUT_SHORT.into(),
        other => other.to_string(),
    }
}
