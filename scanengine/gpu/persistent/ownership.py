"""Proving that an access reaches each element from just one position along a dimension of the mesh.

An address is ``(periods * length + position) * stride + rest``. The position alone decides which thread
reaches it, provided that no rest can amount to a stride. So with a length of H, the thread that has unit j
of a state also has unit j of every gate in a ``[B, 4H]`` array.
"""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from scanengine.gpu.persistent.extents import Extents
from scanengine.gpu.persistent.step_kernels import StepKernel
from scanengine.graph.sizes import Shape, Size, at_most, divide_exactly, terms_of
from scanengine.lowering.kernel import Access
from scanengine.lowering.views import Buffer


class Sharded(NamedTuple):
    stride: Size
    length: Size


class Unsharded(Enum):
    UNIFORM = auto()
    """Every position reaches the same elements."""
    IRREGULAR = auto()


Placement: TypeAlias = Sharded | Unsharded


def placement_of(kernel: StepKernel, access: Access, dimension: int, extents: Extents) -> Placement:
    axis = kernel.mapped.get(dimension)
    if axis is None or (access.strides[axis] == 0 and not access.lookups):
        return Unsharded.UNIFORM
    assert isinstance(access.source, Buffer)
    shard = Sharded(access.strides[axis], kernel.shape[axis])
    is_own = extents.is_fixed(*shard) and compacted(access, kernel.shape, access.source.count, axis, 1)
    return shard if is_own else Unsharded.IRREGULAR


def quotient(size: Size, divisor: Size) -> Size | None:
    """``size / divisor``, if the polynomials show that nothing is left over."""
    if size == divisor:
        return 1
    [(_, factor), *more] = terms_of(divisor)
    if more or factor <= 0:
        return None
    found = divide_exactly(size, divisor)
    return found if found * divisor == size else None


def compacted(access: Access, shape: Shape, count: Size, axis: int, kept: Size) -> tuple[Access, Size] | None:
    """`access` in an array that has only `kept` of the positions along `axis`, and that array's size.

    `count` is the size of the whole. None unless each element belongs to one position.
    """
    stride = access.strides[axis]
    period = stride * shape[axis]
    if (periods := quotient(count, period)) is None or period == 0:
        return None
    if periods == 1:  # a rest that amounted to a stride would be out of bounds at one end
        return access, stride * kept
    distances = [(access.offset, 2), *((each.stride, each.size) for each in access.lookups)]
    distances += [(0 if at == axis or n == 1 else access.strides[at], n) for at, n in enumerate(shape)]
    shrunk: list[Size] = []
    farthest: Size = 0
    for distance, length in distances:
        if (parts := _divided(distance, period)) is None:
            return None
        shrunk.append(parts[0] * stride * kept + parts[1])
        farthest += parts[1] * (length - 1)
    if not at_most(farthest + 1, stride):
        return None
    lookups = tuple(each._replace(stride=n) for each, n in zip(access.lookups, shrunk[1:], strict=False))
    strides = shrunk[1 + len(lookups) :]
    strides[axis] = stride
    return replace(access, offset=shrunk[0], strides=tuple(strides), lookups=lookups), periods * stride * kept


def _divided(distance: Size, period: Size) -> tuple[Size, int] | None:
    """As whole periods, and a number that is left over."""
    constant = sum(factor for monomial, factor in terms_of(distance) if not monomial)
    rest = constant % period if isinstance(period, int) else constant
    periods = quotient(distance - rest, period)
    return None if periods is None or rest < 0 else (periods, rest)
