"""Make each engine's model files. Run by `setup-peers`: prepare.py MODEL FORM..."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .layout import LLAMA_BIN, LLAMA_SOURCE, TOOLS_ENV, model_file
from .shapes import CONFIGS, Config, tensors

HUB = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "vlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
}


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def edit_json(path: Path, **changes: object) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=1))


def copy_without_weights(model: str, out: Path) -> None:
    shutil.copytree(model_file(model, "hf"), out, ignore=shutil.ignore_patterns("*.safetensors"))


def random_checkpoint(config: Config, out: Path) -> None:
    """A real model's shape, seeded random weights, SmolLM2's tokenizer padded with words."""
    import torch
    from safetensors.torch import save_file

    copy_without_weights("135m", out)
    (out / "config.json").write_text(json.dumps(config, indent=1))
    bpe = json.loads((out / "tokenizer.json").read_text())["model"]
    bpe["vocab"] |= {f"Ġw{i}": i for i in range(len(bpe["vocab"]), config["vocab_size"])}
    edit_json(out / "tokenizer.json", model=bpe)
    (out / "vocab.json").write_text(json.dumps(bpe["vocab"]))

    torch.manual_seed(0)
    weights = {
        name: (torch.ones(shape) if "norm" in name else torch.randn(shape).mul_(0.02)).bfloat16()
        for name, shape in tensors(config).items()
    }
    if "lm_head.weight" in weights:  # Tokens that print nothing would leave too few chunks to time.
        words = bpe["vocab"].items()
        silent = [i for word, i in words if i < 300 or not word.lstrip("Ġ").isascii()]
        weights["lm_head.weight"][silent] = 0
    save_file(weights, out / "model.safetensors", {"format": "pt"})


def checkpoint(model: str, out: Path) -> None:
    if model not in HUB:
        random_checkpoint(CONFIGS[model], out)
        return
    from huggingface_hub import hf_hub_download

    names = ["config.json", "generation_config.json", "model.safetensors", "merges.txt"]
    names += ["vocab.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    if model == "vlm":
        names += ["chat_template.json", "preprocessor_config.json", "processor_config.json"]
    out.mkdir()
    for name in names:
        shutil.copyfile(hf_hub_download(HUB[model], name), out / name)
    if model == "vlm":
        # No upscaling: a 1024x512 image is two tiles and an overview in every engine.
        edit_json(out / "preprocessor_config.json", size={"longest_edge": 1024})


def gguf(kind: str, model: str, out: Path, *flags: str) -> None:
    converter = LLAMA_SOURCE / "convert_hf_to_gguf.py"
    output = ["--outtype", kind, "--outfile", str(out)]
    output += ["--no-mtp"] * (model == "hybrid")  # It has no prediction layer.
    run(sys.executable, converter, model_file(model, "hf"), *output, *flags)


def gguf_vision(kind: str, model: str, out: Path) -> None:
    gguf(kind, model, out, "--mmproj")


def gguf_quantized(kind: str, model: str, out: Path) -> None:
    run(LLAMA_BIN / "llama-quantize", model_file(model, "f16.gguf"), out, kind)


def openvino_export(weights: str, model: str, out: Path) -> None:
    task = "image-text-to-text" if model == "vlm" else "text-generation-with-past"
    export: list[str | Path] = [TOOLS_ENV / "bin/optimum-cli", "export", "openvino", "--task", task]
    run(*export, "--weight-format", weights, "--model", model_file(model, "hf"), out)


def openvino_int4(model: str, out: Path) -> None:
    import nncf
    import openvino

    source = model_file(model, "ov-16")
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("openvino_model.*"))
    graph = openvino.Core().read_model(source / "openvino_model.xml")
    graph = nncf.compress_weights(graph, mode=nncf.CompressWeightsMode.INT4_SYM, group_size=64)
    openvino.save_model(graph, out / "openvino_model.xml", compress_to_fp16=False)


def openvino_w8a8(model: str, out: Path) -> None:
    """Static int8 inputs for the linear layers. Calibrated on one prompt: for timing only."""
    import nncf
    import numpy
    import openvino

    source = model_file(model, "ov-16")
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("openvino_model.*"))
    graph = openvino.Core().read_model(source / "openvino_model.xml")
    positions = numpy.arange(32)[None]
    sample = {"input_ids": positions + 300, "attention_mask": numpy.ones_like(positions)}
    sample |= {"position_ids": positions, "beam_idx": numpy.zeros(1, numpy.int32)}
    kinds = ["Add", "Subtract", "Multiply", "Divide", "Power", "Sqrt", "ReduceMean", "Swish"]
    in_float = nncf.IgnoredScope(
        types=[*kinds, "ScaledDotProductAttention"],
        patterns=[".*rotary_emb.*MatMul"],
        validate=False,
    )
    plain = nncf.AdvancedQuantizationParameters(
        disable_bias_correction=True,
        smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1),
    )
    graph = nncf.quantize(
        graph,
        nncf.Dataset([sample]),
        subset_size=1,
        model_type=nncf.ModelType.TRANSFORMER,
        ignored_scope=in_float,
        advanced_parameters=plain,
    )
    openvino.save_model(graph, out / "openvino_model.xml", compress_to_fp16=False)


def compressed_w8a8(model: str, out: Path) -> None:
    """vLLM's W8A8: int8 weights per channel, activations quantized per token at run time."""
    from safetensors.torch import load_file, save_file

    copy_without_weights(model, out)
    weights = load_file(model_file(model, "hf") / "model.safetensors")
    for name in [n for n in weights if n.endswith("_proj.weight")]:
        values = weights[name].float()
        scale = values.abs().amax(1, keepdim=True) / 127
        weights[name], weights[name + "_scale"] = (values / scale).round().char(), scale
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    scheme = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["lm_head"],
    }
    edit_json(out / "config.json", quantization_config=scheme | {"config_groups": {"all": group}})


FORMS: dict[str, Callable[[str, Path], None]] = {
    "hf": checkpoint,
    "f16.gguf": partial(gguf, "f16"),
    "q8_0.gguf": partial(gguf_quantized, "Q8_0"),
    "q4_0.gguf": partial(gguf_quantized, "Q4_0"),
    "mmproj-f16.gguf": partial(gguf_vision, "f16"),
    "mmproj-q8_0.gguf": partial(gguf_vision, "q8_0"),
    "ov-16": partial(openvino_export, "fp16"),
    "ov-8": partial(openvino_export, "int8"),
    "ov-4": openvino_int4,
    "ov-w8a8": openvino_w8a8,
    "hf-w8a8": compressed_w8a8,
}


def make(model: str, forms: dict[str, Callable[[str, Path], None]]) -> None:
    """Makes each of `forms` that is not there yet, in order."""
    for form, write in forms.items():
        target = model_file(model, form)
        if target.exists():
            continue
        print(f"preparing {target}", flush=True)
        scratch = model_file(model, f"partial-{form}")  # only finished files get their name
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        write(model, scratch / form)
        (scratch / form).rename(target)
        shutil.rmtree(scratch)


if __name__ == "__main__":
    make(sys.argv[1], {form: FORMS[form] for form in sys.argv[2:]})
