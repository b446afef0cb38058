"""What a function needs of a device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from scanengine._config import Config
from scanengine.graph.node import DType, TensorType, Value
from scanengine.graph.origin import Origin
from scanengine.graph.sizes import Atom, Substitution, product


class Computation(NamedTuple):
    """A graph with no annotations left, ready for a device."""

    inputs: tuple[Value, ...]
    token: Value | None
    """Computed first, where there are guards."""
    outputs: tuple[Value, ...]
    overwritten: int = 0
    """How many of the last outputs are not returned, but stored in as many of the last inputs."""
    is_optimised: bool = False
    """Whether the device's passes have run on it already."""

    @property
    def roots(self) -> tuple[Value, ...]:
        return self.outputs if self.token is None else (self.token, *self.outputs)


class Outcome(NamedTuple):
    arrays: list[Any]
    """One for each output, in the device's memory. None shares memory with another or with an input."""
    launches: int
    peak_bytes: int
    seconds: dict[Origin, float] | None = None
    """The time spent on each origin's work, under ``config.profile``."""


class BufferRecord(NamedTuple):
    """One line of a storage map. A size that depends on computed values is None."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...]
    nbytes: int | None
    origin: Origin


def buffer_record(name: str, type: TensorType, origin: Origin, known: Substitution) -> BufferRecord:
    *shape, count = (
        n if isinstance(n, int) else None for n in known.shape((*type.shape, product(type.shape)))
    )
    return BufferRecord(name, type.dtype, tuple(shape), count and count * type.dtype.itemsize, origin)


class OutOfMemory(MemoryError):
    """The buffer for the work at `origin` could not be had."""

    def __init__(self, origin: Origin, requested: int, buffers: list[BufferRecord]) -> None:
        super().__init__(f"cannot allocate {requested:,} bytes for the array made at {origin.where()}")
        self.origin = origin
        self.requested = requested
        self.buffers = buffers


class Executable(Protocol):
    def run(self, arrays: list[Any], dims: Mapping[Atom, int]) -> Outcome:
        """Run on row-major arrays of the inputs' types. Raises `Fault` if a guard fires."""

    def explain(self, dims: Mapping[Atom, int]) -> str: ...

    def buffers(self, dims: Mapping[Atom, int]) -> list[BufferRecord]: ...


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def optimise(self, roots: tuple[Value, ...], settings: Config) -> tuple[Value, ...]:
        """The passes that `compile` begins with, alone."""

    def compile(self, computation: Computation, settings: Config) -> Executable: ...

    def resident(self, array: Any) -> Any:
        """A shared variable's array, moved to this device if it is elsewhere."""
