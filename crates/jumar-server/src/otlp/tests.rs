use std::convert::Infallible;

use axum::body::Bytes;
use axum::http::{HeaderMap, Request, Response};
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpListener;

use super::OtlpProtocol::{Grpc, Http};
use super::*;

#[test]
fn endpoints_are_read_as_vllm_reads_them() {
    let method = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
    for (endpoint, protocol, url) in [
        ("grpc://10.0.0.1:4317", Grpc, format!("http://10.0.0.1:4317{method}")),
        ("jaeger", Grpc, format!("http://jaeger:4317{method}")),
        ("https://[::1]/v1/traces", Grpc, format!("https://[::1]:443{method}")),
        ("http://jaeger:4318", Http, "http://jaeger:4318/v1/traces".into()),
        ("https://a.example/otlp?team=1", Http, "https://a.example:443/otlp?team=1".into()),
    ] {
        assert_eq!(Collector::new(endpoint, protocol).unwrap().url.to_string(), url);
    }
    for endpoint in ["", "grpc://", "ftp://a", "a:port", "a:70000", "http://me:secret@a", "a b"] {
        assert!(Collector::new(endpoint, Grpc).is_err(), "{endpoint}");
    }
    assert!(Collector::new("grpc://a", Http).is_err());
}

/// Answers a call that is well formed with the gRPC status that its `wanted` header names.
async fn answer(request: Request<Incoming>) -> Result<Response<axum::body::Body>, Infallible> {
    let (head, body) = request.into_parts();
    assert_eq!(head.headers["content-type"], "application/grpc");
    assert_eq!(head.headers["authorization"], "Bearer a,b");
    assert_eq!(body.collect().await.unwrap().to_bytes(), b"\0\0\0\0\x05spans"[..]);
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", head.headers["wanted"].clone());
    trailers.insert("grpc-message", "too%20many".try_into().unwrap());
    let frames = [Frame::data(Bytes::from_static(&[0; 5])), Frame::trailers(trailers)];
    let body = StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>)));
    Ok(Response::new(axum::body::Body::new(body)))
}

#[tokio::test]
async fn a_grpc_call_succeeds_only_if_its_trailers_say_so() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let collector = Collector::new(&listener.local_addr().unwrap().to_string(), Grpc).unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let server = http2::Builder::new(TokioExecutor::new());
            tokio::spawn(server.serve_connection(TokioIo::new(stream), service_fn(answer)));
        }
    });
    let sent = tokio::task::spawn_blocking(move || {
        [0, 8].map(|status| {
            let headers = format!("Authorization=Bearer%20a%2Cb, wanted={status}");
            let collector = collector.clone().with_headers(&headers).unwrap();
            transport::send(&collector, b"spans".into()).map_err(|error| error.to_string())
        })
    });
    assert_eq!(sent.await.unwrap(), [Ok(()), Err(r#"it gave gRPC status "8": too many"#.into())]);
}
