use std::time::Duration;

use image::{DynamicImage, ImageFormat, Rgba, RgbaImage};
use jumar_media::Limits;

use crate::{
    DECODER, assert_refused, decode, decode_within, distance, encode, fixture, inputs, size,
};

#[test]
fn every_format_and_mode_reads_as_in_pillow() {
    for (name, bytes) in inputs("formats") {
        let frame = decode(&bytes).unwrap_or_else(|error| panic!("{name}: {error}"));
        let off = distance(&frame, &decode(&fixture(&format!("{name}.ppm"))).unwrap());
        println!("{name}: {off}");
        // JPEG leaves the rounding of its transform and its upsampling to the decoder.
        // Pillow converts Lab through a table.
        let is_rounded = [".jpg", "jpeg.tiff", "lab.tiff"].iter().any(|end| name.ends_with(end));
        let allowed = if is_rounded { 3 } else { 0 };
        assert!(off <= allowed, "{name} is {off} levels off");
    }
}

#[test]
fn deep_samples_give_the_pixels_of_their_8_bit_form() {
    let source = image::load_from_memory(&fixture("formats/alpha.png")).unwrap();
    let grey = DynamicImage::from(source.to_luma_alpha8());
    let cases: [(DynamicImage, DynamicImage, _); 6] = [
        (grey.to_luma16().into(), grey.to_luma8().into(), ImageFormat::Png),
        (grey.to_luma_alpha16().into(), grey.clone(), ImageFormat::Png),
        (source.to_rgb16().into(), source.to_rgb8().into(), ImageFormat::Png),
        (source.to_rgba16().into(), source.clone(), ImageFormat::Png),
        (source.to_rgb32f().into(), source.to_rgb8().into(), ImageFormat::Tiff),
        (source.to_rgba32f().into(), source.clone(), ImageFormat::Tiff),
    ];
    for (deep, plain, format) in cases {
        let colour = deep.color();
        let expected = decode(&encode(plain, ImageFormat::Png)).unwrap();
        assert_eq!(decode(&encode(deep, format)).unwrap(), expected, "{colour:?}");
    }
}

#[test]
fn all_eight_orientations_come_out_upright() {
    // The colours at the top left, top right, bottom left and bottom right.
    let expected = ["GBRB", "BGBR", "BRBG", "RBGB", "GRBB", "RGBB", "BBRG", "BBGR"];
    for (orientation, expected) in (1..).zip(expected) {
        let bytes = fixture(&format!("orientations/{orientation}.jpg"));
        let image = DECODER.open(bytes.clone(), &Limits::default()).unwrap();
        let upright = if orientation < 5 { size(112, 56) } else { size(56, 112) };
        assert_eq!(image.size(), upright);

        let frame = decode(&bytes).unwrap();
        assert_eq!(frame.size(), upright);
        let (pixels, _) = frame.pixels().as_chunks::<3>();
        let (width, count) = (upright.width as usize, pixels.len());
        let corners = [0, width - 1, count - width, count - 1]
            .map(|at| ['R', 'G', 'B'][pixels[at].iter().position(|&level| level > 200).unwrap()]);
        assert_eq!(String::from_iter(corners), expected, "orientation {orientation}");
    }
}

#[test]
fn colours_under_transparency_do_not_show() {
    let cross = |background: fn(u32) -> [u8; 4]| {
        let image = RgbaImage::from_fn(56, 56, |x, y| {
            Rgba(if x / 8 == 3 || y / 8 == 3 { [0, 0, 0, 255] } else { background(x * 56 + y) })
        });
        decode(&encode(image, ImageFormat::Png)).unwrap()
    };
    assert_eq!(cross(|n| [n as u8, (n * 7) as u8, (n * 31) as u8, 0]), cross(|_| [255; 4]));
}

