"""SmolLM2's vocabulary in SentencePiece's form, dressed as Mistral's or as Gemma's.

The pipelines are those that transformers builds for `LlamaTokenizer` and `GemmaTokenizer`. The
templates lay a chat out as those families do.
"""

from tools.parity.compare import Json
from tools.parity.vocabulary import Vocabulary, prepend

_MISTRAL_TOKENS = ("<unk>", "<s>", "</s>", "[INST]", "[/INST]")
_GEMMA_TOKENS = (
    *("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
)

# Neither has a turn for the system. Mistral puts its text in the last turn, and Gemma in the first.
_PROLOGUE = r"""
{{- bos_token }}
{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{%- for turn in messages[(1 if system else 0):] %}
    {%- if turn.role != loop.cycle('user', 'assistant') %}
        {{- raise_exception('The user and the assistant must take turns.') }}
    {%- endif %}"""
_MISTRAL_TURNS = r"""
    {%- if turn.role == 'user' %}
        {{- '[INST] ' + (system if loop.last else '') + turn.content + '[/INST]' }}
    {%- else %}
        {{- ' ' + turn.content | trim + eos_token }}
    {%- endif %}
{%- endfor %}"""
_GEMMA_TURNS = r"""
    {{- '<start_of_turn>' + loop.cycle('user', 'model') + '\n' + (system if loop.first else '') }}
    {{- turn.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<start_of_turn>model\n' }}
{%- endif %}"""


def build(family: str, tokenizer: Json) -> Vocabulary:
    """The tokenizer files of `family`, with the ASCII tokens of a byte-level `tokenizer`."""
    is_gemma = family != "mistral"
    special = _GEMMA_TOKENS if is_gemma else _MISTRAL_TOKENS
    ids = {token: index for index, token in enumerate(special)}
    bos, eos = ("<bos>", "<eos>") if is_gemma else ("<s>", "</s>")
    added = [tokenizer["added_tokens"][0] | {"id": ids[text], "content": text} for text in special]
    model = _model(special, tokenizer)
    tokenizer = tokenizer | _pipeline(is_gemma) | {"added_tokens": added, "model": model}
    tokenizer["post_processor"] = prepend(bos, ids[bos])
    settings: Json = {
        "add_bos_token": True,
        "add_eos_token": False,
        "bos_token": bos,
        "chat_template": (_PROLOGUE + (_GEMMA_TURNS if is_gemma else _MISTRAL_TURNS)).lstrip(),
        "clean_up_tokenization_spaces": False,
        "eos_token": eos,
        "tokenizer_class": "GemmaTokenizer" if is_gemma else "LlamaTokenizer",
        "unk_token": "<unk>",
    }
    if not is_gemma:
        settings |= {"add_prefix_space": True, "legacy": False}
    files: dict[str, Json | str] = {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}
    ends = (ids[eos], ids["<end_of_turn>"]) if is_gemma else (ids[eos],)
    return Vocabulary(len(model["vocab"]), ids, files, ids[bos], ends)


def _model(special: tuple[str, ...], tokenizer: Json) -> Json:
    def respell(token: str) -> str | None:
        text = token.replace("Ġ", "_")
        return token.replace("Ġ", "▁") if text.isascii() and "<" not in text else None

    pieces = [piece for token in tokenizer["model"]["vocab"] if (piece := respell(token))]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    return tokenizer["model"] | {
        "byte_fallback": True,
        "fuse_unk": True,
        "unk_token": "<unk>",
        "vocab": {token: index for index, token in enumerate(tokens)},
        "merges": [pair for merge in tokenizer["model"]["merges"] if (pair := respell(merge))],
    }


def _pipeline(is_gemma: bool) -> Json:
    def replace(old: str, new: str) -> Json:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    decoders = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if is_gemma:
        normalizer: Json | None = replace(" ", "▁")
        split: Json = {"type": "Split", "pattern": {"String": " "}, "invert": False}
        split["behavior"] = "MergedWithPrevious"
    else:
        normalizer = None
        split = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    decoder = {"type": "Sequence", "decoders": decoders}
    return {"normalizer": normalizer, "pre_tokenizer": split, "decoder": decoder}
