"""The paged cache and both kinds of attention, against softmax(q k / √size) v."""

from contextlib import nullcontext

import numpy as np
import pytest

from tools.ascend.tests.device import (
    BF16,
    F16,
    F32,
    HALVES,
    I8,
    I32,
    IS_310P,
    IS_910,
    IS_910B,
    ND,
    NZ,
    StatusError,
    assert_close,
    decode,
    encode,
    parameters,
    to_nz,
)

HEADS, KV_HEADS, SIZE, BLOCK, BLOCKS = 6, 2, 80, 32, 8
SCALE = SIZE**-0.5
TABLE, LENGTHS = [[5, 1, 7], [2, 6, 0]], [71, 40]


def attention(q, k, v, causal):
    """The queries are the last of the positions."""
    k, v = (np.repeat(x, HEADS // KV_HEADS, axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) * SCALE
    weights = np.exp(scores) * (np.tri(len(q), len(k), len(k) - len(q)) if causal else 1)
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def paged(mask=0, kv_heads=KV_HEADS, latent=0, int8=False, offsets=False):
    heads = [(0, "i", HEADS), (4, "f", SCALE), (8, "i", kv_heads), (48, "i", latent)]
    quant = [(20, "i", int8), (24, "i", -1), (28, "B", offsets)]
    return parameters(120, *heads, *quant, (12, "i", mask), (36, "i", mask > 1))


def segments(causal):
    heads = [(4, "i", -1), (8, "i", HEADS), (12, "i", KV_HEADS), (16, "f", 1), (20, "f", SCALE)]
    return parameters(144, *heads, (28, "i", causal), (32, "i", 3), (52, "i", causal))


def put_mask(device, mask, kind):
    return device.put(mask, kind) if IS_910B else device.put(to_nz(mask)[None], kind, NZ)


class Cache:
    """Two sequences, written through ReshapeAndCache."""

    def __init__(self, device, kind, cleared=True):
        self.device, self.kind = device, kind
        nz_shape = (BLOCKS, KV_HEADS * SIZE // 16, BLOCK, 16)
        shape = (BLOCKS, BLOCK, KV_HEADS, SIZE) if IS_910B else nz_shape
        blank = np.full(shape, 0 if cleared else np.nan)
        self.arrays = [device.put(blank, kind, ND if IS_910B else NZ) for _ in "kv"]
        self.sequences = []
        for blocks, length in zip(TABLE, LENGTHS, strict=True):
            k, v = (device.normal(kind, length + 1, KV_HEADS, SIZE) for _ in "kv")
            slots = [blocks[p // BLOCK] * BLOCK + p % BLOCK for p in range(length)] + [-1]
            inputs = [device.put(k, kind), device.put(v, kind), *self.arrays]
            device.atb("ReshapeAndCache", bytes(24), [*inputs, device.put(slots, I32)], self.arrays)
            self.sequences.append((k[:-1], v[:-1]))

    def attend(self, packed, q, table, lengths, *more):
        put, y = self.device.put, self.device.empty(self.kind, *q.shape)
        inputs = [put(q, self.kind), *self.arrays, put(table, I32), put(lengths, I32), *more]
        return self.device.get(self.device.atb("PagedAttention", packed, inputs, [y]))

    def expected(self, *queries):
        pairs = zip(queries, self.sequences, strict=True)
        return np.concatenate([attention(q, k, v, True) for q, (k, v) in pairs])


def test_a_block_has_the_chips_layout(device):
    cache = Cache(device, F16)
    rows = cache.sequences[0][0][BLOCK : 2 * BLOCK]
    expected = rows if IS_910B else to_nz(rows.reshape(BLOCK, -1))
    assert (device.get(cache.arrays[0])[TABLE[0][1]] == expected).all()


@pytest.mark.parametrize("kind", HALVES)
def test_decodes(device, kind):
    cache, q = Cache(device, kind), device.normal(kind, 4, HEADS, SIZE)
    got = cache.attend(paged(), q, [TABLE[0]] * 3 + [TABLE[1]], [69, 70, 71, 40])
    assert_close(got, cache.expected(q[:3], q[3:]), kind)
    assert (cache.attend(paged(), q[:1], TABLE[:1], [69]) == got[:1]).all()


@pytest.mark.parametrize("kind", HALVES)
def test_each_decode_has_a_mask_of_its_own(device, kind):
    cache, q = Cache(device, kind), device.normal(kind, 3, HEADS, SIZE)
    windows = [(0, 50, 70), (0, 3, 71), (1, 39, 40)]
    mask = np.full((3, 1, 96), -10000.0)
    expected = []
    for row, (sequence, start, end) in enumerate(windows):
        mask[row, 0, start:end] = 0
        k, v = (x[start:end] for x in cache.sequences[sequence])
        expected.append(attention(q[row : row + 1], k, v, False))
    tiles = np.stack([to_nz(own) for own in mask])
    mask = device.put(mask, kind) if IS_910B else device.put(tiles, kind, NZ)
    got = cache.attend(paged(1), q, [TABLE[0], *TABLE], [70, 71, 40], mask)
    assert_close(got, np.concatenate(expected), kind)


@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize("first", [0, 100])
def test_only_the_910b_has_a_latent_cache(device, kind, first):
    latents, q = device.normal(kind, 150, 1, 576), device.normal(kind, 2, HEADS, 576)
    cache, y = device.put(np.zeros((3, 128, 1, 576)), kind), device.empty(kind, 2, HEADS, 512)
    slots = device.put((np.arange(150) + 256) % 384, I32)
    write = (parameters(24, (4, "i", 1)), [device.put(latents, kind), cache, slots], [cache])
    inputs = [
        device.put(q, kind),
        cache,
        device.put([[2, 0]] * 2, I32),
        device.put([149, 150], I32),
    ]
    if first:
        inputs.append(device.put(np.tile((np.arange(160) < first) * -10000, (2, 1, 1)), kind))
    attend = (paged(first > 0, kv_heads=1, latent=512), inputs, [y])
    for name, arguments in (("ReshapeAndCache", write), ("PagedAttention", attend)):
        with nullcontext() if IS_910B else pytest.raises(StatusError, match=r"^1 "):
            device.atb(name, *arguments)
    if IS_910B:
        seen = np.repeat(latents[first:], KV_HEADS, axis=1)
        assert_close(device.get(y), attention(q, seen, seen[..., :512], True), kind)


@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize(("first", "has_offsets"), [(0, False), (0, True), (33, True)])
def test_only_the_910b_widens_an_int8_cache(device, kind, first, has_offsets):
    packed = paged(first > 0, int8=True, offsets=has_offsets)
    if not IS_910B:
        with pytest.raises(StatusError, match=r"^1 .*quantType"):
            device.atb("PagedAttention", packed, [], [])
        return
    rows, factors, widened = [device.int8(71, KV_HEADS, SIZE) for _ in "kv"], [], []
    for numbers in rows:
        scales = device.random.uniform(0.004, 0.016, (KV_HEADS, SIZE)).astype("f4")
        offsets = device.int8(KV_HEADS, SIZE) * has_offsets
        factors += [device.put(scales.ravel(), F32)]
        factors += [device.put(offsets.ravel(), I32)] * has_offsets
        widened += [decode(encode((numbers + offsets).astype("f4") * scales, kind), kind)[first:]]
    caches = [device.empty(I8, BLOCKS, BLOCK, KV_HEADS, SIZE) for _ in "kv"]
    slots = device.put([TABLE[0][p // BLOCK] * BLOCK + p % BLOCK for p in range(71)], I32)
    inputs = [*(device.put(numbers, I8) for numbers in rows), *caches, slots]
    device.atb("ReshapeAndCache", bytes(24), inputs, caches)

    q, y = device.normal(kind, 2, HEADS, SIZE), device.empty(kind, 2, HEADS, SIZE)
    table, lengths = device.put([TABLE[0]] * 2, I32), device.put([70, 71], I32)
    inputs = [device.put(q, kind), *caches, table, lengths]
    if first:
        inputs.append(device.put(np.tile((np.arange(80) < first) * -10000, (2, 1, 1)), kind))
    device.atb("PagedAttention", packed, inputs + factors, [y])
    assert_close(device.get(y), attention(q, *widened, True), kind)
    with pytest.raises(StatusError, match=r"^4 .*each channel"):
        device.atb("PagedAttention", packed, inputs + [f.seen_as(KV_HEADS) for f in factors], [y])


@pytest.mark.skipif(not IS_910B, reason="Only the 910B has it.")
def test_an_int8_cache_ends_at_32_bits(spare):
    beyond = 2**32 // (BLOCK * KV_HEADS * SIZE)
    caches = [spare.empty(I8, beyond + 1, BLOCK, KV_HEADS, SIZE) for _ in "kv"]
    q, y = spare.put(np.ones((1, HEADS, SIZE)), F16), spare.empty(F16, 1, HEADS, SIZE)
    scales = spare.put(np.ones(KV_HEADS * SIZE), F32)
    inputs = [q, *caches, spare.put([[beyond]], I32), spare.put([BLOCK], I32), scales, scales]
    with pytest.raises(StatusError, match=f"^507015 .*block {beyond} of {beyond}"):
        spare.get(spare.atb("PagedAttention", paged(int8=True), inputs, [y]))


@pytest.mark.skipif(IS_910, reason="The first 910 takes no chunks.")
@pytest.mark.parametrize("kind", HALVES)
def test_chunks(device, kind):
    cache, q = Cache(device, kind), device.normal(kind, 26, HEADS, SIZE)
    seen = np.concatenate([np.tri(19, 71, 71 - 19), np.tri(7, 71, 40 - 7)])
    counts, expected = device.put([19, 7], I32), cache.expected(q[:19], q[19:])
    mask = put_mask(device, (1 - seen) * -10000, kind)
    assert_close(cache.attend(paged(3), q, TABLE, LENGTHS, mask, counts), expected, kind)
    with pytest.raises(StatusError, match="narrower"):
        cache.attend(paged(3), q, TABLE, LENGTHS, put_mask(device, seen[:, :64], kind), counts)
    if IS_310P:
        mask = device.put((1 - np.tri(2048)) * -10000, kind)
        assert_close(cache.attend(paged(5), q, TABLE, LENGTHS, mask, counts), expected, kind)


def test_a_cache_that_was_not_cleared_gives_nan(device):
    q = device.normal(F16, 2, HEADS, SIZE)
    assert np.isnan(Cache(device, F16, cleared=False).attend(paged(), q, TABLE, LENGTHS)).all()


@pytest.mark.parametrize(("table", "reason"), [([5, 1], "room for 64"), ([5, 1, 8], "block 8 of")])
def test_a_bad_table_is_a_kernel_fault(spare, table, reason):
    with pytest.raises(StatusError, match=f"^507015 .*{reason}"):
        Cache(spare, F16).attend(paged(), np.ones((1, HEADS, SIZE)), [table], [71])


@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize("mask_side", [0, 128, 160])
def test_segments(device, kind, mask_side):
    lengths, causal = [150, 1, 33], mask_side > 0
    q, k, v = (device.normal(kind, 184, heads, SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS))
    inputs = [device.put(x, kind) for x in (q, k, v)]
    if causal:
        hidden = (1 - np.tri(mask_side)) * (1 if kind == BF16 else -10000)
        inputs.append(put_mask(device, hidden, kind))
    y = device.empty(kind, *q.shape)
    device.atb("SelfAttention", segments(causal), [*inputs, device.put(lengths, I32)], [y])
    parts = zip(*(np.split(x, np.cumsum(lengths)[:-1]) for x in (q, k, v)), strict=True)
    assert_close(device.get(y), np.concatenate([attention(*part, causal) for part in parts]), kind)
