//! How Qwen lays out a video, which needs none of its pixels.

use std::path::Path;

use jumar_media::{Size, Timeline};
use serde_json::{Value, json};

use crate::vision::{Filler, Layout, MediaOptions, Source};
use crate::{Model, Options};

const FULL_HD: Size = Size { width: 1920, height: 1080 };

/// `options` are `mm_processor_kwargs`, and `io` is the `video` section of `media_io_kwargs`.
fn lay_out(model: &str, source: Source, options: Value, io: Value) -> Result<Layout, String> {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/models");
    let model = Model::open(&fixtures.join(model).join("model"), &Options::default()).unwrap();
    let options: MediaOptions = serde_json::from_value(options).unwrap();
    let io = serde_json::from_value(json!({"video": io})).unwrap();
    model.vision.unwrap().layout(source, &options.with_io(io))
}

fn clip(model: &str, timeline: &Timeline, options: Value, io: Value) -> Layout {
    lay_out(model, Source::Video { size: FULL_HD, timeline }, options, io).unwrap()
}

fn times(layout: &Layout) -> Vec<String> {
    let time = |filler: &Filler| match filler {
        Filler::Text(text) => Some(text.clone()),
        Filler::View { later: Some(later), .. } => Some(later.to_string()),
        _ => None,
    };
    layout.fillers.iter().filter_map(time).collect()
}

#[test]
fn an_ordinary_clip_is_held_to_the_sizes_of_qwens_own_utilities() {
    let tokens = |seconds: usize, options| {
        let timeline = Timeline::steady(30 * seconds, 30.0);
        clip("qwen2_5_vl", &timeline, options, json!({})).view_cells().sum::<usize>()
    };
    assert_eq!(tokens(20, json!({})), 14_400);
    for seconds in [50, 300, 3000] {
        assert!((20_000..=24_576).contains(&tokens(seconds, json!({}))), "{seconds} s");
    }
    assert_eq!(tokens(20, json!({"cap_pixels_per_frame": false})), 20 * 69 * 39);
    // A limit that someone chose replaces the cap on a frame, but not that on the clip.
    assert_eq!(tokens(2, json!({"max_pixels": 3_000_000})), 2 * 69 * 39);
    assert!(tokens(20, json!({"max_pixels": 3_000_000})) <= 24_576);
}

#[test]
fn qwen3_caps_its_frames_only_when_asked() {
    let cells = |cap: Value| {
        let options = json!({"max_pixels": 25_165_824, "cap_pixels_per_frame": cap});
        clip("qwen3_vl", &Timeline::steady(60, 30.0), options, json!({})).view_cells().max()
    };
    assert_eq!((cells(Value::Null), cells(json!(true))), (Some(60 * 34), Some(36 * 20)));
}

#[test]
fn a_recording_is_sampled_by_its_timestamps() {
    let recording = Timeline::measured((0..120).map(|n| 0.033 * f64::from(n)).collect(), 1000.0);
    for model in ["qwen2_5_vl", "qwen3_vl"] {
        let [measured, steady] = [&recording, &Timeline::steady(120, 30.0)]
            .map(|timeline| clip(model, timeline, json!({}), json!({})).frames);
        assert_eq!((measured.len(), &measured), (8, &steady), "{model}");
    }
    let layout = clip("qwen3_vl", &recording, json!({}), json!({}));
    assert_eq!(times(&layout)[3], "<3.6 seconds>");
}

#[test]
fn media_io_kwargs_give_a_number_of_frames_or_a_bound_on_it() {
    let timeline = Timeline::steady(300, 30.0);
    for model in ["qwen2_5_vl", "qwen3_vl"] {
        let count = |options, io| clip(model, &timeline, options, io).frames.len();
        assert_eq!(count(json!({}), json!({"num_frames": -1, "fps": -1})), 20);
        assert_eq!(count(json!({}), json!({"num_frames": 32})), 32);
        assert_eq!(count(json!({}), json!({"num_frames": 2048})), 300);
        assert_eq!(count(json!({}), json!({"fps": 1})), 10);
        assert_eq!(count(json!({"fps": 1}), json!({"num_frames": 32})), 10);
        assert_eq!(count(json!({"fps": 4}), json!({"num_frames": 32})), 32);
        assert_eq!(count(json!({"do_sample_frames": false}), json!({})), 300);
    }
}

#[test]
fn picked_frames_are_all_shown_at_their_own_times() {
    let list = |model, options, io| {
        lay_out(model, Source::Frames { size: FULL_HD, count: 5 }, options, io)
    };
    let layout = list("qwen3_vl", json!({"fps": [0.5]}), json!({})).unwrap();
    assert_eq!(layout.frames, [0, 1, 2, 3, 4]);
    assert_eq!(times(&layout), ["<1.0 seconds>", "<5.0 seconds>", "<8.0 seconds>"]);

    let placed = json!({"fps": 10, "frames_indices": [10, 30, 40, 60, 200], "duration": 21});
    let layout = list("qwen3_vl", json!({}), placed.clone()).unwrap();
    assert_eq!(times(&layout), ["<2.0 seconds>", "<5.0 seconds>", "<20.0 seconds>"]);
    // Qwen2.5-VL counts two steps to a second.
    assert_eq!(times(&list("qwen2_5_vl", json!({}), placed).unwrap()), ["6", "38"]);

    let refusal = list("qwen3_vl", json!({}), json!({"fps": 10, "frames_indices": [1]}));
    assert!(refusal.unwrap_err().contains("frames_indices lists 1"));
    assert!(
        list("qwen3_vl", json!({"max_frames": 4}), json!({})).unwrap_err().contains("max_frames")
    );
}

#[test]
fn a_picture_that_is_not_to_be_resized_must_be_whole_cells() {
    let image = |width, height| {
        let options = json!({"do_resize": false, "max_pixels": 3136});
        lay_out("qwen2_5_vl", Source::Image(Size { width, height }), options, json!({}))
    };
    assert_eq!(image(280, 56).unwrap().size, Size { width: 280, height: 56 });
    assert!(image(281, 56).unwrap_err().contains("multiples of 28"));
}
