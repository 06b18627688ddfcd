"""aclnn's operators on strided views, against numpy on the same views."""

import ctypes as c
import mmap
from pathlib import Path

import numpy as np
import pytest

from tools.ascend.tests.device import (
    F16,
    F32,
    HALVES,
    I32,
    IS_910B,
    StatusError,
    assert_close,
    base,
    decode,
    encode,
)


def viewed(device, values, kind, choose):
    """What `choose` makes of an array, and its descriptor on the device."""
    values = np.ascontiguousarray(values, "f8")
    array, view = device.put(values, kind), choose(values)
    offset = (view.ctypes.data - values.ctypes.data) // 8
    return view, array.for_aclnn(view.shape, [step // 8 for step in view.strides], offset)


def scalar(value):
    return base.aclCreateScalar(c.byref(c.c_float(value)), F32)


@pytest.mark.parametrize("kind", [F32, *HALVES])
def test_a_copy_broadcasts_and_casts_between_views(device, kind):
    values = device.normal(F32, 5, 3, 7)
    x, source = viewed(device, values, F32, lambda x: x[1:, 2:, 1:6].transpose(2, 1, 0))
    target, expected = device.put(np.zeros((5, 2, 9)), kind), np.zeros((5, 2, 9))
    device.aclnn("InplaceCopy", target.for_aclnn((5, 2, 4), (18, 9, 2), 1), source)
    expected[:, :, 1::2] = decode(encode(x, kind), kind)
    assert (device.get(target) == expected).all()


def test_a_view_stays_within_its_memory_and_a_target_has_no_element_twice(device):
    x, y = device.empty(F32, 4, 8), device.empty(F32, 4, 8)
    with pytest.raises(StatusError, match=r"^161002 .*outside its 32 stored"):
        device.aclnn("InplaceCopy", y, x.for_aclnn((4, 8), (8, 1), 1))
    with pytest.raises(StatusError, match=r"^161002 .*in the same place"):
        device.aclnn("InplaceCopy", y.for_aclnn((4, 8), (7, 1)), x)


def test_mul_broadcasts_both_factors_or_works_in_place(device):
    a, first = viewed(device, device.normal(F32, 6, 4), F32, lambda x: x.T[:, None, 1:])
    b, y = device.normal(F32, 3, 1), device.empty(F32, 4, 3, 5)
    device.aclnn("Mul", first, device.put(b, F32), y)
    device.aclnn("Mul", y, device.put(b, F32), y)
    np.testing.assert_allclose(device.get(y), a * b * b, rtol=1e-6)


def test_exp_softplus_and_cumsum(device):
    x, view = viewed(device, device.normal(F32, 9, 6) * 16, F32, lambda x: x.T)
    y = device.empty(F32, 6, 9)
    device.aclnn("Exp", view, y)
    np.testing.assert_allclose(device.get(y), np.exp(x), rtol=1e-6)
    device.aclnn("Cumsum", view, -1, F32, y)
    np.testing.assert_allclose(device.get(y), x.cumsum(1), atol=1e-4)
    device.aclnn("Softplus", view, scalar(0.5), scalar(2), y)
    expected = np.where(x > 4, x, 2 * np.log1p(np.exp(x / 2)))
    np.testing.assert_allclose(device.get(y), expected, atol=1e-6)


@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (5, 1, 20), (7, 33, 18), (7, 33, 150)])
def test_a_batch_product_rounds_its_operands(device, m, k, n, transposed):
    a, b, y = device.normal(F16, 3, m, k), device.normal(F16, 3, k, n), device.empty(F32, 3, m, n)
    order, nearly = (0, 2, 1) if transposed else (0, 1, 2), 1 + 2**-14
    _, view = viewed(device, b.transpose(order) * nearly, F32, lambda x: x.transpose(order))
    device.aclnn("BatchMatMul", device.put(a * nearly, F32), view, y, 1)
    np.testing.assert_allclose(device.get(y), a @ b, atol=1e-5)


