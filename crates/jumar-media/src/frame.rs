//! RGB pixels, and resizing them as Pillow and torchvision do.

use std::fmt;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use serde::{Deserialize, Serialize};

/// A width and a height in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size {
    /// Pixels in a row.
    pub width: u32,
    /// Rows.
    pub height: u32,
}

impl Size {
    /// The area.
    pub fn pixels(self) -> u64 {
        u64::from(self.width) * u64::from(self.height)
    }

    /// The length of a [`Frame`] of this size.
    pub fn rgb_bytes(self) -> u64 {
        self.pixels().saturating_mul(3)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.width, self.height)
    }
}

/// A resampling kernel. Each widens when shrinking, which antialiases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Filter {
    /// A triangle.
    Bilinear,
    /// Keys' cubic with a = -0.5.
    Bicubic,
    /// Lanczos with three lobes.
    Lanczos,
}

/// A picture as rows of 8-bit red, green and blue, from the top left.
#[derive(Clone, PartialEq, Eq)]
pub struct Frame {
    size: Size,
    pixels: Vec<u8>,
}

impl Frame {
    /// Returns `None` unless `pixels` holds three bytes for each pixel of a size that is not empty.
    pub fn new(size: Size, pixels: Vec<u8>) -> Option<Self> {
        let fits = !pixels.is_empty() && pixels.len() as u64 == size.rgb_bytes();
        fits.then_some(Self { size, pixels })
    }

    /// The width and height.
    pub fn size(&self) -> Size {
        self.size
    }

    /// The samples, as `[height, width, 3]`.
    pub fn pixels(&self) -> &[u8] {
        &self.pixels
    }

    /// Resamples to `to` as torchvision does on 8-bit pixels, which is within two levels of Pillow.
    #[must_use]
    pub fn resized(self, to: Size, filter: Filter) -> Self {
        // Overshoot is clipped to eight bits between the passes, so their order shows at sharp
        // edges. Pillow takes the width first; asked for both at once, the library would not.
        let between = Size { width: to.width, height: self.size.height };
        self.resampled(between, filter).resampled(to, filter)
    }

    /// The most memory that [`resized`](Self::resized) holds beside its source, result included.
    pub fn resize_bytes(from: Size, to: Size) -> u64 {
        let pass = |from: Size, to: Size, longer_side: u32| {
            // For each pixel along the side: up to nine weights, as f64 and again as i16, and the
            // bounds of their window.
            let weights = 160 * u64::from(longer_side);
            if from == to { 0 } else { to.rgb_bytes().saturating_add(weights) }
        };
        let between = Size { width: to.width, height: from.height };
        let across = pass(from, between, from.width.max(to.width));
        across.saturating_add(pass(between, to, from.height.max(to.height)))
    }

    fn resampled(self, to: Size, filter: Filter) -> Self {
        if to == self.size {
            return self;
        }
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(match filter {
            Filter::Bilinear => FilterType::Bilinear,
            Filter::Bicubic => FilterType::CatmullRom,
            Filter::Lanczos => FilterType::Lanczos3,
        }));
        let mut pixels = vec![0; to.rgb_bytes() as usize];
        let Size { width, height } = self.size;
        let source = TypedImageRef::<U8x3>::from_buffer(width, height, &self.pixels)
            .expect("a frame holds three bytes a pixel");
        let mut target = TypedImage::from_buffer(to.width, to.height, &mut pixels)
            .expect("the buffer was made for this size");
        Resizer::new()
            .resize_typed(&source, &mut target, &options)
            .expect("only cropping can fail");
        Self { size: to, pixels }
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frame({})", self.size)
    }
}
