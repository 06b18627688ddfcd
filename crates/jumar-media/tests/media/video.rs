//! These tests make their clips with `ffmpeg`. Without it they check the error and stop.

use std::io::{self, Write};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use jumar_media::{Error, Filter, Frame, Limits, Memory, Probe, Size, Video, ffmpeg_version};
use tempfile::TempDir;

use crate::{assert_refused, distance, size};

const SIZE: Size = Size { width: 32, height: 16 };

pub fn skipped() -> bool {
    if ffmpeg_version().is_ok() {
        return false;
    }
    assert!(env::var_os("CI").is_none(), "CI must install ffmpeg");
    let error = try_open(vec![0; 8]).unwrap_err();
    assert!(error.is_server_fault() && error.to_string().contains("video needs ffmpeg"), "{error}");
    // Written to the stream itself, because the harness hides what a passing test prints.
    let test = thread::current();
    writeln!(io::stderr(), "skipped {}: no ffmpeg", test.name().unwrap_or("a test")).ok();
    true
}

pub fn noise(index: usize) -> Frame {
    let sample = |at: usize| ((at + 1) * (at + index + 3) / 5 + index / 256) as u8;
    Frame::new(SIZE, (0..SIZE.rgb_bytes() as usize).map(sample).collect()).unwrap()
}

/// A plain grey that tells its frame's number even after lossy coding.
fn grey(index: usize) -> Frame {
    Frame::new(SIZE, vec![20 + 12 * index as u8; SIZE.rgb_bytes() as usize]).unwrap()
}

/// Runs `ffmpeg` on a file called `in`, and returns the file that it writes.
pub fn ffmpeg(input: &[u8], arguments: &str) -> Vec<u8> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("in"), input).unwrap();
    let mut command = Command::new("ffmpeg");
    command.current_dir(&folder).args(["-v", "error"]).args(arguments.split(' ')).arg("out");
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    fs::read(folder.path().join("out")).unwrap()
}

pub fn clip(frame: fn(usize) -> Frame, count: usize, rate: &str, output: &str) -> Vec<u8> {
    let raw: Vec<u8> = (0..count).flat_map(|index| frame(index).pixels().to_vec()).collect();
    ffmpeg(&raw, &format!("-f rawvideo -pix_fmt rgb24 -s 32x16 -r {rate} -i in {output}"))
}

/// Opens a clip as the server would: in the memory that it asks for.
fn open_within(bytes: Vec<u8>, limits: &Limits) -> Result<Video, Error> {
    let allow = |memory: Memory| memory.within("video", limits.max_decode_bytes);
    let opening = limits.with_memory(allow(Probe::opening_memory(bytes.len()))?);
    let probe = Probe::new(bytes, &opening)?;
    Video::open(&probe, &limits.with_memory(allow(probe.memory())?))
}

pub fn try_open(bytes: Vec<u8>) -> Result<Video, Error> {
    open_within(bytes, &Limits::default())
}

pub fn open(bytes: Vec<u8>) -> Video {
    try_open(bytes).unwrap()
}

fn resized(video: &Video, indices: &[usize], to: Size) -> Result<Vec<Frame>, Error> {
    let limits = Limits::default().with_memory(video.memory(to).ample);
    video.decode(indices, (to, Filter::Lanczos), &limits)
}

pub fn frames(video: &Video, indices: &[usize]) -> Vec<Frame> {
    resized(video, indices, video.size()).unwrap()
}

#[track_caller]
fn assert_greys(video: &Video, indices: &[usize]) {
    let frames = frames(video, indices);
    assert_eq!(frames.len(), indices.len());
    for (frame, &index) in frames.iter().zip(indices) {
        assert!(distance(frame, &grey(index)) <= 5, "frame {index}: {}", frame.pixels()[0]);
    }
}

#[test]
fn png_frames_come_back_exactly_with_the_index_at_the_end() {
    if skipped() {
        return;
    }
    let bytes = clip(noise, 200, "30000/1001", "-c:v png -f mp4");
    let index = bytes.windows(4).rposition(|name| name == b"moov").unwrap();
    assert!(index > 64 << 10, "the index must lie beyond ffmpeg's read buffer");
    let video = open(bytes);
    assert_eq!(
        (video.size(), video.timeline().frames(), video.timeline().fps()),
        (SIZE, 200, 30000.0 / 1001.0)
    );

    let indices = [0, 0, 3, 4, 5, 77, 199, 199];
    assert_eq!(frames(&video, &indices), indices.map(noise));
    let to = size(28, 28);
    assert_eq!(resized(&video, &[9], to).unwrap(), [noise(9).resized(to, Filter::Lanczos)]);
    assert_eq!(frames(&video, &[]), []);
    for bad in [[2, 1], [0, 200]] {
        assert!(resized(&video, &bad, to).unwrap_err().is_server_fault());
    }
}

#[test]
fn thousands_of_frames_can_be_chosen() {
    if skipped() {
        return;
    }
    let video = open(clip(noise, 4200, "30", "-c:v png -f mp4"));
    for count in [2048, 2100] {
        let indices: Vec<_> = (0..count).map(|n| 2 * n + 1).collect();
        assert!(frames(&video, &indices).into_iter().eq(indices.into_iter().map(noise)));
    }
}

