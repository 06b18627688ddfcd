//! Peers that do not keep to the protocol.

use std::net::TcpStream;
use std::thread;
use std::time::Instant;

use jumar_link::{Given, Name, Strangers};

use super::wire::{Answer, LIST, Wire};
use super::*;
use crate::{Key, Settings};

const FORMAT: Format = Format([7; 32]);
const LONG: Duration = Duration::from_secs(60);

fn linked(timeout: Duration) -> Arc<Store> {
    let link = LinkSettings {
        host: Given::new("127.0.0.1".into(), "the host"),
        port: Given::new(0, "the port"),
        role: None,
        peers: AllowedPeer::loopback(),
        tls: None,
        allow_unencrypted: false,
    };
    let sizes = Sizes { connections: 4, ..Sizes::default() };
    Store::open(&Settings { link: Some(link), timeout, ..Settings::default() }, sizes).unwrap()
}

/// Claims from a listener that does what `peer` says, once it has had the hello.
fn claim_from(taker: &Store, peer: impl FnOnce(&mut Wire, &[u8]) + Send) -> Result<Claim, String> {
    let listener = Link::new(None).unwrap().listen(([127, 0, 0, 1], 0).into()).unwrap();
    let address = ("127.0.0.1", listener.address().port());
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut connection = listener.accept(LONG).unwrap().unwrap().greet(LONG).unwrap();
            let hello = connection.receive(100, LONG).unwrap().to_vec();
            peer(&mut Wire { connection, timeout: LONG }, &hello);
        });
        taker.claim(address, (Room::numbered(1), FORMAT), &|| true).map_err(|it| it.to_string())
    })
}

fn failure(timeout: Duration, peer: impl FnOnce(&mut Wire, &[u8]) + Send) -> String {
    claim_from(&linked(timeout), peer).err().unwrap()
}

#[test]
fn callers_that_say_nothing_or_name_no_open_room_keep_no_peer_out() {
    let (giver, taker) = (linked(LONG), linked(LONG));
    let port = giver.address().unwrap().port();
    let claim = |number| {
        giver.offer(Room::numbered(number), FORMAT).unwrap();
        taker.claim(("127.0.0.1", port), (Room::numbered(number), FORMAT), &|| true)
    };
    let loiter = |_| {
        let connection = Link::new(None).unwrap().dial("127.0.0.1", port, Name::Any, LONG).unwrap();
        let mut wire = Wire { connection, timeout: LONG };
        wire.send_hello(Room::numbered(0), FORMAT).unwrap();
        (wire, TcpStream::connect(("127.0.0.1", port)).unwrap())
    };
    let (first, began) = (claim(1).unwrap(), Instant::now());
    let _crowd = Vec::from_iter((0..50).map(loiter));
    let others = [2, 3, 4].map(|number| claim(number).unwrap());
    assert!(began.elapsed() < LONG / 3, "each dismissed caller took a heartbeat to leave");

    // Those that have business keep their seats.
    let late = linked(LONG).claim(("127.0.0.1", port), (Room::numbered(5), FORMAT), &|| true);
    assert!(late.err().unwrap().to_string().contains("closed"));
    drop((first, others));
}

#[test]
fn a_caller_is_no_stranger_from_the_moment_that_its_room_is_open() {
    let (desk, room) = (Arc::<Desk>::default(), Room::numbered(1));
    let listener = Link::new(None).unwrap().listen(([127, 0, 0, 1], 0).into()).unwrap();
    let (_socket, mut strangers) = (TcpStream::connect(listener.address()), Strangers::default());
    let mut stranger = Some(strangers.add(&listener.accept(LONG).unwrap().unwrap()));
    thread::scope(|scope| {
        let taken = scope.spawn(|| desk.take(room, LONG, &mut stranger));
        let offer = desk.open(room, FORMAT);
        while strangers.count() > 0 {
            assert!(!taken.is_finished());
            thread::yield_now();
        }
        drop(offer);
        assert!(matches!(taken.join().unwrap(), desk::Found::Ready(_)));
    });
}

#[test]
fn a_listener_does_not_learn_the_format_from_which_keys_are_made() {
    failure(LONG, |_, hello| assert!(!hello.windows(8).any(|bytes| bytes == &FORMAT.0[..8])));
}

#[test]
fn a_peer_cannot_trickle_one_message_for_longer_than_the_timeout() {
    let (timeout, list) = (Duration::from_secs(1), vec![0; 2 << 20]);
    let cause = failure(timeout, |wire, _| {
        wire.send_answer(Answer::Ready).unwrap();
        let length = (list.len() as u64).to_le_bytes();
        wire.connection.send(&[&length, &LIST.checksum(&list)], LONG).unwrap();
        _ = list.chunks(32 << 10).try_for_each(|piece| {
            thread::sleep(timeout / 10);
            wire.connection.send(&[piece], LONG)
        });
    });
    assert!(cause.contains("did not answer"), "{cause}");
}

#[test]
fn a_list_of_keys_that_is_too_long_or_damaged_is_refused() {
    for length in [u64::MAX, size_of::<Key>() as u64] {
        let cause = failure(LONG, |wire, _| {
            wire.send_answer(Answer::Ready).unwrap();
            wire.connection.send(&[&length.to_le_bytes(), &[0; 32]], LONG).unwrap();
            _ = wire.connection.send(&[&[1; 32]], LONG);
            _ = wire.connection.receive(0, LONG);
        });
        assert!(cause.contains("damaged"), "{cause}");
    }
}

#[test]
fn the_lists_of_all_open_claims_stay_within_their_memory() {
    let (taker, list) = (linked(LONG), vec![0; desk::MOST_KEYS * size_of::<Key>()]);
    let offer = |wire: &mut Wire, _: &[u8]| {
        _ = wire.send_answer(Answer::Ready).and_then(|()| wire.send_bytes(LIST, Some(&list)));
    };
    let fitting = LIST_BYTES as usize / (2 * list.len());
    let open = Vec::from_iter((0..fitting).map(|_| claim_from(&taker, offer).unwrap()));
    assert!(claim_from(&taker, offer).err().unwrap().contains("too many calls"));
    drop(open);
    assert!(claim_from(&taker, offer).is_ok());
}
