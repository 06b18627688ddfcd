//! What reading a TIFF file's tags will cost. The decoder does that before it takes any limit, and
//! allocates up to 256 MiB for each.

use crate::Error;

/// Enough for the offsets and lengths of 65,000 strips or tiles.
const MAX_VALUES: u64 = 1 << 17;
/// A value is read into an enum of 32 bytes, and then copied out.
const VALUE_BYTES: u64 = 48;

/// This tag can be long, and so can XMP and those after it, but the decoder reads none of them.
const DESCRIPTION: u32 = 270;
const XMP: u32 = 700;

/// The memory that the first image's tags take, or a refusal if they claim too much.
pub(super) fn tag_bytes(bytes: &[u8]) -> Result<u64, Error> {
    match values(bytes) {
        None => Err(Error::bad_image("it is cut short")),
        Some(values @ ..=MAX_VALUES) => Ok(values * VALUE_BYTES),
        Some(values) => Err(Error::bad_image(format!(
            "its tags have {values} values, and the limit is {MAX_VALUES}"
        ))),
    }
}

fn values(bytes: &[u8]) -> Option<u64> {
    let number = |at: usize, length: usize| {
        let digits = bytes.get(at..)?.get(..length)?.iter();
        let push = |number: u32, &digit: &u8| number << 8 | u32::from(digit);
        Some(if bytes.starts_with(b"MM") { digits.fold(0, push) } else { digits.rfold(0, push) })
    };
    let directory = number(4, 4)? as usize;
    // Each entry is a tag, a type, a count, and the value or its offset.
    let entries = (directory + 2..).step_by(12).take(number(directory, 2)? as usize);
    let counts = entries.map(|entry| match number(entry, 2)? {
        DESCRIPTION | XMP.. => Some(0),
        _ => number(entry + 4, 4).map(u64::from),
    });
    counts.sum()
}
