//! TIFF. The `tiff` crate unpacks the samples, and what they mean as colours is decided here.

use std::io::{Cursor, ErrorKind};
use std::num::NonZeroUsize;
use std::ops::Range;

use image::metadata::Orientation;
use tiff::TiffError;
use tiff::decoder::{DecodingResult, Limits};
use tiff::tags::Tag;

use super::colour::{lab_to_rgb, on_white};
use super::header::{CUT_SHORT, Header};
use super::jpeg;
use crate::Size;

type Decoder<'a> = tiff::decoder::Decoder<Cursor<&'a [u8]>>;

/// The values of `Compression` that the crate unpacks: none, fax group 4, LZW, JPEG, Deflate under
/// both its numbers, and PackBits.
const UNPACKED: [u16; 7] = [1, 4, 5, JPEG, 8, 32946, 32773];
const OLD_JPEG: u16 = 6;
const JPEG: u16 = 7;
/// The value of `PhotometricInterpretation` under which the crate leaves samples as they are.
const BLACK_IS_ZERO: u16 = 1;

/// What a pixel's first samples mean.
enum Colours {
    WhiteIsZero,
    BlackIsZero,
    Rgb,
    /// All the reds, then the greens, then the blues.
    Palette(Vec<u16>),
    Cmyk,
    YCbCr,
    Lab,
}

impl Colours {
    fn read(decoder: &mut Decoder) -> Result<Self, String> {
        Ok(match tag(decoder, Tag::PhotometricInterpretation).unwrap_or(BLACK_IS_ZERO) {
            0 => Self::WhiteIsZero,
            BLACK_IS_ZERO => Self::BlackIsZero,
            2 => Self::Rgb,
            3 => Self::Palette(decoder.get_tag_u16_vec(Tag::ColorMap).map_err(explain)?),
            5 => Self::Cmyk,
            6 => Self::YCbCr,
            8 => Self::Lab,
            _ => return Err("its colours are not grey, RGB, CMYK, YCbCr, Lab or a palette".into()),
        })
    }

    fn samples(&self) -> usize {
        match self {
            Self::WhiteIsZero | Self::BlackIsZero | Self::Palette(_) => 1,
            Self::Rgb | Self::YCbCr | Self::Lab => 3,
            Self::Cmyk => 4,
        }
    }

    /// A pixel's colour, given its samples as levels, and the first of them as it is stored.
    fn rgb(&self, level: impl Fn(usize) -> u8, index: impl Fn() -> usize) -> [u8; 3] {
        match self {
            Self::WhiteIsZero => [255 - level(0); 3],
            Self::BlackIsZero => [level(0); 3],
            Self::Rgb => [0, 1, 2].map(level),
            Self::Palette(map) => [0, 1, 2].map(|channel| {
                map.get(channel * (map.len() / 3) + index()).map_or(0, |&entry| (entry >> 8) as u8)
            }),
            Self::Cmyk => [0, 1, 2].map(|ink| {
                ((u16::from(255 - level(ink)) * u16::from(255 - level(3)) + 127) / 255) as u8
            }),
            Self::YCbCr => {
                let [y, blue, red] = [0, 1, 2].map(|sample| f32::from(level(sample)));
                let (blue, red) = (blue - 128.0, red - 128.0);
                let offsets = [1.402 * red, -0.344_136 * blue - 0.714_136 * red, 1.772 * blue];
                offsets.map(|offset| (y + offset + 0.5) as u8)
            }
            Self::Lab => lab_to_rgb(level(0), level(1) as i8, level(2) as i8),
        }
    }
}

pub(super) fn header(bytes: &[u8]) -> Result<Header, String> {
    let decoder = &mut open(bytes)?;
    let colours = Colours::read(decoder)?;
    let bits = tag(decoder, Tag::BitsPerSample).unwrap_or(1);
    let samples = tag(decoder, Tag::SamplesPerPixel).unwrap_or(1).min(8);
    let compression = tag(decoder, Tag::Compression).unwrap_or(1);
    let is_subsampled = matches!(colours, Colours::YCbCr)
        && compression != JPEG
        && tag(decoder, Tag::ChromaSubsampling) != Some(1);
    let is_ours = UNPACKED.contains(&compression) && bits.is_power_of_two() && !is_subsampled;
    let orientation = tag(decoder, Tag::Orientation).and_then(|n| Orientation::from_exif(n as u8));
    Ok(Header {
        needs_ffmpeg: !is_ours && whole_jpeg(decoder).is_none(),
        ..Header::new(size(decoder)?, u64::from(samples) * u64::from(bits).div_ceil(8), orientation)
    })
}

