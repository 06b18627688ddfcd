"""Receives a server's spans with gRPC's and OpenTelemetry's own libraries."""

import json
import os
import secrets
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tools.monitoring.waiting import eventually
from tools.server import HOST, Server, free_ports, serve, unwind_on_signals

MODEL = "fixtures/models/llama/model"
PHASES = ["prepare", "queue", "prefill", "decode"]
PROMPT, KEY = "a private prompt", "a-private-key"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self, port: int, credentials: Any) -> None:
        self.batches: list[Any] = []
        self.server = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self.server)
        if credentials:
            self.server.add_secure_port(f"{HOST}:{port}", credentials)
        else:
            self.server.add_insecure_port(f"{HOST}:{port}")
        self.server.start()

    def Export(self, request: Any, _context: Any) -> Any:
        self.batches.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    def spans_of(self, trace: str) -> dict[str, Any]:
        scopes = [it for batch in self.batches for it in batch.resource_spans[0].scope_spans]
        return {it.name: it for scope in scopes for it in scope.spans if it.trace_id.hex() == trace}


def ask(server: Server) -> tuple[str, str]:
    """Sends a request from a new span, and gives the ids of its trace and of that span."""
    trace, parent = secrets.token_hex(16), secrets.token_hex(8)
    headers = {"traceparent": f"00-{trace}-{parent}-01", "Authorization": f"Bearer {KEY}"}
    connection = HTTPConnection(HOST, server.port)
    connection.request("POST", "/v1/completions", json.dumps({"prompt": PROMPT}), headers)
    assert connection.getresponse().status == 200
    connection.close()
    return trace, parent


def check_one_trace(server: Server, collector: Collector) -> None:
    trace, parent = ask(server)
    eventually(lambda: "llm_request" in collector.spans_of(trace), "a span")
    spans = collector.spans_of(trace)
    assert spans["llm_request"].parent_span_id.hex() == parent
    assert all(spans[phase].parent_span_id == spans["llm_request"].span_id for phase in PHASES)
    resource = collector.batches[0].resource_spans[0].resource
    assert {it.key: it.value.string_value for it in resource.attributes}["service.name"] == "jumar"
    assert "private" not in str(collector.batches) + server.log.read_text()


def check(scheme: str, credentials: Any) -> None:
    (port,) = free_ports(1)
    flags = ["--threads", "1", "--api-key", KEY, "--log-level", "debug"]
    with serve(MODEL, [*flags, "--otlp-traces-endpoint", f"{scheme}://{HOST}:{port}"]) as server:
        collector = Collector(port, credentials)
        check_one_trace(server, collector)
        collector.server.stop(1).wait()

        for _ in range(20):
            ask(server)
        eventually(lambda: "dropping spans" in server.log.read_text(), "a warning")

        collector = Collector(port, credentials)
        check_one_trace(server, collector)
        collector.server.stop(1).wait()
        assert server.log.read_text().count("dropping spans") == 1
    print(f"ok {scheme}: the spans have their parents, before and after an outage")


def main() -> None:
    unwind_on_signals()
    os.environ["OTEL_BSP_SCHEDULE_DELAY"] = "100"
    os.environ["OTEL_EXPORTER_OTLP_HEADERS"] = "authorization=a-private-token"
    check("grpc", None)
    with tempfile.TemporaryDirectory() as folder:
        key, certificate = Path(folder, "key.pem"), Path(folder, "certificate.pem")
        extensions = [f"subjectAltName=IP:{HOST}", "basicConstraints=CA:FALSE"]
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
        command += ["-keyout", str(key), "-out", str(certificate)]
        command += [word for extension in extensions for word in ("-addext", extension)]
        subprocess.run(command, check=True, capture_output=True)
        os.environ["SSL_CERT_FILE"] = str(certificate)
        check("https", grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())]))


if __name__ == "__main__":
    main()
