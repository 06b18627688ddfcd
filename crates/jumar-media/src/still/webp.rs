//! What a WebP file's chunks say about its orientation and the cost of decoding it.

use image::metadata::Orientation;

use super::vp8l;
use crate::Size;
use crate::limits::MIB;

/// The decoder allocates the length that a lossy partition claims, in 24 bits, before reading it.
const LONGEST_PARTITION: u64 = 16 * MIB;
/// The tables of five prefix codes: 2 KiB each, and more for the symbols of over ten bits.
const CODE_GROUP_BYTES: u64 = 32 << 10;
const RIFF_HEADER: usize = 12;

/// Whether the file is shorter than it says. The decoder would not notice if only the orientation,
/// which comes last, were lost.
pub(super) fn is_cut_short(bytes: &[u8]) -> bool {
    let declared = bytes.get(4..).and_then(<[u8]>::first_chunk).map(|&n| u32::from_le_bytes(n));
    // The length leaves out the first eight bytes, and may count a last byte of padding.
    declared.is_none_or(|declared| (bytes.len() as u64) < u64::from(declared) + 7)
}

/// Read here because the decoder allocates whatever length the EXIF chunk claims, and does not
/// expect the JPEG-style prefix that some writers leave on it.
pub(super) fn orientation(bytes: &[u8]) -> Option<Orientation> {
    let exif = chunk(bytes, b"EXIF")?;
    Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(exif))
}

/// The most that the decoder holds beside its output.
pub(super) fn scratch_bytes(bytes: &[u8], canvas: Size) -> u64 {
    let has = |name| chunk(bytes, name).is_some();
    // Lossless data unpacks to RGBA, with up to a byte a pixel of transforms and their like.
    let lossless = if has(b"VP8L") { 5 } else { 0 };
    let alpha = if has(b"ALPH") { 6 } else { 0 };
    let animation = if has(b"ANMF") { 9 } else { 0 };
    // The YUV planes and the state of each macroblock.
    let lossy = largest_lossy_frame(bytes).map_or(0, |pixels| 2 * pixels + LONGEST_PARTITION);
    let codes = CODE_GROUP_BYTES * u64::from(most_code_groups(bytes, canvas));
    canvas.pixels().saturating_mul(lossless + alpha + animation).saturating_add(lossy + codes)
}

/// In pixels, padded to macroblocks. A lossy frame states a size of its own, and is compared with
/// the canvas only after it has been decoded.
fn largest_lossy_frame(bytes: &[u8]) -> Option<u64> {
    let side = |low, high| u64::from(u16::from_le_bytes([low, high]) & 0x3fff).next_multiple_of(16);
    let frames = bytes.array_windows::<18>().filter_map(|window| match *window {
        [b'V', b'P', b'8', b' ', .., 0x9d, 0x01, 0x2a, w0, w1, h0, h1] => {
            Some(side(w0, w1) * side(h0, h1))
        }
        _ => None,
    });
    frames.max()
}

/// The most groups of prefix codes in any lossless stream that the decoder might take. Chunks are
/// read on past their ends, since the decoder does not always hold an inner one to the outer.
fn most_code_groups(bytes: &[u8], canvas: Size) -> u32 {
    let from = |list, name| find(list, name).map(|(onwards, _)| onwards);
    let outer = bytes.get(RIFF_HEADER..).unwrap_or_default();
    // A frame of an animation has its place, its size and its timing, and then chunks of its own.
    let (frame, inner) = from(outer, b"ANMF").and_then(<[u8]>::split_first_chunk::<16>).unzip();
    let side = |n: &[u8]| 1 + u32::from_le_bytes([n[0], n[1], n[2], 0]);
    let frame = frame.map(|header| Size { width: side(&header[6..]), height: side(&header[9..]) });
    let groups = [Some(outer), inner].into_iter().flatten().flat_map(|list| {
        let alpha = |size: Option<Size>| vp8l::alpha_groups(from(list, b"ALPH")?, size?);
        [from(list, b"VP8L").and_then(vp8l::picture_groups), alpha(Some(canvas)), alpha(frame)]
    });
    groups.flatten().max().unwrap_or(0)
}

/// As much of the first top-level chunk called `name` as the file holds.
fn chunk<'a>(bytes: &'a [u8], name: &[u8; 4]) -> Option<&'a [u8]> {
    let (onwards, length) = find(bytes.get(RIFF_HEADER..)?, name)?;
    Some(onwards.get(..length).unwrap_or(onwards))
}

/// Everything from the body of the first chunk called `name` on, and the length that it claims.
fn find<'a>(mut rest: &'a [u8], name: &[u8; 4]) -> Option<(&'a [u8], usize)> {
    loop {
        let (found, after) = rest.split_first_chunk()?;
        let (length, body) = after.split_first_chunk()?;
        let length = u32::from_le_bytes(*length) as usize;
        if found == name {
            return Some((body, length));
        }
        rest = body.get(length..)?.get(length % 2..)?;
    }
}
