//! What the boxes of a HEIC or AVIF file say about its main picture.

use super::header::Header;
use crate::{Error, Size};

/// The main picture's size as it is shown. The programs that decode it turn it upright too.
pub(super) fn header(bytes: &[u8]) -> Result<Header, Error> {
    let picture = Picture::read(bytes).ok_or_else(|| Error::bad_image("it has no main picture"))?;
    // Samples of over eight bits are converted to sixteen.
    Ok(Header::new(picture.size, 8, None))
}

/// Whether the file is a single coded picture that is shown as it is stored. `ffmpeg` silently
/// leaves out the transparency, the turns or the other tiles of any other, by its version.
pub(super) fn is_plain(bytes: &[u8]) -> bool {
    Picture::read(bytes).is_some_and(|picture| picture.is_plain)
}

struct Picture {
    size: Size,
    is_plain: bool,
}

impl Picture {
    fn read(bytes: &[u8]) -> Option<Self> {
        // The content of `meta`, `pitm`, `ispe` and `ipma` begins with a version and flags.
        let meta = find(bytes, b"meta")?.get(4..)?;
        let (main, lists) = (number(find(meta, b"pitm")?.get(4..)?), find(meta, b"iprp")?);
        let properties: Vec<_> = boxes(find(lists, b"ipco")?).take(1 << 12).collect();
        let (mut size, mut is_moved, mut is_coded) = (None, false, false);
        for index in properties_of(main, find(lists, b"ipma")?)? {
            let Some(&(name, content)) = index.checked_sub(1).and_then(|i| properties.get(i))
            else {
                continue;
            };
            let word = |index: usize| content.get(4 * index..4 * index + 4).map(number);
            match name {
                b"ispe" => size = Some((word(1)?, word(2)?)),
                // A crop, whose sides are fractions.
                b"clap" => {
                    let cropped =
                        (word(0)?.checked_div(word(1)?)?, word(2)?.checked_div(word(3)?)?);
                    is_moved |= size.replace(cropped) != Some(cropped);
                }
                b"irot" => {
                    let quarters = content.first()? & 3;
                    size = size.map(|(w, h)| if quarters % 2 == 1 { (h, w) } else { (w, h) });
                    is_moved |= quarters != 0;
                }
                b"imir" => is_moved = true,
                // A grid of tiles has no decoder's settings of its own.
                b"av1C" | b"hvcC" => is_coded = true,
                _ => {}
            }
        }
        let has_layers = properties.iter().any(|(name, _)| *name == b"auxC");
        let (width, height) = size?;
        Some(Self { size: Size { width, height }, is_plain: is_coded && !is_moved && !has_layers })
    }
}

/// The properties that the content of an `ipma` box gives to an item, counted from one.
fn properties_of(item: u32, associations: &[u8]) -> Option<impl Iterator<Item = usize>> {
    let (&[version, _, _, flags, ..], mut rest) = associations.split_first_chunk::<8>()?;
    let (id_bytes, index_bytes) = (if version == 0 { 2 } else { 4 }, 1 + usize::from(flags & 1));
    loop {
        let (id, after) = rest.split_at_checked(id_bytes)?;
        let (&count, after) = after.split_first()?;
        let (indices, after) = after.split_at_checked(usize::from(count) * index_bytes)?;
        if number(id) == item {
            // The highest bit marks a property as essential.
            let mask = (1 << (8 * index_bytes - 1)) - 1;
            return Some(
                indices.chunks(index_bytes).map(move |index| number(index) as usize & mask),
            );
        }
        rest = after;
    }
}

/// The name and the content of each box in a list.
fn boxes(mut rest: &[u8]) -> impl Iterator<Item = (&[u8; 4], &[u8])> {
    std::iter::from_fn(move || {
        let (whole, after) = rest.split_at_checked(number(rest.get(..4)?) as usize)?;
        rest = after;
        whole.get(4..)?.split_first_chunk()
    })
}

fn find<'a>(list: &'a [u8], name: &[u8; 4]) -> Option<&'a [u8]> {
    boxes(list).find(|&(found, _)| found == name).map(|(_, content)| content)
}

fn number(digits: &[u8]) -> u32 {
    digits.iter().fold(0, |number, &digit| number << 8 | u32::from(digit))
}
