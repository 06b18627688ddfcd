//! vLLM's first protocol: `POST /generate` with a `prompt`.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::transcript::Transcript;
use super::{Order, Protocol, prompt};
use crate::dialect::{Dialect, ErrorFormat};
use crate::error::ApiError;
use crate::fields::{Parts, read_options, refuse_unsupported_by_vllm};
use crate::json::{Json, List};
use crate::respond::Frame;

#[derive(Deserialize, ToSchema)]
pub struct Fields {
    /// Selects vLLM's form, which takes the sampling fields of `/v1/completions`.
    prompt: Option<Parts>,
}

pub struct Vllm {
    pub model: Option<String>,
}

/// One string for each choice.
#[derive(Serialize)]
struct Reply<T> {
    text: T,
}

/// `None` if the body is not in this form.
pub fn read(json: &Json) -> Result<Option<(Order, Vllm)>, ApiError> {
    let Some(parts) = json.read::<Fields>()?.prompt else { return Ok(None) };
    refuse_unsupported_by_vllm(json)?;
    let (mut request, delivery) = read_options(json)?;
    let (field, stream) = ("prompt", delivery.stream);
    let echo = (!stream).then(|| prompt::text(&parts));
    request.prompts = vec![prompt::read(parts, field)?];
    let order = Order { request, field, nested: false, echo, stream, timeout: None };
    Ok(Some((order, Vllm { model: delivery.model })))
}

impl Protocol for Vllm {
    const FRAME: Frame = Frame::NUL_TERMINATED;

    fn event<'a>(&'a self, said: &'a Transcript) -> impl Serialize {
        Reply { text: List(said.answers.iter().map(|answer| said.piece(answer))) }
    }

    fn whole<'a>(&'a self, said: &'a Transcript) -> impl Serialize {
        Reply { text: List(said.answers.iter().map(|answer| said.after_prompt(answer))) }
    }

    /// It shares its route with TGI, and has no shape of its own for errors.
    fn error_format(dialect: Dialect) -> ErrorFormat {
        dialect.tgi_error_format()
    }
}
