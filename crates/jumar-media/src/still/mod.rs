//! Still images: measured from the header, then decoded to upright RGB, both in a child process.

mod colour;
mod convert;
mod decode;
mod format;
mod header;
mod heif;
mod jpeg;
mod png;
mod raster;
mod tiff;
mod worker;

use std::fmt;
use std::sync::Arc;

use self::convert::Converter;
use self::format::Format;
use self::header::Header;
use self::worker::Workers;
use crate::MIB;
use crate::limits::check_length;
use crate::program::PROGRAM_BYTES;
use crate::{Error, Filter, Frame, Limits, Memory, Size};

/// What a decoder may take whatever the picture's size: tables, rows, tags and metadata.
const FIXED_BYTES: u64 = 24 * MIB;
/// What it takes of that for most files.
const USUAL_FIXED_BYTES: u64 = 4 * MIB;
/// What a decoder may take for each pixel, beside its output. The most is that of an animated WebP
/// with transparency, or of a progressive CMYK JPEG.
const SCRATCH_BYTES: u64 = 18;

/// Decodes images in child processes, which it starts as they are needed and keeps until it is
/// dropped. There are as many of them as there have been calls at once.
#[derive(Default)]
pub struct ImageDecoder {
    workers: Workers,
}

/// An image whose header has been read and found within the limits.
pub struct Image {
    bytes: Arc<Vec<u8>>,
    header: Header,
    /// The outside program that reads it, if our own decoders do not.
    converter: Option<Converter>,
}

impl ImageDecoder {
    /// The memory of a child process that waits for work. It has 2 MiB of its own, and the rest is
    /// code that it shares with the server.
    pub const IDLE_BYTES: u64 = 8 * MIB;

    /// Tells the format from the bytes, and checks the header against `limits`. It takes
    /// [`Image::opening_memory`].
    pub fn open(&self, bytes: impl Into<Arc<Vec<u8>>>, limits: &Limits) -> Result<Image, Error> {
        let bytes: Arc<Vec<u8>> = bytes.into();
        check_length(bytes.len() as u64, limits.max_image_bytes)?;
        let (header, converter) = match Format::of(&bytes)? {
            Format::Heif(name) => (heif::header(&bytes)?, Some(Converter::Libheif(name))),
            Format::Ffmpeg(name) => {
                (convert::probe(name, &bytes, limits)?, Some(Converter::Ffmpeg(name)))
            }
            Format::Own(_) => {
                let header = self.workers.measure(&bytes, limits)?;
                (header, header.needs_ffmpeg.then_some(Converter::Ffmpeg("TIFF")))
            }
        };
        if header.size.pixels() == 0 {
            return Err(Error::bad_image(format!("its size is {}", header.size)));
        }
        limits.check_pixels("image", header.upright_size())?;
        Ok(Image { bytes, header, converter })
    }

    /// Decodes an image, or the first frame of an animation, with any transparency over white, and
    /// resizes it. It takes [`Image::memory`].
    pub fn decode(
        &self,
        image: &Image,
        resize: (Size, Filter),
        limits: &Limits,
    ) -> Result<Frame, Error> {
        let Image { bytes, header, converter } = image;
        let Some(converter) = converter else {
            return self.workers.decode(bytes, header.orientation, resize, limits);
        };
        let converted = converter.run(bytes, header, limits)?;
        let left = limits.max_decode_bytes.saturating_sub(converted.len() as u64);
        self.workers.decode(&converted, header.orientation, resize, &limits.with_memory(left))
    }

    /// Decodes a file in this process with no limit on memory, for a fuzzer to watch. It gives the
    /// size that the header promised too. Pictures over `max_pixels` give `None`, as errors do.
    #[doc(hidden)]
    pub fn decode_unconfined(bytes: &[u8], max_pixels: u64) -> Option<(Size, Frame)> {
        let header = decode::header(bytes.to_vec()).ok()?;
        let small = (1..=max_pixels).contains(&header.size.pixels());
        let frame = small.then(|| decode::frame(bytes.to_vec(), header.orientation))?;
        Some((header.upright_size(), frame.ok()?))
    }
}

impl Image {
    /// What [`ImageDecoder::open`] takes for a file.
    pub fn opening_memory(bytes: &[u8]) -> Memory {
        let length = bytes.len() as u64;
        match Format::of(bytes) {
            // `ffprobe` may have to decode the picture to learn its size.
            Ok(Format::Ffmpeg(_)) => Memory {
                least: PROGRAM_BYTES,
                usual: PROGRAM_BYTES + FIXED_BYTES + length,
                ample: 512 * MIB + length,
            },
            _ => Memory {
                least: length,
                usual: USUAL_FIXED_BYTES + 2 * length,
                ample: FIXED_BYTES + 4 * length,
            },
        }
    }

    /// The size once upright.
    pub fn size(&self) -> Size {
        self.header.upright_size()
    }

    /// What [`ImageDecoder::decode`] takes beside the frame that it returns.
    pub fn memory(&self, to: Size) -> Memory {
        let (size, length) = (self.size(), self.bytes.len() as u64);
        let decoded = size.pixels() * self.header.pixel_bytes.max(3);
        let resizing = Frame::resize_bytes(size, to);
        let program = if self.converter.is_some() { PROGRAM_BYTES } else { 0 };
        let least = (program + length + decoded).max(size.rgb_bytes() + resizing);
        // A program holds its own copy of the pixels, and turning a picture upright takes another.
        let is_copied = self.converter.is_some() || self.header.orientation >= 5;
        let copy = if is_copied { program + 2 * decoded } else { 0 };
        Memory {
            least,
            usual: least.max(copy) + USUAL_FIXED_BYTES + 2 * length,
            // A program's decoder may start threads, whose stacks count in full.
            ample: 3 * program
                + FIXED_BYTES
                + 4 * length
                + decoded
                + (size.pixels() * SCRATCH_BYTES).max(resizing),
        }
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Image({})", self.size())
    }
}
