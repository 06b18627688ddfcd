//! Certificates that are made on the spot, and a client that shows them.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use pkcs8::pkcs5::pbes2;
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CertificateRevocationListParams,
    CertifiedIssuer, DnType, IsCa, KeyIdMethod, KeyPair, RevokedCertParams, date_time_ymd,
};
use rustls::pki_types::PrivateKeyDer;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned, SupportedProtocolVersion,
};

use crate::support::TIMEOUT;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

pub struct Identity {
    pub certificate: Certificate,
    pub key: KeyPair,
    serial: u64,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn issue(&self, serial: u64) -> Identity {
        self.issue_until(serial, 3000)
    }

    pub fn issue_until(&self, serial: u64, year: i32) -> Identity {
        self.sign("localhost", serial, year)
    }

    pub fn issue_for(&self, host: &str, serial: u64) -> Identity {
        self.sign(host, serial, 3000)
    }

    fn sign(&self, host: &str, serial: u64, year: i32) -> Identity {
        let mut params = CertificateParams::new([host.into()]).unwrap();
        (params.serial_number, params.not_after) = (Some(serial.into()), date_time_ymd(year, 1, 1));
        let key = KeyPair::generate().unwrap();
        Identity { certificate: params.signed_by(&key, &self.0).unwrap(), key, serial }
    }

    /// A revocation list.
    pub fn revoke(&self, identities: &[&Identity]) -> String {
        self.revoke_until(identities, SystemTime::now() + Duration::from_secs(86_400))
    }

    pub fn revoke_until(&self, identities: &[&Identity], expiry: SystemTime) -> String {
        let entry = |identity: &&Identity| RevokedCertParams {
            serial_number: identity.serial.into(),
            revocation_time: date_time_ymd(2020, 1, 1),
            reason_code: None,
            invalidity_date: None,
        };
        let list = CertificateRevocationListParams {
            this_update: date_time_ymd(2020, 1, 1),
            next_update: expiry.into(),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: identities.iter().map(entry).collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        list.signed_by(&self.0).unwrap().pem().unwrap()
    }
}

impl Identity {
    pub fn encrypted_key(&self, passphrase: &str) -> String {
        let scheme = pbes2::Parameters::generate_pbkdf2_sha256_aes256cbc(2048, &[1; 16], [2; 16]);
        let plain = pkcs8::PrivateKeyInfoRef::try_from(self.key.serialized_der()).unwrap();
        let locked = plain.encrypt_with_params(scheme.unwrap(), passphrase).unwrap();
        pem::encode(&pem::Pem::new("ENCRYPTED PRIVATE KEY", locked.as_bytes()))
    }
}

#[derive(Clone, Copy)]
pub struct Client<'a> {
    pub trusts: &'a Authority,
    pub shows: Option<&'a Identity>,
    pub version: &'static SupportedProtocolVersion,
}

impl Client<'_> {
    /// The whole reply to a GET, or to a POST if there is a `body`.
    pub fn call(&self, address: &str, path: &str, body: &str) -> io::Result<String> {
        let mut roots = RootCertStore::empty();
        roots.add(self.trusts.0.der().clone()).unwrap();
        #[allow(deprecated, reason = "it is the provider that the server has")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = ClientConfig::builder_with_provider(provider);
        let config = config.with_protocol_versions(&[self.version]).unwrap();
        let config = match (config.with_root_certificates(roots), self.shows) {
            (config, None) => config.with_no_client_auth(),
            (config, Some(Identity { certificate, key, .. })) => {
                let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
                config.with_client_auth_cert(vec![certificate.der().clone()], key).unwrap()
            }
        };
        let session = ClientConnection::new(config.into(), "localhost".try_into().unwrap());
        let socket = TcpStream::connect(address)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let mut stream = StreamOwned::new(session.unwrap(), socket);

        let method = if body.is_empty() { "GET" } else { "POST" };
        let headers = format!("connection: close\r\ncontent-length: {}", body.len());
        stream
            .write_all(format!("{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}").as_bytes())?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply).map(|_| reply)
    }

    #[track_caller]
    pub fn is_served(&self, address: &str, path: &str) {
        let reply = self.call(address, path, "").unwrap();
        assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
    }

    #[track_caller]
    pub fn is_refused(&self, address: &str, alert: &str) {
        let error = self.call(address, "/health", "").unwrap_err().to_string();
        assert_eq!(error, format!("received fatal alert: {alert}"));
    }
}
