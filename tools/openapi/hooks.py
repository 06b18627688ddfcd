"""Loaded by schemathesis: keeps each request harmless, and lets most get past the first check."""

import base64
import re
import zlib
from typing import Any

import schemathesis

from tools.openapi import MODEL_NAME

# Two grey pixels by two.
PICTURE = "data:image/x-portable-graymap;base64," + base64.b64encode(b"P5 2 2 255 ....").decode()
MEDIA_FIELDS = {"url", "image_url", "video_url"}
# A URL parser skips tabs and line breaks, even within a scheme.
FETCHABLE = re.compile(r"h\s*t\s*t\s*p|f\s*i\s*l\s*e\s*:|://", re.IGNORECASE)


def usually(value: Any) -> bool:
    """True for seven values in eight, and always the same for one, so that failures repeat."""
    return zlib.crc32(ascii(value).encode()) % 8 != 0


def tame(value: Any, field: str = "") -> Any:
    """`value` with nothing left in it that the server might fetch."""
    if isinstance(value, dict):
        return {name: tame(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [tame(inner, field) for inner in value]
    if isinstance(value, bytes):
        return b"" if FETCHABLE.search(value.decode("latin-1")) else value
    if not isinstance(value, str):
        return value
    if FETCHABLE.search(value):
        return PICTURE
    if field in MEDIA_FIELDS:
        return PICTURE if usually(value) else f"data:{value}"
    return MODEL_NAME if field == "model" and usually(value) else value


@schemathesis.hook
def before_call(context: Any, case: Any, kwargs: Any) -> None:
    case.body = tame(case.body)
    if "name" in (case.path_parameters or {}) and usually([case.path_parameters, case.body]):
        case.path_parameters["name"] = MODEL_NAME
