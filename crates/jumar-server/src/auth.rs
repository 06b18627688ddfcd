//! The API key.

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use crate::error::ApiError;

/// Only the hash is kept. Hashes compare in constant time, and hide the key's length as well.
#[derive(Clone, Copy)]
pub struct Key(blake3::Hash);

impl Key {
    pub fn new(key: &str) -> Self {
        Self(blake3::hash(key.as_bytes()))
    }

    fn opens(&self, headers: &HeaderMap) -> bool {
        let sent = headers.get(header::AUTHORIZATION).map(|value| value.as_bytes());
        sent.and_then(|sent| sent.split_at_checked("Bearer ".len())).is_some_and(|(scheme, key)| {
            scheme.eq_ignore_ascii_case(b"Bearer ") && blake3::hash(key.trim_ascii()) == self.0
        })
    }
}

pub async fn guard(
    State(key): State<Option<Key>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    check(key, request.headers())?;
    Ok(next.run(request).await)
}

pub fn check(key: Option<Key>, headers: &HeaderMap) -> Result<(), ApiError> {
    if key.is_some_and(|key| !key.opens(headers)) {
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        return Err(ApiError::unread(StatusCode::UNAUTHORIZED, message).coded("invalid_api_key"));
    }
    Ok(())
}
