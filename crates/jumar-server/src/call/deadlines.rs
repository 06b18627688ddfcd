//! How long a generation may take.

use std::time::Duration;

use axum::http::StatusCode;
use tokio::time::{Instant, sleep_until};

use crate::error::{ApiError, Cause};
use crate::settings::Settings;

#[derive(Clone, Copy)]
enum Timeout {
    Token,
    EndToEnd,
    Own,
}

/// The three limits. Whichever is reached first ends the request.
pub struct Deadlines {
    arrived: Instant,
    /// The arrival, until there is a token.
    last_token: Instant,
    token: Option<Duration>,
    end_to_end: Option<Duration>,
    /// The request's own `timeout`.
    pub own: Option<Duration>,
}

impl Deadlines {
    pub fn new(settings: &Settings, arrived: Instant) -> Self {
        let (token, end_to_end) = (settings.token_timeout, settings.e2e_timeout);
        Self { arrived, last_token: arrived, token, end_to_end, own: None }
    }

    pub fn note_token(&mut self) {
        self.last_token = Instant::now();
    }

    /// Resolves when the earliest limit is reached, with the error that ends the request.
    pub async fn expiry(&self) -> ApiError {
        let limits = [
            (Timeout::Own, self.arrived, self.own),
            (Timeout::EndToEnd, self.arrived, self.end_to_end),
            (Timeout::Token, self.last_token, self.token),
        ];
        let deadlines = limits.into_iter().filter_map(|(limit, since, length)| {
            Some((since.checked_add(length?)?, limit, length?.as_secs_f32()))
        });
        let Some((deadline, limit, seconds)) = deadlines.min_by_key(|(at, ..)| *at) else {
            return std::future::pending().await;
        };
        sleep_until(deadline).await;
        let (name, message) = match limit {
            Timeout::Token => ("server tokenTimeout", "no token came within the server's limit"),
            Timeout::EndToEnd => ("server e2eTimeout", "the request outlasted the server's limit"),
            Timeout::Own => ("client timeout", "the request outlasted its own timeout"),
        };
        let error = ApiError::new(StatusCode::GATEWAY_TIMEOUT, format!("{message} of {seconds} s"));
        error.coded("timeout").because(Cause::Timeout(name))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    /// The limit that ends a request with a token every `pace` seconds, and after how many.
    async fn end(pace: u64, [token, e2e, own]: [Option<u64>; 3]) -> Option<(&'static str, u64)> {
        let [token_timeout, e2e_timeout, own] =
            [token, e2e, own].map(|limit| limit.map(Duration::from_secs));
        let settings = Settings { token_timeout, e2e_timeout, ..Settings::new(Vec::new()) };
        let start = Instant::now();
        let mut deadlines = Deadlines { own, ..Deadlines::new(&settings, start) };
        for _ in 0..100 {
            match timeout(Duration::from_secs(pace), deadlines.expiry()).await {
                Ok(ApiError { cause: Some(Cause::Timeout(name)), .. }) => {
                    return Some((name, start.elapsed().as_secs()));
                }
                _ => deadlines.note_token(),
            }
        }
        None
    }

    #[tokio::test(start_paused = true)]
    async fn the_earliest_limit_ends_a_request_and_only_one_is_renewed_by_tokens() {
        assert_eq!(end(4, [None; 3]).await, None);
        assert_eq!(end(4, [Some(5), None, None]).await, None);
        assert_eq!(end(6, [Some(5), Some(30), None]).await, Some(("server tokenTimeout", 5)));
        assert_eq!(end(4, [Some(5), Some(30), Some(31)]).await, Some(("server e2eTimeout", 30)));
        assert_eq!(end(4, [Some(5), Some(30), Some(9)]).await, Some(("client timeout", 9)));
    }
}
