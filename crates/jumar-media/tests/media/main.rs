//! The crate as its callers see it. `../fixtures/make.py` makes the files that the tests read.

mod converted;
mod fetch;
mod images;
mod memory;
mod read;
mod resize;
mod timing;
mod video;

use std::fmt::Debug;
use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use image::{DynamicImage, ImageFormat};
use jumar_media::{Error, Filter, Frame, Image, ImageDecoder, Limits, Memory, Size};

static DECODER: LazyLock<ImageDecoder> = LazyLock::new(ImageDecoder::default);

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

fn fixture(name: &str) -> Vec<u8> {
    fs::read(fixtures().join(name)).unwrap()
}

/// The name and bytes of each input in a folder of fixtures. The PPM files are the answers.
fn inputs(folder: &str) -> Vec<(String, Vec<u8>)> {
    let entries = fs::read_dir(fixtures().join(folder)).unwrap();
    let names = entries.map(|entry| format!("{folder}/{}", entry.unwrap().file_name().display()));
    let mut inputs: Vec<_> = names
        .filter(|name| !name.ends_with(".ppm"))
        .map(|name| (name.clone(), fixture(&name)))
        .collect();
    assert!(!inputs.is_empty());
    inputs.sort();
    inputs
}

fn size(width: u32, height: u32) -> Size {
    Size { width, height }
}

fn encode(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn decode(bytes: &[u8]) -> Result<Frame, Error> {
    decode_within(bytes, &Limits::default())
}

/// Decodes a file at its own size, as the server would: in the memory that it asks for.
fn decode_within(bytes: &[u8], limits: &Limits) -> Result<Frame, Error> {
    let allow = |memory: Memory| memory.within("image", limits.max_decode_bytes);
    let opening = limits.with_memory(allow(Image::opening_memory(bytes))?);
    let image = DECODER.open(bytes.to_vec(), &opening)?;
    let decoding = limits.with_memory(allow(image.memory(image.size()))?);
    DECODER.decode(&image, (image.size(), Filter::Bicubic), &decoding)
}

/// The largest difference between two frames' samples.
fn distance(a: &Frame, b: &Frame) -> u8 {
    assert_eq!(a.size(), b.size());
    a.pixels().iter().zip(b.pixels()).map(|(a, b)| a.abs_diff(*b)).max().unwrap()
}

/// Asserts a short refusal, blamed on the request, that contains `words`.
#[track_caller]
fn assert_refused<T: Debug>(result: Result<T, Error>, words: &str) {
    let error = result.unwrap_err();
    let message = error.to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
    assert!(message.len() < 250 && !error.is_server_fault(), "{message}");
}
