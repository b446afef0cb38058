"""One GPU: its context and its loaded kernels."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from scanengine._locks import new_lock
from scanengine.gpu.compiler import CudaCompiler, find_compiler
from scanengine.gpu.driver import count_devices, driver
from scanengine.gpu.streams import Queue
from scanengine.perform import check_driver, wait_for_context

_LOCAL_SIZE, _REGISTERS, _MAX_DYNAMIC_SHARED_SIZE = 3, 4, 8  # CUfunction_attribute
_ATTRIBUTES = {  # CUdevice_attribute
    "multiprocessors": 16,
    "shared_bytes": 97,
    "launches_cooperatively": 95,
    "major": 75,
    "minor": 76,
    "registers_per_multiprocessor": 82,
    "threads_per_multiprocessor": 39,
    "blocks_per_multiprocessor": 106,
    "shared_bytes_per_multiprocessor": 81,
    "kilohertz": 13,
    "float64_slowdown": 87,
    "has_watchdog": 17,
}
_OLDEST_CAPABILITY = (7, 0)
"""The first with the memory model that a barrier across the grid relies on."""

_opening = new_lock()


class Limits(NamedTuple):
    """All that generating code needs to know of a device. Each field is an attribute of the driver's."""

    multiprocessors: int
    shared_bytes: int
    """The most that one block can ask for."""
    launches_cooperatively: int
    major: int
    minor: int
    """The compute capability."""
    registers_per_multiprocessor: int
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int
    shared_bytes_per_multiprocessor: int
    kilohertz: int
    float64_slowdown: int
    """How many float32 operations it does in the time of one in float64."""
    has_watchdog: int
    """Whether the system kills a kernel that runs for some seconds, as where the GPU drives a display."""

    @property
    def architecture(self) -> str:
        return f"sm_{self.major}{self.minor}"

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it has the shape of ``mma`` that the kernels use."""
        return self.major >= 8


class Device:
    """The primary context, so that PyTorch and CuPy can share the process. It lasts as long as that does."""

    def __init__(self, ordinal: int) -> None:
        self.cuda, self.library = cuda, _ = driver()
        if ordinal >= count_devices():
            raise RuntimeError(f"there is no GPU {ordinal}: the driver sees {count_devices()}")
        device = cuda.Device(ordinal)
        self.ordinal = ordinal
        self.name: str = device.name()
        self.limits = Limits(**{name: self._attribute(number) for name, number in _ATTRIBUTES.items()})
        if (capability := (self.limits.major, self.limits.minor)) < _OLDEST_CAPABILITY:
            raise RuntimeError(
                "{} has compute capability {}.{}; 7.0 is the least".format(self.name, *capability)
            )
        self.total_bytes: int = device.total_memory()
        self.driver_major: int = cuda.get_driver_version() // 1000
        self.compiler: CudaCompiler = find_compiler(self.driver_major, self.limits.architecture)
        try:
            self._context = device.retain_primary_context()
        except cuda.Error as error:
            raise RuntimeError(f"{self.name} refused a context ({error})") from None
        self._process = os.getpid()
        self.queue = Queue(self.library)

    def _attribute(self, number: int) -> int:
        device, value = ctypes.c_int(), ctypes.c_int()
        check_driver(self.library.cuDeviceGet(ctypes.byref(device), self.ordinal))
        check_driver(self.library.cuDeviceGetAttribute(ctypes.byref(value), number, device))
        return value.value

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the device."""
        return os.getpid() != self._process

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current in this thread. PyCUDA does not know of one that another library set."""
        if self.is_inherited:
            raise RuntimeError(
                "CUDA cannot be used after a fork; start processes with multiprocessing's 'spawn'"
            )
        self._context.push()
        try:
            yield
        finally:
            self._context.pop()


@functools.cache
def _open(ordinal: int) -> Device:
    return Device(ordinal)


def open_device(ordinal: int) -> Device:
    """Raises a RuntimeError that says why, if the device cannot be used."""
    with _opening:
        return _open(ordinal)


class LoadedModule:
    """A cubin, loaded through the driver itself: PyCUDA's functions have no handle to launch."""

    def __init__(self, device: Device, cubin: bytes) -> None:
        self._device = device
        self._handle = ctypes.c_void_p()
        with device.current():
            check_driver(device.library.cuModuleLoadData(ctypes.byref(self._handle), cubin))

    def function(self, name: str, shared_bytes: int) -> int:
        """The handle of a kernel, which is allowed `shared_bytes` of dynamic shared memory."""
        handle, library = ctypes.c_void_p(), self._device.library
        with self._device.current():
            check_driver(library.cuModuleGetFunction(ctypes.byref(handle), self._handle, name.encode()))
            if shared_bytes:
                check_driver(library.cuFuncSetAttribute(handle, _MAX_DYNAMIC_SHARED_SIZE, shared_bytes))
        return handle.value or 0

    def resources(self, function: int) -> tuple[int, int]:
        """The registers that each of a kernel's threads has, and its bytes of stack."""
        found, ask = (ctypes.c_int(), ctypes.c_int()), self._device.library.cuFuncGetAttribute
        with self._device.current():
            for value, attribute in zip(found, (_REGISTERS, _LOCAL_SIZE), strict=True):
                check_driver(ask(ctypes.byref(value), attribute, ctypes.c_void_p(function)))
        return found[0].value, found[1].value

    def resident_blocks(self, function: int, threads: int, shared_bytes: int) -> int:
        """How many blocks of a kernel the whole device can run at once."""
        blocks, ask = ctypes.c_int(), self._device.library.cuOccupancyMaxActiveBlocksPerMultiprocessor
        with self._device.current():
            check_driver(
                ask(ctypes.byref(blocks), ctypes.c_void_p(function), threads, ctypes.c_size_t(shared_bytes))
            )
        return blocks.value * self._device.limits.multiprocessors

    def unload(self) -> None:
        if not self._device.is_inherited:
            with self._device.current(), suppress(RuntimeError):  # after a fault, every call fails
                if self._device.queue.has_run_ahead:
                    wait_for_context()
                self._device.library.cuModuleUnload(self._handle)
