//! Pictures that an outside program reads.

use std::process::Command;

use crate::video::skipped;
use crate::{assert_refused, decode, fixture, inputs, size};

#[track_caller]
fn assert_is_the_flag(name: &str, bytes: &[u8]) {
    let frame = decode(bytes).unwrap_or_else(|error| panic!("{name}: {error}"));
    assert_eq!(frame.size(), size(96, 64), "{name}");
    let (pixels, _) = frame.pixels().as_chunks::<3>();
    for (x, y, colour) in [(20, 30, [255, 0, 0]), (70, 15, [0, 255, 0]), (70, 50, [0, 0, 255])] {
        let pixel = pixels[96 * y + x];
        assert!(pixel.iter().zip(colour).all(|(a, b)| a.abs_diff(b) < 8), "{name}: {pixel:?}");
    }
}

#[test]
fn ffmpeg_reads_what_our_decoders_do_not() {
    if skipped() {
        return;
    }
    for (name, bytes) in inputs("ffmpeg") {
        assert_is_the_flag(&name, &bytes);
        assert_refused(decode(&bytes[..bytes.len() * 9 / 10]), "image");
    }
    for (name, bytes) in inputs("faxes") {
        let expected = decode(&fixture(&format!("{name}.ppm"))).unwrap();
        assert_eq!(decode(&bytes).unwrap(), expected, "{name}");
    }
}

#[test]
fn libheif_reads_a_phones_pictures_upright() {
    let is_installed = Command::new("heif-convert").output().is_ok();
    assert!(is_installed || std::env::var_os("CI").is_none(), "CI must install libheif");
    for (name, bytes) in inputs("libheif") {
        match decode(&bytes) {
            Err(error) if !is_installed => assert_refused::<()>(Err(error), "install libheif"),
            _ => assert_is_the_flag(&name, &bytes),
        }
    }
}
