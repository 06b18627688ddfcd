//! The tiers, with blocks that are only bytes.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use jumar_link::Given;
use jumar_store::{
    AllowedPeer, Claim, Folder, Format, Key, LinkSettings, Miss, Recency, Reservation, Room,
    Settings, Sizes, Store, Ticket, memory_cost,
};
use tempfile::TempDir;

const FORMAT: Format = Format([7; 32]);
/// It takes several frames, and 20 pages on disk.
const BLOCK: u64 = 80_000;

fn key(number: u8) -> Key {
    FORMAT.key(0, &[number; 32])
}

fn open(settings: Settings, memory_blocks: u64) -> Arc<Store> {
    let memory = memory_blocks * memory_cost(BLOCK);
    let sizes = Sizes { memory, block: BLOCK, reading: BLOCK, writing: BLOCK, connections: 2 };
    Store::open(&settings, sizes).unwrap()
}

fn on_disk(folder: &Path, blocks: u64) -> Arc<Store> {
    let folder =
        Folder { path: Given::new(folder.into(), "the folder"), bytes: blocks * (80 << 10) };
    open(Settings { folder: Some(folder), ..Settings::default() }, 0)
}

fn linked(timeout: Duration) -> Arc<Store> {
    let link = LinkSettings {
        host: Given::new("127.0.0.1".into(), "the host"),
        port: Given::new(0, "the port"),
        role: None,
        peers: vec!["127.0.0.1".parse::<AllowedPeer>().unwrap()],
        tls: None,
        allow_unencrypted: false,
    };
    open(Settings { link: Some(link), timeout, ..Settings::default() }, 8)
}

