"""Starting NVIDIA's driver, but only if it can be used: no process that forks afterwards can use CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from typing import Any

from scanengine.gpu.compiler import find_compiler
from scanengine.perform import bind_driver

_NO_DEVICE = 100  # CUresult
_STUB_LIBRARY = 34
_OLDEST_VERSION = 11040
"""The first with every entry point that the executor calls."""
_SEES_NONE = "the NVIDIA driver sees no device (is CUDA_VISIBLE_DEVICES hiding it?)"


class NoGpuError(RuntimeError):
    """The machine has no NVIDIA GPU for this process, as opposed to one that cannot be used."""


@functools.cache
def driver_library() -> ctypes.CDLL | None:
    """Loading it starts nothing."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@functools.cache
def driver() -> tuple[Any, ctypes.CDLL]:
    """PyCUDA's driver module, and the driver itself, for what PyCUDA does not offer."""
    if (library := driver_library()) is None:
        raise NoGpuError("there is no NVIDIA driver (libcuda.so.1 was not found)")
    try:
        cuda = _prerequisites(library)
    except RuntimeError:
        if not _may_have_device():
            raise NoGpuError(_SEES_NONE) from None
        raise
    if library.cuInit(0) in (_NO_DEVICE, _STUB_LIBRARY):
        raise NoGpuError(_SEES_NONE)
    try:
        cuda.init()
    except cuda.Error as error:
        raise RuntimeError(f"the NVIDIA driver did not start ({error})") from None
    bind_driver(lambda name: ctypes.cast(library[name], ctypes.c_void_p).value or 0)
    return cuda, library


def _prerequisites(library: ctypes.CDLL) -> Any:
    """Check all that can be checked before ``cuInit``, and return PyCUDA's driver module."""
    version = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)) == _STUB_LIBRARY:
        raise NoGpuError(_SEES_NONE)
    try:
        import pycuda.driver as cuda
    except Exception as error:  # one that was built for another NumPy raises other things
        raise RuntimeError(
            f"PyCUDA cannot be imported ({error}); install scanengine with its `gpu` extra"
        ) from None
    major, minor = version.value // 1000, version.value % 1000 // 10
    if version.value < _OLDEST_VERSION:
        raise RuntimeError(f"the driver supports CUDA {major}.{minor}, and 11.4 is the least; update it")
    find_compiler(major)
    return cuda


def _may_have_device() -> bool:
    """Asks the management library, which leaves CUDA alone."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0")[:1] in ("", "-"):
        return False
    with contextlib.suppress(OSError):
        nvml, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
        if not nvml.nvmlInit_v2():
            nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
            nvml.nvmlShutdown()
        return count.value > 0
    return True


def count_devices() -> int:
    return int(driver()[0].Device.count())
