"""Quantizes a model with Huawei's msModelSlim, on the CPU, into OUT/<kind>."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tools.parity.compare import Json
from tools.parity.shapes import REAL

CALIBRATION_SAMPLES = 6
# As in the stock recipes, the first layers get no scales for their attention.
FLOAT_ATTENTION_LAYERS = 3

_INT8 = {"dtype": "int8", "method": "minmax"}
_WEIGHTS = _INT8 | {"scope": "per_channel", "symmetric": True}
# As in the stock recipes, `down_proj` stays float under a static scale: its input has outliers.
_STATIC: Json = {
    "qconfig": {"act": _INT8 | {"scope": "per_tensor", "symmetric": False}, "weight": _WEIGHTS},
    "exclude": ["*down_proj*", "lm_head"],
}
_DYNAMIC: Json = {
    "qconfig": {"act": _INT8 | {"scope": "per_token", "symmetric": True}, "weight": _WEIGHTS},
    "exclude": ["lm_head"],
}
# With a scale for each row, four bits ruin most layers of a small model.
_FOUR_BITS: Json = {
    "qconfig": _DYNAMIC["qconfig"] | {"weight": _WEIGHTS | {"dtype": "int4"}},
    "include": ["*gate_proj*", "*o_proj*"],
}
_THE_REST = _DYNAMIC | {"exclude": [*_FOUR_BITS["include"], "lm_head"]}
_ASCEND: Json = {"type": "ascendv1_saver", "part_file_size": 4}
_COMPRESSED: Json = {"type": "compressed_tensors"}
_RECIPES = {
    "static": ([_STATIC], _ASCEND),
    "dynamic": ([_DYNAMIC], _ASCEND),
    "compressed": ([_DYNAMIC], _COMPRESSED),
    "w4a8": ([_FOUR_BITS, _THE_REST], _ASCEND),
}


def by_recipe(kind: str, source: Path, calibration: Path, out: Path) -> None:
    """The current layouts, through the `msmodelslim` command."""
    schemes, saver = _RECIPES[kind]
    label = {"w_bit": 8, "a_bit": 8, "is_sparse": False, "kv_cache": False}
    recipe = {
        "apiversion": "modelslim_v1",
        "metadata": {"config_id": kind, "label": label},
        "spec": {
            "runner": "model_wise",
            "dataset": str(calibration),
            "process": [{"type": "linear_quant", "include": ["*"], **scheme} for scheme in schemes],
            "save": [saver],
        },
    }
    recipe_file = calibration.with_name(f"{kind}.yaml")
    recipe_file.write_text(json.dumps(recipe))  # JSON is YAML.
    program = Path(sys.executable).with_name("msmodelslim")
    paths = [f"--model_path={source}", f"--save_path={out}", f"--config_path={recipe_file}"]
    subprocess.run([program, "quant", "--model_type=default", "--device=cpu", *paths], check=True)


def _watch_attention(model: PreTrainedModel) -> None:
    """Shows msModelSlim each layer's queries, keys and values. Its guide edits the model's code."""
    from msmodelslim import logger
    from msmodelslim.pytorch.llm_ptq.llm_ptq_tools.fa_quant import FAQuantizer

    attend = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def watched(layer: Any, *operands: torch.Tensor, **options: Any) -> Any:
        if layer.layer_idx >= FLOAT_ATTENTION_LAYERS:
            for states, side in zip(operands[:3], "qkv", strict=True):
                layer.fa_quantizer.quant(states, qkv=side)
        return attend(layer, *operands, **options)

    ALL_ATTENTION_FUNCTIONS["sdpa"] = watched
    for layer in model.model.layers:
        layer.self_attn.fa_quantizer = FAQuantizer(model.config, logger)


def legacy(kind: str, source: Path, calibration: Path, out: Path) -> None:
    """The legacy layout, through the Python API: I64 `deq_scale`, and biases on the norms."""
    from msmodelslim.pytorch.llm_ptq.anti_outlier import AntiOutlier, AntiOutlierConfig
    from msmodelslim.pytorch.llm_ptq.llm_ptq_tools import Calibrator, QuantConfig

    model = AutoModelForCausalLM.from_pretrained(source, torch_dtype=torch.float32).eval()
    # Tied embeddings fail to save.
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    tokenizer = AutoTokenizer.from_pretrained(source)
    texts = [
        json.loads(line)["inputs_pretokenized"] for line in calibration.read_text().splitlines()
    ]
    batches = [tokenizer(text, return_tensors="pt") for text in texts]
    samples = [[batch["input_ids"], batch["attention_mask"]] for batch in batches]

    smoothing = AntiOutlierConfig(anti_method="m2", dev_type="cpu")
    # This centres each channel. Without it the norms' biases are zeros.
    smoothing.ch_align = kind == "legacy_shifted"
    AntiOutlier(model, samples, smoothing).process()
    in_float = [name for name, _ in model.named_modules() if name.endswith("down_proj")]
    settings = QuantConfig(disable_names=in_float, mm_tensor=False, dev_type="cpu")
    if kind == "attention":
        _watch_attention(model)
        model(*samples[0])  # A quantizer must have met all three before it calibrates.
        settings.fa_quant()
    calibrator = Calibrator(model, settings, samples)
    calibrator.run()
    calibrator.save(str(out), save_type=["safe_tensor"])

    # This API writes only the weights and their description. The rest is left to its user.
    _copy_files(source, out, skip=".safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantize": "w8a8"}
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _copy_files(source: Path, target: Path, skip: str | None = None) -> None:
    target.mkdir(exist_ok=True)
    for file in source.iterdir():
        if file.is_file() and file.suffix != skip:
            shutil.copyfile(file, target / file.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--model", default=REAL["smollm2"], help="a folder or a hub id")
    usual = ["static", "dynamic", "legacy", "compressed", "attention", "w4a8"]
    kinds = [*_RECIPES, "legacy", "legacy_shifted", "attention"]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=usual)
    arguments = parser.parse_args()
    targets = {kind: arguments.out.resolve() / kind for kind in arguments.kinds}
    if taken := [str(target) for target in targets.values() if target.exists()]:
        parser.error(f"will not replace {', '.join(taken)}")
    if not (model := Path(arguments.model).resolve()).is_dir():
        wanted = ["*.json", "merges.txt", "model*.safetensors"]
        model = Path(snapshot_download(arguments.model, allow_patterns=wanted))

    # msModelSlim refuses links, and files that others may write, so it works on private copies.
    # It also leaves files in the current directory.
    os.umask(0o027)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        source, calibration = Path(scratch, "source"), Path(scratch, "calibration.jsonl")
        _copy_files(model, source)
        boolq = (resources.files("msmodelslim") / "lab_calib" / "boolq.jsonl").read_text()
        calibration.write_text("\n".join(boolq.splitlines()[:CALIBRATION_SAMPLES]) + "\n")
        for kind, target in targets.items():
            target.mkdir(parents=True)
            if kind in _RECIPES:
                by_recipe(kind, source, calibration, target)
            else:
                legacy(kind, source, calibration, target)


if __name__ == "__main__":
    main()
