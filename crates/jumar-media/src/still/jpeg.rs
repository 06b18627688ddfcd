//! JPEG, through `zune-jpeg` directly. The `image` crate's wrapper copies the file, and paints a
//! truncated picture grey.

use image::ColorType;
use image::metadata::Orientation;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::colour;
use super::header::{CUT_SHORT, Header};
use crate::Size;

type Decoder<'a> = JpegDecoder<ZCursor<&'a [u8]>>;

const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];
const START_OF_SCAN: u8 = 0xda;

pub(super) fn header(bytes: &[u8]) -> Result<Header, String> {
    let decoder = open(bytes, false)?;
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    Ok(Header::new(size(&decoder), 3, orientation))
}

pub(super) fn decode(mut bytes: Vec<u8>) -> Result<(Size, Vec<u8>), String> {
    let components = open(&bytes, false)?.info().map_or(0, |info| info.components);
    let Scans { has_end, coefficients } = Scans::of(&bytes);
    if has_end {
        return pixels(&bytes, false);
    }
    // A file with no end marker has all its pixels if what follows its last byte makes no
    // difference to them. The strict decoder catches most cuts by itself, but it also objects to
    // the harmless quirks of real cameras, so it gets only these files.
    bytes.pop_if(|last| *last == 0xff);
    let length = bytes.len();
    let mut ending_in = |filler: &[u8], strict| {
        bytes.splice(length.., [filler, &END_OF_IMAGE].concat());
        pixels(&bytes, strict).ok()
    };
    let filled = ending_in(&[0xb6; 16], false).map(|(_, pixels)| crc32fast::hash(&pixels));
    let plain = ending_in(&[], true).filter(|(_, pixels)| Some(crc32fast::hash(pixels)) == filled);
    plain.filter(|_| coefficients >= 64 * usize::from(components)).ok_or_else(|| CUT_SHORT.into())
}

fn pixels(bytes: &[u8], strict: bool) -> Result<(Size, Vec<u8>), String> {
    let mut decoder = open(bytes, strict)?;
    let (colour, output) = match decoder.input_colorspace() {
        Some(ColorSpace::Luma) => (ColorType::L8, ColorSpace::Luma),
        _ => (ColorType::Rgb8, ColorSpace::RGB),
    };
    decoder.set_options(decoder.options().jpeg_set_out_colorspace(output));
    let size = size(&decoder);
    let (mut buffer, pixels) = (vec![0; size.rgb_bytes() as usize], size.pixels() as usize);
    let decoded = decoder.decode_into(&mut buffer[..pixels * output.num_components()]);
    decoded.map_err(|error| error.to_string())?;
    colour::to_rgb(&mut buffer, pixels, colour)?;
    Ok((size, buffer))
}

/// What a file's markers say about how much of the picture it holds.
#[derive(Default)]
struct Scans {
    has_end: bool,
    /// How many of a block's coefficients, over all components, some scan gives in full. A
    /// progressive file that is cut between two scans decodes without an error, but blurred.
    coefficients: usize,
}

impl Scans {
    fn of(mut rest: &[u8]) -> Self {
        let mut scans = Self::default();
        while let Some(at) = rest.iter().position(|&byte| byte == 0xff) {
            rest = &rest[at + 1..];
            match *rest {
                [0xd9, ..] => return Self { has_end: true, ..scans },
                // These have no length: a byte of a scan, padding, a restart or the file's start.
                [0 | 1 | 0xff | 0xd0..=0xd8, ..] => {}
                // Skipping a segment skips its thumbnail too, which has an end marker of its own.
                [marker, high, low, ..] => {
                    let length = usize::from(u16::from_be_bytes([high, low]));
                    let Some((segment, after)) = rest[1..].split_at_checked(length) else { break };
                    if let (START_OF_SCAN, &[_, _, components, .., first, last, bits]) =
                        (marker, segment)
                        && bits & 0xf == 0
                    {
                        let each = usize::from(last.saturating_sub(first)) + 1;
                        scans.coefficients += usize::from(components) * each;
                    }
                    rest = after;
                }
                _ => break,
            }
        }
        scans
    }
}

fn open(bytes: &[u8], strict: bool) -> Result<Decoder<'_>, String> {
    let options = DecoderOptions::default()
        .set_strict_mode(strict)
        .set_max_width(u16::MAX.into())
        .set_max_height(u16::MAX.into());
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.decode_headers().map_err(|error| error.to_string())?;
    Ok(decoder)
}

fn size(decoder: &Decoder<'_>) -> Size {
    let (width, height) = decoder.dimensions().unwrap_or_default();
    Size { width: width as u32, height: height as u32 }
}
