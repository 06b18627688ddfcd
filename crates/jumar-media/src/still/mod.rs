//! Still images: priced from the header, then decoded to upright RGB.

mod colour;
mod format;
mod jpeg;
mod raster;
mod tiff;
mod vp8l;
mod webp;

use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use image::metadata::Orientation;
use image::{ColorType, DynamicImage, ImageFormat, RgbImage};

use crate::limits::check_length;
use crate::{Error, Frame, Limits, Size};

/// An image whose header has been read and found within the limits.
pub struct Image<'a> {
    bytes: &'a [u8],
    format: ImageFormat,
    header: Header,
    timeout: Duration,
}

/// What a file says about itself.
struct Header {
    /// As stored, before `orientation` is applied.
    size: Size,
    /// The layout that the decoder writes.
    colour: ColorType,
    orientation: Orientation,
    /// The most that the decoder holds beside its output.
    scratch_bytes: u64,
}

impl<'a> Image<'a> {
    /// Tells the format from the bytes, and checks the header against `limits`. Decodes no pixel.
    pub fn open(bytes: &'a [u8], limits: &Limits) -> Result<Self, Error> {
        check_length(bytes.len() as u64, limits.max_image_bytes)?;
        let (format, bytes) = format::identify(bytes)?;
        let header = contained(|| match format {
            ImageFormat::Jpeg => jpeg::header(bytes),
            _ => raster::header(bytes, format),
        })?;
        if header.size.pixels() == 0 {
            return Err(Error::bad_image(format!("its size is {}", header.size)));
        }
        let image = Self { bytes, format, header, timeout: limits.decode_timeout };
        limits.check_pixels("image", image.size())?;
        limits.check_memory("image", image.decode_bytes())?;
        Ok(image)
    }

    /// The size once upright.
    pub fn size(&self) -> Size {
        let Size { width, height } = self.header.size;
        if self.is_sideways() { Size { width: height, height: width } } else { self.header.size }
    }

    /// The most memory that [`decode`](Self::decode) holds, its result included.
    pub fn decode_bytes(&self) -> u64 {
        let decoding = self.buffer_bytes().saturating_add(self.header.scratch_bytes);
        // Flips happen in place. A quarter turn takes a second copy, once the decoder is gone.
        let copies = if self.is_sideways() { 2 } else { 1 };
        decoding.max(self.header.size.rgb_bytes().saturating_mul(copies))
    }

    /// Decodes the image, or the first frame of an animation, with any transparency over white.
    pub fn decode(self) -> Result<Frame, Error> {
        let Header { size, colour, orientation, .. } = self.header;
        let mut buffer = vec![0; self.buffer_bytes() as usize];
        let pixels = size.pixels() as usize;
        let samples = &mut buffer[..pixels * usize::from(colour.bytes_per_pixel())];
        contained(|| match self.format {
            ImageFormat::Jpeg => jpeg::decode(self.bytes, samples, self.timeout),
            format => raster::decode(self.bytes, format, samples),
        })?;
        colour::to_rgb(&mut buffer, pixels, colour)?;

        let stored = RgbImage::from_raw(size.width, size.height, buffer);
        let mut image = DynamicImage::from(stored.expect("three bytes a pixel remain"));
        image.apply_orientation(orientation);
        Ok(Frame::new(self.size(), image.into_bytes()).expect("turning keeps every pixel"))
    }

    /// One buffer serves both the decoder's layout and RGB.
    fn buffer_bytes(&self) -> u64 {
        let widest = self.header.colour.bytes_per_pixel().max(3);
        self.header.size.pixels().saturating_mul(widest.into())
    }

    fn is_sideways(&self) -> bool {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        matches!(self.header.orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH)
    }
}

impl fmt::Debug for Image<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Image({:?}, {})", self.format, self.size())
    }
}

/// Runs a decoder, turning its panic into a refusal of the file that caused it.
fn contained<T>(decoder: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    // Whatever the decoder was writing is dropped along with the error.
    panic::catch_unwind(AssertUnwindSafe(decoder))
        .unwrap_or_else(|_| Err(Error::bad_image("it is malformed")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decoder_panic_becomes_the_requests_error() {
        let error = contained::<()>(|| panic!("index out of range")).unwrap_err();
        assert_eq!(error.to_string(), "the image could not be decoded: it is malformed");
        assert!(!error.is_server_fault());
    }
}