/// Saves the blocks of one sequence, which was used so many `minutes` into the last hour.
fn save(store: &Arc<Store>, numbers: &[u8], minutes: u64) {
    let used = SystemTime::now() - Duration::from_secs(60 * (60 - minutes));
    let nobody: Arc<dyn Fn() + Send + Sync> = Arc::new(|| ());
    for (index, &number) in numbers.iter().enumerate() {
        match store.reserve((key(number), Recency::new(used, index), BLOCK), true, &nobody) {
            Reservation::Wanted(save) => save.fill(vec![number; BLOCK as usize]),
            Reservation::NotWanted => {}
            Reservation::Later => panic!("no other block is on its way"),
        }
        while !store.is_settled() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn read(store: &Store, number: u8, claim: Option<&Claim>) -> Result<(), Miss> {
    let parcel = store.read((key(number), BLOCK), claim, &|| true)?;
    assert!(parcel.bytes() == [number; BLOCK as usize]);
    Ok(())
}

fn held(store: &Store) -> Vec<u8> {
    (0..20).filter(|&number| read(store, number, None).is_ok()).collect()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let inside = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    inside(&folder.join("v1")).flat_map(|folder| inside(&folder)).collect()
}

#[test]
fn a_tier_gives_up_the_end_of_its_oldest_sequence_first() {
    let folder = TempDir::new().unwrap();
    for store in [open(Settings::default(), 4), on_disk(folder.path(), 4)] {
        save(&store, &[0, 1, 2, 3, 4, 5], 0);
        assert_eq!(held(&store), [0, 1, 2, 3]);
        save(&store, &[10, 11], 10);
        assert_eq!(held(&store), [0, 1, 10, 11]);
        save(&store, &[0, 6], 20);
        assert_eq!(held(&store), [0, 6, 10, 11]);
    }
    // The order outlasts a restart, and so does nothing beyond a smaller limit.
    assert_eq!(held(&on_disk(folder.path(), 3)), [0, 6, 10]);
    assert_eq!(files(folder.path()).len(), 3);
}

#[test]
fn a_damaged_file_is_a_miss_and_can_be_written_again() {
    type Damage = fn(&Path, Vec<u8>);
    let damages: [Damage; 6] = [
        |path, _| fs::remove_file(path).unwrap(),
        |path, _| fs::write(path, []).unwrap(),
        |path, bytes| fs::write(path, &bytes[..bytes.len() - 1]).unwrap(),
        |path, bytes| fs::write(path, [&bytes[..500], &[0], &bytes[501..]].concat()).unwrap(),
        |path, bytes| fs::write(path, [b"jumarkv2", &bytes[8..]].concat()).unwrap(),
        |path, _| _ = fs::copy(&files(&sample())[0], path).unwrap(),
    ];
    let folder = TempDir::new().unwrap();
    let store = on_disk(folder.path(), 4);
    for damage in damages {
        save(&store, &[1], 0);
        assert_eq!(held(&store), [1]);
        let path = &files(folder.path())[0];
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o600);
        damage(path, fs::read(path).unwrap());
        assert!(matches!(read(&store, 1, None), Err(Miss::Damaged(_))) && !store.has(&key(1)));
    }
}

#[test]
fn a_start_deletes_what_was_half_written_and_nothing_of_anybody_elses() {
    let folder = TempDir::new().unwrap();
    save(&on_disk(folder.path(), 4), &[1], 0);
    let block = files(folder.path()).remove(0);
    let others = [block.with_file_name("notes.partial"), block.with_extension("copy")];
    let long_ago = SystemTime::now() - Duration::from_secs(3600);
    for path in others.iter().chain([&block.with_extension("1f.partial")]) {
        fs::File::create(path).unwrap().set_modified(long_ago).unwrap();
    }
    let being_written = block.with_extension("2f.partial");
    fs::write(&being_written, "").unwrap();
    assert_eq!(held(&on_disk(folder.path(), 0)), []);
    assert_eq!(files(folder.path()).len(), 3);
    assert!(others.iter().all(|path| path.exists()) && being_written.exists());
}

#[test]
fn a_file_that_cannot_be_read_just_now_is_kept() {
    let folder = TempDir::new().unwrap();
    let store = on_disk(folder.path(), 4);
    save(&store, &[1], 0);
    let (path, aside) = (files(folder.path()).remove(0), folder.path().join("aside"));
    fs::rename(&path, &aside).and_then(|()| std::os::unix::fs::symlink(&path, &path)).unwrap();
    assert!(matches!(read(&store, 1, None), Err(Miss::Unreadable(_))));
    fs::rename(&aside, &path).unwrap();
    assert_eq!(held(&store), [1]);
}

#[test]
fn a_file_from_the_future_does_not_outlast_those_that_are_used() {
    let folder = TempDir::new().unwrap();
    save(&on_disk(folder.path(), 1), &[1], 0);
    let tomorrow = SystemTime::now() + Duration::from_secs(86_400);
    fs::File::open(&files(folder.path())[0]).unwrap().set_modified(tomorrow).unwrap();
    let store = on_disk(folder.path(), 1);
    save(&store, &[2], 60);
    assert_eq!(held(&store), [2]);
}

/// Opening a named pipe blocks until somebody opens its other end.
#[test]
fn a_disk_that_hangs_counts_as_empty_and_holds_up_no_other_tier() {
    let folder = TempDir::new().unwrap();
    let place = Folder { path: Given::new(folder.path().into(), "the folder"), bytes: 1 << 20 };
    let timeout = Duration::from_millis(20);
    let store = open(Settings { folder: Some(place), timeout, ..Settings::default() }, 1);
    save(&store, &[1], 0);
    let path = files(folder.path()).remove(0);
    save(&store, &[2, 3], 10);
    fs::remove_file(&path).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(&path).status().unwrap().success());
    std::thread::scope(|scope| {
        let hung = scope.spawn(|| read(&store, 1, None));
        while !store.is_disk_stuck() {
            std::thread::sleep(timeout);
        }
        let meanwhile = held(&store);
        fs::write(&path, "").unwrap();
        assert!(hung.join().unwrap().is_err() && meanwhile == [2]);
    });
    assert!(store.has(&key(3)));
}

