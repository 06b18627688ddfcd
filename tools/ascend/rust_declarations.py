"""Reads the backend's foreign declarations, with their types written as C++."""

import re
from dataclasses import dataclass, field
from pathlib import Path

SCALARS = {
    **{f"{s}{n}": f"{u}int{n}_t" for s, u in (("i", ""), ("u", "u")) for n in (8, 16, 32, 64)},
    **{"usize": "size_t", "f32": "float", "f64": "double", "bool": "bool"},
    **{"c_char": "char", "c_void": "void"},
}


@dataclass
class Module:
    """One file's declarations, in the order of the file."""

    numbers: dict[str, int] = field(default_factory=dict)
    symbols: list[str] = field(default_factory=list)
    types: dict[str, str] = field(default_factory=dict)
    structs: dict[str, dict[str, str]] = field(default_factory=dict)
    functions: dict[str, str] = field(default_factory=dict)
    # The format of `CreateOperation`'s symbol, which takes a length and `param`.
    create_operation: str = ""


def cpp_type(rust: str) -> str:
    rust = rust.strip()
    if found := re.fullmatch(r'(?:unsafe extern "C" )?fn\((.*)\) -> (.+)', rust):
        arguments = [cpp_type(one.split(":")[-1]) for one in found[1].split(",") if one.strip()]
        return f"std::add_pointer_t<{cpp_type(found[2])}({', '.join(arguments)})>"
    if found := re.fullmatch(r"\*(const|mut) (.+)", rust):
        return f"{cpp_type(found[2])}{' const' * (found[1] == 'const')} *"
    if found := re.fullmatch(r"\[(.+); (\d+)\]", rust):
        return f"std::remove_cv_t<{cpp_type(found[1])}[{found[2]}]>"
    return SCALARS.get(rust, rust)


def read(path: Path) -> Module:
    """Fails on a public item that it does not understand, so that none goes unchecked."""
    text = " ".join(re.sub(r"//.*", "", path.read_text()).split())
    module = Module()
    for item in re.finditer(r"pub (const|type|struct|fn|static|enum|union|trait) (\w+)", text):
        kind, name, rest = item[1], item[2], text[item.end() :]
        if kind == "const" and (found := re.match(r": [iu]\w+ = (-?[\d_]+);", rest)):
            module.numbers[name] = int(found[1])
        elif kind == "const" and (found := re.match(r': &str = "(_Z\w+)";', rest)):
            module.symbols.append(found[1])
        elif kind == "type" and (found := re.match(r" = (.+?);", rest)):
            module.types[name] = cpp_type(found[1])
        elif kind == "struct" and (found := re.match(r" \{ pub (.+?),? \}", rest)):
            if not text[: item.start()].endswith("#[repr(C)] "):
                raise SystemExit(f"{path}: {name} is not marked #[repr(C)]")
            fields = (one.split(": ", 1) for one in found[1].split(", pub "))
            module.structs[name] = {key: cpp_type(value) for key, value in fields}
        elif name == "create_operation" and (found := re.search(r'format!\( ?"(.+?)"', rest)):
            module.create_operation = found[1]
        else:
            raise SystemExit(f"{path}: the check does not understand `pub {kind} {name}`")
    for name, signature in re.findall(r"(?<!pub )fn (\w+)(\([^{};]*\) -> [^{};]+);", text):
        module.functions[name] = cpp_type(f"fn{signature}")
    return module
