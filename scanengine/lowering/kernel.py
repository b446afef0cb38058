"""The kernel IR that both devices emit: scalar instructions, run at every point of a grid."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Self

from scanengine.graph.dtypes import FLOATS, DType
from scanengine.graph.origin import Origin
from scanengine.graph.sizes import Shape, Size, product
from scanengine.lowering.views import Buffer, Source


class AxisKind(Enum):
    PARALLEL = auto()
    REDUCED = auto()
    """Combined in any order."""
    SERIAL = auto()
    """Visited in order by one thread, because its points may touch the same memory."""


class Lookup(NamedTuple):
    """A part of an address that comes from data: an index, wrapped and clamped to `size`."""

    instruction: int
    size: Size
    stride: Size


@dataclass(frozen=True)
class Access:
    source: Source
    offset: Size
    strides: Shape
    """One for each axis of the grid."""
    lookups: tuple[Lookup, ...] = ()

    def sizes(self) -> Shape:
        return (self.offset, *self.strides, *(n for each in self.lookups for n in (each.size, each.stride)))


@dataclass(frozen=True)
class Load:
    access: Access

    @property
    def dtype(self) -> DType:
        return self.access.source.dtype


@dataclass(frozen=True)
class Apply:
    """A scalar function of earlier instructions, which are named by position."""

    function: str
    dtype: DType
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Store:
    """Takes the value of `instruction` to memory, in one of four ways."""

    instruction: int
    access: Access


@dataclass(frozen=True)
class Write(Store):
    """Replace the element."""


@dataclass(frozen=True)
class Accumulate(Store):
    """Add to the element."""


@dataclass(frozen=True)
class ReduceStore(Store):
    """Combine the values along the reduced axes."""

    kind: str
    """A key of `COMBINERS`."""
    accumulates: bool = False
    """Whether the result is added to what the memory holds."""


@dataclass(frozen=True)
class PrefixStore(Store):
    """Write the sum so far along the serial axes."""


def adds_to_memory(store: Store) -> bool:
    return isinstance(store, Accumulate) or (isinstance(store, ReduceStore) and store.accumulates)


@dataclass(frozen=True, eq=False)
class Kernel:
    shape: Shape
    kinds: tuple[AxisKind, ...]
    instructions: tuple[Load | Apply, ...]
    stores: tuple[Store, ...]
    origins: tuple[Origin, ...]
    """One for each node that was fused into it."""

    def accesses(self) -> Iterator[Access]:
        yield from (each.access for each in self.instructions if isinstance(each, Load))
        yield from (store.access for store in self.stores)

    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(a.source for a in self.accesses() if isinstance(a.source, Buffer)))

    def sizes(self) -> Shape:
        return (*self.shape, *(size for access in self.accesses() for size in access.sizes()))

    def axes(self, kind: AxisKind) -> list[int]:
        return [axis for axis, each in enumerate(self.kinds) if each is kind]

    def leading_axes(self, count: int) -> list[int]:
        """The first `count` axes that are not 1: those that a tile of a loop's batch cuts."""
        return [axis for axis, size in enumerate(self.shape) if size != 1][:count]

    def extent(self, kind: AxisKind) -> Size:
        return product(self.shape[axis] for axis in self.axes(kind))

    @property
    def is_float(self) -> bool:
        return any(each.dtype in FLOATS for each in self.instructions)

    @property
    def work(self) -> Size:
        """A rough count of scalar operations."""
        costs = (cost_of_function(x.function) if isinstance(x, Apply) else 1 for x in self.instructions)
        return product(self.shape) * (sum(costs) + len(self.stores))

    def with_accesses(self, change: Callable[[Access], Access]) -> Self:
        return replace(
            self,
            instructions=tuple(
                Load(change(x.access)) if isinstance(x, Load) else x for x in self.instructions
            ),
            stores=tuple(replace(store, access=change(store.access)) for store in self.stores),
        )

    def normalised(self) -> Kernel:
        """The same work on the fewest axes, with the one that memory runs along last."""
        axes = [axis for axis, size in enumerate(self.shape) if size != 1]

        accesses = [x.access for x in self.instructions if isinstance(x, Load)]
        accesses += [store.access for store in self.stores if not isinstance(store, ReduceStore)]

        def suitability(axis: int) -> tuple[int, int, int]:
            strides = [access.strides[axis] for access in accesses if isinstance(access.source, Buffer)]
            return -sum(stride not in (0, 1) for stride in strides), strides.count(1), axis

        last = max((a for a in axes if self.kinds[a] is not AxisKind.SERIAL), key=suitability, default=None)
        if last is not None and suitability(last)[1]:
            axes = [*(axis for axis in axes if axis != last), last]
        runs: list[list[int]] = []
        for axis in axes:
            if runs and self._continues(runs[-1][-1], axis):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        return self._on_axes(runs)

    def _continues(self, outer: int, inner: int) -> bool:
        return self.kinds[outer] is self.kinds[inner] and all(
            access.strides[outer] == access.strides[inner] * self.shape[inner] for access in self.accesses()
        )

    def _on_axes(self, runs: Sequence[Sequence[int]]) -> Kernel:
        merged = self.with_accesses(lambda a: replace(a, strides=tuple(a.strides[run[-1]] for run in runs)))
        shape = tuple(product(self.shape[axis] for axis in run) for run in runs)
        return replace(merged, shape=shape, kinds=tuple(self.kinds[run[0]] for run in runs))

    def dependences(self) -> list[frozenset[int]]:
        """For each instruction, the axes along which its value changes."""
        found: list[frozenset[int]] = []
        for each in self.instructions:
            if isinstance(each, Apply):
                axes = frozenset[int]().union(*(found[operand] for operand in each.operands))
            else:
                axes = frozenset(axis for axis, stride in enumerate(each.access.strides) if stride != 0)
                axes = axes.union(*(found[lookup.instruction] for lookup in each.access.lookups))
            found.append(axes)
        return found


_CHEAP = "add subtract multiply negative absolute maximum minimum where cast and or xor invert"
_COSTS = dict.fromkeys([*_CHEAP.split(), "equal", "not_equal", "less", "less_equal"], 1) | {"divide": 4}


def cost_of_function(function: str) -> int:
    return _COSTS.get(function, 12)
