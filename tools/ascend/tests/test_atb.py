"""ATB's operations, apart from attention, against their formulas."""

import math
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
    I64,
    IS_910,
    IS_910B,
    NZ,
    StatusError,
    assert_close,
    decode,
    encode,
    parameters,
    to_nz,
)


def linear(bias=False, result=-1, mode=0, by_output=True):
    return parameters(32, (1, "B", by_output), (2, "B", bias), (4, "i", result), (10, "B", mode))


def elewise(kind, result=-1):
    return parameters(64, (0, "i", kind), (4, "f", 1), (52, "i", result))


def activation(kind, mode=0):
    return parameters(24, (0, "i", kind), (4, "f", 1), (8, "i", -1), (12, "i", mode))


@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize("by_output", [True, False])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 16, 16), (9, 37, 75), (6, 80, 304)])
def test_linear_in_every_layout(device, kind, by_output, m, n, k):
    x, w = device.normal(kind, m, k), device.normal(kind, n, k)
    stored = w if by_output else w.T
    tiled = device.put(to_nz(stored)[None], kind, NZ)
    weights = [device.put(stored, kind), tiled.seen_as(*stored.shape)]
    for weight in weights + [tiled] * (n % 16 == 0):
        inputs = [device.put(x, kind), weight]
        y = device.atb("Linear", linear(by_output=by_output), inputs, [device.empty(kind, m, n)])
        assert_close(device.get(y), x @ w.T, kind)


def test_linear_adds_its_bias_and_treats_rows_alike(device):
    x, w, bias = (device.normal(F16, *dims) for dims in [(7, 200), (50, 200), (1, 50)])

    def product(rows):
        inputs = [device.put(array, F16) for array in (rows, w, bias)]
        result = device.empty(F16, len(rows), 50)
        return device.get(device.atb("Linear", linear(bias=True), inputs, [result]))

    assert_close(product(x), x @ w.T + bias, F16, roundings=2)
    assert (product(x)[5:6] == product(x[5:6])).all()


@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize("by_output", [True, False])
def test_only_the_910b_has_a_weight_for_each_head(device, kind, by_output):
    x, w = device.normal(kind, 5, 3, 40), device.normal(kind, 3, 21, 40)
    inputs = [device.put(x, kind), device.put(w if by_output else w.transpose(0, 2, 1), kind)]
    packed = parameters(32, (1, "B", by_output), (4, "i", -1), (9, "B", 1))
    with nullcontext() if IS_910B else pytest.raises(StatusError, match=r"^1 .*matmulType"):
        y = device.atb("Linear", packed, inputs, [device.empty(kind, 5, 3, 21)])
        assert_close(device.get(y), np.einsum("mhk,hnk->mhn", x, w), kind)


@pytest.mark.parametrize("kind", HALVES)
def test_only_the_910b_adds_a_product_to_an_f32_sum(device, kind):
    x, w, start = device.normal(kind, 5, 40), device.normal(kind, 21, 40), device.normal(F32, 5, 21)
    total = device.put(start, F32)
    packed = parameters(32, (1, "B", 1), (4, "i", -1), (8, "B", 1))
    with nullcontext() if IS_910B else pytest.raises(StatusError, match=r"^1 .*enAccum"):
        device.atb("Linear", packed, [device.put(x, kind), device.put(w, kind), total], [total])
        # A sum of 40 products is far nearer than f16 could hold it.
        np.testing.assert_allclose(device.get(total), start + x @ w.T, atol=2e-5, rtol=0)


@pytest.mark.skipif(not IS_910B, reason="Only the 910B has it.")
def test_a_sum_is_f32_in_place_and_takes_no_nz_weight(device):
    x, w, total = device.empty(F16, 4, 32), device.empty(F16, 16, 32), device.empty(F32, 4, 16)
    tiled, halves = device.empty(F16, 16, 32, form=NZ), device.empty(F16, 4, 16)
    packed = parameters(32, (1, "B", 1), (4, "i", -1), (8, "B", 1))
    for inputs, result, status in [
        ([x, tiled, total], total, 13),
        ([x, w, halves], halves, 13),
        ([x, w, total.seen_as(1, 16)], total, 8),
        ([x, w, total], device.empty(F32, 4, 16), 1),
    ]:
        with pytest.raises(StatusError, match=f"^{status} "):
            device.atb("Linear", packed, inputs, [result])


