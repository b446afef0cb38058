"""Arrays in a GPU's memory, and giving them to other libraries."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from scanengine.gpu.device import Device
from scanengine.gpu.streams import LEGACY, LEGACY_BY_NAME
from scanengine.graph.node import Array, DType
from scanengine.perform import Allocation, copy_to_host, to_capsule, wait_for_stream

if TYPE_CHECKING:
    from scanengine.gpu.memory import DeviceMemory

_ALIGNMENT = 16
"""XLA refuses an argument with less. A loop's result may start one row into a buffer."""
_UNSAID = -1
"""The stream of a DLPack consumer that sees to the order itself."""
_CPU, _CUDA, _CUDA_MANAGED = 1, 2, 13  # DLDeviceType
DLPACK_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 6: "bool"}
"""By DLDataTypeCode. The number of bits completes each."""


class DeviceArray:
    """A row-major array on a GPU: what a function returns if it was given an argument there.

    `get` copies it to NumPy. PyTorch, CuPy and JAX take it without a copy, through DLPack or
    ``__cuda_array_interface__``, and it stays valid for as long as they use it.
    """

    __slots__ = ("__weakref__", "_device", "_is_pending", "_owner", "_readers", "address", "dtype", "shape")

    def __init__(
        self, device: Device, address: int, shape: tuple[int, ...], dtype: DType, owner: Any
    ) -> None:
        self._device = device
        self._owner = owner
        self._is_pending = False
        """Whether the call that computes it has returned without waiting."""
        self._readers: tuple[int | None, ...] = ()
        self.address = address
        self.shape = shape
        self.dtype = dtype

    @property
    def ordinal(self) -> int:
        """Which GPU it is on."""
        return self._device.ordinal

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def get(self) -> Array:
        """A copy on the host."""
        array = np.empty(self.shape, self.dtype)
        if array.size:
            with self._memory.working() as stream:
                copy_to_host(array.reshape(-1).view(np.uint8), self.address, stream)
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise TypeError("a DeviceArray is on the GPU; use .get() to copy it to NumPy")

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device='cuda:{self.ordinal}')"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._align()
        self._lend(None)
        data = (self.address if self.size else 0, False)
        layout = {"shape": self.shape, "typestr": self.dtype.str, "strides": None}
        stream = (self._device.queue.stream or LEGACY_BY_NAME) if self._is_pending else None
        return {**layout, "data": data, "stream": stream, "version": 3}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and dl_device[0] == _CPU and copy is not False:
            return self.get().__dlpack__(max_version=max_version)
        if dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"{self!r} can be exported only on its own GPU, or as a copy on the host")
        if stream is not None and (type(stream) is not int or stream < _UNSAID):
            raise ValueError(f"stream must be None, -1 or a CUDA stream's handle, not {stream!r}")
        if copy is None:
            self._align()
        array = self._copy() if copy else self
        reader = None if stream == _UNSAID else LEGACY if stream in (None, LEGACY_BY_NAME) else stream
        if array._is_pending and reader is not None:
            with self._device.current():
                self._device.queue.precede(reader)
        array._lend(reader)
        is_versioned = max_version is not None and max_version[0] >= 1
        address, bits = array.address if self.size else 0, 8 * self.dtype.itemsize
        code = next(code for code, name in DLPACK_NAMES.items() if name.format(bits) == self.dtype.name)
        return to_capsule(
            array, address, self.__dlpack_device__(), code, bits, self.shape, is_versioned, bool(copy)
        )

    @property
    def _memory(self) -> DeviceMemory:
        from scanengine.gpu.memory import memory_of  # which makes arrays, and so imports this module

        return memory_of(self._device)

    def _copy(self) -> DeviceArray:
        with self._memory.working() as stream:
            block = self._memory.allocate(max(self.nbytes, 1))
            self._memory.copy(block, Allocation(self.address, self.nbytes, self))
            wait_for_stream(stream)
        return DeviceArray(self._device, block.address, self.shape, self.dtype, block)

    def _align(self) -> None:
        """Move once, so that consumers share memory. The old is kept: another thread may be reading it."""
        if self.size and self.address % _ALIGNMENT and not self._readers:
            moved = self._copy()
            self._owner, self.address = (self._owner, moved), moved.address

    def _lend(self, reader: int | None) -> None:
        if reader not in self._readers:
            self._readers += (reader,)
            self._owner = self._memory.lend(self._owner, self.nbytes, reader)


def is_on_gpu(given: Any) -> bool:
    if hasattr(given, "__dlpack_device__"):
        return given.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED)
    return hasattr(given, "__cuda_array_interface__")
