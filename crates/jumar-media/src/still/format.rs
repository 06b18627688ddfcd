//! Telling a file's format from its first bytes.

use image::ImageFormat::{self, Bmp, Gif, Ico, Jpeg, Png, Pnm, Tiff, WebP};

use super::header::CUT_SHORT;
use crate::Error;

/// A format, by what reads it. The names are for errors.
pub(super) enum Format {
    /// The decoders that are built in.
    Own(ImageFormat),
    /// libheif, or for the simplest files `ffmpeg`.
    Heif(&'static str),
    Ffmpeg(&'static str),
}

impl Format {
    pub fn of(bytes: &[u8]) -> Result<Self, Error> {
        let start = &bytes[..bytes.len().min(1024)];
        let mentions = |text: &[u8]| start.windows(text.len()).any(|window| window == text);
        // `ffmpeg` paints what is missing from these formats without a word.
        let ending_in =
            |marker: &[u8], name| match bytes.windows(marker.len()).rfind(|it| *it == marker) {
                Some(_) => Ok(Self::Ffmpeg(name)),
                None => Err(Error::bad_image(CUT_SHORT)),
            };
        Ok(match start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start) {
            [_, _, _, _, b'f', b't', b'y', b'p', a, b, c, d, ..] => match &[*a, *b, *c, *d] {
                b"avif" | b"avis" => Self::Heif("AVIF"),
                b"mif1" | b"msf1" if mentions(b"avif") => Self::Heif("AVIF"),
                b"heic" | b"heix" | b"hevc" | b"hevx" | b"mif1" | b"msf1" => Self::Heif("HEIC"),
                _ => return Err(Error::NotAnImage),
            },
            [0xff, 0x0a, ..] | [0, 0, 0, 12, b'J', b'X', b'L', b' ', ..] => Self::Ffmpeg("JPEG XL"),
            [0xff, 0x4f, 0xff, 0x51, ..] | [0, 0, 0, 12, b'j', b'P', b' ', b' ', ..] => {
                ending_in(b"\xff\xd9", "JPEG 2000")?
            }
            [0xff, 0xd8, 0xff, 0xf7, ..] => ending_in(b"\xff\xd9", "JPEG-LS")?,
            [b'8', b'B', b'P', b'S', ..] => Self::Ffmpeg("Photoshop"),
            [b'q', b'o', b'i', b'f', ..] => ending_in(b"\0\0\0\0\0\0\0\x01", "QOI")?,
            // BigTIFF.
            [b'I', b'I', 43, 0, ..] | [b'M', b'M', 0, 43, ..] => Self::Own(Tiff),
            [b'%', b'P', b'D', b'F', ..] => return Err(Error::UnsupportedFormat { format: "PDF" }),
            text if text.trim_ascii_start().starts_with(b"<") && mentions(b"<svg") => {
                return Err(Error::UnsupportedFormat { format: "SVG" });
            }
            _ => match image::guess_format(bytes) {
                Ok(format @ (Png | Jpeg | WebP | Gif | Bmp | Tiff | Ico | Pnm)) => {
                    Self::Own(format)
                }
                _ => return Err(Error::NotAnImage),
            },
        })
    }
}

/// Where the widest PNG in an icon file starts. The icon decoder takes only PNGs that are RGBA, so
/// it goes to the PNG decoder directly.
pub(super) fn png_in_icon(bytes: &[u8]) -> Option<usize> {
    let count = u16::from_le_bytes(*bytes.get(4..)?.first_chunk()?);
    let (entries, _) = bytes.get(6..)?.as_chunks::<16>();
    let pngs = entries.iter().take(count.into()).filter_map(|&[width, .., a, b, c, d]| {
        let start = u32::from_le_bytes([a, b, c, d]) as usize;
        // A width of 256 is stored as zero.
        bytes.get(start..)?.starts_with(b"\x89PNG").then_some((width.wrapping_sub(1), start))
    });
    pngs.max_by_key(|&(width, _)| width).map(|(_, start)| start)
}
