"""A server of our own on loopback, and what Linux and its metrics say about it."""

import contextlib
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from tools.parity.client import ServerError
from tools.parity.compare import Json

MIB = 1 << 20
_START_SECONDS = 120
_REPLY_SECONDS = 120
_STOP_SECONDS = 10


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    log: Path
    plan: Json
    """What `jumar plan --json` says with the same flags."""

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), _REPLY_SECONDS)

    def call(self, path: str, body: Json | bytes | None = None) -> Reply:
        """POSTs `body`, or GETs if there is none."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, _REPLY_SECONDS)) as http:
            http.request("GET" if data is None else "POST", path, data)
            reply = http.getresponse()
            return Reply(reply.status, reply.read())

    def ask(self, path: str, body: Json) -> Json:
        """The reply to a request that has to succeed."""
        reply = self.call(path, body)
        if reply.status != 200:
            raise ServerError(f"HTTP {reply.status}: {reply.body[:500]!r}")
        return json.loads(reply.body)

    def metrics(self) -> dict[str, float]:
        samples = re.findall(r"^(\w+)\{.*\} (\S+)$", self.call("/metrics").body.decode(), re.M)
        return {name: float(value) for name, value in samples}

    def resident_bytes(self) -> int:
        return self._status("VmRSS")

    def peak_bytes(self) -> int:
        return self._status("VmHWM")

    def forget_peak(self) -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")

    def cpu_seconds(self) -> float:
        # The id that clock_getcpuclockid gives. /proc counts only in ticks of 10 ms.
        return time.clock_gettime(~self.pid << 3 | 2)

    def _status(self, field: str) -> int:
        found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{self.pid}/status").read_text())
        if not found:
            raise ServerError("the server has exited")
        return int(found[1]) << 10


@contextlib.contextmanager
def serve(model: str, flags: list[str], port: int = 0) -> Iterator[Server]:
    """Runs `$JUMAR serve` for the length of the block, on any free port unless one is given."""
    program = os.environ.get("JUMAR", "target/release/jumar")
    planned = subprocess.run([program, "plan", model, "--json", *flags], capture_output=True)
    if planned.returncode:
        raise ServerError(f"no plan for {model}: {(planned.stderr or planned.stdout).decode()}")
    with socket.create_server(("127.0.0.1", port)) as listener:
        port = listener.getsockname()[1]

    command = [program, "serve", model, "--port", str(port), *flags]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(process.pid, port, Path(log.name), json.loads(planned.stdout))
            _await_ready(server, process)
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()


def _await_ready(server: Server, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if server.call("/health").status == 200:
                return
        time.sleep(0.05)
    raise ServerError(f"the server did not start:\n{server.log.read_text()}")
