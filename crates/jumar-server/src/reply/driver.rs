//! Runs a request, and has its protocol write the reply as the connection takes it.

use std::future::ready;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::response::Response;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use jumar_frontend::{BlockStore, Handover, Lease, Request};
use tokio::time::timeout;

use super::frames::Frames;
use super::protocol::Protocol;
use super::state::Reply;
use crate::app::App;
use crate::call::Call;
use crate::dialect::Conventions;
use crate::error::ApiError;
use crate::protocols::TransferParams;
use crate::respond::{self, keep_alive, offload};

/// A request that a protocol has parsed.
pub struct Submission<P> {
    pub request: Request,
    pub protocol: P,
    pub stream: bool,
    /// The request's own limit, from its arrival to its last token.
    pub timeout: Option<Duration>,
    /// Puts a refusal by the engine, which has OpenAI's names for fields, in the protocol's words.
    pub reword: Box<dyn FnOnce(ApiError) -> ApiError + Send>,
}

/// Answers `submission`, whose memory is leased by `body`.
pub async fn respond<P: Protocol>(
    app: Arc<App>,
    mut call: Call,
    submission: Submission<P>,
    body: Lease,
) -> Result<Response, ApiError> {
    let Submission { mut request, protocol, stream, timeout: own_timeout, reword } = submission;
    let (conventions, log) = (app.conventions, call.log.clone());
    let filler = app.settings.sse_keep_alive.zip(P::KEEP_ALIVE);
    request.sampling.greedy_unless_asked |= conventions.greedy_unless_asked;
    call.deadlines.own = own_timeout;
    let ticket = match &request.handover {
        Some(Handover::Prefill(ticket)) => {
            let address = app.engine.store().and_then(BlockStore::address);
            Some(TransferParams::ticket(ticket, address, call.peer.reached))
        }
        _ => None,
    };
    let mut starting = Box::pin(async move {
        let echo_bytes = request.echo_bytes as usize;
        let job = call.start(request, body).await.map_err(reword)?;
        Ok::<_, ApiError>(Reply::new(app, job, echo_bytes))
    });
    if !stream {
        return Box::new(Writer { protocol, reply: starting.await?, ticket }).whole().await;
    }

    let patience = filler.map_or(Duration::MAX, |(interval, _)| interval);
    let (starting, first) = match timeout(patience, &mut starting).await {
        Ok(Err(error)) if !P::streams_refusal(&error) => return Err(error),
        Ok(started) => (ready(started).left_future(), None),
        // The request still waits for memory, a picture or a grammar. Its status cannot wait any
        // longer, so a refusal will have to be a frame.
        Err(_) => (starting.right_future(), filler.map(|(_, filler)| Ok(filler.into()))),
    };
    let frames = starting.map(move |started| match started {
        Ok(reply) => Box::new(Writer { protocol, reply, ticket: None }).stream().left_stream(),
        Err(error) => {
            log.note_error(&error);
            stream::iter(error_frames(protocol, &error, conventions).transpose()).right_stream()
        }
    });
    let frames = stream::iter(first).chain(frames.flatten_stream());
    Ok(match filler {
        Some((interval, filler)) => respond::events(keep_alive(frames, interval, filler)),
        None => respond::events(frames),
    })
}

fn error_frames<P: Protocol>(
    mut protocol: P,
    error: &ApiError,
    conventions: &Conventions,
) -> Result<Option<Vec<u8>>, ApiError> {
    let mut frames = Frames::new(P::FRAMING);
    protocol.write_error(error, conventions, &mut frames)?;
    Ok(frames.into_bytes())
}

/// It is kept in a box, since it is handed on at every token.
struct Writer<P> {
    protocol: P,
    reply: Reply,
    /// What a prefill server adds to its reply, whatever the protocol.
    ticket: Option<TransferParams>,
}

