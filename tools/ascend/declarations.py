"""Holds the Ascend backend's Rust declarations to the vendor's headers and symbols.

    python3 -m tools.ascend.declarations              against the torch-npu wheel
    python3 -m tools.ascend.declarations --installed  against $ASCEND_HOME_PATH and $ATB_HOME_PATH

The wheel is downloaded into target/, because its licence keeps it out of this repository. It has
the runtime's and HCCL's headers, and uses most of ATB's symbols. Only a toolkit has the rest.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tools.ascend.rust_declarations import Module, read

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
WHEEL_VERSION = "2.14.0"
NOT_USED_BY_THE_WHEEL = {
    "ActivationParam",
    "GatherParam",
    "IndexAddParam",
    "LayerNormParam",
    "MultiLatentAttentionParam",
}

HEADERS = {
    "acl": ["acl/acl.h"],
    "hccl": ["hccl/hccl.h"],
    "aclnn": ["aclnn/acl_meta.h", "aclnn/aclnn_base.h", "aclnn/opdev/op_errno.h"],
    "atb": ["atb/context.h", "atb/operation.h", "atb/infer_op_params.h"],
}

# The vendor's names, where ours differ.
FUNCTIONS = {
    "GetCannVersion": ["aclsysGetCANNVersion"],
    "CreateContext": ["static_cast<atb::Status (*)(atb::Context **)>(atb::CreateContext)"],
    "Destroy": ["atb::DestroyContext", "atb::DestroyOperation"],
}
STRUCTS = {"SVector": "SVector<atb::Tensor>"}
FIELDS = {
    "Tensor": {
        **{name: f"desc.{name}" for name in ("dtype", "format")},
        **{name: f"desc.shape.{name}" for name in ("dims", "dimNum")},
    },
    "SVector": {name: f"{name}_" for name in ("capacity", "size", "storage", "heap")},
    "RmsNormParam": {
        **{name: f"normParam.{name}" for name in ("epsilon", "layerNormEps")},
        **{f"{name}Epsilon": f"{name}Param.epsilon" for name in ("preNorm", "postNorm")},
    },
    "LayerNormParam": {
        name: f"normParam.{name}" for name in ("epsilon", "beginNormAxis", "beginParamsAxis")
    },
    "ElewiseParam": {"inputScale": "quantParam.inputScale"},
}
# The parameter struct that has a constant, by the start of the constant's name.
SCOPES = {
    "ActivationParam": ("TANH_MODE", "NONE_MODE"),
    "ElewiseParam": ("ELEWISE_",),
    "LinearParam": ("PER_", "MATMUL_"),
    "RmsNormParam": ("RMS_NORM_",),
    "LayerNormParam": ("LAYER_NORM_",),
    "ReshapeAndCacheParam": ("K_CACHE_",),
    "PagedAttentionParam": ("MASK_TYPE_", "CALC_TYPE_", "TYPE_DEQUANT_"),
    "MultiLatentAttentionParam": ("INT8_NZCACHE",),
    "SelfAttentionParam": ("PA_ENCODER", "KERNELTYPE_"),
}
# Fields that stand for bytes which we leave zero or never read.
FILLERS = ("zero", "rest", "earlier", "destructors")


@dataclass
class Vendor:
    includes: list[Path]
    modules: list[str]
    atb_user: Path  # A library that defines or uses ATB's symbols.
    absent_params: set[str]


def wheel() -> Vendor:
    folder = ROOT / "target" / f"torch-npu-{WHEEL_VERSION}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", draft]
            command += ["--disable-pip-version-check", "--python-version=3.11"]
            command += ["--platform=manylinux_2_28_x86_64", f"torch-npu=={WHEEL_VERSION}"]
            subprocess.run(command, check=True)
            with zipfile.ZipFile(next(Path(draft).glob("*.whl"))) as archive:
                parts = ("/include/third_party/", "libop_plugin_atb.so")
                wanted = [name for name in archive.namelist() if any(p in name for p in parts)]
                archive.extractall(draft, wanted)
            Path(draft, "torch_npu").rename(folder)
    includes = [folder / "include", *(folder / "include/third_party").glob("*/inc")]
    library = next(folder.rglob("libop_plugin_atb.so"))
    return Vendor(includes, ["acl", "hccl"], library, NOT_USED_BY_THE_WHEEL)


def installed() -> Vendor:
    if not {"ASCEND_HOME_PATH", "ATB_HOME_PATH"} <= os.environ.keys():
        sys.exit("Source the set_env.sh files of the toolkit and of ATB first.")
    cann, atb = Path(os.environ["ASCEND_HOME_PATH"]), Path(os.environ["ATB_HOME_PATH"])
    includes = [cann / "include", cann / "include/aclnn", atb / "include"]
    return Vendor(includes, list(HEADERS), atb / "lib/libatb.so", set())


def operator_headers(vendor: Vendor, module: Module) -> list[Path]:
    """The headers of the aclnn operators that the module declares."""
    names = [f" {name}GetWorkspaceSize(" for name in module.types if name.startswith("aclnn")]
    headers = sorted(vendor.includes[0].glob("aclnnop/*.h")) if names else []
    return [one for one in headers if any(n in one.read_text(errors="replace") for n in names)]


def atb_constant(name: str) -> str:
    scope = next((key for key, starts in SCOPES.items() if name.startswith(starts)), None)
    return f"atb::infer::{scope}::{name}" if scope else name


def calls(module: Module) -> Iterator[tuple[str, str]]:
    """Pairs of our function type and the vendor's function."""
    for name in module.functions:
        yield f"ours::{name}", name
    for name, definition in module.types.items():
        if name.startswith("aclnn"):
            yield f"ours::{name}", f"{name}GetWorkspaceSize"
            yield "ours::Launch", name
        elif name == "CreateOperation":
            # We pass any parameter struct as words.
            yield f"ours::{name}", "atb::CreateOperation<uint64_t>"
        elif "(" in definition and name != "Launch":
            yield from ((f"ours::{name}", function) for function in FUNCTIONS[name])


