"""OpenAI-style requests, timed and checked."""

import http.client
import json
import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any


class BenchError(Exception):
    """The measurement cannot be made or cannot be trusted."""


@dataclass(frozen=True)
class Timing:
    sent: float
    chunks: list[float]  # when each piece of text arrived
    done: float
    prompt_tokens: int
    cached_tokens: int


def complete(port: int, request: dict[str, Any]) -> int:
    """Sends a batch of prompts without streaming, and returns how many tokens were generated."""
    body = json.dumps(request | {"ignore_eos": True}).encode()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=900)) as connection:
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
    wanted = len(request["prompt"]) * int(request["max_tokens"])
    if reply.get("usage", {}).get("completion_tokens") != wanted:
        raise BenchError(f"asked for {wanted} tokens, and got {str(reply)[:300]}")
    return wanted


def generate(port: int, path: str, request: dict[str, Any]) -> Timing:
    options = {"temperature": 0, "ignore_eos": True, "stream": True}
    body = json.dumps(options | request | {"stream_options": {"include_usage": True}}).encode()
    sent = time.perf_counter()
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=900)) as connection:
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise BenchError(f"{path} answered {response.status}: {response.read(300)!r}")
            # Parse later: the engine shares these cores.
            lines = [(time.perf_counter(), line) for line in response]
    except (OSError, http.client.HTTPException) as error:
        raise BenchError(f"{path} failed: {error!r}") from error
    done = time.perf_counter()

    events = [
        (at, json.loads(line[5:])) for at, line in lines if line[5:].lstrip().startswith(b"{")
    ]
    usage: dict[str, Any] = next(
        (event["usage"] for _, event in reversed(events) if event.get("usage")), {}
    )
    if usage.get("completion_tokens") != request["max_tokens"]:
        raise BenchError(f"asked for {request['max_tokens']} tokens, usage is {usage}")
    if "prompt" in request and usage.get("prompt_tokens") != len(request["prompt"]):
        raise BenchError(f"sent {len(request['prompt'])} tokens, usage is {usage}")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    chunks = [at for at, event in events if any(c.get("text") for c in event.get("choices", ()))]
    return Timing(sent, chunks, done, usage["prompt_tokens"], cached)
