"""Collectives among threads and among processes."""

import ctypes as c
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tools.ascend.tests.device import F16, Device, StatusError, acl, call, hccl
from tools.ascend.tests.test_runtime import in_a_process

HCCL_F16 = 3
# More than is exchanged in one piece.
NUMBERS = np.arange(300_001) % 500


def take_part(device, communicator, rank):
    """Queues a sum and a gather, and gives their results."""
    x, both = device.put(NUMBERS * (rank + 1), F16), device.empty(F16, 2, len(NUMBERS))
    rest = (communicator, device.stream)
    call(hccl.HcclAllGather, x.address, both.address, len(NUMBERS), HCCL_F16, *rest)
    call(hccl.HcclAllReduce, x.address, x.address, len(NUMBERS), HCCL_F16, 0, *rest)
    return x, both


def join(root_info, rank):
    communicator = c.c_void_p()
    call(hccl.HcclCommInitRootInfo, 2, root_info, rank, c.byref(communicator))
    return communicator


def assert_results(device, total, both):
    assert (device.get(total) == 3 * NUMBERS).all()
    assert (device.get(both) == [NUMBERS, 2 * NUMBERS]).all()


def test_a_rank_takes_part_without_waiting(device):
    communicators = (c.c_void_p * 2)()
    call(hccl.HcclCommInitAll, 2, (c.c_int32 * 2)(0, 1), communicators)
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: take_part(Device(1), communicators[1], 1)).result()
    assert_results(device, *take_part(device, communicators[0], 0))


def test_processes_meet_and_a_dead_one_is_noticed(spare):
    root_info = c.create_string_buffer(4108)
    call(hccl.HcclGetRootInfo, root_info)
    code = "from tools.ascend.tests.test_hccl import *\n"
    code += f"assert_results(device, *take_part(device, join({root_info.raw!r}, 1), 1))"
    with ThreadPoolExecutor(1) as other:
        ran = other.submit(in_a_process, code)
        communicator = join(root_info, 0)
        assert_results(spare, *take_part(spare, communicator, 0))
    assert ran.result().returncode == 0, ran.result().stderr

    take_part(spare, communicator, 0)
    with pytest.raises(StatusError, match=r"^507046"):
        call(acl.aclrtSynchronizeStreamWithTimeout, spare.stream, 50)
    error = c.c_int()
    call(hccl.HcclGetCommAsyncError, communicator, c.byref(error))
    assert error.value != 0
    call(hccl.HcclCommDestroy, communicator)