@pytest.mark.parametrize("kind", HALVES)
def test_max_and_min(device, kind):
    x, y = -abs(device.normal(kind, 3, 1001)), device.empty(kind, 1)
    for _ in range(2):
        for name, expected in (("Max", x.max()), ("Min", x.min())):
            device.aclnn(name, device.put(x, kind), y)
            np.testing.assert_equal(device.get(y), [expected])
        x[2, 1000] = np.nan


def test_only_the_910b_has_infinities(device):
    y = device.empty(F16, 4)
    device.aclnn("InplaceCopy", y, device.put([1e5, -np.inf, np.nan, 3], F32))
    most = np.inf if IS_910B else 65504
    np.testing.assert_equal(device.get(y), [most, -most, np.nan, 3])


def test_only_the_910b_scatters_rows(spare):
    table, rows = spare.put(np.zeros((5, 24)), F16), spare.normal(F16, 2, 24)

    def scatter(*targets):
        indices = spare.put(np.array(targets)[:, None], I32)
        spare.aclnn("ScatterNdUpdate", table, indices, spare.put(rows, F16))
        return spare.get(table)

    if IS_910B:
        assert_close(scatter(4, 1), np.eye(5)[:, [4, 1]] @ rows, F16)
    with pytest.raises(StatusError, match="^507015 .*not below 5" if IS_910B else "^161002"):
        scatter(0, 5)


@pytest.mark.parametrize("kind", [F32, *HALVES])
def test_rows_are_divided_by_their_largest_magnitudes(device, kind):
    x = device.normal(kind, 4, 40) * np.array([[1], [0], [64], [1]])
    rows, y, peaks = device.put(x, kind), device.empty(kind, 4, 40), device.empty(kind, 4, 1)
    last = base.aclCreateIntArray((c.c_int64 * 1)(1), c.c_uint64(1))
    device.aclnn("Amax", rows, last, True, peaks)
    assert (device.get(peaks) == x.max(1, keepdims=True)).all()
    device.aclnn("Abs", rows, y)
    assert (device.get(y) == abs(x)).all()
    device.aclnn("Amax", y, last, True, peaks)
    device.aclnn("ClampMin", peaks, scalar(0.25), peaks)
    largest = abs(x).max(1, keepdims=True).clip(0.25)
    assert (device.get(peaks) == largest).all()
    device.aclnn("Div", rows, peaks, y)
    assert (device.get(y) == decode(encode(x / largest, kind), kind)).all()
    with pytest.raises(StatusError, match=r"^161002"):
        device.aclnn("Amax", y, last, True, peaks.seen_as(4))


def test_sixteen_bits_are_added_to_f32_before_a_softmax(device):
    x, term = device.normal(F32, 4, 40), device.normal(F16, 1, 40)
    total, y = device.put(x, F32), device.empty(F32, 4, 40)
    device.aclnn("Add", total, device.put(term, F16), scalar(1), total)
    assert (device.get(total) == (x + term).astype("f4")).all()
    device.aclnn("Softmax", total, -1, y)
    powers = np.exp(x + term)
    np.testing.assert_allclose(device.get(y), powers / powers.sum(1, keepdims=True), rtol=3e-6)


def test_a_few_rows_of_a_pool_cost_the_host_only_themselves(device):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before, x, far = resident(), device.normal(F32, 3, 256), 400_000
    pool, y = device.empty(F32, 2 * far + 1, 256), device.empty(F32, 3, 256)
    device.aclnn("InplaceCopy", pool.for_aclnn((3, 256), (far * 256, 1)), device.put(x, F32))
    device.aclnn("InplaceCopy", y, pool.for_aclnn((3, 256), (far * 256, 1)))
    assert (device.get(y) == x).all()
    device.atb("Gather", bytes(32), [pool, device.put([far, 7, 0], I32)], [y])
    np.testing.assert_equal(device.get(y), [x[1], np.full(256, np.nan), x[0]])
    assert resident() - before < pool.size / 20