def test_relu_takes_f32_but_not_f16(device):
    x = device.normal(F16, 3, 40)
    y = device.atb("Activation", activation(1), [device.put(x, F32)], [device.empty(F32, 3, 40)])
    assert (device.get(y) == x.clip(0)).all()
    with pytest.raises(StatusError, match=r"^13 "):
        device.atb("Activation", activation(1), [device.put(x, F16)], [device.empty(F16, 3, 40)])


def test_static_int8(device):
    x, w, bias = device.normal(F16, 4, 72) * 4, device.int8(21, 72), device.int8(1, 21) * 50
    inputs = [device.put(x, F16), device.put([1 / 16], F16), device.put([-3], I8)]
    q = device.atb("Elewise", elewise(17), inputs, [device.empty(I8, 4, 72)])
    expected = np.clip(np.rint(x * 16 - 3), -128, 127)
    assert (device.get(q) == expected).all()

    scale = device.random.uniform(1e-4, 1e-3, (1, 21)).astype("f4")
    scales = device.put(scale, F32) if IS_910 else device.put(scale.view("u4"), I64)
    weight = device.put(to_nz(w, 32), I8, NZ).seen_as(21, 72)
    inputs = [q, weight, device.put(bias, I32), scales]
    y = device.atb("Linear", linear(True, F16), inputs, [device.empty(F16, 4, 21)])
    assert_close(device.get(y), (expected @ w.T + bias) * scale, F16)


@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize("channels", [1, 96])
def test_quantizing_rounds_to_f16_at_each_step(device, kind, channels):
    x, offsets = device.normal(kind, 50, 96).astype("f4"), device.int8(channels) // 2
    scales = decode(encode(device.random.uniform(0.01, 0.03, channels), kind), kind).astype("f4")
    inverses = (1 / scales).astype("f2" if kind == F16 else "f4")
    steps = (x * inverses if channels == 1 else x / scales).astype("f2") + offsets.astype("f2")
    inputs = [device.put(x, kind), device.put(scales, kind), device.put(offsets, I8)]
    q = device.get(device.atb("Elewise", elewise(17), inputs, [device.empty(I8, 50, 96)]))
    assert (q == np.rint(steps).clip(-128, 127)).all()
    assert (q != np.rint(x / scales + offsets).clip(-128, 127)).any()


@pytest.mark.skipif(not IS_910B, reason="Only the 910B has it.")
def test_int8_by_token(device):
    x, w = device.normal(BF16, 5, 64), device.int8(24, 64)
    scale, q, rows = device.normal(F32, 24), device.empty(I8, 5, 64), device.empty(F32, 5)
    device.atb("Elewise", elewise(19), [device.put(x, BF16)], [q, rows])
    steps = np.abs(x).max(1, keepdims=True) / 127
    assert np.abs(device.get(q) - x / steps).max() <= 0.5001
    inputs = [q, device.put(w, I8), device.put(scale, F32), rows]
    y = device.atb("Linear", linear(False, BF16, 2), inputs, [device.empty(BF16, 5, 24)])
    assert_close(device.get(y), device.get(q) @ w.T * scale * steps, BF16)


@pytest.mark.parametrize("kind", HALVES)
def test_norms(device, kind):
    x, gain, bias = device.normal(kind, 3, 48), device.normal(kind, 48), device.normal(kind, 48)
    inputs, y = [device.put(array, kind) for array in (x, gain, bias)], device.empty(kind, 3, 48)
    unused = [(16, "d", 1e-5), (76, "f", 1e-5), (108, "f", 1e-5)]
    device.atb("RmsNorm", parameters(144, (0, "i", 1), (12, "f", 0.5), *unused), inputs[:2], [y])
    assert_close(device.get(y), x / np.sqrt((x**2).mean(1, keepdims=True) + 0.5) * gain, kind)

    packed = parameters(136, (0, "i", 1), (8, "f", 0.5), (12, "i", 1), (16, "i", 1))
    device.atb("LayerNorm", packed, inputs, [y])
    normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.5)
    assert_close(device.get(y), normed * gain + bias, kind)