pub(super) fn decode(mut bytes: Vec<u8>) -> Result<(Size, Vec<u8>), String> {
    let decoder = &mut open(&bytes)?;
    if let Some(start) = whole_jpeg(decoder) {
        bytes.drain(..start.min(bytes.len()));
        return jpeg::decode(bytes);
    }
    let (size, colours) = (size(decoder)?, Colours::read(decoder)?);
    let bits = usize::from(tag(decoder, Tag::BitsPerSample).unwrap_or(1));
    let samples = usize::from(tag(decoder, Tag::SamplesPerPixel).unwrap_or(1));
    if samples < colours.samples() {
        return Err("its pixels have too few samples for their colours".into());
    }
    // An extra sample is of no stated use (0), or is alpha that the colours have (1) or have not
    // (2) been multiplied by.
    let extra = tag(decoder, Tag::ExtraSamples).unwrap_or(2);
    let alpha = if samples > colours.samples() { extra } else { 0 };

    for strip in reversed_strips(decoder).unwrap_or_default() {
        let strip = bytes.get_mut(strip).ok_or(CUT_SHORT)?;
        strip.iter_mut().for_each(|byte| *byte = byte.reverse_bits());
    }
    // The crate refuses palettes and some other colours, but gives the samples of any grey picture.
    mark_as_grey(&mut bytes).ok_or(CUT_SHORT)?;
    let mut unpacked = DecodingResult::U8(Vec::new());
    let layout = open(&bytes)?.read_image_to_buffer(&mut unpacked).map_err(explain)?;
    drop(bytes);

    // These strides count samples. A row of samples of under eight bits is padded to whole bytes.
    let stride = |bytes: Option<NonZeroUsize>| bytes.map_or(0, |n| 8 * n.get() / bits);
    let row_stride = stride(layout.row_stride);
    let (pixel_stride, sample_stride) =
        if layout.planes > 1 { (1, stride(layout.plane_stride)) } else { (samples, 1) };
    let samples = Samples::new(unpacked, bits);
    let mut pixels = Vec::with_capacity(size.rgb_bytes() as usize);
    for row in 0..size.height as usize {
        for column in 0..size.width as usize {
            let start = row * row_stride + column * pixel_stride;
            let level = |sample: usize| samples.level(start + sample * sample_stride);
            let [red, green, blue] = colours.rgb(level, || samples.stored(start));
            pixels.extend(match alpha {
                1 => [red, green, blue].map(|c| c.saturating_add(255 - level(colours.samples()))),
                2 => on_white([red, green, blue, level(colours.samples())]),
                _ => [red, green, blue],
            });
        }
    }
    Ok((size, pixels))
}

/// Where an ordinary JPEG file begins, in a TIFF of the old kind that scanners wrap around one.
fn whole_jpeg(decoder: &mut Decoder) -> Option<usize> {
    let is_old = tag(decoder, Tag::Compression) == Some(OLD_JPEG);
    decoder.find_tag_unsigned(Tag::Unknown(513)).ok()?.filter(|_| is_old)
}

/// The strips or tiles, if their bytes are filled from the lowest bit, as a fax's often are.
fn reversed_strips(decoder: &mut Decoder) -> Option<Vec<Range<usize>>> {
    tag(decoder, Tag::FillOrder).filter(|&order| order == 2)?;
    let mut either = |tags: [Tag; 2]| {
        tags.into_iter().find_map(|tag| decoder.find_tag_unsigned_vec::<usize>(tag).ok()?)
    };
    let starts = either([Tag::StripOffsets, Tag::TileOffsets])?;
    let lengths = either([Tag::StripByteCounts, Tag::TileByteCounts])?;
    Some(starts.into_iter().zip(lengths).map(|(start, length)| start..start + length).collect())
}

/// Samples of eight bits or fewer, packed from the top of each byte.
struct Samples {
    bytes: Vec<u8>,
    bits: usize,
}

