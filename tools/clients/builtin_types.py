"""Samples replies under the schema of every built-in type of Pydantic and Zod, and judges them."""

import argparse
import contextlib
import json
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators

from tools.clients.pydantic_types import MODELS
from tools.server import Server, serve

FIXTURE = Path("crates/jumar-grammar/tests/grammar/builtin_types.jsonl")
ZOD = ["node", str(Path(__file__).with_name("zod_types.mjs"))]

# Their libraries ask for more than their schemas say.
STRICTER_THAN_THEIR_SCHEMAS = re.compile(
    "|".join(
        [
            # Something on this machine, a date on one side of today, or a check digit.
            r"pydantic (\w+Path|ImportString|ZoneInfo|(Past|Future)Date(time)?|condate)",
            r"pydantic PaymentCardNumber|zod4 (creditCard|iban)",
            # One scheme, a known domain, a network with no host bits, or one form of time zone.
            r"pydantic (\w+Url|\w+Dsn|EmailStr|NameEmail|IPv\w+Network|NaiveDatetime)",
            r"zod3 (email|datetime|time)|zod\d (url|httpUrl)",
            # A string with a syntax of its own, or with a length in bytes.
            r"pydantic (complex|Decimal|condecimal|Pattern|ByteSize|Json(\[.*)?|Base64(Url)?Str)",
            r"pydantic conbytes|zod\d jwt",
            # Items that can be hashed and differ, or keys of a type.
            r"pydantic (Hashable|(con)?(frozen)?set|dict\[(int|pattern).*)",
            # Their input is not JSON.
            r"zod3 (bigint|Date|set|map)|zod4 (file|stringbool)",
        ]
    )
)
# JSON Schema allows these, but JavaScript rounds such a number and counts such a character twice.
BEYOND_JAVASCRIPT = re.compile(r"\d[eE]\+?\d{3}|\d{16}|[\U00010000-\U0010ffff]")


def schemas() -> dict[str, Any]:
    zod = json.loads(subprocess.run(ZOD, capture_output=True, check=True).stdout)
    return {**{name: model.model_json_schema() for name, model in MODELS.items()}, **zod}


def write_fixture() -> None:
    """One line for each distinct schema, under the name of the first type that has it."""
    names: dict[str, str] = {}
    for name, schema in schemas().items():
        names.setdefault(json.dumps(schema, separators=(",", ":")), name)
    FIXTURE.write_text("".join(f'["{name}",{schema}]\n' for schema, name in names.items()))


def sample(server: Server, schema: Any, seed: int, bias: dict[str, int]) -> str | None:
    """A whole answer, or `None` if the model rambles past the limit however hard it is nudged."""
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    request = {"prompt": "JSON:", "response_format": form, "temperature": 2, "max_tokens": 300}
    for force in (1, 2, 3):
        nudges = {token: force * nudge for token, nudge in bias.items()}
        reply = server.ask("/v1/completions", request | {"seed": seed, "logit_bias": nudges})
        if reply["choices"][0]["finish_reason"] == "stop":
            return str(reply["choices"][0]["text"])
    return None


def toward_an_end(server: Server) -> dict[str, int]:
    """Random weights seldom close what they have opened, unless they are nudged."""
    closers = {'"': 5, "]": 4, "}": 4, ">": 4, "@": 3, ":": 3, ".": 1}
    bias = {}
    for text, nudge in closers.items():
        tokens = server.ask("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
        bias[str(tokens[0])] = nudge
    return bias


def fits(schema: Any, answer: str) -> bool:
    """By `jsonschema`. It leaves to Zod the patterns that only JavaScript can read."""
    draft = validators.validator_for(schema, Draft202012Validator)

    def pattern(*arguments: Any) -> Iterator[ValidationError]:
        with contextlib.suppress(re.error):
            yield from draft.VALIDATORS["pattern"](*arguments)

    # No grammar can tell whether a string is a regular expression, or prevent repeats in a set.
    formats = FormatChecker([])
    formats.checkers = {**Draft202012Validator.FORMAT_CHECKER.checkers}
    del formats.checkers["regex"]
    judge = validators.extend(draft, {"pattern": pattern})(schema, format_checker=formats)
    return all(error.validator == "uniqueItems" for error in judge.iter_errors(json.loads(answer)))


def parsed_by_their_libraries(answers: list[tuple[str, str]]) -> dict[tuple[str, str], bool]:
    zod = [answer for answer in answers if answer[0] not in MODELS]
    checked = subprocess.run(
        [*ZOD, "check"], input=json.dumps(zod).encode(), capture_output=True, check=True
    )
    verdicts = dict(zip(zod, json.loads(checked.stdout), strict=True))
    for name, text in answers:
        # An ImportString would import whatever the model had named.
        if name in MODELS and name != "pydantic ImportString":
            with contextlib.suppress(ValueError, TypeError, ArithmeticError):
                verdicts[name, text] = bool(MODELS[name].model_validate_json(text))
    return verdicts


def check(model: str, replies: int) -> int:
    all_schemas = schemas()
    jobs = [(name, seed) for name in all_schemas for seed in range(replies)]
    with serve(model, ["--threads", "1"]) as server, ThreadPoolExecutor(8) as pool:
        bias = toward_an_end(server)
        seeded = enumerate(name for name, _ in jobs)
        texts = pool.map(lambda job: sample(server, all_schemas[job[1]], job[0], bias), seeded)
        answers = [(name, text) for (name, _), text in zip(jobs, texts, strict=True) if text]

    parsed, tally = parsed_by_their_libraries(answers), Counter[str]()
    for name, text in answers:
        if not fits(all_schemas[name], text):
            verdict = "invalid"
        elif parsed.get((name, text)):
            verdict = "valid and parsed"
        else:
            is_excused = STRICTER_THAN_THEIR_SCHEMAS.fullmatch(name) or (
                name not in MODELS and BEYOND_JAVASCRIPT.search(text)
            )
            verdict = "valid" if is_excused else "not parsed"
        if verdict in ("invalid", "not parsed"):
            print(f"{verdict}: {name}: {text!r}")
        tally[verdict] += 1
    unanswered = all_schemas.keys() - {name for name, _ in answers}
    print(f"{len(all_schemas)} types accepted; {len(answers)} of {len(jobs)} replies ended")
    print(", ".join(f"{count} {verdict}" for verdict, count in tally.items()))
    if unanswered:
        print("no reply ended for", ", ".join(sorted(unanswered)))
    return int(bool(tally["invalid"] or tally["not parsed"] or unanswered))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="fixtures/models/llama/model")
    parser.add_argument("--replies", type=int, default=5, help="for each type")
    parser.add_argument("--write", action="store_true", help=f"only write {FIXTURE}")
    args = parser.parse_args()
    if not args.write:
        return check(args.model, args.replies)
    write_fixture()
    return 0


if __name__ == "__main__":
    sys.exit(main())
