"""ATB's limits and workspaces at sizes that its recorded verdicts do not have.

Each expected value was derived from the checks and the tiling in ATB's source.
"""

import json
import struct
from pathlib import Path

import pytest

from tools.ascend import replay
from tools.ascend.tests.device import BF16, CHIP, F16, F32, I8, I32, IS_910B, ND, NZ, acl, atb
from tools.ascend.tests.test_atb import linear
from tools.ascend.tests.test_attention import paged, segments

MIB = 1 << 20
only_on_910b = pytest.mark.skipif(not IS_910B, reason="The other chips have no such workspace.")


@pytest.fixture(scope="module")
def card():
    return replay.Card(acl, atb)


def tensor(kind, *dims, form=ND):
    return {"type": kind, "format": form, "dims": list(dims)}


def counts(values):
    return tensor(I32, len(values)) | {"values": values}


def cache(heads, size, block):
    if IS_910B:
        return tensor(F16, 2, block, heads, size)
    return tensor(F16, 2, heads * size // 16, block, 16, form=NZ)


def verdict(card, operation, packed, inputs, outputs, execute=False):
    acl.aclrtSetDevice(0)
    words = [word for (word,) in struct.iter_unpack("i", packed)]
    call = {"operation": operation, "parameters": words, "inputs": inputs, "outputs": outputs}
    return card.verdict(call, execute=execute)


def workspace(card, *call):
    assert verdict(card, *call) == "accepted"
    return card.workspace


def test_each_recorded_status_and_workspace(card):
    acl.aclrtSetDevice(0)
    lines = Path(replay.__file__).with_name("verdicts.jsonl").read_text().splitlines()
    for call in map(json.loads, lines):
        if call["chip"] == CHIP and call["name"] != "rope, fewer angles than rows":
            got = card.verdict(call, execute=call["verdict"].startswith("execute"))
            assert got == call["verdict"], call["name"]
            assert got != "accepted" or card.workspace == call["workspace"], call["name"]


@pytest.mark.parametrize(
    ("size", "block", "on_910b", "elsewhere"),
    [
        (64, 256, "accepted", "accepted"),
        (80, 208, "execute 1", "setup 8"),
        (128, 24, "execute 1", "execute 1"),
        (256, 80, "execute 1", "setup 8"),
        (256, 384, "accepted", "setup 8"),
        (272, 144, "setup 8", "setup 8"),
        (592, 16, "setup 8", "setup 8"),
    ],
)
def test_the_head_and_the_block_of_a_decode(card, size, block, on_910b, elsewhere):
    q, keys = tensor(F16, 1, 6, size), cache(2, size, block)
    expected = on_910b if IS_910B else elsewhere
    call = ("PagedAttention", paged(), [q, keys, keys, tensor(I32, 1, 1), counts([1])], [q])
    assert verdict(card, *call, execute=expected != "accepted") == expected


@pytest.mark.skipif(IS_910B, reason="Its cache is ND.")
def test_each_head_of_an_nz_cache_is_whole_strips(card):
    rows, keys = tensor(F16, 3, 2, 72), cache(2, 72, 128)
    call = ("ReshapeAndCache", bytes(24), [rows, rows, keys, keys, tensor(I32, 3)], [keys, keys])
    assert verdict(card, *call, execute=True) == "execute 1"


@only_on_910b
@pytest.mark.parametrize(
    ("lengths", "queries", "cores"),
    [
        ([100], None, 6),  # A core for each head.
        ([300], None, 18),  # Each of three blocks has a core for each head.
        ([6000], None, 20),  # Sixteen runs of three blocks, with two cores each.
        ([9] * 3, None, 18),
        ([50, 100], [8, 9], 20),
        ([50, 100], [8, 1], 6),  # A chunk of one query is dealt as a decode.
    ],
)
def test_the_cores_of_paged_attention(card, lengths, queries, cores):
    rows, keys = sum(queries or []) or len(lengths), cache(2, 128, 128)
    q = tensor(F16, rows, 6, 128)
    inputs = [q, keys, keys, tensor(I32, len(lengths), 64), counts(lengths)]
    inputs += [tensor(F16, rows, 100), counts(queries)] if queries else []
    expected = cores * (65536 * 18 + 2048 * 6 * 128) + cores**2 * 3.2 * 6 * 129
    got = workspace(card, "PagedAttention", paged(3 if queries else 0), inputs, [q])
    assert got == pytest.approx(expected, abs=512)


@only_on_910b
@pytest.mark.parametrize(
    ("size", "lengths", "cores"),
    [(128, [128], 6), (128, [129], 12), (256, [129], 18), (64, [1] * 4, 20)],
)
def test_the_cores_of_segments(card, size, lengths, cores):
    q, k = tensor(F16, sum(lengths), 6, size), tensor(F16, sum(lengths), 2, size)
    got = workspace(card, "SelfAttention", segments(False), [q, k, k, counts(lengths)], [q])
    assert got == cores * 9 * MIB


@only_on_910b
@pytest.mark.parametrize(
    ("m", "n", "cores", "tile"),
    [(1, 3584, 19, 32 * 192), (64, 4096, 16, 64 * 256), (512, 1024, 16, 256 * 128)],
)
def test_the_tiles_of_an_int8_product(card, m, n, cores, tile):
    inputs = [tensor(I8, m, 64), tensor(I8, n, 64), tensor(F32, n), tensor(F32, m)]
    got = workspace(card, "Linear", linear(False, BF16, 2), inputs, [tensor(BF16, m, n)])
    assert got == cores * tile * 4


@only_on_910b
@pytest.mark.parametrize(("bias", "expected"), [(F16, 32 * 48 * 2), (F32, 0)])
def test_a_bias_of_16_bits_needs_room_for_the_product(card, bias, expected):
    inputs = [tensor(F16, 32, 64), tensor(F16, 48, 64), tensor(bias, 48)]
    assert workspace(card, "Linear", linear(True), inputs, [tensor(F16, 32, 48)]) == expected
