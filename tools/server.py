"""Starts, calls, weighs and stops a server on loopback, for every tool. Standard library only."""

import contextlib
import functools
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

Json = dict[str, Any]

HOST = "127.0.0.1"
MIB = 1 << 20
_START_SECONDS = 120
_REPLY_SECONDS = 120
_STOP_SECONDS = 10
_LOG_LINES = 30


class ServerError(Exception):
    """The server did not start, or did not answer a request."""


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes


class Client:
    """Calls a server that is running already."""

    def __init__(self, port: int, host: str = HOST, timeout: float = _REPLY_SECONDS) -> None:
        self.host, self.port, self.timeout = host, port, timeout

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"

    def connect(self) -> socket.socket:
        return socket.create_connection((self.host, self.port), self.timeout)

    def call(self, path: str, body: Json | bytes | None = None) -> Reply:
        """POSTs `body`, or GETs if there is none."""
        with self._response(path, body) as response:
            return Reply(response.status, response.read())

    def ask(self, path: str, body: Json | None = None) -> Json:
        """The JSON reply to a request that has to succeed."""
        with self._success(path, body) as response:
            return json.load(response)

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        """The chunks of a reply as they come. One that does not end properly is an error."""
        with self._success(path, body | {"stream": True}) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    chunk = json.loads(line[5:])
                    if "error" in chunk:
                        raise ServerError(f"the stream ended with {chunk['error']}")
                    yield chunk
        raise ServerError("the stream was cut short")

    def served_model(self) -> str:
        return self.ask("/v1/models")["data"][0]["id"]

    def metrics(self) -> dict[str, float]:
        samples = re.findall(r"^(\w+)\{.*\} (\S+)$", self.call("/metrics").body.decode(), re.M)
        return {name: float(value) for name, value in samples}

    @contextlib.contextmanager
    def _response(self, path: str, body: Json | bytes | None) -> Iterator[HTTPResponse]:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with contextlib.closing(HTTPConnection(self.host, self.port, self.timeout)) as http:
            method = "GET" if data is None else "POST"
            http.request(method, path, data, {"Content-Type": "application/json"})
            yield http.getresponse()

    @contextlib.contextmanager
    def _success(self, path: str, body: Json | None) -> Iterator[HTTPResponse]:
        try:
            with self._response(path, body) as response:
                if response.status != 200:
                    raise ServerError(f"HTTP {response.status}: {response.read(500)!r}")
                yield response
        except (OSError, ValueError, HTTPException) as error:
            raise ServerError(f"no valid reply from {path}: {error!r}") from error


class Process:
    """A program in a process group of its own, with both outputs in `log`."""

    def __init__(
        self, command: Sequence[object], log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.command, self.log = [str(word) for word in command], log
        with log.open("wb") as out:
            try:
                self.process = subprocess.Popen(
                    self.command,
                    env={**os.environ, **(env or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=out,
                    start_new_session=True,
                )
            except OSError as error:
                raise ServerError(f"cannot run {self.command[0]}: {error}") from error
        self.pid = self.process.pid

    def await_route(self, client: Client, path: str, seconds: float) -> None:
        """Waits until `path` answers 200."""
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, HTTPException):
                if client.call(path).status == 200:
                    return
            time.sleep(0.01)
        raise ServerError(f"{shlex.join(self.command)} did not start:\n{self.last_lines()}")

    def last_lines(self) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-_LOG_LINES:])

    def signal_group(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def stop(self, seconds: float = _STOP_SECONDS) -> None:
        """Gives it `seconds` to end by itself, and then kills it with all that it started."""
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.signal_group(signal.SIGKILL)
        self.process.wait()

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


class Server(Process, Client):
    """A process of ours that listens on `port`."""

    def __init__(
        self, command: Sequence[object], port: int, log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        Process.__init__(self, command, log, env)
        Client.__init__(self, port)

    @functools.cached_property
    def plan(self) -> Json:
        """What `jumar plan --json` says with the same flags."""
        verb = self.command.index("serve")
        command = [*self.command[:verb], "plan", "--json", *self.command[verb + 1 :]]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def jumar() -> list[str]:
    """The command under test."""
    return shlex.split(os.environ.get("JUMAR", "target/release/jumar"))


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


@contextlib.contextmanager
def start(
    command: Sequence[object],
    *,
    port: int | None = None,
    ready: str = "/health",
    seconds: float = _START_SECONDS,
) -> Iterator[Server]:
    """Runs `command` with a `--port` for the length of the block, once `ready` answers."""
    port = port or free_ports(1)[0]
    with tempfile.NamedTemporaryFile() as log:
        server = Server([*command, "--port", port], port, Path(log.name))
        try:
            server.await_route(server, ready, seconds)
            yield server
        finally:
            server.stop()


def serve(
    model: str, flags: Sequence[str], port: int | None = None, seconds: float = _START_SECONDS
) -> contextlib.AbstractContextManager[Server]:
    """Runs `$JUMAR serve` for the length of the block."""
    return start([*jumar(), "serve", model, *flags], port=port, seconds=seconds)


def split_flags(argv: list[str]) -> tuple[list[str], list[str]]:
    """A tool's own arguments, and those after `--`, which are for the server."""
    split = argv.index("--") if "--" in argv else len(argv)
    return argv[:split], argv[split + 1 :]


def unwind_on_signals() -> None:
    """Makes SIGTERM and SIGHUP unwind as Ctrl-C does, so that `start` stops its server."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _frame: sys.exit(128 + number))