impl Samples {
    /// Integers of over eight bits keep their highest eight, and floats run from zero to one.
    fn new(unpacked: DecodingResult, bits: usize) -> Self {
        fn narrow<T: Copy>(samples: Vec<T>, level: impl Fn(T) -> u8) -> Vec<u8> {
            samples.iter().copied().map(level).collect()
        }
        let unit = |sample: f64| (sample * 255.0).round() as u8;
        let bytes = match unpacked {
            DecodingResult::U8(bytes) => bytes,
            DecodingResult::U16(samples) => narrow(samples, |n| (n >> 8) as u8),
            DecodingResult::U32(samples) => narrow(samples, |n| (n >> 24) as u8),
            DecodingResult::U64(samples) => narrow(samples, |n| (n >> 56) as u8),
            DecodingResult::I8(samples) => narrow(samples, |n| n as u8 ^ 0x80),
            DecodingResult::I16(samples) => narrow(samples, |n| (n >> 8) as u8 ^ 0x80),
            DecodingResult::I32(samples) => narrow(samples, |n| (n >> 24) as u8 ^ 0x80),
            DecodingResult::I64(samples) => narrow(samples, |n| (n >> 56) as u8 ^ 0x80),
            DecodingResult::F16(samples) => narrow(samples, |x| unit(x.into())),
            DecodingResult::F32(samples) => narrow(samples, |x| unit(x.into())),
            DecodingResult::F64(samples) => narrow(samples, unit),
        };
        Self { bytes, bits: bits.min(8) }
    }

    fn stored(&self, index: usize) -> usize {
        let bit = index * self.bits;
        usize::from(self.bytes[bit / 8] << (bit % 8) >> (8 - self.bits))
    }

    /// A sample, from 0 to 255.
    fn level(&self, index: usize) -> u8 {
        match self.bits {
            8 => self.bytes[index],
            bits => (self.stored(index) * 255 / ((1 << bits) - 1)) as u8,
        }
    }
}

/// Sets the first picture's `PhotometricInterpretation` to [`BLACK_IS_ZERO`].
fn mark_as_grey(bytes: &mut [u8]) -> Option<()> {
    let is_big_endian = bytes.starts_with(b"MM");
    let number = |at: usize, length: usize| {
        let digits = bytes.get(at..)?.get(..length)?.iter();
        let push = |number: usize, &digit: &u8| number << 8 | usize::from(digit);
        Some(if is_big_endian { digits.fold(0, push) } else { digits.rfold(0, push) })
    };
    // BigTIFF has wider offsets, and a wider count of entries.
    let (word, count_bytes) = if number(2, 2)? == 43 { (8, 8) } else { (4, 2) };
    let directory = number(word, word)?;
    let count = number(directory, count_bytes)?;
    // Each entry is a tag, a type, a count and a value.
    let entries = (directory + count_bytes..bytes.len()).step_by(4 + 2 * word).take(count);
    let wanted = usize::from(Tag::PhotometricInterpretation.to_u16());
    let entry = entries.rev().find(|&entry| number(entry, 2) == Some(wanted))?;

    let short = if is_big_endian { u16::to_be_bytes } else { u16::to_le_bytes };
    let entry = bytes.get_mut(entry..)?.get_mut(..4 + 2 * word)?;
    entry[2..4].copy_from_slice(&short(tiff::tags::Type::SHORT.to_u16()));
    entry[4 + word..][..2].copy_from_slice(&short(BLACK_IS_ZERO));
    Some(())
}

fn open(bytes: &[u8]) -> Result<Decoder<'_>, String> {
    // The process has a limit of its own.
    Ok(Decoder::new(Cursor::new(bytes)).map_err(explain)?.with_limits(Limits::unlimited()))
}

fn size(decoder: &mut Decoder) -> Result<Size, String> {
    decoder.dimensions().map(|(width, height)| Size { width, height }).map_err(explain)
}

/// The first value of a tag.
fn tag(decoder: &mut Decoder, tag: Tag) -> Option<u16> {
    decoder.find_tag_unsigned_vec(tag).ok()??.first().copied()
}

fn explain(error: TiffError) -> String {
    match error {
        TiffError::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => CUT_SHORT.into(),
        TiffError::UnsupportedError(_) => {
            "this kind of TIFF is not supported; convert it to PNG or JPEG".into()
        }
        _ => "it is not a valid TIFF".into(),
    }
}
