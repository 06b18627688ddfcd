//! One POST to the collector. Each has a connection of its own, as they come seconds apart.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, HeaderValue, Request, Response, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use percent_encoding::percent_decode;
use rustls::ClientConfig;
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::collector::{Collector, OtlpProtocol};

const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 64 << 10;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

/// Blocks until the collector has taken `message`. It shares no runtime with the requests.
pub fn send(collector: &Collector, message: Vec<u8>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let post = async {
        match collector.protocol {
            OtlpProtocol::Grpc => post_grpc(collector, message).await,
            OtlpProtocol::Http => post_http(collector, message).await,
        }
    };
    let sent = runtime.block_on(async { timeout(TIME_LIMIT, post).await });
    sent.map_err(|_| format!("no answer came within {} s", TIME_LIMIT.as_secs()))?
}

async fn post_http(collector: &Collector, message: Vec<u8>) -> Result<()> {
    let (mut sender, driver) = http1::handshake(connect(collector, "http/1.1").await?).await?;
    tokio::spawn(driver);
    let url = &collector.url;
    let request = Request::post(url.path_and_query().map_or("/", |path| path.as_str()))
        .header(header::HOST, url.authority().map_or("", |authority| authority.as_str()))
        .header(header::CONTENT_TYPE, "application/x-protobuf");
    let reply = sender.send_request(complete(request, collector, message)?).await?;
    check_status(&reply)
}

async fn post_grpc(collector: &Collector, message: Vec<u8>) -> Result<()> {
    let connection = connect(collector, "h2").await?;
    let (mut sender, driver) = http2::handshake(TokioExecutor::new(), connection).await?;
    tokio::spawn(driver);
    let request = Request::post(&collector.url)
        .header(header::CONTENT_TYPE, "application/grpc")
        .header(header::TE, "trailers");
    // A message follows a flag that says it is not compressed, and its length.
    let framed = [&[0], &(message.len() as u32).to_be_bytes()[..], &message].concat();
    let reply = sender.send_request(complete(request, collector, framed)?).await?;
    check_status(&reply)?;

    // A reply that has no message carries its status in the headers.
    let (head, body) = reply.into_parts();
    let body = Limited::new(body, MAX_REPLY_BYTES).collect().await?;
    let ending: &HeaderMap = body.trailers().unwrap_or(&head.headers);
    let text = |name| {
        let value = ending.get(name).map_or(&[][..], HeaderValue::as_bytes);
        percent_decode(value).decode_utf8_lossy()
    };
    match &*text("grpc-status") {
        "0" => Ok(()),
        status => Err(format!("it gave gRPC status {status:?}: {}", text("grpc-message")).into()),
    }
}

fn complete(
    head: axum::http::request::Builder,
    collector: &Collector,
    body: Vec<u8>,
) -> Result<Request<Body>> {
    let mut request = head.body(Body::from(Bytes::from(body)))?;
    request.headers_mut().extend(collector.headers.clone());
    Ok(request)
}

fn check_status(reply: &Response<Incoming>) -> Result<()> {
    let status = reply.status();
    if status.is_success() { Ok(()) } else { Err(format!("it answered {status}").into()) }
}

async fn connect(collector: &Collector, alpn: &str) -> Result<TokioIo<Box<dyn Connection>>> {
    let url = &collector.url;
    let (host, port) = url.host().zip(url.port_u16()).ok_or("the address has no host and port")?;
    let host = host.trim_matches(['[', ']']);
    let stream = TcpStream::connect((host, port)).await?;
    if url.scheme_str() != Some("https") {
        return Ok(TokioIo::new(Box::new(stream)));
    }
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is light to build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_platform_verifier()?
        .with_no_client_auth();
    config.alpn_protocols = vec![alpn.into()];
    let secure = TlsConnector::from(Arc::new(config)).connect(host.to_owned().try_into()?, stream);
    Ok(TokioIo::new(Box::new(secure.await?)))
}
