"""Random text and pictures."""

import base64
import struct
import zlib
from random import Random

from tools.parity.compare import Json

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

# Each is one token in a real vocabulary, so a count of words is nearly a count of tokens.
_WORDS = ("the", "rope", "goes", "up", "and", "does", "not", "slip", "back", "on", "cold", "rock")


def words(rng: Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=count))


def user(*content: Json | str) -> Json:
    return {"role": "user", "content": list(content)}


def picture(rng: Random, width: int, height: int) -> Json:
    """A content part with a PNG of stripes, which no cache has seen and which packs small."""
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    rows = b"".join(b"\0" + rng.randbytes(3) * width for _ in range(height))
    chunks = (
        _chunk(b"IHDR", header) + _chunk(b"IDAT", zlib.compress(rows, 1)) + _chunk(b"IEND", b"")
    )
    return file_part(b"\x89PNG\r\n\x1a\n" + chunks)


def file_part(file: bytes) -> Json:
    url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _chunk(name: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
