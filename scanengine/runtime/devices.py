"""From a device's name to its backend, and from an argument to an array that the backend can read."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from scanengine import _world
from scanengine._config import Config
from scanengine.cpu.backend import CpuBackend
from scanengine.cpu.compiler import NoCompilerError
from scanengine.gpu.arrays import is_on_gpu
from scanengine.gpu.device import open_device
from scanengine.gpu.driver import NoGpuError, count_devices, driver_library
from scanengine.gpu.foreign import from_gpu
from scanengine.graph.node import Value
from scanengine.graph.sizes import Atom
from scanengine.lowering.backend import Backend, Computation, Executable
from scanengine.runtime.auto_device import suits_the_cpu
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
    return AutoBackend() if device == "auto" and driver_library() else _cpu()


class AutoBackend:
    """The GPU or the CPU, from the first call on. CUDA is not started for a program that suits the CPU."""

    def __init__(self) -> None:
        self._chosen: Backend | None = None

    def choose(self, roots: Sequence[Value], dims: Mapping[Atom, int], arrays: Sequence[Any]) -> None:
        """`arrays` are the arguments and the shared values. If one is on a GPU, the work goes there."""
        if self._chosen is None:
            stays = not any(map(is_on_gpu, arrays)) and suits_the_cpu(roots, dims) and _has_compiler()
            self._chosen = self._chosen or (_cpu() if stays else self._backend())

    def prefer_gpu(self) -> None:
        self._chosen = self._backend()

    def _backend(self) -> Backend:
        return self._chosen or (_cuda("cuda") if _has_gpu() else _cpu())

    @property
    def name(self) -> str:
        return self._backend().name

    def optimise(self, roots: tuple[Value, ...], settings: Config) -> tuple[Value, ...]:
        return self._backend().optimise(roots, settings)

    def compile(self, computation: Computation, settings: Config) -> Executable:
        return self._backend().compile(computation, settings)

    def resident(self, array: Any) -> Any:
        return self._backend().resident(array)


def _has_compiler() -> bool:
    try:
        CpuBackend()
    except NoCompilerError:
        return False
    return True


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
        if isinstance(backend, AutoBackend):
            backend.prefer_gpu()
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
