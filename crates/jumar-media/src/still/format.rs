//! Telling a file's format from its first bytes.

use image::ImageFormat::{self, Bmp, Gif, Ico, Jpeg, Png, Pnm, Tiff, WebP};

use crate::Error;

/// The format, and the part of `bytes` to give to its decoder.
pub(super) fn identify(bytes: &[u8]) -> Result<(ImageFormat, &[u8]), Error> {
    if let Some(format) = known_but_unsupported(bytes) {
        return Err(Error::UnsupportedFormat { format });
    }
    match image::guess_format(bytes) {
        Ok(Ico) => Ok(png_in_icon(bytes).map_or((Ico, bytes), |png| (Png, png))),
        Ok(format @ (Png | Jpeg | WebP | Gif | Bmp | Tiff | Pnm)) => Ok((format, bytes)),
        _ => Err(Error::NotAnImage),
    }
}

/// Names the files that people take for ordinary pictures, so that they learn what to convert.
fn known_but_unsupported(bytes: &[u8]) -> Option<&'static str> {
    let start = &bytes[..bytes.len().min(1024)];
    let mentions = |text: &[u8]| start.windows(text.len()).any(|window| window == text);
    match start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start) {
        [_, _, _, _, b'f', b't', b'y', b'p', brand @ ..] => match brand.get(..4)? {
            b"avif" | b"avis" => Some("AVIF"),
            b"mif1" | b"msf1" if mentions(b"avif") => Some("AVIF"),
            b"heic" | b"heix" | b"hevc" | b"hevx" | b"mif1" | b"msf1" => Some("HEIC"),
            _ => None,
        },
        [b'%', b'P', b'D', b'F', ..] => Some("PDF"),
        [0xff, 0x0a, ..] | [0, 0, 0, 12, b'J', b'X', b'L', b' ', ..] => Some("JPEG XL"),
        [0, 0, 0, 12, b'j', b'P', b' ', b' ', ..] => Some("JPEG 2000"),
        text if text.trim_ascii_start().starts_with(b"<") && mentions(b"<svg") => Some("SVG"),
        _ => None,
    }
}

/// The widest PNG in an icon file. The icon decoder would read it with no bound on its compressed
/// metadata, so it goes to the PNG decoder directly.
fn png_in_icon(bytes: &[u8]) -> Option<&[u8]> {
    let count = u16::from_le_bytes(*bytes.get(4..)?.first_chunk()?);
    let (entries, _) = bytes.get(6..)?.as_chunks::<16>();
    let pngs = entries.iter().take(count.into()).filter_map(|&[width, .., a, b, c, d]| {
        let image = bytes.get(u32::from_le_bytes([a, b, c, d]) as usize..)?;
        // A width of 256 is stored as zero.
        image.starts_with(b"\x89PNG").then_some((width.wrapping_sub(1), image))
    });
    pngs.max_by_key(|&(width, _)| width).map(|(_, png)| png)
}
