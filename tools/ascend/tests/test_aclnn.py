"""aclnn's operators against their formulas."""

from contextlib import nullcontext

import numpy as np
import pytest

from tools.ascend.tests.device import (
    F16,
    F32,
    HALVES,
    I8,
    I32,
    I64,
    IS_310P,
    IS_910,
    IS_910B,
    NZ,
    StatusError,
    assert_close,
    decode,
    encode,
    to_nz,
)

M, N, K = 7, 48, 96
EXPERT_OF_ROW, ENDS = [0, 0, 2, 2, 2, 2, 2], [2, 2, 7]
not_on_910 = pytest.mark.skipif(IS_910, reason="The first 910 lacks it.")


def tiles(weight):
    return to_nz(weight, 32).reshape(K // 32, N // 16, 16, 32)


def quantized(device, x):
    q, steps = device.empty(I8, M, K), device.empty(F32, M)
    device.aclnn("DynamicQuant", device.put(x, F16), None, q, steps)
    expected = np.abs(x).max(1) / 127
    np.testing.assert_allclose(device.get(steps), expected, rtol=1e-6)
    assert np.abs(device.get(q) - x / expected[:, None]).max() <= 0.5001
    return q, steps, device.get(q) * expected[:, None]


def widened(w, scale, offset, kind):
    """The factors are [n, groups]. The kernel computes in f16, or for bf16 in f32."""
    working = "f2" if kind == F16 else "f4"
    sums = (w.reshape(*scale.shape, -1) + offset[..., None]).astype(working)
    return decode(encode(sums * scale[..., None].astype(working), kind), kind).reshape(w.shape)


def test_argmax_and_topk_skip_the_padding_of_rows(device):
    x = np.stack([device.random.permutation(50) for _ in range(3)])
    view = device.put(x, F16).for_aclnn((3, 40), (50, 1))
    best, values, indices = device.empty(I32, 3), device.empty(F16, 3, 5), device.empty(I64, 3, 5)
    device.aclnn("ArgMax", view, -1, False, best)
    device.aclnn("Topk", view, 5, 1, True, True, values, indices)
    order = np.argsort(-x[:, :40])[:, :5]
    assert (device.get(best) == order[:, 0]).all()
    assert (device.get(indices) == order).all()
    assert (device.get(values) == np.take_along_axis(x, order, 1)).all()


@not_on_910
def test_quant_matmul(device):
    w, scale, y = device.int8(N, K), device.normal(F32, N), device.empty(F16, M, N)
    q, steps, x = quantized(device, device.normal(F16, M, K))
    weight = device.put(tiles(w), I8, NZ).for_aclnn((N, K))
    device.aclnn("QuantMatmulV4", q, weight, device.put(scale, F32), None, steps, None, 0, 1, y)
    assert_close(device.get(y), x @ w.T * scale, F16)


def test_only_the_310p_quantizes_within_a_product(device):
    x, w, scale = device.normal(F16, M, K), device.int8(3, N, K), device.normal(F32, 3, N)
    rows, y = device.put(x, F16), device.empty(F16, M, N)
    rest = (None, None, None, None, b"pertoken", True, y)
    single = (rows, device.put(tiles(w[0]), I8, NZ), device.put(scale[0], F32), *rest)
    if not IS_310P:
        with pytest.raises(StatusError, match=r"^161002"):
            device.aclnn("QuantMatmulDequant", *single)
        return
    expected = np.einsum("mk,enk,en->emn", quantized(device, x)[2], w, scale)
    device.aclnn("QuantMatmulDequant", *single)
    assert_close(device.get(y), expected[0], F16)
    weights, ends = device.put([tiles(one) for one in w], I8, NZ), device.put(ENDS, I64)
    device.aclnn("QuantGroupedMatmulDequant", rows, weights, device.put(scale, F32), ends, *rest)
    assert_close(device.get(y), expected[EXPERT_OF_ROW, range(M)], F16)


@not_on_910
@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize("group", [0, 32])
def test_weight_only_int8(device, kind, group):
    groups = K // (group or K)
    x, w, y = device.normal(kind, M, K), device.int8(N, K), device.empty(kind, M, N)
    scale, offset = device.normal(kind, N, groups) / 64, device.normal(kind, N, groups)
    factors = [device.put(array if group else array[:, 0], kind) for array in (scale, offset)]
    if IS_910B:
        weight = device.put(w, I8).for_aclnn((K, N), (1, K))
        factors = [one.for_aclnn((groups, N), (1, groups)) if group else one for one in factors]
    else:
        weight = device.put(tiles(w), I8, NZ).for_aclnn((N, K))
    rows = device.put(x, kind)
    device.aclnn("WeightQuantBatchMatmulV2", rows, weight, *factors, None, None, None, group, y)
    assert_close(device.get(y), x @ widened(w, scale, offset, kind).T, kind)


@not_on_910
@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize("group", [0, 32])
def test_only_the_910b_takes_four_bits(device, kind, group):
    groups = K // (group or K)
    x, w, y = device.normal(kind, M, K), device.int8(N, K) // 16, device.empty(kind, M, N)
    scale, offset = device.normal(kind, N, groups) / 8, device.normal(kind, N, groups)
    # As aclnnConvertWeightToINT4Pack does it, the first of two goes into the low half of a byte.
    pairs = (w[:, 0::2] & 15) | (w[:, 1::2] & 15) << 4
    words = device.put(pairs.astype("u1").view("<i4"), I32)
    factors = [device.put(a, kind).for_aclnn((groups, N), (1, groups)) for a in (scale, offset)]

    def product(weight):
        rest = (*factors, None, None, None, group, y)
        device.aclnn("WeightQuantBatchMatmulV2", device.put(x, kind), weight, *rest)
        return device.get(y)

    with nullcontext() if IS_910B else pytest.raises(StatusError, match=r"^161002 .*four bits"):
        got = product(words.for_aclnn((K // 8, N), (1, K // 8)))
        assert_close(got, x @ widened(w, scale, offset, kind).T, kind)
    with pytest.raises(StatusError, match=r"^161002"):
        product(words.for_aclnn((K // 8, N)))


@not_on_910
def test_the_factors_of_an_nd_weight_lie_as_it_does(device):
    x, y = device.empty(F16, M, K), device.empty(F16, M, N)
    weight = device.empty(I8, N, K).for_aclnn((K, N), (1, K))
    for shape, group in [((N, 1), 0), ((3, N), 32), ((N, 3), 32)]:
        rest = (device.empty(F16, *shape), None, None, None, None, group, y)
        with pytest.raises(StatusError, match=r"^161002 .*the scale"):
            device.aclnn("WeightQuantBatchMatmulV2", x, weight, *rest)


def grouped_matmul(device, x, weight, groups, kind, scales=(None, None)):
    y = device.empty(F16, M, N)
    scale, row_scale = (one and [one] for one in scales)
    lists = ([x], [weight], None, scale, None, None, None, row_scale)
    rest = (None, None, None, 2, 0, kind, 0, [y], None, None)
    device.aclnn("GroupedMatmulV4", *lists, device.put(groups, I64), *rest)
    return device.get(y)


@not_on_910
def test_grouped_floats(device):
    x, w = device.normal(F16, M, K), device.normal(F16, 3, N, K)
    expected = np.einsum("mk,mnk->mn", x, w[EXPERT_OF_ROW])
    rows, transposed = device.put(x, F16), device.put(w, F16).for_aclnn((3, K, N), (N * K, 1, K))
    assert_close(grouped_matmul(device, rows, transposed, ENDS, 0), expected, F16)
    plain = device.put(w.transpose(0, 2, 1), F16)
    assert_close(grouped_matmul(device, rows, plain, [2, 0, 5], 1), expected, F16)


@pytest.mark.skipif(not IS_910B, reason="Only the 910B has it.")
def test_grouped_int8(device):
    w, scale = device.int8(3, K, N), device.normal(F32, 3, N)
    q, steps, x = quantized(device, device.normal(F16, M, K))
    got = grouped_matmul(device, q, device.put(w, I8), ENDS, 0, (device.put(scale, F32), steps))
    assert_close(got, np.einsum("mk,mkn->mn", x, w[EXPERT_OF_ROW]) * scale[EXPERT_OF_ROW], F16)