def conditions(library: str, module: Module) -> Iterator[str]:
    for name, value in module.numbers.items():
        yield f"{atb_constant(name) if library == 'atb' else name} == {value}"
    for ours, theirs in calls(module):
        yield f"same_call({ours}(), {theirs})"
    for name, fields in module.structs.items():
        ours, theirs = f"ours::{name}", STRUCTS.get(name, name.removesuffix("Table"))
        if not name.endswith("Table"):
            yield f"sizeof({ours}) == sizeof({theirs})"
        for key in (key for key in fields if not key.startswith(FILLERS)):
            path = FIELDS.get(name, {}).get(key, key)
            if name.endswith("Table"):
                yield f"same_call(decltype({ours}::{key})(), &{theirs}::{key})"
                yield f"offsetof({ours}, {key}) == place_in_table(&{theirs}::{key})"
            else:
                yield f"offsetof({ours}, {key}) == offsetof({theirs}, {path})"
                yield f"same_field<decltype({ours}::{key}), decltype({theirs}().{path})>"


def program(library: str, module: Module, vendor: Vendor) -> str:
    headers = [HERE / "declarations.h", *HEADERS[library], *operator_headers(vendor, module)]
    lines = [f'#include "{header}"' for header in headers]
    if library == "atb":
        lines.append("using namespace atb; using namespace atb::infer;")
    lines.append("namespace ours { using Handle = void *;")
    lines += [f"struct {name};" for name in module.structs]
    lines += [f"using {name} = {cpp};" for name, cpp in (module.types | module.functions).items()]
    for name, fields in module.structs.items():
        lines.append(f"struct {name} {{ {' '.join(f'{v} {k};' for k, v in fields.items())} }};")
    lines.append("} int main() { int wrong = 0;")
    for one in conditions(library, module):
        when_run = f'if (!({one})) wrong = puts("This does not hold: {one}");'
        lines.append(when_run if "place_in_table" in one else f'static_assert({one}, "{one}");')
    return "\n".join([*lines, "return wrong != 0; }"])


def headers_agree(library: str, module: Module, vendor: Vendor) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, f"{library}.cpp"), Path(folder, library)
        source.write_text(program(library, module, vendor))
        command = ["g++", "-std=c++17", "-w", "-fno-access-control", "-fno-diagnostics-show-caret"]
        command += [*(f"-I{path}" for path in vendor.includes), str(source), "-o", str(binary)]
        agree = subprocess.call(command) == 0 and subprocess.call([binary]) == 0
    count = len(list(conditions(library, module)))
    print(f"{library}.rs: {f'{count} assertions hold' if agree else 'it differs from the headers'}")
    return agree


def symbols_agree(atb: Module, vendor: Vendor) -> bool:
    params = {name for name in atb.structs if name.endswith("Param")}
    ours = {atb.create_operation.format(len(p), param=p) for p in params - vendor.absent_params}
    ours.update(atb.symbols)
    theirs = subprocess.check_output(["nm", "-D", vendor.atb_user], text=True).split()
    missing = sorted(ours.difference(theirs))
    print(f"atb.rs: {len(ours) - len(missing)} of {len(ours)} symbols found", *missing, sep="\n  ")
    if unchecked := sorted(params & vendor.absent_params):
        print(f"Not checked without a toolkit: the symbols for {', '.join(unchecked)}")
    return not missing


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--installed", action="store_true")
    parser.add_argument("--ffi", type=Path, default=ROOT / "crates/jumar-ascend/src/ffi")
    options = parser.parse_args()
    modules = {path.stem: read(path) for path in options.ffi.glob("*.rs") if path.stem != "mod"}
    if modules.keys() != HEADERS.keys():
        sys.exit(f"{options.ffi} has {sorted(modules)}, and the check knows {sorted(HEADERS)}")
    vendor = installed() if options.installed else wheel()
    verdicts = [headers_agree(name, modules[name], vendor) for name in vendor.modules]
    verdicts.append(symbols_agree(modules["atb"], vendor))
    if unchecked := sorted(modules.keys() - vendor.modules):
        print(f"Not checked without a toolkit: the types and values of {', '.join(unchecked)}")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
