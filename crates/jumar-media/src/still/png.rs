//! A PNG that has lost its end but none of its pixels, which browsers show.

const SIGNATURE: usize = 8;
const END: &[u8] = b"\0\0\0\0IEND\xae\x42\x60\x82";

/// Ends a file that breaks off. The decoder still refuses it if any pixels are missing.
pub(super) fn mend_end(bytes: &mut Vec<u8>) {
    // A chunk is a length, a name, that many bytes, and a checksum of the name and those bytes.
    let mut start = SIGNATURE;
    while let Some(&[a, b, c, d, ref name @ ..]) =
        bytes.get(start..).and_then(<[u8]>::first_chunk::<8>)
    {
        let data_end = start + 8 + u32::from_be_bytes([a, b, c, d]) as usize;
        if data_end + 4 <= bytes.len() {
            if name == b"IEND" {
                return;
            }
            start = data_end + 4;
        } else if name == b"IDAT" {
            bytes.truncate(data_end);
            let length = (bytes.len() - start - 8) as u32;
            bytes[start..][..4].copy_from_slice(&length.to_be_bytes());
            bytes.extend(crc32fast::hash(&bytes[start + 4..]).to_be_bytes());
            start = bytes.len();
        } else {
            break;
        }
    }
    bytes.truncate(start);
    bytes.extend(END);
}
