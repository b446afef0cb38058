"""From a device's name to its backend, and from an argument to an array that the backend can read."""

from __future__ import annotations

import functools
import warnings
from typing import Any

from scanengine import _world
from scanengine.cpu.backend import CpuBackend
from scanengine.cpu.compiler import NoCompilerError
from scanengine.gpu.arrays import is_on_gpu
from scanengine.gpu.device import NoGpuError, count_devices, open_device
from scanengine.gpu.foreign import from_gpu
from scanengine.lowering.backend import Backend
from scanengine.runtime.reference import ReferenceBackend
from scanengine.shapecheck.arguments import Declaration, to_array


def backend_for(device: str) -> Backend:
    """Raises a RuntimeError that says why, if a GPU was asked for and cannot be had."""
    if device == "reference":
        return ReferenceBackend()
    if device.startswith("cuda"):
        try:
            return _cuda(device)
        except RuntimeError as error:
            raise RuntimeError(f"device={device!r} cannot be used: {error}") from None
    return _cuda("cuda") if device == "auto" and _has_gpu() else _cpu()


def _cuda(device: str) -> Backend:
    from scanengine.gpu.backend import CudaBackend  # which a program on the CPU should not wait for

    is_own = device == "cuda" and _world.current.size > 1
    return CudaBackend(f"cuda:{_own_gpu()}" if is_own else device)


def _own_gpu() -> int:
    """The ranks of a machine take its GPUs in turn."""
    return _world.current.local_rank % max(count_devices(), 1)


@functools.cache
def _has_gpu() -> bool:
    try:
        open_device(_own_gpu())
        _cuda("cuda")
    except NoGpuError:
        return False
    except RuntimeError as error:
        _warn_once(f"the GPU cannot be used, so device='auto' is the CPU: {error}")
        return False
    return True


def to_argument(given: Any, declaration: Declaration, backend: Backend, *, allow_downcast: bool) -> Any:
    """An array on a GPU stays where it is, if `backend` is there too and it needs no conversion."""
    if is_on_gpu(given):
        try:
            given = from_gpu(given)
        except (TypeError, ValueError, BufferError) as error:
            raise TypeError(f"{declaration.title} is not an array that can be read: {error}") from None
        if given.dtype == declaration.value.dtype:
            return backend.resident(given)
        given = given.get()
    return to_array(given, declaration, allow_downcast=allow_downcast)


def host_backend(backend: Backend) -> Backend:
    """The backend for work that `backend` leaves to the host."""
    return _cpu() if backend.name.startswith("cuda") else backend


def _cpu() -> Backend:
    try:
        return CpuBackend()
    except NoCompilerError as error:
        _warn_once(f"{error}. Until then scanengine runs on its NumPy interpreter, which is far slower.")
        return ReferenceBackend()


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
