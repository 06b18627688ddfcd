"""What the soak's clients do: ask and compare, ask wrongly, and leave early."""

import json
import socket
import struct
import time
from collections import defaultdict
from dataclasses import dataclass
from random import Random
from typing import Any

from tools.load.inputs import CHAT, COMPLETIONS, file_part, picture, user, words
from tools.parity.compare import Json
from tools.server import Reply, Server

CONTEXT = 1024
KINDS = ("text", "logprobs", "prompt_logprobs", "image")
STAGES = ("connected", "in headers", "in body", "once sent", "while running", "in reply")
_TIMEOUT_SECONDS = 120


class Lost(Exception):
    """A request got neither its answer nor its refusal."""


@dataclass(frozen=True)
class Question:
    kind: str
    path: str
    body: Json


def question(rng: Random, kind: str) -> Question:
    """A new request whose answer is fixed: it is greedy, or has a seed."""
    sampled = {"temperature": 0.9, "top_p": 0.95, "seed": rng.getrandbits(32), "n": 2}
    body: Json = {"max_tokens": rng.randint(1, 200), **rng.choice([{"temperature": 0}, sampled])}
    body |= rng.choice([{}, {"ignore_eos": True}, {"stop": ["the", "ro"]}])
    # A few shared openings, so that blocks are shared as well as evicted.
    text = words(Random(rng.randrange(4)), 30) + " " + words(rng, rng.randint(1, 100))
    match kind:
        case "text":
            return Question(kind, CHAT, body | {"messages": [user(text)]})
        case "logprobs":
            return Question(kind, COMPLETIONS, body | {"prompt": text, "logprobs": 3})
        case "prompt_logprobs":
            return Question(kind, COMPLETIONS, body | {"prompt": text, "prompt_logprobs": 2})
        case _:
            sizes = [(rng.randint(30, 400), rng.randint(30, 400)) for _ in range(rng.randint(1, 2))]
            message = user(*(picture(rng, *size) for size in sizes), words(rng, 5))
            # Logprobs show a change in the tower's last bit, which tokens alone would hide.
            return Question(kind, CHAT, body | {"messages": [message], "logprobs": True})


def answer(server: Server, asked: Question, stream: bool) -> Json:
    """The reply, in a form that is equal whether or not it was streamed."""
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = _admitted(server, asked.path, asked.body | options)
    if reply.status != 200:
        raise Lost(f"HTTP {reply.status}: {reply.body[:200]!r}")
    joined: dict[str, Any] = defaultdict(list)
    for chunk in _events(reply.body) if stream else [json.loads(reply.body)]:
        if "error" in chunk:
            raise Lost(f"the stream failed: {chunk['error']}")
        if usage := chunk.get("usage"):
            joined["usage"] = usage["prompt_tokens"], usage["completion_tokens"]
        for choice in chunk["choices"]:
            said = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
            ending = [choice["finish_reason"], choice["stop_reason"]]
            lists = {
                "text": said["content"] or "",
                "ending": ending if any(ending) else [],
                "prompt_logprobs": choice.get("prompt_logprobs"),
                **(choice["logprobs"] or {}),
            }
            for name, items in lists.items():
                joined[f"choices[{choice['index']}].{name}"] += items or []
    return {name: value for name, value in joined.items() if value}


def _events(body: bytes) -> list[Json]:
    *events, last = (line[6:] for line in body.split(b"\n") if line.startswith(b"data: "))
    if last != b"[DONE]":
        raise Lost("the stream ended without [DONE]")
    return [json.loads(event) for event in events]


def _admitted(server: Server, path: str, body: Json | bytes) -> Reply:
    """Tries again after a 429, so that a request which is shed must still be answered."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while (reply := server.call(path, body)).status == 429 and time.monotonic() < deadline:
        time.sleep(0.05)
    return reply


def ask_wrongly(server: Server, rng: Random) -> None:
    """Sends a bad request, which must be refused with the right status and field."""
    cut_short = picture(rng, 200, 200)
    cut_short["image_url"]["url"] = cut_short["image_url"]["url"][:402]
    image = "messages[0].content[0].image_url"
    wrongs: list[tuple[str, Json | bytes, int, str | None]] = [
        (CHAT, b"\xff" + rng.randbytes(100_000), 400, None),
        (CHAT, b'{"messages": [{"role": "user"}]}', 400, "messages[0].content"),
        (CHAT, {"messages": [user(file_part(b"not a picture"))]}, 400, image),
        (CHAT, {"messages": [user(cut_short)]}, 400, image),
        (CHAT, {"messages": [user(words(rng, 2 * CONTEXT))]}, 400, "messages"),
        (COMPLETIONS, {"prompt": [1 << 30]}, 400, "prompt"),
        (COMPLETIONS, {"prompt": "up", "temperature": -1}, 400, "temperature"),
        (COMPLETIONS, {"prompt": "up", "model": "another"}, 404, "model"),
    ]
    path, body, status, field = rng.choice(wrongs)
    reply = _admitted(server, path, body)
    if reply.status != status or json.loads(reply.body)["error"]["param"] != field:
        raise Lost(f"expected a {status} about {field}, not {reply.status}: {reply.body[:200]!r}")


def leave(server: Server, rng: Random, stage: str) -> None:
    """Starts a long request that has never been seen before, and hangs up at `stage`."""
    asked = question(rng, rng.choice(("text", "logprobs", "image")))
    stream = stage == "in reply" or rng.random() < 0.5
    long = {"max_tokens": CONTEXT, "ignore_eos": True, "stop": None, "stream": stream}
    body = json.dumps(asked.body | long).encode()
    head = f"POST {asked.path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    cuts = {
        "connected": 0,
        "in headers": rng.randrange(len(head)),
        "in body": len(head) + rng.randrange(len(body)),
    }
    with server.connect() as connection:
        connection.sendall((head.encode() + body)[: cuts.get(stage)])
        if stage == "while running":
            time.sleep(rng.uniform(0, 0.2))
        elif stage == "in reply":
            with connection.makefile("rb") as reply:
                if b" 200 " in reply.readline():
                    next(line for line in reply if line.startswith(b"data: "))
        if rng.random() < 0.5:
            # A reset, as from a client that was killed, in place of an orderly close.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
