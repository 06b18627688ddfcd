//! Every decoder's layout to 8-bit RGB, in the buffer that it was decoded into.

use image::ColorType;

use crate::Error;

/// Rewrites the first `pixels` pixels of `buffer`, which has room for them in either layout.
pub(super) fn to_rgb(buffer: &mut Vec<u8>, pixels: usize, from: ColorType) -> Result<(), Error> {
    match from {
        ColorType::Rgb8 => {}
        ColorType::L8 => rewrite(buffer, pixels, byte, grey),
        ColorType::La8 => rewrite(buffer, pixels, byte, grey_on_white),
        ColorType::Rgba8 => rewrite(buffer, pixels, byte, on_white),
        ColorType::L16 => rewrite(buffer, pixels, high_byte, grey),
        ColorType::La16 => rewrite(buffer, pixels, high_byte, grey_on_white),
        ColorType::Rgb16 => rewrite(buffer, pixels, high_byte, |rgb| rgb),
        ColorType::Rgba16 => rewrite(buffer, pixels, high_byte, on_white),
        ColorType::Rgb32F => rewrite(buffer, pixels, unit_float, |rgb| rgb),
        ColorType::Rgba32F => rewrite(buffer, pixels, unit_float, on_white),
        other => return Err(Error::bad_image(format!("{other:?} pixels are not supported"))),
    }
    buffer.truncate(3 * pixels);
    buffer.shrink_to_fit();
    Ok(())
}

fn rewrite<const BYTES: usize, const CHANNELS: usize>(
    buffer: &mut [u8],
    pixels: usize,
    sample: impl Fn([u8; BYTES]) -> u8,
    rgb: impl Fn([u8; CHANNELS]) -> [u8; 3],
) {
    let stride = BYTES * CHANNELS;
    let convert = |pixel: usize| {
        let (samples, _) = buffer[pixel * stride..][..stride].as_chunks();
        let rgb = rgb(std::array::from_fn(|channel| sample(samples[channel])));
        buffer[pixel * 3..][..3].copy_from_slice(&rgb);
    };
    // Pixels that grow are moved from the far end, so that none is overwritten before it is read.
    if stride < 3 { (0..pixels).rev().for_each(convert) } else { (0..pixels).for_each(convert) }
}

fn byte([sample]: [u8; 1]) -> u8 {
    sample
}

fn high_byte(sample: [u8; 2]) -> u8 {
    (u16::from_ne_bytes(sample) >> 8) as u8
}

fn unit_float(sample: [u8; 4]) -> u8 {
    (f32::from_ne_bytes(sample) * 255.0).round() as u8
}

fn grey([level]: [u8; 1]) -> [u8; 3] {
    [level; 3]
}

fn grey_on_white([level, alpha]: [u8; 2]) -> [u8; 3] {
    on_white([level, level, level, alpha])
}

fn on_white([red, green, blue, alpha]: [u8; 4]) -> [u8; 3] {
    let blend = |level: u8| 255 - ((u16::from(255 - level) * u16::from(alpha) + 127) / 255) as u8;
    [blend(red), blend(green), blend(blue)]
}
