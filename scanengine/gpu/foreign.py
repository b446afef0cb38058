"""Taking other libraries' GPU arrays, through DLPack or ``__cuda_array_interface__``.

A DLPack producer is asked to make its data ready for the stream that the call will work on,
and the stream that an interface names is waited for.
"""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from scanengine._config import config
from scanengine.gpu.arrays import DLPACK_NAMES, DeviceArray
from scanengine.gpu.compiler import cubin_for
from scanengine.gpu.device import Device, LoadedModule, open_device
from scanengine.gpu.driver import driver
from scanengine.gpu.memory import memory_of
from scanengine.gpu.streams import LEGACY_BY_NAME, given_stream
from scanengine.graph.dtypes import named
from scanengine.lowering.c_source import header
from scanengine.perform import check_driver, from_capsule, wait_for_stream

_DEVICE_ORDINAL = 9  # CUpointer_attribute
_MAX_AXES = 65  # as in gather.cuh
_THREADS, _MAX_BLOCKS = 256, 4096


def from_gpu(given: Any) -> DeviceArray:
    """`given` itself, if it is row-major and aligned, and otherwise a copy on its device that is."""
    if isinstance(given, DeviceArray):
        return given
    array, strides = _from_dlpack(given) if hasattr(given, "__dlpack__") else _from_interface(given)
    if not array.size:
        return array
    dense = [math.prod(array.shape[axis + 1 :]) * array.dtype.itemsize for axis in range(array.ndim)]
    axes = list(zip(array.shape, strides or dense, dense, strict=True))
    if array.address % array.dtype.itemsize == 0 and all(n == 1 or a == b for n, a, b in axes):
        return array
    return _gathered(array, strides or dense)


@functools.cache
def _gather_kernel(device: Device) -> int:
    source = header("gpu", "gather.cuh")
    cubin = cubin_for(device.compiler, source, device.limits.architecture, config.cache_dir)
    return LoadedModule(device, cubin).function("se_gather", 0)


def _gathered(array: DeviceArray, strides: Sequence[int]) -> DeviceArray:
    """An element moves in as few units as its alignment allows, which form one more axis."""
    device = open_device(array.ordinal)
    unit = math.gcd(8, array.dtype.itemsize, array.address, *strides)
    shape, strides = (*array.shape, array.dtype.itemsize // unit), (*strides, unit)
    axes, count = ctypes.c_int64 * _MAX_AXES, math.prod(shape)
    kernel, memory = ctypes.c_void_p(_gather_kernel(device)), memory_of(device)
    with memory.working() as stream:
        block = memory.allocate(array.nbytes)
        numbers = (block.address, array.address, count, unit, len(shape))
        values = [*map(ctypes.c_int64, numbers), axes(*shape), axes(*strides)]
        arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        grid = (min(-(-count // _THREADS), _MAX_BLOCKS), 1, 1, _THREADS, 1, 1)
        check_driver(
            device.library.cuLaunchKernel(kernel, *grid, 0, ctypes.c_void_p(stream), arguments, None)
        )
        if given_stream(device.ordinal) is None:
            wait_for_stream(stream)  # the producer may then free its array
    return memory.view(block, 0, array.shape, array.dtype)


def _stream_for(device: Device) -> int:
    return given_stream(device.ordinal) or LEGACY_BY_NAME


def _made_current(device: Device, producer: Any) -> AbstractContextManager[Any]:
    """A producer exports only from its current device. PyTorch keeps its own note of which that is."""
    torch = sys.modules.get("torch")
    is_tensor = torch and isinstance(producer, torch.Tensor)
    return torch.cuda.device(device.ordinal) if torch and is_tensor else device.current()


def _from_dlpack(given: Any) -> tuple[DeviceArray, list[int] | None]:
    device = open_device(given.__dlpack_device__()[1])
    with _made_current(device, given):
        try:
            capsule = given.__dlpack__(stream=_stream_for(device), max_version=(1, 0))
        except TypeError:  # a producer from before version 1
            capsule = given.__dlpack__(stream=_stream_for(device))
    owner, address, (code, bits, lanes), shape, strides = from_capsule(capsule)
    if code not in DLPACK_NAMES or lanes != 1 or bits % 8:
        raise TypeError(f"its DLPack type (code {code}, {bits} bits) is not one of NumPy's real dtypes")
    dtype = named(DLPACK_NAMES[code].format(bits))
    array = DeviceArray(device, address, shape, dtype, owner)
    return array, strides and [n * dtype.itemsize for n in strides]


def _from_interface(given: Any) -> tuple[DeviceArray, list[int] | None]:
    interface = given.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("it has a mask")
    if (stream := interface.get("stream")) == 0:
        raise TypeError("its __cuda_array_interface__ names stream 0, which the protocol forbids")
    address, ordinal, library = int(interface["data"][0] or 0), ctypes.c_int(), driver()[1]
    if address:
        check_driver(
            library.cuPointerGetAttribute(ctypes.byref(ordinal), _DEVICE_ORDINAL, ctypes.c_uint64(address))
        )
    device = open_device(ordinal.value)
    if stream not in (None, _stream_for(device)):
        with device.current():
            check_driver(library.cuStreamSynchronize(ctypes.c_void_p(stream)))
    shape = tuple(map(int, interface["shape"]))
    array = DeviceArray(device, address, shape, np.dtype(interface["typestr"]), given)
    return array, interface.get("strides")