/// A folder of the first version, with one block.
fn sample() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/released/kv-store-1")
}

#[test]
fn the_released_format_is_read_and_written() {
    let (key, bytes) = (FORMAT.key(2, &[9; 32]), b"the bytes of a block".to_vec());
    let (sample, folder) = ((files(&sample()).remove(0), sample()), TempDir::new().unwrap());
    let own = folder.path().join(sample.0.strip_prefix(&sample.1).unwrap());
    let store = on_disk(folder.path(), 1);
    let nobody: Arc<dyn Fn() + Send + Sync> = Arc::new(|| ());
    let Reservation::Wanted(save) =
        store.reserve((key, Recency::new(SystemTime::now(), 0), 20), true, &nobody)
    else {
        panic!("the store is empty")
    };
    save.fill(bytes.clone());
    while !store.is_settled() {
        std::thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(fs::read(&own).unwrap(), fs::read(&sample.0).unwrap());
    assert_eq!(on_disk(folder.path(), 1).read((key, 20), None, &|| true).unwrap().bytes(), bytes);
}

#[test]
fn a_claim_waits_for_its_offer_and_gets_only_that_and_only_once() {
    let (giver, taker) = (linked(Duration::from_secs(60)), linked(Duration::from_secs(60)));
    let peer = ("127.0.0.1", giver.address().unwrap().port());
    let claim = |room, format| taker.claim(peer, (room, format), &|| true);
    let refusal = |room, format| claim(room, format).err().unwrap().to_string();
    save(&giver, &[1, 2, 3, 4], 0);

    let claimed = std::thread::scope(|scope| {
        let early = scope.spawn(|| claim(Room::numbered(5), FORMAT).unwrap());
        std::thread::sleep(Duration::from_millis(50));
        giver.offer(Room::numbered(5), FORMAT).unwrap().add([1, 2, 3, 9].map(key));
        early.join().unwrap()
    });
    assert_eq!([1, 2, 3, 4, 9].map(|it| claimed.has(&key(it))), [true, true, true, false, false]);
    giver.forget(key(2));
    assert_eq!(
        [1, 2, 3, 4].map(|it| read(&taker, it, Some(&claimed)).is_ok()),
        [true, false, true, false]
    );
    assert!(giver.is_in_demand());
    drop(claimed);
    while giver.is_in_demand() {
        std::thread::sleep(Duration::from_millis(1));
    }

    let room = Room::of(&Ticket::random());
    drop(giver.offer(room, FORMAT));
    assert!(refusal(room, Format([8; 32])).contains("another format"));
    assert!(refusal(room, FORMAT).contains("no such offer"));
}

#[test]
fn a_silent_peer_is_given_up_and_an_unlisted_one_is_not_dialled() {
    let taker = linked(Duration::from_millis(100));
    for (host, cause, is_dialled) in
        [("127.0.0.1", "did not answer", true), ("127.0.0.2", "--kv-peers", false)]
    {
        let silent = TcpListener::bind((host, 0)).unwrap();
        let peer = (host, silent.local_addr().unwrap().port());
        let miss = taker.claim(peer, (Room::numbered(1), FORMAT), &|| true).err().unwrap();
        assert!(miss.to_string().contains(cause), "{miss}");
        silent.set_nonblocking(true).unwrap();
        assert_eq!(silent.accept().is_ok(), is_dialled);
    }
}

#[test]
fn a_host_that_a_client_has_made_up_stays_one_short_line() {
    let host = format!("a\nWARN \u{1b}[0m{}", "b".repeat(1000));
    let claim = linked(Duration::ZERO).claim((&host, 8998), (Room::numbered(1), FORMAT), &|| true);
    let cause = claim.err().unwrap().to_string();
    assert!(cause.len() < 200 && !cause.contains(char::is_control), "{cause}");
}