@pytest.mark.parametrize("kind", HALVES)
def test_activations(device, kind):
    x = device.normal(kind, 3, 64) * 2
    swish = x / (1 + np.exp(-x))
    for packed, expected in [
        (activation(2, 0), x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
        (activation(2, 1), x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))),
        (activation(4), swish),
        (activation(6), swish[:, :32] * x[:, 32:]),
    ]:
        y = device.empty(kind, *expected.shape)
        device.atb("Activation", packed, [device.put(x, kind)], [y])
        assert_close(device.get(y), expected, kind)


@pytest.mark.parametrize("shape", [(3, 20), (1, 20), (3, 1), (1,)])
def test_arithmetic_broadcasts_in_place(device, shape):
    a, b = device.normal(F16, 3, 20), device.normal(F16, *shape)
    for kind, expected in [(8, a + b), (9, a * b)]:
        x = device.put(a, F16)
        device.atb("Elewise", elewise(kind), [x, device.put(b, F16)], [x])
        assert (device.get(x) == expected.astype("f2")).all()


@pytest.mark.parametrize(("kind", "angles"), [(F16, F32), *((kind, kind) for kind in HALVES)])
def test_rope_turns_the_halves_of_a_head(device, kind, angles):
    q, k = device.normal(kind, 5, 4, 32), device.normal(kind, 5, 2, 32)
    cos, sin = device.normal(angles, 5, 32), device.normal(angles, 5, 32)
    rows = [device.put(x.reshape(5, -1), kind) for x in (q, k)]
    inputs = [*rows, device.put(cos, angles), device.put(sin, angles), device.put([5], I32)]
    device.atb("Rope", parameters(16, (0, "i", 2)), inputs, rows)
    for x, result in zip((q, k), rows, strict=True):
        turned = np.concatenate([-x[..., 16:], x[..., :16]], -1)
        expected = x * cos[:, None] + turned * sin[:, None]
        assert_close(device.get(result), expected.reshape(5, -1), kind)


def test_gather_and_index_add(device):
    x, source, picks = device.normal(F16, 6, 8), device.normal(F16, 3, 8), [4, 0, 5]
    table, indices = device.put(x, F16), device.put(picks, I32)
    for axis in (0, 1):
        expected = x.take(picks, axis)
        y = device.empty(F16, *expected.shape)
        device.atb("Gather", parameters(32, (0, "q", axis)), [table, indices], [y])
        assert (device.get(y) == expected).all()
    inputs = [table, indices, device.put(source, F16), device.put([2], F16)]
    device.atb("IndexAdd", parameters(32, (0, "i", 1)), inputs, [table])
    x[picks] += 2 * source
    assert_close(device.get(table), x, F16)


def test_an_nz_weight_must_hold_its_padding(spare):
    inputs = [spare.empty(F16, 1, 16), spare.empty(F16, 20, 16, form=NZ)]
    spare.atb("Linear", linear(), inputs, [spare.empty(F16, 1, 20)])
    with pytest.raises(StatusError, match=r"^507015 .*pass the end"):
        spare.wait()


def test_the_workspace_is_demanded_and_overwritten(device):
    rows = [device.put(np.ones((1, 16)), F16) for _ in range(4)]
    arguments = ("Rope", parameters(16, (0, "i", 2)), [*rows, device.put([1], I32)], rows[:2])
    with pytest.raises(StatusError, match="were asked for"):
        device.atb(*arguments, workspace=device.empty(I8, 16 << 20))
    workspace = device.put(np.zeros(9 << 20), F16)
    device.atb(*arguments, workspace=workspace)
    assert np.isnan(device.get(workspace.seen_as(8 << 20))).all()


def test_a_product_cannot_work_in_place(device):
    x = device.empty(F16, 16, 16)
    with pytest.raises(StatusError, match="overlaps"):
        device.atb("Linear", linear(), [x, device.empty(F16, 16, 16)], [x])
