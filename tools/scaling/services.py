"""Servers of our own on loopback, and a client that streams from them."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from tools.parity.client import ServerError
from tools.parity.compare import Json

JUMAR = os.environ.get("JUMAR", "target/release/jumar")
_PATIENCE_SECONDS = 120
_STOP_SECONDS = 10


@dataclass(frozen=True)
class Service:
    process: subprocess.Popen[bytes]
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def get(self, path: str) -> bytes:
        with self._call("GET", path, None) as lines:
            return b"".join(lines)

    def ask(self, path: str, body: Json) -> Json:
        with self._call("POST", path, body) as lines:
            return json.loads(b"".join(lines))

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        """The chunks of a reply as they come. One that does not end properly is an error."""
        with self._call("POST", path, body | {"stream": True}) as lines:
            for line in lines:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    chunk = json.loads(line[5:])
                    if "error" in chunk:
                        raise ServerError(f"the stream ended with {chunk['error']}")
                    yield chunk
        raise ServerError("the stream was cut short")

    @contextlib.contextmanager
    def _call(self, method: str, path: str, body: Json | None) -> Iterator[Iterator[bytes]]:
        data = None if body is None else json.dumps(body)
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, _PATIENCE_SECONDS)) as http:
            try:
                http.request(method, path, data, {"Content-Type": "application/json"})
                reply = http.getresponse()
                if reply.status != 200:
                    raise ServerError(f"HTTP {reply.status}: {reply.read(300)!r}")
                yield iter(reply.readline, b"")
            except (OSError, ValueError, HTTPException) as error:
                raise ServerError(repr(error)) from error


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def start(command: list[str], ready: str = "/v1/models") -> Iterator[Service]:
    """Runs `command` with a free `--port` for the length of the block, once `ready` answers."""
    port = free_port()
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [*command, "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            service, deadline = Service(process, port), time.monotonic() + _PATIENCE_SECONDS
            while not _answers(service, ready):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ServerError(f"{command} did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.1)
            yield service
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _answers(service: Service, path: str) -> bool:
    try:
        service.get(path)
    except ServerError:
        return False
    return True
