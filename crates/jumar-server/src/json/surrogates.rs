//! Halves of surrogate pairs.
//!
//! JavaScript, Java and C# cut strings between UTF-16 units, so a text that was shortened can end in
//! half an emoji. No Rust string can hold that, and a refusal would come again on each later turn of
//! the conversation. So it becomes U+FFFD, which is as long in either spelling.

use std::ops::Range;

const HIGH: Range<u16> = 0xd800..0xdc00;
const LOW: Range<u16> = 0xdc00..0xe000;

/// Replaces each unpaired surrogate in the text of some JSON.
pub fn mend(json: &mut [u8]) {
    let mut at = 0;
    while let Some(gap) = json[at..].iter().position(|&byte| byte == b'\\' || byte == 0xed) {
        at += gap;
        let Some((unit, replacement)) = surrogate(&json[at..]) else {
            // The second of two backslashes begins no escape.
            at += if json[at..].starts_with(br"\\") { 2 } else { 1 };
            continue;
        };
        let end = at + replacement.len();
        match surrogate(&json[end..]) {
            Some((next, spelling)) if HIGH.contains(&unit) && LOW.contains(&next) => {
                at = end + spelling.len();
            }
            _ => {
                json[at..end].copy_from_slice(replacement);
                at = end;
            }
        }
    }
}

/// Does the same to JSON that came inside a string.
pub fn mend_text(json: String) -> String {
    let mut bytes = json.into_bytes();
    mend(&mut bytes);
    String::from_utf8(bytes).expect("only ASCII was replaced, and by ASCII")
}

/// The surrogate that `bytes` begin with, and U+FFFD spelled in the same way.
fn surrogate(bytes: &[u8]) -> Option<(u16, &'static [u8])> {
    match *bytes {
        [b'\\', b'u', b'd' | b'D', ..] => {
            let unit = u16::from_str_radix(str::from_utf8(bytes.get(2..6)?).ok()?, 16).ok()?;
            (unit >= HIGH.start).then_some((unit, br"\ufffd"))
        }
        // Encoders that do not check write a surrogate as they would any other code point.
        [0xed, second @ 0xa0..=0xbf, third @ 0x80..=0xbf, ..] => {
            let unit = 0xd000 | u16::from(second & 0x3f) << 6 | u16::from(third & 0x3f);
            Some((unit, "\u{fffd}".as_bytes()))
        }
        _ => None,
    }
}
