//! Inside the crate, so that each test can have its own settings without touching the environment.

mod fake_hub;

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use self::fake_hub::{COMMIT, FakeHub, Fault, ID, sha256};
use crate::Fetch::{Everything, WithoutWeights};
use crate::repo::Repo;
use crate::settings::Settings;
use crate::{Error, Fetch, resolve, snapshot};

const WEIGHTS: &str = "twenty-six bytes of tensor";
const FILES: [(&str, &str); 6] = [
    ("chat_template.jinja", "{{ messages }}"),
    ("config.json", "{}"),
    ("generation_config.json", "{ }"),
    ("model.safetensors", WEIGHTS),
    ("tokenizer.json", "[1]"),
    ("tokenizer_config.json", "[2]"),
];

struct Setup {
    hub: FakeHub,
    home: TempDir,
}

impl Setup {
    fn new(files: &[(&'static str, &'static str)]) -> Self {
        Self { hub: FakeHub::start(files), home: TempDir::new().unwrap() }
    }

    fn with_fault(fault: Fault) -> Self {
        let setup = Self::new(&FILES);
        setup.hub.state().fault = fault;
        setup
    }

    fn fetch(&self, fetch: Fetch) -> Result<PathBuf, Error> {
        self.fetch_with(&[], None, fetch)
    }

    fn fetch_with(
        &self,
        variables: &[(&str, &str)],
        revision: Option<&str>,
        fetch: Fetch,
    ) -> Result<PathBuf, Error> {
        let home = self.home.path().to_str().unwrap();
        let own = [("HF_HOME", home), ("HF_ENDPOINT", &self.hub.endpoint)];
        snapshot(&settings(&[variables, &own].concat()), &Repo::new(ID, revision)?, fetch)
    }

    fn root(&self) -> PathBuf {
        self.home.path().join("hub/models--team--tiny")
    }

    fn folder(&self) -> PathBuf {
        self.root().join("snapshots").join(COMMIT)
    }

    /// A snapshot as another program would leave it, with no listing of ours.
    fn prefill(&self, files: &[(&str, &str)]) {
        fs::create_dir_all(self.folder()).unwrap();
        fs::create_dir_all(self.root().join("refs")).unwrap();
        fs::write(self.root().join("refs/main"), COMMIT).unwrap();
        for (name, content) in files {
            fs::write(self.folder().join(name), content).unwrap();
        }
    }
}

