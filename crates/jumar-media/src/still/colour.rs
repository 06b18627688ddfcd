//! Every decoder's layout to 8-bit RGB, in the buffer that it was decoded into.

use image::ColorType;

/// Rewrites the first `pixels` pixels of `buffer`, which has room for them in either layout.
pub(super) fn to_rgb(buffer: &mut Vec<u8>, pixels: usize, from: ColorType) -> Result<(), String> {
    match from {
        ColorType::Rgb8 => {}
        ColorType::L8 => rewrite(buffer, pixels, byte, grey),
        ColorType::La8 => rewrite(buffer, pixels, byte, grey_on_white),
        ColorType::Rgba8 => rewrite(buffer, pixels, byte, on_white),
        ColorType::L16 => rewrite(buffer, pixels, high_byte, grey),
        ColorType::La16 => rewrite(buffer, pixels, high_byte, grey_on_white),
        ColorType::Rgb16 => rewrite(buffer, pixels, high_byte, |rgb| rgb),
        ColorType::Rgba16 => rewrite(buffer, pixels, high_byte, on_white),
        other => return Err(format!("{other:?} pixels are not supported")),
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

fn grey([level]: [u8; 1]) -> [u8; 3] {
    [level; 3]
}

fn grey_on_white([level, alpha]: [u8; 2]) -> [u8; 3] {
    on_white([level, level, level, alpha])
}

pub(super) fn on_white([red, green, blue, alpha]: [u8; 4]) -> [u8; 3] {
    let blend = |level: u8| 255 - ((u16::from(255 - level) * u16::from(alpha) + 127) / 255) as u8;
    [blend(red), blend(green), blend(blue)]
}

/// CIE L*a*b* under the white point D50, as sRGB.
pub(super) fn lab_to_rgb(lightness: u8, a: i8, b: i8) -> [u8; 3] {
    let expand = |t: f32| if t > 6.0 / 29.0 { t.powi(3) } else { (t - 4.0 / 29.0) * 108.0 / 841.0 };
    let middle = (f32::from(lightness) / 2.55 + 16.0) / 116.0;
    let x = 0.9642 * expand(middle + f32::from(a) / 500.0);
    let (y, z) = (expand(middle), 0.8249 * expand(middle - f32::from(b) / 200.0));
    let linear = [
        3.1339 * x - 1.6169 * y - 0.4906 * z,
        -0.9788 * x + 1.9161 * y + 0.0335 * z,
        0.0719 * x - 0.2290 * y + 1.4052 * z,
    ];
    let encode =
        |c: f32| if c > 0.003_130_8 { 1.055 * c.powf(1.0 / 2.4) - 0.055 } else { 12.92 * c };
    linear.map(|c| (255.0 * encode(c)).round() as u8)
}
