//! Why a handshake failed, in words for the operator.

use rustls::CertificateError::*;
use rustls::Error::{AlertReceived, InvalidCertificate, NoCertificatesPresented};
use rustls::{AlertDescription, Error};

/// The cause of `error`. `other` is what to call the other side, such as `client`.
pub fn refusal(error: &Error, other: &str) -> String {
    let theirs = match error {
        NoCertificatesPresented => return format!("the {other} sent no certificate"),
        AlertReceived(alert) => return rejection(*alert, other),
        InvalidCertificate(ExpiredRevocationList | ExpiredRevocationListContext { .. }) => {
            return format!(
                "the revocation list of the {other}'s issuer has expired; get a newer one"
            );
        }
        InvalidCertificate(UnknownRevocationStatus) => {
            return format!("an issuer of the {other}'s certificate has no revocation list here");
        }
        InvalidCertificate(UnknownIssuer | BadSignature) => "is not from a listed CA",
        InvalidCertificate(Expired | ExpiredContext { .. }) => "has expired",
        InvalidCertificate(Revoked) => "is revoked",
        InvalidCertificate(NotValidForNameContext { expected, .. }) => &format!(
            "does not name {}; issue one with that among its subject alternative names",
            expected.to_str()
        ),
        InvalidCertificate(InvalidPurposeContext { required, .. }) => {
            &format!("has an extended key usage that lacks {required}")
        }
        InvalidCertificate(Other(cause)) if cause.to_string() == "UnsupportedCertVersion" => {
            "is X.509 version 1; sign it again, with extensions"
        }
        error => return error.to_string(),
    };
    format!("the {other}'s certificate {theirs}")
}

/// An alert is all that the side at fault is told.
fn rejection(alert: AlertDescription, other: &str) -> String {
    let ours = match alert {
        AlertDescription::CertificateRevoked => "it is revoked",
        AlertDescription::CertificateExpired => "it has expired",
        AlertDescription::UnknownCA | AlertDescription::DecryptError => {
            "it is not from a CA that is listed there, or that CA has no valid revocation list there"
        }
        AlertDescription::BadCertificate => "it is malformed, or does not name this host",
        AlertDescription::UnsupportedCertificate => "its extended key usage does not allow this",
        alert => return AlertReceived(alert).to_string(),
    };
    format!("the {other} refused this side's certificate: {ours}")
}
