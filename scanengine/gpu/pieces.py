"""Cutting a kernel among blocks, and finding the memory that only one block then touches.

A `Cut` deals the positions of an axis out in chunks, and starts again after each period. So with
a period of H, the block that has unit j of a state also has unit j of every gate in a ``[B, 4H]`` array.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from scanengine.graph.sizes import Atom, Shape, Size, at_most, ceil_divide, minimum, product, terms_of
from scanengine.lowering.kernel import Access, Apply, AxisKind, Kernel, Load, ReduceStore
from scanengine.lowering.program import Product, Read
from scanengine.lowering.views import Buffer, Source


class Cut(NamedTuple):
    period: Size
    chunk: Size
    first: Size
    """Where this block's chunk begins."""
    extent: Size
    """How much of its chunk exists. The last blocks may have less than a chunk, or nothing."""
    is_band: bool = False
    """Whether it is among teams of blocks, rather than the members of one."""

    @staticmethod
    def of(period: Size, chunk: Size, index: Size, parts: Size) -> Cut:
        """Chunk `index`, which is less than `parts`."""
        is_even = chunk * parts == period
        return Cut(period, chunk, index * chunk, chunk if is_even else minimum(chunk, period - index * chunk))

    def within(self, index: Size, parts: int) -> Cut:
        """This cut's chunk, cut again."""
        chunk = ceil_divide(self.chunk, parts)
        return Cut(
            self.period, chunk, self.first + index * chunk, minimum(chunk, self.extent - index * chunk)
        )


Owner: TypeAlias = tuple[tuple[Cut, Size], ...]
"""Cuts, each with the stride in memory of the axis that it cuts. Accesses that have the same
owner can reach one address only from one block."""


class Touch(NamedTuple):
    access: Access
    writes: bool


@dataclass(frozen=True, eq=False)
class Piece:
    """One block's part of a kernel."""

    kernel: Kernel
    """All of the work, on axes of which each cut one is one period long."""
    cuts: Mapping[int, Cut]
    """By axis."""
    on_chip: frozenset[Source] = frozenset()
    """The buffers that hold this block's part only."""
    replicated: frozenset[Source] = frozenset()
    """The buffers of which each member of a team has its own copy, on chip."""

    @property
    def shape(self) -> Shape:
        return tuple(self.cuts[at].chunk if at in self.cuts else n for at, n in enumerate(self.kernel.shape))

    @property
    def limits(self) -> dict[int, Size]:
        """For each axis of which a block may have less than a chunk, how much it has."""
        return {axis: cut.extent for axis, cut in self.cuts.items() if cut.extent != cut.chunk}

    def local(self) -> Kernel:
        """The work of one block, but for `limits`."""

        def moved(access: Access) -> Access:
            compact = self._cuts_of(access.source) if access.source in self.on_chip else {}
            skipped = (cut.first * access.strides[at] for at, cut in self.cuts.items() if at not in compact)
            return replace(access, offset=sum(skipped, access.offset))

        return replace(self.kernel.with_accesses(moved), shape=self.shape)

    def _cuts_of(self, source: Source) -> Mapping[int, Cut]:
        return {at: cut for at, cut in self.cuts.items() if cut.is_band or source not in self.replicated}

    def touches(self) -> Iterator[Touch]:
        loads = (Touch(each.access, False) for each in self.kernel.instructions if isinstance(each, Load))
        for touch in (*loads, *(Touch(store.access, True) for store in self.kernel.stores)):
            if isinstance(touch.access.source, Buffer):
                yield touch

    def compacted(self, access: Access) -> tuple[Access, Owner] | None:
        """`access` in an array of only this block's elements. None if other blocks may reach those too."""
        owner: list[tuple[Cut, Size]] = []
        for axis, cut in self._cuts_of(access.source).items():
            owner.append((cut, 1 if cut.period == 1 else access.strides[axis]))
            if (smaller := _compacted(access, self.kernel.shape, axis, cut)) is None:
                return None
            access = smaller
        return access, tuple(owner)


def written_by(pieces: Iterable[Piece]) -> set[Source]:
    return {store.access.source for piece in pieces for store in piece.kernel.stores}