#[test]
fn a_file_cut_anywhere_is_refused_or_whole() {
    for (name, bytes) in inputs("formats") {
        let whole = decode(&bytes).unwrap();
        for length in 0..bytes.len() {
            // An icon cut after its small picture still holds that one.
            match decode(&bytes[..length]) {
                Ok(frame) if name.ends_with(".ico") && frame.size() != whole.size() => {}
                Ok(frame) => assert_eq!(frame, whole, "{name} cut to {length} of {}", bytes.len()),
                Err(error) => assert!(!error.is_server_fault()),
            }
        }
    }
}

#[test]
fn a_file_that_lacks_only_its_end_marker_is_whole() {
    let files = [inputs("formats"), inputs("large"), inputs("orientations")].concat();
    for (name, bytes) in files {
        let ends: &[usize] = match name.rsplit('.').next() {
            Some("jpg") => &[1, 2],
            // The last chunk, and then the checksum of the one before it.
            Some("png") => &[1, 12, 16],
            _ => &[],
        };
        for lost in ends {
            let frame = decode(&bytes[..bytes.len() - lost]);
            let frame = frame.unwrap_or_else(|error| panic!("{name} less {lost}: {error}"));
            assert_eq!(frame, decode(&bytes).unwrap(), "{name} less {lost}");
        }
    }
}

#[test]
fn a_thumbnails_end_marker_does_not_hide_a_cut() {
    let photo = fixture("large/baseline.jpg");
    let segment = b"\xff\xe1\x00\x06\xff\xd8\xff\xd9";
    let bytes = [&photo[..2], segment, &photo[2..]].concat();
    assert!(decode(&bytes).is_ok());
    assert_refused(decode(&bytes[..bytes.len() / 2]), "cut short");
}

#[test]
fn a_jpeg_may_have_stray_bytes_and_a_trailer() {
    let photo = fixture("formats/baseline.jpg");
    let (start, rest) = photo.split_at(20);
    let quirky = [start, &[0; 8], rest, b"the clip of a motion photo"].concat();
    assert_eq!(decode(&quirky).unwrap(), decode(&photo).unwrap());
}

#[test]
fn other_files_are_refused_by_name() {
    let cases: [(&[u8], &str); 5] = [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "no main picture"),
        (b"%PDF-1.7", "PDF"),
        (b"\xef\xbb\xbf<?xml version=\"1.0\"?>\n<svg/>", "SVG"),
        (b"Some words.", "not a PNG, JPEG"),
        (b"", "no data"),
    ];
    for (bytes, words) in cases {
        assert_refused(decode(bytes), words);
    }
}

/// `bytes` with another size in its first JPEG frame header.
fn claiming(mut bytes: Vec<u8>, width: u16, height: u16) -> Vec<u8> {
    let at = bytes.windows(5).position(|w| w == [0xff, 0xc0, 0, 17, 8]).unwrap() + 5;
    bytes[at..at + 4].copy_from_slice(&[height.to_be_bytes(), width.to_be_bytes()].concat());
    bytes
}

#[test]
fn the_default_limits_admit_200_megapixels_and_not_324() {
    let limits = Limits::default();
    let portrait = claiming(fixture("orientations/6.jpg"), 16320, 12240);
    assert_eq!(DECODER.open(portrait.clone(), &limits).unwrap().size(), size(12240, 16320));
    assert_refused(
        DECODER.open(claiming(portrait, 18000, 18000), &limits),
        "the image has 324,000,000 pixels (18000 x 18000); the limit is 250,000,000",
    );
}

#[test]
fn each_limit_is_named() {
    let bytes = fixture("large/progressive.jpg");
    let within = |limits| decode_within(&bytes, &limits);
    let base = Limits::default;
    assert_refused(within(Limits { max_image_bytes: 1000, ..base() }), "the limit is 1,000");
    assert_refused(within(Limits { max_decode_bytes: 8 << 20, ..base() }), "the limit is 8 MiB");
    assert_refused(within(Limits { decode_timeout: Duration::ZERO, ..base() }), "took longer");
}
