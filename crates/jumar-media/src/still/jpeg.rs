//! JPEG, through `zune-jpeg` directly. The `image` crate's wrapper copies the file, paints a
//! truncated picture grey, and does not tell whether the coefficients will be held in memory.

use std::time::{Duration, Instant};

use image::ColorType;
use image::metadata::Orientation;
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::Header;
use crate::limits::MIB;
use crate::{Error, Size};

type Decoder<'a> = JpegDecoder<ZCursor<&'a [u8]>>;

pub(super) fn header(bytes: &[u8]) -> Result<Header, Error> {
    let mut decoder = open(bytes, false)?;
    let info = decoder.info().ok_or_else(|| Error::bad_image("it has no frame header"))?;
    let size = Size { width: info.width.into(), height: info.height.into() };

    let held_per_sample = match decoder.buffers_all_coefficients() {
        _ if info.sof.is_lossless() => 4.0,
        Some(false) => 0.0,
        // An i16 each, and a bit that marks it as not zero.
        _ if info.sof.is_progressive() => 2.125,
        _ => 4.0,
    };
    let samples = match decoder.raw_output().layout() {
        Some(planes) => planes.iter().map(|plane| plane.byte_size as u64).sum(),
        None => size.pixels() * u64::from(info.components),
    };
    let coefficients = (samples as f64 * held_per_sample) as u64;
    // A band of blocks being upsampled, and the padding of each plane to whole blocks.
    let edges = 1024 * u64::from(size.width) + 512 * u64::from(size.height);
    // EXIF, XMP and profiles are copied out of the file, and again when their pieces are joined.
    let metadata = 3 * scans_start(&mut decoder) as u64;

    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    Ok(Header {
        size,
        colour: if is_grey(&decoder) { ColorType::L8 } else { ColorType::Rgb8 },
        orientation: orientation.unwrap_or(Orientation::NoTransforms),
        scratch_bytes: coefficients + edges + metadata + MIB / 4,
    })
}

pub(super) fn decode(bytes: &[u8], samples: &mut [u8], limit: Duration) -> Result<(), Error> {
    // Only the strict decoder objects to running out of data, but it also objects to the harmless
    // quirks of real cameras. So it gets just the files whose end marker is missing. The search
    // skips the headers, where a thumbnail has an end marker of its own.
    let scans = bytes.get(scans_start(&mut open(bytes, false)?)..).unwrap_or_default();
    let has_end = scans.windows(2).rev().any(|pair| pair == [0xff, 0xd9]);

    let mut decoder = open(bytes, !has_end)?;
    let output = if is_grey(&decoder) { ColorSpace::Luma } else { ColorSpace::RGB };
    decoder.set_options(decoder.options().jpeg_set_out_colorspace(output));
    let start = Instant::now();
    decoder.set_cancel(move || start.elapsed() >= limit);
    decoder.decode_into(samples).map_err(|error| match error {
        DecodeErrors::Cancelled => Error::TimedOut { doing: "decoding the image", limit },
        _ if !has_end => Error::bad_image("it is cut short"),
        other => Error::bad_image(other),
    })
}

/// The most memory that decoding any JPEG embedded in `bytes` could take. A TIFF strip may be a
/// JPEG, which is decoded at the size that it claims for itself, whatever the TIFF header says.
pub(super) fn embedded_bytes(bytes: &[u8]) -> u64 {
    let costs = bytes.array_windows().filter_map(|window| match *window {
        [0xff, 0xc0..=0xc3, 0, length, 2..=16, h0, h1, w0, w1, components @ 1..=4]
            if length == 8 + 3 * components =>
        {
            // A height of zero is left for a later marker to settle.
            let height = u16::from_be_bytes([h0, h1]).wrapping_sub(1);
            let padded = |side: u16| u64::from(side) + 64;
            let pixels = padded(u16::from_be_bytes([w0, w1])) * padded(height);
            // A byte of output and at worst four of coefficient for each sample.
            Some(5 * pixels * u64::from(components))
        }
        _ => None,
    });
    costs.max().unwrap_or(0)
}

fn open(bytes: &[u8], strict: bool) -> Result<Decoder<'_>, Error> {
    let options = DecoderOptions::default()
        .set_strict_mode(strict)
        .set_max_width(u16::MAX.into())
        .set_max_height(u16::MAX.into());
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.decode_headers().map_err(Error::bad_image)?;
    Ok(decoder)
}

/// Where the headers end, for a decoder that has read no further.
fn scans_start(decoder: &mut Decoder<'_>) -> usize {
    decoder.inner_reader().position().unwrap_or(0) as usize
}

fn is_grey(decoder: &Decoder<'_>) -> bool {
    decoder.input_colorspace() == Some(ColorSpace::Luma)
}
