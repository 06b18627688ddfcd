"""The stand-in's libraries, called with numpy arrays."""

import ctypes as c
import os
import struct
from dataclasses import dataclass, replace

import numpy as np

from tools.ascend import replay

F32, F16, I8, I32, I64, BF16 = 0, 1, 2, 3, 9, 27
ND, NZ = 2, 29
STORED = {F32: "f4", F16: "f2", I8: "i1", I32: "i4", I64: "i8", BF16: "u2"}

CHIP = os.environ["ASCEND_STANDIN_CHIP"]
IS_910B, IS_310P, IS_910 = (f"Ascend{name}" == CHIP for name in ("910B3", "310P3", "910ProB"))
HALVES = [F16, BF16] if IS_910B else [F16]

os.environ.setdefault("ASCEND_STANDIN_DEVICES", "16")
acl, atb, base, opapi, hccl = (
    c.CDLL(f"lib{name}.so") for name in ("ascendcl", "atb", "nnopbase", "opapi", "hccl")
)
acl.aclGetRecentErrMsg.restype = c.c_char_p
base.aclCreateTensor.restype = base.aclCreateTensorList.restype = c.c_void_p
base.aclCreateScalar.restype = base.aclCreateIntArray.restype = c.c_void_p
acl.aclInit(None)


class StatusError(Exception):
    """Its text starts with the status."""


def call(function, *arguments):
    """Calls a C function whose arguments are all words."""
    check(function(*(c.c_int64(word) if isinstance(word, int) else word for word in arguments)))


def check(status):
    if status:
        raise StatusError(f"{status} {acl.aclGetRecentErrMsg().decode()}")


def made(function, *arguments):
    """What a function gives through its first argument."""
    result = c.c_void_p()
    call(function, c.byref(result), *arguments)
    return result.value


def encode(values, kind):
    if kind != BF16:
        return np.ascontiguousarray(values, STORED[kind])
    fraction, exponent = np.frexp(np.asarray(values, "f4"))
    nearest = np.ldexp(np.rint(fraction * 256) / 256, exponent)
    return np.ascontiguousarray(nearest.view("u4") >> 16, "u2")


def decode(stored, kind):
    return ((stored.astype("u4") << 16).view("f4") if kind == BF16 else stored).astype("f8")


def to_nz(matrix, strip=16):
    """[r, c] as [c / strip, r rounded up to 16, strip], padded with zeros."""
    padded = np.pad(matrix, [(0, -len(matrix) % 16), (0, -matrix.shape[1] % strip)])
    return padded.reshape(len(padded), -1, strip).transpose(1, 0, 2)


def parameters(size, *fields):
    """A struct of zeros with some (offset, format, value)."""
    packed = bytearray(size)
    for offset, form, value in fields:
        struct.pack_into(form, packed, offset, value)
    return bytes(packed)


def assert_close(got, expected, kind, roundings=1):
    step = (2**-8 if kind == BF16 else 2**-11) * roundings
    # A second rounding, as before a bias, is relative to a number that may be larger.
    floor = np.abs(expected).max() * (2e-6 if roundings == 1 else step)
    np.testing.assert_allclose(got, expected, rtol=step * 1.01, atol=floor, equal_nan=False)


@dataclass
class Array:
    address: int
    kind: int
    dims: tuple[int, ...]
    form: int = ND
    host: np.ndarray | None = None

    @property
    def size(self):
        return int(np.prod(self.dims)) * replay.ELEMENT_BYTES[self.kind]

    def seen_as(self, *dims):
        return replace(self, dims=dims)

    def for_atb(self):
        dims, host = (c.c_int64 * 8)(*self.dims), self.host
        pointer = None if host is None else host.ctypes.data
        fields = (self.kind, self.form, dims, len(self.dims), self.address, pointer, self.size)
        return replay.Tensor(*fields)

    def for_aclnn(self, dims=None, strides=None, offset=0):
        def words(numbers):
            return numbers and (c.c_int64 * len(numbers))(*numbers)

        dims, word = dims or self.dims, c.c_int64
        view = (words(dims), word(len(dims)), self.kind, words(strides), word(offset), self.form)
        stored = (words(self.dims), word(len(self.dims)), c.c_void_p(self.address))
        return base.aclCreateTensor(*view, *stored)


class Device:
    def __init__(self, number):
        call(acl.aclrtSetDevice, number)
        self.stream = made(acl.aclrtCreateStream)
        self.context = c.c_void_p(made(atb["_ZN3atb13CreateContextEPPNS_7ContextE"]))
        check(replay.method(self.context, replay.SET_STREAM, self.stream))
        self.random = np.random.default_rng(1)

    def close(self):
        acl.standinSetFaults(b"")
        call(atb["_ZN3atb14DestroyContextEPNS_7ContextE"], self.context)
        call(acl.aclrtDestroyStream, self.stream)

    def normal(self, kind, *dims):
        """Random numbers that the type holds exactly."""
        return decode(encode(self.random.normal(size=dims), kind), kind)

    def int8(self, *dims):
        return self.random.integers(-128, 128, dims)

    def empty(self, kind, *dims, form=ND):
        array = Array(0, kind, dims, form)
        return replace(array, address=made(acl.aclrtMalloc, array.size, 0))

    def put(self, values, kind, form=ND):
        stored = encode(values, kind)
        array = self.empty(kind, *stored.shape, form=form)
        call(acl.aclrtMemcpy, array.address, array.size, stored.ctypes.data, array.size, 1)
        return replace(array, host=stored if kind == I32 else None)

    def wait(self):
        call(acl.aclrtSynchronizeStream, self.stream)

    def peek(self, array):
        stored = np.empty(array.dims, STORED[array.kind])
        call(acl.aclrtMemcpy, stored.ctypes.data, array.size, array.address, array.size, 2)
        return decode(stored, array.kind)

    def get(self, array):
        self.wait()
        return self.peek(array)

    def atb(self, name, packed, inputs, outputs, workspace=None):
        kind, operation = f"{name}Param", c.c_void_p()
        symbol = f"_ZN3atb15CreateOperationINS_5infer{len(kind)}{kind}EEEiRKT_PPNS_9OperationE"
        call(atb[symbol], packed, c.byref(operation))
        pack, size = replay.Pack(), c.c_uint64()
        for tensors, arrays in ((pack.inputs, inputs), (pack.outputs, outputs)):
            tensors.length = len(arrays)
            tensors.items[: len(arrays)] = [array.for_atb() for array in arrays]
        check(replay.method(operation, replay.SETUP, c.byref(pack), c.byref(size), self.context))
        workspace = workspace or self.empty(I8, size.value + 1)
        rest = (workspace.address, workspace.size, self.context)
        check(replay.method(operation, replay.EXECUTE, c.byref(pack), *rest))
        return outputs[0]

    def aclnn(self, name, *arguments):
        """An array stands for its descriptor, and a list for a list of descriptors."""

        def word(argument):
            if isinstance(argument, list):
                handles = (c.c_void_p * len(argument))(*map(word, argument))
                return base.aclCreateTensorList(handles, c.c_uint64(len(argument)))
            return argument.for_aclnn() if isinstance(argument, Array) else argument or 0

        size, executor = c.c_uint64(), c.c_void_p()
        plan = opapi[f"aclnn{name}GetWorkspaceSize"]
        call(plan, *map(word, arguments), c.byref(size), c.byref(executor))
        workspace = self.empty(I8, size.value)
        call(opapi[f"aclnn{name}"], workspace.address, size, executor, self.stream)
