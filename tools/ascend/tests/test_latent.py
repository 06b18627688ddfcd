"""MultiLatentAttention on an int8 cache, against its formula."""

import numpy as np
import pytest

from tools.ascend.tests.device import (
    F16,
    F32,
    HALVES,
    I8,
    I32,
    IS_910B,
    NZ,
    StatusError,
    parameters,
    to_nz,
)

SCALE, TABLE = 192**-0.5, [4, 0, 2, 5, 1]
only_on_910b = pytest.mark.skipif(not IS_910B, reason="Only the 910B has it.")


def latent(heads):
    return parameters(64, (0, "i", heads), (4, "f", SCALE), (8, "i", 1), (20, "B", 2))


def written(device, kind, latents, rotary):
    caches = [
        device.empty(I8, 6, 16, 128, 32, form=NZ),
        device.empty(kind, 6, 4, 128, 16, form=NZ),
    ]
    slots = device.put([TABLE[p // 128] * 128 + p % 128 for p in range(len(latents))], I32)
    rows = [device.put(latents[:, None], I8), device.put(rotary[:, None], kind)]
    device.atb("ReshapeAndCache", parameters(24, (4, "i", 2)), [*rows, *caches, slots], caches)
    return caches


def in_eight_bits(weights, run):
    parts = np.split(weights, range(run, weights.shape[1], run), axis=1)
    steps = [part.max(1, keepdims=True) / 127 for part in parts]
    return np.hstack([np.rint(part / step) * step for part, step in zip(parts, steps, strict=True)])


@only_on_910b
def test_the_strips_of_both_caches_are_32_bytes(device):
    latents, rotary = device.int8(128, 512), device.normal(F16, 128, 64)
    caches = written(device, F16, latents, rotary)
    assert (device.get(caches[0])[TABLE[0]] == to_nz(latents, 32)).all()
    assert (device.get(caches[1])[TABLE[0]] == to_nz(rotary, 16)).all()


@only_on_910b
@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize(("heads", "run"), [(8, 128), (128, 512)])
def test_decodes_round_their_weights_to_int8(device, kind, heads, run):
    lengths = [3, 530]
    latents, rotary = device.int8(530, 512), device.normal(kind, 530, 64)
    q, q_rotary = device.int8(2, heads, 512), device.normal(kind, 2, heads, 64)
    qk, pv = (device.random.uniform(1, 2, (heads, 1)) / over for over in (8192, 128))
    inputs = [device.put(q, I8), device.put(q_rotary, kind)]
    inputs += written(device, kind, latents, rotary)
    inputs += [device.put([TABLE] * 2, I32), device.put(lengths, I32)]
    inputs += [device.put(qk.ravel(), F32), device.put(pv.ravel(), F32)]
    y = device.atb("MultiLatentAttention", latent(heads), inputs, [device.empty(kind, *q.shape)])

    for got, whole, turned, length in zip(device.get(y), q, q_rotary, lengths, strict=True):
        weights = np.exp((whole @ latents[:length].T * qk + turned @ rotary[:length].T) * SCALE)
        values, factor = latents[:length], pv / weights.sum(1, keepdims=True)
        np.testing.assert_allclose(got, weights @ values * factor, atol=0.04)
        expected = in_eight_bits(weights, run) @ values * factor
        # In a head here and there a weight lies so near a tie that it may round either way.
        agrees = np.isclose(got, expected, rtol=2**-11 if kind == F16 else 2**-8, atol=1e-5)
        assert agrees.all(1).mean() >= 0.75


def test_only_the_910b_has_it_and_only_for_five_counts_of_heads(device):
    with pytest.raises(StatusError, match="^1 .*" + ("8, 16, 32" if IS_910B else "only the 910B")):
        device.atb("MultiLatentAttention", latent(20), [], [])
