"""Samples replies under varied schemas, and has another program judge them."""

import argparse
import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker

from tools.server import Server, serve


def record(**members: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": members,
        "required": list(members),
        "additionalProperties": False,
    }


WORD = {"type": "string", "minLength": 1, "maxLength": 12}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}
SCHEMAS: dict[str, Any] = {
    "person": record(name=WORD, age=SMALL),
    "verdict": {"enum": ["yes", "no", "不知道", 3, None]},
    "price": {"type": "number", "exclusiveMinimum": 0, "maximum": 99.5, "multipleOf": 0.5},
    "list of numbers": {"type": "array", "items": SMALL, "minItems": 2, "maxItems": 5},
    "pair": {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False},
    "booking": record(day={"type": "string", "format": "date"}, paid={"type": "boolean"}),
    "product code": record(code={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"}),
    "note": {**record(text={"type": "string"}, stars=SMALL), "required": ["stars"]},
    "shape": {"anyOf": [record(radius=SMALL), record(width=SMALL, height=SMALL)]},
    "linked list": record(value=SMALL, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    "table of scores": {"type": "object", "additionalProperties": SMALL, "maxProperties": 2},
    "small even number": {"allOf": [SMALL, {"minimum": 10, "multipleOf": 2}]},
    "JSON object": {"type": "object"},
}


def judge(server: Server, seed: int, max_tokens: int) -> str:
    name, schema = list(SCHEMAS.items())[seed % len(SCHEMAS)]
    request = {
        "messages": [{"role": "user", "content": f"Make up a short {name}, as JSON."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
        "temperature": 1,
        "seed": seed,
        "max_tokens": max_tokens,
    }
    choice = server.ask("/v1/chat/completions", request)["choices"][0]
    if choice["finish_reason"] == "length":
        return "length"
    text = choice["message"]["content"]
    try:
        if Draft202012Validator(schema, format_checker=FormatChecker()).is_valid(json.loads(text)):
            return "valid"
    except ValueError:
        pass
    print(f"seed {seed}, {name}: {text!r}")
    return "invalid"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--replies", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    seeds = range(args.seed, args.seed + args.replies)
    with serve(args.model, ["--threads", "1"]) as server, ThreadPoolExecutor(16) as pool:
        tally = Counter(pool.map(lambda seed: judge(server, seed, args.max_tokens), seeds))
    print(", ".join(f"{tally[verdict]} {verdict}" for verdict in ["valid", "length", "invalid"]))
    return int(tally["invalid"] > 0 or 2 * tally["valid"] < args.replies)


if __name__ == "__main__":
    sys.exit(main())
