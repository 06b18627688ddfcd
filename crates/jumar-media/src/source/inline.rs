//! Data URLs and bare base64, in the many spellings that clients produce.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::general_purpose::{GeneralPurpose, PAD_INDIFFERENT};
use percent_encoding::percent_decode_str;

use crate::limits::check_length;
use crate::{Error, Limits};

/// How every JPEG starts in base64. It would otherwise pass for an absolute path.
pub(super) const JPEG_IN_BASE64: &str = "/9j/";

const BASE64: GeneralPurpose =
    GeneralPurpose::new(&STANDARD, PAD_INDIFFERENT.with_decode_allow_trailing_bits(true));

/// Decodes what follows `data:`. The media type is ignored: it is often absent or wrong.
pub(super) fn data_url(rest: &str, max_bytes: u64) -> Result<Vec<u8>, Error> {
    let (label, payload) = rest.split_once(',').ok_or(Error::BadBase64)?;
    if has(label, "base64") {
        return decode(payload, max_bytes);
    }
    check_length(percent_decode_str(payload).count() as u64, max_bytes)?;
    Ok(percent_decode_str(payload).collect())
}

/// Decodes what follows `data:`, if it is a list of frames. Only the label tells a list of one.
pub(super) fn frames(rest: &str, limits: &Limits) -> Option<Result<Vec<Vec<u8>>, Error>> {
    let (label, payload) = rest.split_once(',')?;
    let is_one = has(label, "video/jpeg") && payload.starts_with(JPEG_IN_BASE64);
    if !has(label, "base64") || !(is_one || payload.contains(',')) {
        return None;
    }
    let frames = payload.split_terminator(',');
    if frames.clone().count() > limits.max_listed_frames {
        return Some(Err(Error::TooManyFrames { limit: limits.max_listed_frames as u64 }));
    }
    Some(frames.map(|frame| decode(frame, limits.max_image_bytes)).collect())
}

fn has(label: &str, word: &str) -> bool {
    label.split(';').any(|part| part.trim().eq_ignore_ascii_case(word))
}

/// Decodes text that has no scheme, if it is base64.
pub(super) fn bare(text: &str, max_bytes: u64) -> Result<Vec<u8>, Error> {
    // Encoders break lines but add no spaces, and without its spaces most prose is valid base64.
    if text.contains(' ') {
        return Err(Error::NotAUrl);
    }
    decode(text, max_bytes).map_err(|error| match error {
        Error::BadBase64 => Error::NotAUrl,
        other => other,
    })
}

fn decode(text: &str, max_bytes: u64) -> Result<Vec<u8>, Error> {
    /// Symbols tidied at a time, so that the text is never copied whole. A multiple of four.
    const PIECE: usize = 4096;

    let mut symbols = percent_decode_str(text).filter_map(|symbol| match symbol {
        b'-' => Some(b'+'),
        b'_' => Some(b'/'),
        _ if symbol.is_ascii_whitespace() => None,
        _ => Some(symbol),
    });
    let length = symbols.clone().filter(|&symbol| symbol != b'=').count() as u64 * 3 / 4;
    check_length(length, max_bytes)?;

    // The decoder asks for room in whole groups of three bytes.
    let mut bytes = Vec::with_capacity(length as usize + 3);
    let mut piece = Vec::with_capacity(PIECE);
    loop {
        piece.clear();
        piece.extend(symbols.by_ref().take(PIECE));
        if piece.is_empty() {
            return Ok(bytes);
        }
        BASE64.decode_vec(&piece, &mut bytes).map_err(|_| Error::BadBase64)?;
    }
}
