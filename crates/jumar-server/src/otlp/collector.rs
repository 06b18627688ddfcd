//! Where spans go.

use axum::http::{HeaderMap, HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;

const GRPC_PATH: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
const HTTP_PATH: &str = "/v1/traces";

/// How OTLP is carried. Both send the same protobuf message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OtlpProtocol {
    /// gRPC, which is vLLM's default.
    Grpc,
    /// A plain POST over HTTP/1.1.
    Http,
}

/// An OpenTelemetry collector.
#[derive(Clone, Debug)]
pub struct Collector {
    pub(super) protocol: OtlpProtocol,
    /// Its scheme is `http` or `https`, and it has a port and a path.
    pub(super) url: Uri,
    pub(super) headers: HeaderMap,
}

impl Collector {
    /// The collector at `endpoint`, as vLLM takes it. An error does not repeat it, since it may
    /// hold a password.
    pub fn new(endpoint: &str, protocol: OtlpProtocol) -> Result<Self, &'static str> {
        const WRONG: &str = "it must be an address such as grpc://localhost:4317";
        let (scheme, rest) = endpoint.split_once("://").unwrap_or(("http", endpoint));
        let (scheme, usual_port) = match (scheme, protocol) {
            ("https", _) => ("https", 443),
            ("http" | "grpc", OtlpProtocol::Grpc) => ("http", 4317),
            ("http", OtlpProtocol::Http) => ("http", 80),
            ("grpc", _) => return Err("it is for gRPC, but the protocol is set to http/protobuf"),
            _ => return Err(WRONG),
        };
        let given: Uri = format!("{scheme}://{rest}").parse().or(Err(WRONG))?;
        let authority = given.authority().filter(|it| !it.host().is_empty()).ok_or(WRONG)?;
        if authority.as_str().contains('@') {
            return Err("give credentials in OTEL_EXPORTER_OTLP_HEADERS, not in the address");
        }
        let port = match authority.as_str() == authority.host() {
            true => usual_port,
            false => authority.port_u16().ok_or(WRONG)?,
        };
        let path = match (protocol, given.path()) {
            (OtlpProtocol::Grpc, _) => GRPC_PATH,
            (OtlpProtocol::Http, "/") => HTTP_PATH,
            (OtlpProtocol::Http, own) => given.path_and_query().map_or(own, |all| all.as_str()),
        };
        let url = format!("{scheme}://{}:{port}{path}", authority.host()).parse().or(Err(WRONG))?;
        Ok(Self { protocol, url, headers: HeaderMap::new() })
    }

    /// Adds headers, written as `name=value,name=value` with the values percent-encoded.
    pub fn with_headers(mut self, list: &str) -> Result<Self, &'static str> {
        let header = |item: &str| {
            let (name, value) = item.split_once('=')?;
            let value: Vec<u8> = percent_decode_str(value.trim()).collect();
            let mut value = HeaderValue::try_from(value).ok()?;
            value.set_sensitive(true);
            Some((HeaderName::try_from(name.trim()).ok()?, value))
        };
        for item in list.split(',').filter(|item| !item.trim().is_empty()) {
            let (name, value) = header(item).ok_or("it must be a list such as a=1,b=2")?;
            self.headers.insert(name, value);
        }
        Ok(self)
    }
}
