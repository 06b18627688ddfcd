"""Writes a checkpoint (DIR/model) and the answers that it must give (DIR/cases.json)."""

import argparse
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import transformers

from tools.parity import cases, checkpoint, shapes, vocabulary
from tools.parity.reference import Reference


def make(family: str, seed: int, layout: str, out: Path) -> None:
    """Fills `out`, replacing what an earlier run left there."""
    folder, suite_file = out / "model", out / "cases.json"
    if folder.exists():
        if not suite_file.exists():
            raise SystemExit(f"{folder} exists and has no cases.json beside it; not replacing it")
        shutil.rmtree(folder)
    suite_file.unlink(missing_ok=True)
    out.mkdir(parents=True, exist_ok=True)

    suite = {"family": family, "seed": seed, "transformers": transformers.__version__}
    if family in shapes.REAL:
        suite["hub_id"] = source = shapes.REAL[family]
    else:
        shape = shapes.choose(family, seed)
        model = checkpoint.draw(shape, vocabulary.smollm2_tokenizer(), seed)
        if layout == "published":
            model.write_published(folder)
        else:
            model.write_current(folder, published_names=seed % 2 == 1)
        suite |= {"layout": layout, "shape": asdict(shape)}
        source = str(folder)

    reference = Reference.load(source)
    suite["cases"] = reference.solve(cases.build(family, seed, reference.encode))
    suite_file.write_text(json.dumps(suite) + "\n", encoding="utf-8")
    print(f"{family} seed {seed}: {len(suite['cases'])} cases in {suite_file}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=[*shapes.SYNTHETIC, *shapes.REAL])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--layout", choices=("published", "current"), default="published")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    make(arguments.family, arguments.seed, arguments.layout, arguments.out)


if __name__ == "__main__":
    main()