def split(size: Size, cut: Cut, stride: Size) -> tuple[Size, int] | None:
    """A distance in memory, as whole periods (shrunk to chunks) and a remainder."""
    [(divisor, span), *more] = terms_of(stride * cut.period)
    if more or span <= 0:
        return None
    periods: Size = 0
    rest = 0
    for monomial, factor in terms_of(size):
        others = _without(monomial, divisor)
        if others is not None and (factor % span == 0 or not monomial):
            periods += factor // span * product(atom.size for atom in others)
            rest += factor % span
        elif monomial or factor < 0:
            return None
        else:
            rest += factor
    return periods * stride * cut.chunk, rest


def _without(atoms: tuple[Atom, ...], unwanted: tuple[Atom, ...]) -> list[Atom] | None:
    rest = list(atoms)
    for atom in unwanted:
        if atom not in rest:
            return None
        rest.remove(atom)
    return rest


def _compacted(access: Access, shape: Shape, axis: int, cut: Cut) -> Access | None:
    """An address is ``(periods * period + position) * stride + rest``. The position alone decides the
    block, provided that no rest can amount to a stride."""
    if cut.period == 1:
        return access
    stride = access.strides[axis]
    distances = [(access.offset, 2), *((each.stride, each.size) for each in access.lookups)]
    distances += [(0 if at == axis or n == 1 else access.strides[at], n) for at, n in enumerate(shape)]
    shrunk: list[Size] = []
    farthest: Size = 0
    for distance, length in distances:
        if (parts := split(distance, cut, stride)) is None:
            return None
        shrunk.append(parts[0] + parts[1])
        farthest += parts[1] * (length - 1)
    if not at_most(farthest + 1, stride):
        return None
    lookups = tuple(each._replace(stride=n) for each, n in zip(access.lookups, shrunk[1:], strict=False))
    strides = shrunk[1 + len(lookups) :]
    strides[axis] = stride
    return Access(access.source, shrunk[0], tuple(strides), lookups)


def in_periods(kernel: Kernel, axis: int, period: int) -> Kernel:
    """`kernel` with `axis`, whose length is a multiple of `period`, as two: periods, and positions in one."""
    length = kernel.shape[axis]
    assert isinstance(length, int)
    return with_axis(kernel, axis, length // period, period, period)


def with_axis(kernel: Kernel, axis: int, length: Size, scale: Size, inner: Size | None = None) -> Kernel:
    """Insert a parallel axis with `scale` times the strides of `axis`, which gets the length `inner`."""

    def widened(access: Access) -> Access:
        stride = scale * access.strides[axis] if scale else 0
        return replace(access, strides=(*access.strides[:axis], stride, *access.strides[axis:]))

    rest = kernel.shape[axis:] if inner is None else (inner, *kernel.shape[axis + 1 :])
    kinds = (*kernel.kinds[:axis], AxisKind.PARALLEL, *kernel.kinds[axis:])
    return replace(kernel.with_accesses(widened), shape=(*kernel.shape[:axis], length, *rest), kinds=kinds)


def as_kernel(statement: Kernel | Product | Read) -> Kernel:
    """A product has the axes ``[..., m, n, k]``. A read is a kernel of one load."""
    if isinstance(statement, Kernel):
        return statement
    if isinstance(statement, Read):
        return Kernel((), (), (Load(Access(statement.view.source, statement.view.offset, ())),), (), ())
    a, b, c = statement.a, statement.b, statement.result
    left = Access(a.source, a.offset, (*a.strides[:-1], 0, a.strides[-1]))
    right = Access(b.source, b.offset, (*b.strides[:-2], 0, b.strides[-1], b.strides[-2]))
    return Kernel(
        (*c.shape, a.shape[-1]),
        (*[AxisKind.PARALLEL] * len(c.shape), AxisKind.REDUCED),
        (Load(left), Load(right), Apply("multiply", c.source.dtype, (0, 1))),
        (ReduceStore(2, Access(c.source, c.offset, (*c.strides, 0)), "sum"),),
        (statement.origin,),
    )
