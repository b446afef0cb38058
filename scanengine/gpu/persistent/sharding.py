"""Giving the axes of a step's kernels to the dimensions of a mesh.

The dimensions are the axes of the largest kernel. Any other takes them over from the buffers that it
shares with kernels that have them already, so that a thread mostly reads what it wrote itself.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from scanengine.gpu.persistent.contraction import Contracted
from scanengine.gpu.persistent.extents import Extents
from scanengine.gpu.persistent.ownership import Placement, Sharded, Unsharded, placement_of, quotient
from scanengine.gpu.persistent.step_kernels import Purpose, StepKernel, kernels_in, with_kernels, with_trips
from scanengine.graph.sizes import Size, at_most, product
from scanengine.lowering.kernel import Access, AxisKind
from scanengine.lowering.program import Loop, Statement
from scanengine.lowering.views import Buffer, Source

_MOST_DIMENSIONS = 4
_MOST_GATES = 8
_LEAST_WEIGHTS = 256
"""A product with fewer is done as any other kernel."""
_FEW_POINTS, _MANY_POINTS = 3, 32
"""A kernel that would leave a thread more than a few points spreads them along dimensions where threads
meet in any case. With many, it does so along any."""
_COPIES = (Purpose.FILL, Purpose.WRITE_BACK)


@dataclass
class Sharding:
    steps: Contracted
    extents: Extents
    lengths: Sequence[Size]
    """Of the dimensions. The first takes no axis: its threads only fill a warp, or help with products."""
    _placements: dict[tuple[StepKernel, Access], tuple[Placement, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.kernels = kernels_in(self.steps.statements)
        self.written = {
            self.steps.root(store.access.source) for kernel in self.kernels for store in kernel.stores
        }

    def of(self, statements: Sequence[Statement]) -> Sharding:
        return replace(self, steps=replace(self.steps, statements=statements))

    def placement(self, kernel: StepKernel, access: Access) -> tuple[Placement, ...]:
        """Along each dimension."""
        if (kernel, access) not in self._placements:
            found = (placement_of(kernel, access, at, self.extents) for at in range(len(self.lengths)))
            self._placements[kernel, access] = tuple(found)
        return self._placements[kernel, access]

    def exchanged(self) -> list[set[Source]]:
        """For each dimension, the buffers in which one position may read or write what another wrote."""
        writes, reads = (defaultdict[Source, set[tuple[Placement, ...]]](set) for _ in range(2))
        for kernel in self.kernels:
            for access in (store.access for store in kernel.stores):
                writes[self.steps.root(access.source)].add(self.placement(kernel, access))
            for access in kernel.loads():
                if (root := self.steps.root(access.source)) in self.written:
                    reads[root].add(self.placement(kernel, access))
        found: list[set[Source]] = [set() for _ in self.lengths]
        for root, placements in reads.items():
            for at, buffers in enumerate(found):
                first, *others = {each[at] for each in writes[root]}
                is_read_elsewhere = isinstance(first, Sharded) and any(
                    each[at] != first for each in placements
                )
                if others or first is Unsharded.IRREGULAR or is_read_elsewhere:
                    buffers.add(root)
        return found


def shard(steps: Contracted, extents: Extents) -> Sharding:
    written = {steps.root(store.access.source) for x in kernels_in(steps.statements) for store in x.stores}
    resident = set(_resident_products(steps.statements, written, steps, extents))
    widths = _periods(kernels_in(steps.statements))
    groups = with_kernels(steps.statements, lambda x: _in_groups(x, widths) if x in resident else x)
    steps = replace(steps, statements=groups)
    weights = {
        x: (x.purpose not in _COPIES) * extents.expected(x.work) * extents.expected(trips)
        for x, trips in with_trips(steps.statements, extents.expected)
        if isinstance(x, StepKernel)
    }
    order = sorted(weights, key=lambda kernel: -weights[kernel])
    propagation = _Propagation(steps, order, written)
    lengths = propagation.start(widths, extents) if order else [1]
    done = dict(zip(order, propagation.kernels, strict=True))
    first = Sharding(
        replace(steps, statements=with_kernels(steps.statements, done.__getitem__)), extents, lengths
    )
    meets = [bool(buffers) for buffers in first.exchanged()]
    return first.of(
        with_kernels(first.steps.statements, lambda kernel: _checked(_spread(kernel, meets, extents)))
    )


def _checked(kernel: StepKernel) -> StepKernel:
    """A block keeps the weights of only one product of a batch."""
    is_shared = any(n != 1 and axis not in kernel.mapped.values() for axis, n in enumerate(kernel.shape[:-4]))
    return (
        replace(kernel, purpose=Purpose.PRODUCT)
        if is_shared and kernel.purpose is Purpose.RESIDENT_PRODUCT
        else kernel
    )


def _resident_products(
    statements: Sequence[Statement], written: set[Source], steps: Contracted, extents: Extents
) -> Iterator[StepKernel]:
    """The products that are sure to run, with weights that can be loaded before the steps."""
    for each in statements:
        if isinstance(each, Loop) and (each is steps.loop or at_most(1, each.count)):
            yield from _resident_products(each.body, written, steps, extents)
        elif isinstance(each, StepKernel) and each.purpose is Purpose.PRODUCT:
            (_, weights), (*outer, columns, depth) = each.loads(), each.shape
            is_fixed = steps.root(weights.source) not in written and extents.is_fixed(
                *weights.sizes(), *outer
            )
            is_known = (
                isinstance(columns, int) and isinstance(depth, int) and None not in map(extents.most, outer)
            )
            if is_fixed and is_known and at_most(_LEAST_WEIGHTS + 1, columns * depth):
                yield each


def _periods(kernels: Iterable[StepKernel]) -> dict[Size, int]:
    """For the width of an array whose rows are a few gates side by side, that of a gate."""
    found: dict[Size, int] = {}
    for kernel in kernels:
        for access in kernel.accesses():
            if isinstance(buffer := access.source, Buffer) and buffer.shape and access.strides[-1:] == (1,):
                whole, gate = buffer.shape[-1], kernel.shape[-1]
                if (
                    isinstance(whole, int)
                    and isinstance(gate, int)
                    and 1 < gate < whole <= gate * _MOST_GATES
                ):
                    found |= {whole: min(found.get(whole, gate), gate)} if whole % gate == 0 else {}
    return found


def _in_groups(kernel: StepKernel, periods: dict[Size, int]) -> StepKernel:
    columns = kernel.shape[-2]
    units = periods.get(columns, columns)
    groups = kernel.split(len(kernel.shape) - 2, quotient(columns, units) or 1, units)
    return replace(groups, purpose=Purpose.RESIDENT_PRODUCT)


def _free_axes(kernel: StepKernel) -> list[int]:
    """Those that a dimension could still take."""
    rank = len(kernel.shape)
    barred = {rank - 1, rank - 3} if kernel.purpose is Purpose.RESIDENT_PRODUCT else set()
    barred.update(kernel.mapped.values(), kernel.axes(AxisKind.SERIAL))
    return [axis for axis in range(rank) if axis not in barred and kernel.shape[axis] != 1]


def _mapping(kernel: StepKernel, dimension: int, axis: int) -> StepKernel:
    return replace(kernel, mapped={**kernel.mapped, dimension: axis})


class _Propagation:
    def __init__(self, steps: Contracted, kernels: Sequence[StepKernel], written: set[Source]) -> None:
        """The largest of `kernels` come first, and are the first to learn from a buffer."""
        self.kernels = list(kernels)
        self._root = steps.root
        self._users: dict[Source, list[int]] = {buffer: [] for buffer in written}
        for at, kernel in enumerate(kernels):
            for buffer in {*map(steps.root, kernel.buffers())} & written:
                self._users[buffer].append(at)
        self._strides: dict[Source, dict[int, Size]] = defaultdict(dict)
        self._lengths: list[Size] = []

    def start(self, periods: dict[Size, int], extents: Extents) -> list[Size]:
        """Map all that can be, and return the lengths of the dimensions."""
        largest = self.kernels[0]
        axes = [
            x
            for x in _free_axes(largest)
            if largest.purpose is not Purpose.PRODUCT or x < len(largest.shape) - 1
        ]
        if (
            axes
            and largest.purpose is Purpose.WORK
            and (units := periods.get(width := largest.shape[axes[-1]]))
        ):
            largest = largest.split(axes[-1], quotient(width, units) or 1, units)
            axes[-1] += 1
        axes = sorted(
            sorted(axes, key=lambda axis: extents.expected(largest.shape[axis]))[-_MOST_DIMENSIONS:]
        )
        self._lengths = [1, *(largest.shape[axis] for axis in axes)]
        self._settle(0, replace(largest, mapped=dict(enumerate(axes, 1))))
        for at in range(len(self.kernels)):
            self._settle(at, self._by_length(self.kernels[at]))
        return self._lengths

    def _settle(self, at: int, kernel: StepKernel) -> None:
        pending: list[int] = []
        while True:
            if kernel is not self.kernels[at]:
                self.kernels[at] = kernel
                for user in self._record(kernel):
                    heapq.heappush(pending, user)
            if not pending:
                return
            kernel = self._by_buffers(self.kernels[at := heapq.heappop(pending)])

    def _record(self, kernel: StepKernel) -> set[int]:
        """Note how `kernel` runs through its buffers. Returns the kernels that may learn from that."""
        users: set[int] = set()
        for access in kernel.accesses():
            if (root := self._root(access.source)) in self._users:
                for dimension, axis in kernel.mapped.items():
                    if access.strides[axis] != 0 and dimension not in self._strides[root]:
                        self._strides[root][dimension] = access.strides[axis]
                        users.update(self._users[root])
        return users

    def _by_buffers(self, kernel: StepKernel) -> StepKernel:
        if not _free_axes(kernel):
            return kernel
        known = [self._strides.get(self._root(access.source), {}) for access in kernel.accesses()]
        for at in sorted(range(len(known)), key=lambda at: -len(known[at])):
            for dimension, stride in known[at].items():
                if dimension not in kernel.mapped:
                    kernel = self._adopt(kernel, list(kernel.accesses())[at], dimension, stride)
        return kernel

    def _adopt(self, kernel: StepKernel, access: Access, dimension: int, stride: Size) -> StepKernel:
        """Map the axis along which `access` has `stride`, or the part of a longer axis that has it."""
        length = self._lengths[dimension]
        for axis in _free_axes(kernel):
            inner = quotient(stride, access.strides[axis])
            outer = inner and quotient(kernel.shape[axis], inner * length)
            if (
                inner
                and outer
                and at_most(0, inner)
                and ((inner, outer) == (1, 1) or kernel.purpose is not Purpose.RESIDENT_PRODUCT)
            ):
                if inner != 1:
                    kernel = kernel.split(axis, outer * length, inner)
                if outer != 1:
                    kernel, axis = kernel.split(axis, outer, length), axis + 1
                return _mapping(kernel, dimension, axis)
        return kernel

    def _by_length(self, kernel: StepKernel) -> StepKernel:
        for dimension, length in enumerate(self._lengths):
            axes = [
                x
                for x in _free_axes(kernel)
                if kernel.shape[x] == length and kernel.kinds[x] is AxisKind.PARALLEL
            ]
            if axes and dimension not in kernel.mapped:
                kernel = _mapping(kernel, dimension, axes[0])
        return kernel


def _spread(kernel: StepKernel, meets: Sequence[bool], extents: Extents) -> StepKernel:
    """Give the axes that are left to dimensions that are, whatever their lengths."""
    for dimension in reversed(range(1, len(meets))):
        lengths = {axis: extents.expected(kernel.shape[axis]) for axis in _free_axes(kernel)}
        parallel = [axis for axis in lengths if kernel.kinds[axis] is AxisKind.PARALLEL]
        is_many = not at_most(product(lengths.values()), _MANY_POINTS)
        is_several = meets[dimension] and not at_most(
            product(lengths[axis] for axis in parallel), _FEW_POINTS
        )
        if dimension not in kernel.mapped and (is_many or is_several):
            axis = max(reversed(parallel or list(lengths)), key=lambda axis: min(lengths[axis], _MANY_POINTS))
            kernel = _mapping(kernel, dimension, axis)
    return kernel