#[test]
fn common_containers_give_their_frames_in_order() {
    if skipped() {
        return;
    }
    for output in [
        "-c:v mpeg4 -q:v 2 -bf 2 -f mp4",
        "-c:v mpeg4 -q:v 2 -f avi",
        "-c:v mpeg2video -q:v 2 -f mpegts",
        "-c:v mjpeg -q:v 2 -f mov",
        "-c:v flv -q:v 2 -f flv",
        // Uneven timestamps, which must not make frames be doubled or dropped.
        "-vf setpts=N*N -c:v ffv1 -f matroska",
    ] {
        let video = open(clip(grey, 16, "25", output));
        assert_eq!((video.size(), video.timeline().frames()), (SIZE, 16), "{output}");
        assert_greys(&video, &[0, 7, 8, 15]);
    }
}

#[test]
fn rotation_metadata_is_applied() {
    if skipped() {
        return;
    }
    // The track's matrix, as a phone held upright writes it: a quarter turn clockwise.
    let mut bytes = clip(noise, 2, "2", "-c:v png -f mp4");
    let matrix = bytes.windows(4).rposition(|name| name == b"tkhd").unwrap() + 44;
    let turn = [0, 1 << 16, 0, -1 << 16, 0].map(i32::to_be_bytes).concat();
    bytes[matrix..matrix + turn.len()].copy_from_slice(&turn);

    let video = open(bytes);
    assert_eq!(video.size(), size(16, 32));
    let stored = image::RgbImage::from_raw(32, 16, noise(1).pixels().to_vec()).unwrap();
    assert_eq!(frames(&video, &[1])[0].pixels(), image::imageops::rotate90(&stored).into_raw());
}

#[test]
fn a_clip_of_1080p_decodes_in_what_is_usual() {
    if skipped() {
        return;
    }
    let file = ffmpeg(&[], "-f lavfi -i color=s=1920x1080:r=4:d=2 -c:v mpeg4 -bf 2 -f mp4");
    let first = |memory: Memory| {
        assert!(memory.usual < 130 << 20, "{memory:?}");
        Limits { may_retry: true, ..Limits::default().with_memory(memory.usual) }
    };
    let (probe, to) = (Probe::new(file, &Limits::default()).unwrap(), size(448, 252));
    let video = Video::open(&probe, &first(probe.memory())).unwrap();
    let frames = video.decode(&[0, 7], (to, Filter::Bicubic), &first(video.memory(to)));
    assert_eq!(frames.unwrap().len(), 2);
}

#[test]
fn the_memory_allowed_follows_the_frames_and_binds() {
    if skipped() {
        return;
    }
    let ample = |bytes| Probe::new(bytes, &Limits::default()).unwrap().memory().ample >> 20;
    assert!(ample(clip(grey, 16, "4", "-c:v mpeg4 -f mp4")) < 90);

    let source = "-f lavfi -i color=s=3840x2160:r=4:d=2 -c:v mpeg4 -bf 2 -f mp4";
    let large = ffmpeg(&[], source);
    assert!(ample(large.clone()) > 400);
    assert_eq!(frames(&open(large.clone()), &[7])[0].size(), size(3840, 2160));
    let within = |mib: u64| open_within(large.clone(), &Limits::default().with_memory(mib << 20));
    assert_refused(within(85), "more than the 85 MiB");
    assert_refused(within(60), "the limit is 60 MiB (--media-memory)");
}

#[test]
fn frames_keep_their_numbers_across_a_change_of_size() {
    if skipped() {
        return;
    }
    let first = clip(grey, 8, "25", "-c:v png -f image2pipe");
    let second = clip(|index| grey(index + 8), 8, "25", "-s 64x48 -c:v png -f image2pipe");
    let video = open(ffmpeg(&[first, second].concat(), "-f png_pipe -i in -c copy -f mov"));
    assert_eq!((video.size(), video.timeline().frames()), (SIZE, 16));
    assert_greys(&video, &[1, 7, 8, 10, 15]);
}

#[test]
fn playlists_and_files_without_video_are_refused() {
    if skipped() {
        return;
    }
    let folder = TempDir::new().unwrap();
    let private = folder.path().join("private.ts");
    fs::write(&private, clip(grey, 16, "25", "-c:v mpeg2video -f mpegts")).unwrap();
    let private = private.display();
    for bytes in [
        format!("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{private}\n#EXT-X-ENDLIST\n").into(),
        format!("ffconcat version 1.0\nfile '{private}'\n").into(),
        ffmpeg(&[0; 16000], "-f s16le -i in -c:a aac -f mp4"),
        b"Some words.".to_vec(),
    ] {
        assert_refused(try_open(bytes), "no video stream");
    }
}

#[test]
fn each_limit_is_named() {
    if skipped() {
        return;
    }
    let bytes = clip(noise, 16, "4", "-c:v png -f mp4");
    let within = |limits| open_within(bytes.clone(), &limits);
    let base = Limits::default;
    assert_eq!(within(Limits { max_source_frames: 16, ..base() }).unwrap().timeline().frames(), 16);
    assert_refused(within(Limits { max_source_frames: 15, ..base() }), "limit of 15 frames");
    assert_refused(within(Limits { max_pixels: 500, ..base() }), "(32 x 16); the limit is 500");
    assert_refused(within(Limits { max_video_bytes: 100, ..base() }), "the limit is 100");
    assert_refused(within(Limits { decode_timeout: Duration::ZERO, ..base() }), "took longer");
}
