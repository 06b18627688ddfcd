//! Both ends of a link, on loopback.

use std::path::Path;
use std::thread;
use std::time::Duration;

use jumar_link::{Connection, Error, Given, Link, Name, Result, Tls};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, DnType,
    IsCa, KeyIdMethod, KeyPair, RevokedCertParams, date_time_ymd,
};

const TIMEOUT: Duration = Duration::from_secs(60);
const HOST: &str = "127.0.0.1";
/// The serial number that each authority has revoked.
const REVOKED: u64 = 13;

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A link that trusts this authority, with a certificate for `host` from `issuer`.
    fn link(&self, folder: &Path, issuer: &Self, host: &str, serial: u64) -> Link {
        let (mut params, key) =
            (CertificateParams::new([host.into()]).unwrap(), KeyPair::generate().unwrap());
        params.serial_number = Some(serial.into());
        let list = CertificateRevocationListParams {
            this_update: date_time_ymd(2020, 1, 1),
            next_update: date_time_ymd(3000, 1, 1),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: vec![RevokedCertParams {
                serial_number: REVOKED.into(),
                revocation_time: date_time_ymd(2020, 1, 1),
                reason_code: None,
                invalidity_date: None,
            }],
            key_identifier_method: KeyIdMethod::Sha256,
        };
        let file = |name: &str, text: String| {
            let path = folder.join(format!("{name}-{serial}.pem"));
            std::fs::write(&path, text).unwrap();
            Given::new(path, name)
        };
        let tls = Tls::mutual(
            file("certificate", params.signed_by(&key, &issuer.0).unwrap().pem()),
            file("key", key.serialize_pem()),
            vec![file("authority", self.0.pem())],
            vec![file("list", list.signed_by(&self.0).unwrap().pem().unwrap())],
        );
        Link::new(Some(&tls)).unwrap()
    }
}

/// The ends of the side that listens and of the side that dials.
fn connect(listens: &Link, dials: &Link, name: Name) -> [Result<Connection>; 2] {
    let listener = listens.listen(format!("{HOST}:0").parse().unwrap()).unwrap();
    thread::scope(|scope| {
        let dialled = scope.spawn(|| dials.dial(HOST, listener.address().port(), name, TIMEOUT));
        [listener.accept(TIMEOUT).unwrap().unwrap().greet(TIMEOUT), dialled.join().unwrap()]
    })
}

#[test]
fn frames_arrive_whole_and_in_order_even_if_both_sides_send_at_once() {
    let (folder, ours) = (tempfile::tempdir().unwrap(), Authority::new("ours"));
    let bytes: Vec<u8> = (0..9_000_001u32).map(|at| (at % 251) as u8).collect();
    let lengths = [0, 1, 16_385, bytes.len(), 7];
    for link in [Link::new(None).unwrap(), ours.link(folder.path(), &ours, HOST, 1)] {
        thread::scope(|scope| {
            for end in connect(&link, &link, Name::Checked) {
                scope.spawn(|| {
                    let mut end = end.unwrap();
                    for length in lengths {
                        end.post(&[&bytes[..length / 2], &bytes[length / 2..length]]).unwrap();
                        assert!(end.receive(length, TIMEOUT).unwrap() == &bytes[..length]);
                    }
                    while !end.push().unwrap() {
                        Connection::wait([(&end, false)], TIMEOUT);
                    }
                });
            }
        });
    }
}

#[test]
fn a_long_frame_a_silent_peer_and_one_that_has_gone_are_named() {
    let link = Link::new(None).unwrap();
    let pair = || connect(&link, &link, Name::Checked).map(Result::unwrap);
    let [mut one, mut other] = pair();
    assert!(matches!(one.receive(8, Duration::from_millis(20)), Err(Error::TimedOut(_))));
    other.send(&[&[0; 9]], TIMEOUT).unwrap();
    assert!(matches!(one.receive(8, TIMEOUT), Err(Error::TooLong { bytes: 9, most: 8 })));
    let [mut one, other] = pair();
    drop(other);
    assert!(matches!(one.receive(8, TIMEOUT), Err(Error::Closed)));
}

#[test]
fn both_sides_learn_why_a_connection_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    let link = |issuer, host, serial| ours.link(folder.path(), issuer, host, serial);
    let (good, revoked) = (link(&ours, HOST, 1), link(&ours, "other", REVOKED));
    let (foreign, misnamed) = (link(&theirs, "other", 2), link(&ours, "other", 3));
    let plain = Link::new(None).unwrap();
    let not_listed = [
        "peer's certificate is not from a listed CA",
        "this side's certificate: it is not from a CA",
    ];
    let is_revoked = ["peer's certificate is revoked", "this side's certificate: it is revoked"];
    let reversed = |[first, second]: [&'static str; 2]| [second, first];
    for (listens, dials, name, causes) in [
        (&good, &revoked, Name::Checked, is_revoked),
        (&good, &foreign, Name::Checked, not_listed),
        (&revoked, &good, Name::Any, reversed(is_revoked)),
        (&foreign, &good, Name::Any, reversed(not_listed)),
        (&misnamed, &good, Name::Checked, ["does not name this host", "does not name 127.0.0.1"]),
        (&good, &plain, Name::Checked, ["this side uses TLS", "the peer uses TLS"]),
    ] {
        for (end, cause) in connect(listens, dials, name).into_iter().zip(causes) {
            let error = end.err().expect(cause);
            assert!(
                matches!(&error, Error::Refused(why) if why.contains(cause)),
                "{cause}: {error}"
            );
        }
    }
    assert!(connect(&misnamed, &misnamed, Name::Any).iter().all(Result::is_ok));
}