/// Some bytes of a reply, and the writer if more may follow.
type Chunk<P> = (Vec<u8>, Option<Box<Writer<P>>>);

impl<P: Protocol> Writer<P> {
    /// Waits for all the answers, and gives them as one JSON value.
    async fn whole(mut self: Box<Self>) -> Result<Response, ApiError> {
        while self.reply.advance(P::ANSWERS_WHEN_CANCELLED).await?.is_some() {}
        let (heavy, count) = (self.reply.is_heavy(), self.protocol.whole_parts(&self.reply));
        if !heavy || count == 1 {
            return offload(heavy, move || self.last_parts(0..count).map(respond::json)).await;
        }

        // Each part is written when the connection has room for it, so only one is held as JSON.
        let next = move |state: Option<(Box<Self>, usize)>| async move {
            let Some((mut writer, part)) = state else { return Ok(None) };
            let write = move || match part + 1 {
                end if end == count => Ok((writer.last_parts(part..end)?, None)),
                end => Ok((writer.parts(part..end)?.into(), Some((writer, end)))),
            };
            offload(true, write).await.map(Some)
        };
        Ok(respond::json(Body::from_stream(stream::try_unfold(Some((self, 0)), next))))
    }

    fn parts(&mut self, parts: Range<usize>) -> Result<Vec<u8>, ApiError> {
        let mut bytes = Vec::new();
        for part in parts {
            self.protocol.write_whole(&self.reply, part, &mut bytes)?;
        }
        Ok(bytes)
    }

    /// The job's memory stays leased until these bytes have been sent.
    fn last_parts(mut self, parts: Range<usize>) -> Result<Bytes, ApiError> {
        let mut bytes = self.parts(parts)?;
        if let Some(ticket) = &self.ticket {
            // It takes the place of the brace that closes the reply.
            bytes.pop();
            bytes.extend(br#","kv_transfer_params":"#);
            respond::encode_into(&mut bytes, ticket)?;
            bytes.push(b'}');
        }
        Ok(respond::holding(bytes, self.reply.job))
    }

    fn stream(self: Box<Self>) -> impl Stream<Item = Result<Vec<u8>, ApiError>> {
        let next = async |writer: Option<Box<Self>>| match writer {
            Some(writer) => writer.next_chunk().await,
            None => Ok(None),
        };
        stream::try_unfold(Some(self), next)
    }

    async fn next_chunk(mut self: Box<Self>) -> Result<Option<Chunk<P>>, ApiError> {
        let last = loop {
            let choice = match self.reply.advance(P::ANSWERS_WHEN_CANCELLED).await {
                Ok(Some(choice)) => choice,
                Ok(None) => break self.end_frames()?,
                Err(error) => {
                    break error_frames(self.protocol, &error, self.reply.app.conventions)?;
                }
            };
            let heavy = self.reply.is_change_heavy(choice);
            match offload(heavy, move || Ok((self.change_frames(choice)?, self))).await? {
                (Some(bytes), writer) => return Ok(Some((bytes, Some(writer)))),
                (None, writer) => self = writer,
            }
        };
        Ok(last.map(|bytes| (bytes, None)))
    }

    fn change_frames(&mut self, choice: usize) -> Result<Option<Vec<u8>>, ApiError> {
        let answer = &self.reply.answers[choice];
        if P::FRAME_PER_TOKEN && answer.new_tokens().is_empty() && !answer.has_ended() {
            return Ok(None);
        }
        let mut frames = Frames::new(P::FRAMING);
        self.protocol.write_change(&self.reply, choice, &mut frames)?;
        Ok(frames.into_bytes().inspect(|_| self.reply.answers[choice].mark_sent()))
    }

    fn end_frames(&mut self) -> Result<Option<Vec<u8>>, ApiError> {
        let mut frames = Frames::new(P::FRAMING);
        self.protocol.write_end(&self.reply, &mut frames)?;
        Ok(frames.into_bytes())
    }
}