fn settings(variables: &[(&str, &str)]) -> Settings {
    Settings::read(|name| variables.iter().find(|it| it.0 == name).map(|it| it.1.into())).unwrap()
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = entries.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

fn weights(folder: &Path) -> String {
    fs::read_to_string(folder.join("model.safetensors")).unwrap()
}

fn without(name: &str) -> Vec<(&'static str, &'static str)> {
    FILES.into_iter().filter(|file| file.0 != name).collect()
}

#[test]
fn a_folder_is_returned_as_given() {
    assert_eq!(resolve("src/tests", None, Everything).unwrap(), Path::new("src/tests"));
    assert!(matches!(resolve("Cargo.toml", None, Everything), Err(Error::NotAFolder(_))));
}

#[test]
fn paths_and_odd_revisions_never_reach_the_hub() {
    for path in ["/models/qwen", "./qwen", "../qwen", "~/qwen", "a/b/c", "qwen/", "qwen", ""] {
        assert!(matches!(Repo::new(path, None), Err(Error::NoSuchFolder(_))), "{path}");
    }
    for revision in ["", "../main", "/main"] {
        assert!(matches!(Repo::new(ID, Some(revision)), Err(Error::BadRevision(_))), "{revision}");
    }
}

#[test]
fn only_what_a_server_needs_is_fetched() {
    let unwanted = [
        ("README.md", "a"),
        ("pytorch_model.bin", "b"),
        ("consolidated.safetensors", "c"),
        ("onnx/config.json", "d"),
        ("../outside.json", "e"),
    ];
    let setup = Setup::new(&[&FILES[..], &unwanted].concat());
    assert_eq!(names(&setup.fetch(Everything).unwrap()), FILES.map(|file| file.0));
    assert_eq!(setup.hub.requests_with("/resolve/"), FILES.len());
}

#[test]
#[cfg(unix)]
fn the_cache_has_pythons_layout() {
    let setup = Setup::new(&FILES);
    assert_eq!(setup.fetch_with(&[], Some("refs/pr/1"), Everything).unwrap(), setup.folder());
    assert_eq!(setup.hub.requests_with("/revision/refs%2fpr%2f1 "), 1);
    assert_eq!(fs::read_to_string(setup.root().join("refs/refs/pr/1")).unwrap(), COMMIT);
    assert_eq!(
        fs::read_link(setup.folder().join("model.safetensors")).unwrap(),
        Path::new("../../blobs").join(sha256(WEIGHTS))
    );
}

#[test]
fn a_complete_snapshot_takes_no_request() {
    let setup = Setup::new(&without("generation_config.json"));
    let folder = setup.fetch(Everything).unwrap();
    setup.hub.state().requests.clear();
    assert_eq!(setup.fetch(Everything).unwrap(), folder);
    assert_eq!(setup.fetch(WithoutWeights).unwrap(), folder);
    assert_eq!(setup.fetch_with(&[], Some(COMMIT), Everything).unwrap(), folder);
    assert_eq!(setup.hub.requests_with(""), 0);
}

#[test]
fn weights_can_follow_later_and_lost_blobs_come_back() {
    let setup = Setup::new(&FILES);
    assert!(!setup.fetch(WithoutWeights).unwrap().join("model.safetensors").exists());
    assert_eq!(weights(&setup.fetch(Everything).unwrap()), WEIGHTS);
    fs::remove_file(setup.root().join("blobs").join(sha256(WEIGHTS))).unwrap();
    assert_eq!(weights(&setup.fetch(Everything).unwrap()), WEIGHTS);
    assert_eq!(setup.hub.requests_with("/config.json"), 1);
}

#[test]
fn a_complete_snapshot_from_python_takes_no_request() {
    let setup = Setup::new(&FILES);
    setup.prefill(&FILES);
    assert_eq!(setup.fetch(Everything).unwrap(), setup.folder());
    assert_eq!(setup.hub.requests_with(""), 0);
}

#[test]
fn a_doubtful_snapshot_is_completed_if_the_hub_answers_and_used_if_not() {
    let setup = Setup::with_fault(Fault::HangUp);
    setup.prefill(&without("generation_config.json"));
    assert_eq!(setup.fetch(Everything).unwrap(), setup.folder());
    setup.hub.state().fault = Fault::None;
    assert!(setup.fetch(Everything).unwrap().join("generation_config.json").exists());
    assert_eq!(setup.hub.requests_with("/resolve/"), 1);
}

#[test]
fn offline_a_missing_shard_is_an_error() {
    let setup = Setup::new(&FILES);
    let offline = |fetch| setup.fetch_with(&[("HF_HUB_OFFLINE", "1")], None, fetch);
    let index = r#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}"#;
    setup.prefill(&without("model.safetensors"));
    setup.prefill(&[("model.safetensors.index.json", index), ("1.safetensors", "a")]);
    assert!(matches!(offline(Everything), Err(Error::Offline(_))));
    assert_eq!(offline(WithoutWeights).unwrap(), setup.folder());
    setup.prefill(&[("2.safetensors", "b")]);
    assert_eq!(offline(Everything).unwrap(), setup.folder());
    assert_eq!(setup.hub.requests_with(""), 0);
}

#[test]
fn each_refusal_says_what_to_do() {
    for (fault, token, advice) in [
        (Fault::Refuse(401, ""), "", "check the name, or set HF_TOKEN"),
        (Fault::Refuse(401, ""), "stale", "set HF_TOKEN to a valid one"),
        (Fault::Refuse(401, "GatedRepo"), "", "accept its terms"),
        (Fault::Refuse(403, ""), "token", "accept its terms"),
        (Fault::StarredHashes, "", "accept its terms"),
        (Fault::Refuse(404, "RepoNotFound"), "token", "nor a model on the hub"),
        (Fault::Refuse(404, "RevisionNotFound"), "", "has no revision main"),
        (Fault::Refuse(503, ""), "", "503 Service Unavailable; try again"),
        (Fault::Portal, "", "check HF_ENDPOINT"),
        (Fault::HangUp, "", "cannot reach http://127.0.0.1"),
    ] {
        let setup = Setup::with_fault(fault);
        let error = setup.fetch_with(&[("HF_TOKEN", token)], None, Everything).unwrap_err();
        assert!(error.to_string().contains(advice), "{error}");
        assert!(!setup.root().exists(), "{error}");
    }
}

#[test]
fn a_model_without_safetensors_is_refused_before_any_download() {
    let setup = Setup::new(&without("model.safetensors"));
    assert!(matches!(setup.fetch(Everything), Err(Error::NoWeights(_))));
    assert_eq!(setup.hub.requests_with("/resolve/"), 0);
}

#[test]
fn a_transfer_that_keeps_being_cut_still_finishes() {
    let setup = Setup::with_fault(Fault::CutEvery(10));
    assert_eq!(weights(&setup.fetch(Everything).unwrap()), WEIGHTS);
    assert_eq!(setup.hub.requests_with("model.safetensors"), 3);
}

#[test]
fn a_broken_download_never_looks_whole_and_is_resumed() {
    for next in [Fault::None, Fault::IgnoreRanges] {
        let setup = Setup::with_fault(Fault::CutAt(10));
        assert!(matches!(setup.fetch(Everything), Err(Error::Interrupted { .. })));
        assert!(!setup.folder().join("model.safetensors").exists());
        let offline = setup.fetch_with(&[("HF_HUB_OFFLINE", "true")], Some(COMMIT), Everything);
        assert!(matches!(offline, Err(Error::Offline(_))));

        setup.hub.state().fault = next;
        setup.hub.state().requests.clear();
        assert_eq!(weights(&setup.fetch(Everything).unwrap()), WEIGHTS);
        assert_eq!(setup.hub.requests_with("range: bytes=10-"), 1);
    }
}

#[test]
fn damaged_weights_are_discarded() {
    let setup = Setup::with_fault(Fault::Corrupt);
    assert!(matches!(setup.fetch(Everything), Err(Error::Damaged(_))));
    assert!(!names(&setup.root().join("blobs")).iter().any(|it| it.contains(&sha256(WEIGHTS))));
    setup.hub.state().fault = Fault::None;
    assert_eq!(weights(&setup.fetch(Everything).unwrap()), WEIGHTS);
}

/// File locks belong to an open file rather than a process, so threads contend as processes would.
#[test]
fn simultaneous_fetches_download_each_file_once() {
    let setup = Setup::new(&FILES);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(weights(&setup.fetch(Everything).unwrap()), WEIGHTS));
        }
    });
    assert_eq!(setup.hub.requests_with("/resolve/"), FILES.len());
}

#[test]
fn the_token_comes_from_the_variable_or_else_the_file() {
    for (variable, sent) in [("", "bearer from-file"), ("from-variable", "bearer from-variable")] {
        let setup = Setup::new(&FILES);
        fs::write(setup.home.path().join("token"), "from-file\n").unwrap();
        setup.fetch_with(&[("HF_TOKEN", variable)], None, Everything).unwrap();
        assert_eq!(setup.hub.requests_with(sent), 2 + FILES.len());
    }
}

#[test]
fn the_most_specific_variable_places_the_cache() {
    let variables =
        [("HOME", "/u"), ("XDG_CACHE_HOME", "/x"), ("HF_HOME", "~/hf"), ("HF_HUB_CACHE", "/c")];
    let expected = ["/u/.cache/huggingface/hub", "/x/huggingface/hub", "/u/hf/hub", "/c"];
    for (last, expected) in expected.into_iter().enumerate() {
        assert_eq!(settings(&variables[..=last]).cache, Path::new(expected));
    }
}
