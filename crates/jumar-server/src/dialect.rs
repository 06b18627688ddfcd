//! Where MindIE and the servers that it imitates disagree on the same route.
//!
//! Protocols fail with an [`ApiError`], which is OpenAI's at heart. A layer puts it in other words
//! on its way out, so that none of them needs to know.

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::Response;
use serde_json::{Value, json};

use crate::error::{ApiError, Cause};

/// Whose errors, defaults and shapes to give.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    /// OpenAI's, and on TGI's routes, TGI's.
    #[default]
    OpenAi,
    /// MindIE's on every route.
    Mindie,
}

/// Whose status and JSON an error is given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ErrorFormat {
    OpenAi,
    Mindie,
    Tgi,
}

impl Dialect {
    pub(crate) fn error_format(self) -> ErrorFormat {
        match self {
            Self::OpenAi => ErrorFormat::OpenAi,
            Self::Mindie => ErrorFormat::Mindie,
        }
    }

    /// The format of errors on TGI's routes.
    pub(crate) fn tgi_error_format(self) -> ErrorFormat {
        match self {
            Self::OpenAi => ErrorFormat::Tgi,
            Self::Mindie => ErrorFormat::Mindie,
        }
    }

    /// What the server calls itself. Gateways pick their adapter by it.
    pub(crate) fn server_name(self) -> &'static str {
        match self {
            Self::OpenAi => "jumar",
            Self::Mindie => "MindIE Server",
        }
    }
}

impl ErrorFormat {
    /// The status of `error`, and the JSON for a body or an event.
    pub fn tell(self, error: &ApiError) -> (StatusCode, Value) {
        match self {
            Self::OpenAi => (error.status, error.to_json()),
            Self::Mindie => mindie(error),
            Self::Tgi => tgi(error),
        }
    }
}

/// The layer that rewrites an error in `error_format`.
pub async fn retell(State(error_format): State<ErrorFormat>, mut response: Response) -> Response {
    if error_format != ErrorFormat::OpenAi
        && let Some(error) = response.extensions().get::<ApiError>()
    {
        let (status, json) = error_format.tell(error);
        (*response.status_mut(), *response.body_mut()) = (status, json.to_string().into());
        response.headers_mut().remove(header::CONTENT_LENGTH);
    }
    response
}

fn tgi(error: &ApiError) -> (StatusCode, Value) {
    let (status, kind) = match error.status {
        StatusCode::BAD_REQUEST => (StatusCode::UNPROCESSABLE_ENTITY, "validation"),
        StatusCode::INTERNAL_SERVER_ERROR => (StatusCode::FAILED_DEPENDENCY, "generation"),
        status @ StatusCode::TOO_MANY_REQUESTS => (status, "overloaded"),
        status if status.is_client_error() => (status, "validation"),
        status => (status, "incomplete_generation"),
    };
    (status, json!({"error": error.message, "error_type": kind}))
}

fn mindie(error: &ApiError) -> (StatusCode, Value) {
    let (status, kind) = match (error.cause, error.status) {
        (Some(Cause::Prompt | Cause::PromptLength { .. }), _) => {
            (StatusCode::FAILED_DEPENDENCY, "Generation Error")
        }
        (Some(Cause::Model), _) | (_, StatusCode::BAD_REQUEST) => {
            (StatusCode::UNPROCESSABLE_ENTITY, "Input Validation Error")
        }
        (_, StatusCode::NOT_FOUND) => (StatusCode::NOT_FOUND, "NotFoundError"),
        (_, StatusCode::INTERNAL_SERVER_ERROR | StatusCode::GATEWAY_TIMEOUT) => {
            (StatusCode::INTERNAL_SERVER_ERROR, "Incomplete Generation")
        }
        (_, status) => (status, status.canonical_reason().unwrap_or_default()),
    };
    // Clients tell these two from the others of their status by MindIE's words.
    let message = match error.cause {
        Some(Cause::PromptLength { limit, .. }) => {
            let limit = limit.tokens();
            format!("{error}; maximum input ids length cannot be greater than {limit}")
        }
        Some(Cause::Timeout(limit)) => format!("Engine callback timeout: {limit}; {error}"),
        _ => error.to_string(),
    };
    let mut json = json!({"error": message, "error_type": kind});
    if status == StatusCode::PAYLOAD_TOO_LARGE {
        json["message"] = error.to_string().into();
    }
    (status, json)
}
