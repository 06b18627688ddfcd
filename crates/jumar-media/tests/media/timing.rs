//! When a clip's frames are shown, and whether all of them are there.

use crate::assert_refused;
use crate::video::{clip, ffmpeg, frames, noise, open, skipped, try_open};

#[test]
fn a_steady_clip_keeps_its_headers_rate() {
    if skipped() {
        return;
    }
    for output in ["-c:v mpeg4 -bf 2 -f mp4", "-c:v ffv1 -f matroska", "-c:v mpeg4 -f avi"] {
        let video = open(clip(noise, 90, "30000/1001", output));
        assert!(video.timeline().is_steady(), "{output}");
        assert_eq!(video.timeline().fps(), 30000.0 / 1001.0, "{output}");
    }
}

#[test]
fn timestamps_outrank_a_header_that_disagrees() {
    if skipped() {
        return;
    }
    let output = "-vf setpts=N*33+mod(N\\,3) -fps_mode passthrough -c:v ffv1 -f matroska";
    let video = open(clip(noise, 120, "1000", output));
    let timeline = video.timeline();
    assert!(!timeline.is_steady() && (timeline.fps() - 30.3).abs() < 0.1, "{timeline:?}");
    assert!((timeline.time_of(60) - 1.98).abs() < 1e-6);
    assert!((0..120).all(|slot| timeline.frame_in(slot) == slot));
}

#[test]
fn a_frame_that_stays_on_the_screen_fills_its_time() {
    if skipped() {
        return;
    }
    // Ten frames in a second, a pause until the ninth second, and ten more.
    let output = "-vf setpts=N+80*gte(N\\,10) -fps_mode passthrough -c:v png -f mp4";
    let video = open(clip(noise, 20, "10", output));
    let shown = [0, 5, 10, 15, 19].map(|slot| video.timeline().frame_in(slot));
    assert_eq!(shown, [2, 9, 9, 9, 19]);
}

/// A clip of forty PNG frames, and where each begins.
fn forty_frames(container: &str) -> (Vec<u8>, Vec<usize>) {
    let bytes = clip(noise, 40, "10", &format!("-c:v png {container}"));
    let windows = bytes.windows(4).enumerate();
    let starts: Vec<_> = windows.filter(|(_, it)| it == b"\x89PNG").map(|(at, _)| at).collect();
    assert_eq!(starts.len(), 40);
    (bytes, starts)
}

#[test]
fn a_cut_clip_is_served_only_if_it_lacks_a_frame_or_two() {
    if skipped() {
        return;
    }
    for container in ["-movflags faststart -f mp4", "-f matroska", "-f avi"] {
        let (bytes, starts) = forty_frames(container);
        let cut_in = |frame: usize| try_open(bytes[..starts[frame] + 20].to_vec());
        for kept in [38, 39] {
            let video = cut_in(kept).unwrap_or_else(|error| panic!("{container}: {error}"));
            assert_eq!(video.timeline().frames(), kept, "{container}");
            assert_eq!(frames(&video, &[0, kept - 1]), [noise(0), noise(kept - 1)]);
        }
        for kept in [10, 35] {
            assert_refused(cut_in(kept), "cut short");
        }
    }
}

#[test]
fn a_clip_with_a_damaged_stretch_is_refused() {
    if skipped() {
        return;
    }
    let (mut bytes, starts) = forty_frames("-f mp4");
    bytes[starts[15]..starts[25]].fill(0);
    assert_refused(try_open(bytes), "damaged");
}

#[test]
fn whole_clips_of_uneven_make_are_not_taken_for_cut() {
    if skipped() {
        return;
    }
    let longer_sound = "-f lavfi -i sine=d=5 -c:v mpeg4 -c:a aac";
    let whole = clip(noise, 60, "30", "-c:v mpeg4 -g 30 -bf 2 -f mp4");
    let broadcast = clip(noise, 100, "25", "-c:v mpeg2video -g 25 -f mpegts");
    for (name, bytes) in [
        ("longer sound in MP4", clip(noise, 30, "30", &format!("{longer_sound} -f mp4"))),
        ("longer sound in Matroska", clip(noise, 30, "30", &format!("{longer_sound} -f matroska"))),
        ("an edit list", ffmpeg(&whole, "-ss 0.5 -i in -t 1 -c copy -f mp4")),
        ("a late start", ffmpeg(&whole, "-itsoffset 3 -i in -c copy -f mp4")),
        ("fragments", ffmpeg(&whole, "-i in -c copy -movflags frag_keyframe+empty_moov -f mp4")),
        ("no length", ffmpeg(&whole, "-i in -c copy -live 1 -f matroska")),
        ("a long last frame", clip(noise, 8, "10", "-final_delay 500 -f gif")),
        ("joined late", broadcast[broadcast.len() / 188 / 8 * 188..].to_vec()),
    ] {
        try_open(bytes).unwrap_or_else(|error| panic!("{name}: {error}"));
    }
}
