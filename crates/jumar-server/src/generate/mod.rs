//! The protocols that continue a plain prompt: vLLM's, TGI's, Triton's and MindIE's.
//!
//! Each reads its body into an [`Order`], and is a [`Protocol`]: it says how a [`Transcript`] is
//! written as an event and as a whole reply. Everything between is here.

mod native;
mod parameters;
mod prompt;
mod tgi;
mod transcript;
mod triton;
mod vllm;

use std::time::Duration;

use axum::middleware::map_response_with_state;
use axum::response::Response;
use futures_util::stream;
use jumar_engine::{Lease, Request};
use serde::Serialize;

use self::transcript::Transcript;
use crate::dialect::{self, Dialect, ErrorFormat};
use crate::error::ApiError;
use crate::job::Call;
use crate::openapi::Routes;
use crate::respond::{self, Frame, LIGHT_BYTES, echo_bytes, offload};

/// A reply of more tokens than this is written off the reactor.
const LIGHT_TOKENS: usize = 256;

pub fn routes(dialect: Dialect) -> Routes {
    let retell = map_response_with_state(dialect.tgi_error_format(), dialect::retell);
    let tgi = tgi::routes().map(|router| router.route_layer(retell));
    tgi.merge(triton::routes()).merge(native::routes())
}

/// How one request wants its answer written.
trait Protocol: Send + 'static {
    const FRAME: Frame;

    /// The event for the latest token.
    fn event<'a>(&'a self, said: &'a Transcript) -> impl Serialize;

    fn whole<'a>(&'a self, said: &'a Transcript) -> impl Serialize;

    /// For an error in the middle of a stream, which no layer can retell.
    fn error_format(dialect: Dialect) -> ErrorFormat {
        dialect.error_format()
    }
}

/// What a request asks for, whatever its protocol.
struct Order {
    request: Request,
    /// The field that has the prompt.
    field: &'static str,
    /// The other fields are inside `parameters`.
    nested: bool,
    /// The prompt's text, if the reply is to repeat it.
    echo: Option<String>,
    stream: bool,
    timeout: Option<Duration>,
}

impl Order {
    async fn fulfil<P: Protocol>(
        self,
        protocol: P,
        mut call: Call,
        body: Lease,
    ) -> Result<Response, ApiError> {
        let Self { mut request, field, nested, echo, stream, timeout } = self;
        request.echo_bytes = echo.as_deref().map_or(0, |text| echo_bytes(text, request.n));
        call.deadlines.own = timeout;
        let started = call.start(request, body).await;
        let job = started.map_err(|error| error.renamed(|name| own_name(name, field, nested)))?;
        let mut said = Transcript::new(job, echo.unwrap_or_default());
        if stream {
            let next = async |state: Option<(P, Transcript)>| match state {
                Some((protocol, said)) => next_event(protocol, said).await,
                None => Ok(None),
            };
            return Ok(respond::events(stream::try_unfold(Some((protocol, said)), next)));
        }

        while said.advance().await? {}
        let tokens = said.job.tokens();
        let heavy = tokens.prompt + tokens.generated > LIGHT_TOKENS || said.bytes() > LIGHT_BYTES;
        offload(heavy, move || {
            let body = respond::encode(&protocol.whole(&said))?;
            Ok(respond::json(respond::holding(body, said.job)))
        })
        .await
    }
}

/// The next bytes of a stream, and what it takes to go on if there may be more.
async fn next_event<P: Protocol>(
    protocol: P,
    mut said: Transcript,
) -> Result<Option<(Vec<u8>, Option<(P, Transcript)>)>, ApiError> {
    Ok(match said.advance().await {
        Ok(true) => {
            let has_all_text = said.answer().finish.is_some() || said.job.app.settings.full_text;
            let heavy = has_all_text && said.bytes() > LIGHT_BYTES;
            let write = move || {
                let event = P::FRAME.around(&protocol.event(&said))?;
                Ok((event, Some((protocol, said))))
            };
            Some(offload(heavy, write).await?)
        }
        Ok(false) => None,
        // The status has been sent, so the fault can only be told in an event.
        Err(fault) => {
            Some((P::FRAME.around(&P::error_format(said.dialect()).tell(&fault).1)?, None))
        }
    })
}

/// What a protocol calls the field that the engine knows by OpenAI's `name`.
fn own_name(name: &str, prompt: &str, nested: bool) -> String {
    match name {
        "prompt" | "messages" => prompt.into(),
        // The names of pictures and grammars came from the protocol.
        _ if !nested || name.contains('.') => name.into(),
        "max_tokens" => "parameters.max_new_tokens".into(),
        "min_tokens" => "parameters.min_new_tokens".into(),
        "truncate_prompt_tokens" => "parameters.truncate".into(),
        "logprobs" => "parameters.top_n_tokens".into(),
        _ => format!("parameters.{name}"),
    }
}
