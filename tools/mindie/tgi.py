"""Uses the server through TGI's own `text-generation` client, in the openai dialect."""

import argparse
import asyncio
import sys

from text_generation import AsyncClient, Client
from text_generation.errors import ValidationError
from text_generation.types import Grammar, GrammarType

from tools.server import serve

_PROMPT = "The rope was frozen"


async def _streamed_async(url: str) -> str:
    events = AsyncClient(url).generate_stream(_PROMPT, max_new_tokens=12)
    return "".join([event.token.text async for event in events if not event.token.special])


def _refusal(client: Client) -> str:
    try:
        client.generate(_PROMPT, watermark=True)
    except ValidationError as error:
        return str(error)
    return ""


def _checks(url: str) -> dict[str, bool]:
    client = Client(url, timeout=120)
    whole = client.generate(_PROMPT, max_new_tokens=12, decoder_input_details=True, top_n_tokens=2)
    text, details = whole.generated_text, whole.details
    events = list(client.generate_stream(_PROMPT, max_new_tokens=12))
    shown = "".join(event.token.text for event in events if not event.token.special)
    sampled = client.generate(_PROMPT, temperature=1.5)
    again = client.generate(_PROMPT, temperature=1.5, seed=sampled.details.seed)
    stop = next(letter for letter in text if letter.isascii() and letter.isalpha())
    stopped = client.generate(_PROMPT, max_new_tokens=12, stop_sequences=[stop])
    full = client.generate(_PROMPT, max_new_tokens=12, return_full_text=True)
    held = client.generate(_PROMPT, grammar=Grammar(type=GrammarType.Regex, value="up|down"))
    return {
        "details count the tokens": details.generated_tokens == len(details.tokens) > 0,
        "prefill spells the prompt": "".join(t.text for t in details.prefill).endswith(_PROMPT),
        "greedy takes the top token": [top[0] for top in details.top_tokens] == details.tokens,
        "a stream adds up": shown == text == events[-1].generated_text,
        "a stream has logprobs": [event.token.logprob for event in events]
        == [token.logprob for token in details.tokens],
        "the async client agrees": asyncio.run(_streamed_async(url)) == text,
        "the seed repeats a sample": again == sampled and details.seed is None,
        "a stop sequence is kept": stopped.generated_text == text[: text.index(stop) + 1],
        "full text has the prompt": full.generated_text == _PROMPT + text,
        "a grammar holds": held.generated_text in ("up", "down"),
        "a refusal names its field": "watermark" in _refusal(client),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="fixtures/models/llama/model")
    with serve(parser.parse_args().model, ["--dialect", "openai", "--threads", "1"]) as server:
        checks = _checks(f"http://127.0.0.1:{server.port}")
    for name, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED':7}{name}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
