"""Holds a model's own template and vocabulary to transformers. No weights are needed."""

import argparse
import itertools
import json
import math
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from tools.server import Json, Server, ServerError, serve, split_flags, unwind_on_signals

_WIDTH = 64
_ARGUMENTS = {"city": "Tromsø", "days": 3, "hourly": True}
_FUNCTION = {
    "name": "get_weather",
    "description": "Today's <weather>, 天气.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "enum": ["Tromsø"]},
            "days": {"type": "integer", "enum": [3]},
            "hourly": {"type": "boolean", "enum": [True]},
        },
        "required": list(_ARGUMENTS),
    },
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_QUESTION = {"role": "user", "content": "It's  2026,\n\nthe cafe\u0301 in 北京Beijing is OK? 12345"}
_SWITCHES: list[Json] = [{}, *({"enable_thinking": on, "thinking": on} for on in (True, False))]


def _chats(by_name: bool, as_text: bool) -> Iterator[list[Json]]:
    """Each stage of an agent's loop, with one kind of ids and of arguments."""
    ids = [f"functions.get_weather:{n}" if by_name else f"call0000{n}" for n in range(2)]
    arguments = json.dumps(_ARGUMENTS, ensure_ascii=False) if as_text else _ARGUMENTS
    function = {"name": "get_weather", "arguments": arguments}
    calls = [{"id": it, "type": "function", "function": function} for it in ids]
    chat: list[Json] = [{"role": "system", "content": "Be brief."}, _QUESTION]
    yield chat[1:]
    yield chat
    answer = {"role": "assistant", "content": "Rain.", "reasoning_content": "It is wet."}
    yield [*chat, answer, {"role": "user", "content": "And then?"}]
    chat = [
        *chat,
        {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": it, "content": "rain, 4 °C"} for it in ids),
    ]
    yield chat
    yield [*chat, answer, {"role": "user", "content": "And then?"}]


def _prompt(tokenizer: Any, chat: list[Json], tools: list[Json] | None, switch: Json) -> str | None:
    """What transformers renders, if that shows all of the chat. Anything else is adapted."""
    try:
        prompt: str = tokenizer.apply_chat_template(
            chat, tools=tools, tokenize=False, add_generation_prompt=True, **switch
        )
    except (TemplateError, TypeError):
        return None
    shown = [message["content"] for message in chat] + ["天气"] * bool(tools)
    calls = sum(len(message.get("tool_calls", [])) for message in chat)
    names = prompt.count("get_weather") - bool(tools)
    return prompt if all(text in prompt for text in shown) and names >= calls else None


def _cases(tokenizer: Any) -> Iterator[tuple[Json, str]]:
    """Requests, each with transformers' prompt for the first form of it that the template takes."""
    forms = zip(
        *itertools.starmap(_chats, itertools.product((True, False), (False, True))), strict=True
    )
    for chats, tools, switch in itertools.product(forms, (None, _TOOLS), _SWITCHES):
        for chat in chats:
            if prompt := _prompt(tokenizer, chat, tools, switch):
                yield {"messages": chat, "tools": tools, "chat_template_kwargs": switch}, prompt
                break


def _write_model(folder: Path, vocabulary: int, end: int) -> None:
    """A one-layer Llama whose weights are zero, so that only a grammar decides what it says."""
    layer = [f"self_attn.{it}" for it in "qkvo"] + [f"mlp.{it}" for it in ("gate", "up", "down")]
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    shapes = {"embed_tokens": [vocabulary, _WIDTH], **{name: [_WIDTH] for name in norms}}
    shapes |= {f"layers.0.{name}_proj": [_WIDTH, _WIDTH] for name in layer}
    header, size = {}, 0
    for name, shape in shapes.items():
        span = [size, size := size + 2 * math.prod(shape)]
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(size))
    config = {"model_type": "llama", "vocab_size": vocabulary, "eos_token_id": end}
    config |= {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "tie_word_embeddings": True}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(config))


def _without_free_choices(text: str) -> str:
    """Drops what a grammar leaves to the model, or a template prints in Python's way."""
    text = re.sub(r"\{[^{}]*\}", lambda found: "".join(found[0].split()), text)
    return re.sub(r":\d+<\|", ":<|", text).replace("True", "true")


def _force_a_call(server: Server, tokenizer: Any, prompts_with_calls: list[str]) -> str:
    """Has a call made, which must be read back, and be spelled as the template spells calls."""
    choice = {"type": "function", "function": {"name": "get_weather"}}
    request = {"messages": [_QUESTION], "tools": _TOOLS, "tool_choice": choice, "temperature": 0}
    request |= {"thinking_token_budget": 0, "max_tokens": 500, "logprobs": True}
    reply = server.call("/v1/chat/completions", request)
    if reply.status == 400 and b"--tool-call-parser" in reply.body:
        return "tools are refused"
    if reply.status != 200:
        raise ServerError(reply.body.decode())
    said = json.loads(reply.body)["choices"][0]
    spelled = b"".join(bytes(token["bytes"]) for token in said["logprobs"]["content"])
    text = spelled.decode().split("</think>")[-1]
    text = _without_free_choices(text.removesuffix(tokenizer.eos_token).strip())
    calls = [call["function"] for call in said["message"].get("tool_calls") or []]
    if [json.loads(call["arguments"]) for call in calls] != [_ARGUMENTS]:
        raise ServerError(f"a forced call came back as {said['message']}")
    if not prompts_with_calls:
        return "a forced call is read"
    # The template's chat has two calls, so only the closing marker may stand apart.
    opening = text[: text.rindex("<")].rstrip()
    if opening not in _without_free_choices(prompts_with_calls[0]):
        raise ServerError(f"the template does not write calls as {text!r}")
    return "a forced call is read, and is the template's"


def check(source: Path, flags: list[str], trust_remote_code: bool) -> str:
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    cases = list(_cases(tokenizer))
    if not cases:
        raise ServerError("transformers renders none of the chats")
    with tempfile.TemporaryDirectory() as folder:
        left_out = shutil.ignore_patterns("*.safetensors*", "*config.json", ".*")
        shutil.copytree(source, folder, ignore=left_out, dirs_exist_ok=True)
        shutil.copy(source / "tokenizer_config.json", folder)
        _write_model(Path(folder), len(tokenizer), tokenizer.eos_token_id)
        with serve(folder, ["--max-num-seqs", "1", *flags]) as server:
            for request, prompt in cases:
                ids = server.ask("/tokenize", request)["tokens"]
                if ids != tokenizer.encode(prompt, add_special_tokens=False):
                    raise ServerError(f"expected {prompt!r}\nbut got {tokenizer.decode(ids)!r}")
            with_calls = [prompt for it, prompt in cases if it["messages"][-1]["role"] == "tool"]
            calling = _force_a_call(server, tokenizer, with_calls)
    return f"{len(cases)} chats have transformers' ids; {calling}"


def main() -> int:
    own, flags = split_flags(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="a model's tokenizer and template")
    parser.add_argument("--trust-remote-code", action="store_true", help="as Kimi's needs")
    arguments = parser.parse_args(own)
    unwind_on_signals()
    failed = False
    for folder in arguments.folders:
        try:
            print(f"{folder.name}: {check(folder, flags, arguments.trust_remote_code)}", flush=True)
        except ServerError as error:
            print(f"{folder.name}: FAILED: {error}", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
