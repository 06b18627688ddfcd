"""Fails if the compiler keeps vectors on the stack in any form of the tile's inner loop.

Such a loop gives the right bits at as little as half the speed, perhaps only on another CPU.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator

# Each matches x86-64 and AArch64, as objdump writes them by default.
INSTRUCTION = re.compile(r"^ +([0-9a-f]+):\t(.*)", re.MULTILINE)
JUMP = re.compile(r"(?:j\w+|b|b\.\w+|[ct]bn?z)\s.*?([0-9a-f]+) <")
PREFETCH = re.compile(r"prefetcht1|prfm")
PRODUCT = re.compile(r"vfmadd|vpdp|vdpbf16|vpmaddwd|fmla|sdot")
SPILL = re.compile(r"(?=.*%[yz]mm).*\(%rsp\)|\w+\sq\d+.*\[(?:sp|x29)")


def inner_loops(listing: str) -> Iterator[tuple[int, list[str]]]:
    """The address and the instructions of each loop that has no other jump in it."""
    straight: dict[int, str] = {}
    for match in INSTRUCTION.finditer(listing):
        straight[int(match[1], 16)] = match[2]
        if jump := JUMP.match(match[2]):
            start = int(jump[1], 16)
            if start in straight:
                yield start, [text for address, text in straight.items() if address >= start]
            straight = {}


def count(pattern: re.Pattern[str], loop: list[str]) -> int:
    return sum(pattern.match(text) is not None for text in loop)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="a release build of jumar")
    parser.add_argument("--objdump", default="objdump", help="one that knows the binary's CPU")
    arguments = parser.parse_args()
    command = [arguments.objdump, "-d", "--no-show-raw-insn", arguments.binary]
    listing = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    loops = inner_loops(listing)
    tiles = {at: loop for at, loop in loops if count(PREFETCH, loop) and count(PRODUCT, loop)}
    spilling = {at: loop for at, loop in tiles.items() if count(SPILL, loop)}
    for at, loop in spilling.items():
        print(f"{at:#x}: {count(SPILL, loop)} spills beside {count(PRODUCT, loop)} products")
    print(f"{len(spilling)} of {len(tiles)} loops spill")
    return 0 if tiles and not spilling else 1


if __name__ == "__main__":
    sys.exit(main())
