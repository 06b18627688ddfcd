//! A private key, which may be encrypted.

use pkcs8::EncryptedPrivateKeyInfoRef;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};

use super::{File, SettingError, pem};

const ENCRYPTED: &str = "ENCRYPTED PRIVATE KEY-----";
const PLAIN: &str = "PRIVATE KEY-----";

pub fn read(key: &File, passphrase: Option<&File>) -> Result<PrivateKeyDer<'static>, SettingError> {
    let text = String::from_utf8_lossy(&pem::read(key)?).into_owned();
    let path = key.value.display();
    let outdated = || {
        key.blame(format!(
            "the key has an old kind of encryption; convert it with \
             `openssl pkcs8 -topk8 -v2 aes-256-cbc -in {path} -out NEW.pem`"
        ))
    };
    let absent = |_| key.blame("it holds no private key in PEM form");
    if text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(outdated());
    }
    if !text.contains(ENCRYPTED) {
        return PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(absent);
    }

    // rustls skips a section with this label, but will undo the base64 of one with the other.
    let relabelled = text.replace(ENCRYPTED, PLAIN);
    let locked = PrivatePkcs8KeyDer::from_pem_slice(relabelled.as_bytes()).map_err(absent)?;
    let locked =
        EncryptedPrivateKeyInfoRef::try_from(locked.secret_pkcs8_der()).map_err(|_| outdated())?;
    let export = format!("export the key with `openssl pkey -in {path} -out PLAIN.pem`");
    let Some(passphrase) = passphrase else {
        return Err(key.blame(format!(
            "the key is encrypted; name a file with its passphrase (--ssl-keyfile-password-file, \
             --link-keyfile-password-file, or tlsPkPwd and its like in a config file), or {export}"
        )));
    };
    let lines = pem::read(passphrase)?;
    let line = lines.split(|&byte| byte == b'\n').next().unwrap_or_default();
    // Written on Windows, the line ends in a carriage return, which OpenSSL may have taken too.
    let unlocked = locked.decrypt(line.strip_suffix(b"\r").unwrap_or(line));
    match unlocked.or_else(|_| locked.decrypt(line)) {
        Ok(plain) => Ok(PrivatePkcs8KeyDer::from(plain.as_bytes().to_vec()).into()),
        Err(pkcs8::Error::EncryptedPrivateKey(pkcs8::pkcs5::Error::UnsupportedAlgorithm {
            ..
        })) => Err(outdated()),
        // KMC's output has no mark by which it could be told from a passphrase.
        Err(_) => Err(passphrase.blame(format!(
            "its first line does not unlock {} {path}. If MindIE's KMC tool encrypted this file, \
             only KMC can read it: write the passphrase itself there, or {export}, which asks \
             for the passphrase",
            key.by
        ))),
    }
}
