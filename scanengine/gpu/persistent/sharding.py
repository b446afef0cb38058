"""Giving the axes of a step's kernels to the dimensions of a mesh.

The dimensions are the axes of the largest kernel. Any other takes them over from the buffers that it
shares with kernels that have them already, so that a thread mostly reads what it wrote itself.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from scanengine.gpu.persistent.extents import Extents
from scanengine.gpu.persistent.ownership import Placement, Sharded, Unsharded, placement_of, quotient
from scanengine.gpu.persistent.pieces import Piece, Purpose, pieces_in, with_pieces, with_trips
from scanengine.gpu.persistent.rows import Steps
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
    steps: Steps
    extents: Extents
    lengths: Sequence[Size]
    """Of the dimensions. The first takes no axis: its threads only fill a warp, or help with products."""
    _placements: dict[tuple[Piece, Access], tuple[Placement, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.pieces = pieces_in(self.steps.statements)
        self.written = {
            self.steps.root(store.access.source) for piece in self.pieces for store in piece.stores
        }

    def of(self, statements: Sequence[Statement]) -> Sharding:
        return replace(self, steps=replace(self.steps, statements=statements))

    def placement(self, piece: Piece, access: Access) -> tuple[Placement, ...]:
        """Along each dimension."""
        if (piece, access) not in self._placements:
            found = (placement_of(piece, access, at, self.extents) for at in range(len(self.lengths)))
            self._placements[piece, access] = tuple(found)
        return self._placements[piece, access]

    def exchanged(self) -> list[set[Source]]:
        """For each dimension, the buffers in which one position may read or write what another wrote."""
        writes, reads = (defaultdict[Source, set[tuple[Placement, ...]]](set) for _ in range(2))
        for piece in self.pieces:
            for access in (store.access for store in piece.stores):
                writes[self.steps.root(access.source)].add(self.placement(piece, access))
            for access in piece.loads():
                if (root := self.steps.root(access.source)) in self.written:
                    reads[root].add(self.placement(piece, access))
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


def shard(steps: Steps, extents: Extents) -> Sharding:
    written = {steps.root(store.access.source) for x in pieces_in(steps.statements) for store in x.stores}
    resident = set(_resident_products(steps.statements, written, steps, extents))
    widths = _periods(pieces_in(steps.statements))
    groups = with_pieces(steps.statements, lambda x: _in_groups(x, widths) if x in resident else x)
    steps = replace(steps, statements=groups)
    weights = {
        x: (x.purpose not in _COPIES) * extents.expected(x.work) * extents.expected(trips)
        for x, trips in with_trips(steps.statements, extents.expected)
        if isinstance(x, Piece)
    }
    order = sorted(weights, key=lambda piece: -weights[piece])
    propagation = _Propagation(steps, order, written)
    lengths = propagation.start(widths, extents) if order else [1]
    done = dict(zip(order, propagation.pieces, strict=True))
    first = Sharding(
        replace(steps, statements=with_pieces(steps.statements, done.__getitem__)), extents, lengths
    )
    meets = [bool(buffers) for buffers in first.exchanged()]
    return first.of(
        with_pieces(first.steps.statements, lambda piece: _checked(_spread(piece, meets, extents)))
    )


def _checked(piece: Piece) -> Piece:
    """A block keeps the weights of only one product of a batch."""
    is_shared = any(n != 1 and axis not in piece.mapped.values() for axis, n in enumerate(piece.shape[:-4]))
    return (
        replace(piece, purpose=Purpose.PRODUCT)
        if is_shared and piece.purpose is Purpose.RESIDENT_PRODUCT
        else piece
    )


def _resident_products(
    statements: Sequence[Statement], written: set[Source], steps: Steps, extents: Extents
) -> Iterator[Piece]:
    """The products that are sure to run, with weights that can be loaded before the steps."""
    for each in statements:
        if isinstance(each, Loop) and (each is steps.loop or at_most(1, each.count)):
            yield from _resident_products(each.body, written, steps, extents)
        elif isinstance(each, Piece) and each.purpose is Purpose.PRODUCT:
            (_, weights), (*outer, columns, depth) = each.loads(), each.shape
            is_fixed = steps.root(weights.source) not in written and extents.is_fixed(
                *weights.sizes(), *outer
            )
            is_known = (
                isinstance(columns, int) and isinstance(depth, int) and None not in map(extents.most, outer)
            )
            if is_fixed and is_known and at_most(_LEAST_WEIGHTS + 1, columns * depth):
                yield each


def _periods(pieces: Iterable[Piece]) -> dict[Size, int]:
    """For the width of an array whose rows are a few gates side by side, that of a gate."""
    found: dict[Size, int] = {}
    for piece in pieces:
        for access in piece.accesses():
            if isinstance(buffer := access.source, Buffer) and buffer.shape and access.strides[-1:] == (1,):
                whole, gate = buffer.shape[-1], piece.shape[-1]
                if (
                    isinstance(whole, int)
                    and isinstance(gate, int)
                    and 1 < gate < whole <= gate * _MOST_GATES
                ):
                    found |= {whole: min(found.get(whole, gate), gate)} if whole % gate == 0 else {}
    return found


def _in_groups(piece: Piece, periods: dict[Size, int]) -> Piece:
    columns = piece.shape[-2]
    units = periods.get(columns, columns)
    groups = piece.split(len(piece.shape) - 2, quotient(columns, units) or 1, units)
    return replace(groups, purpose=Purpose.RESIDENT_PRODUCT)


def _free_axes(piece: Piece) -> list[int]:
    """Those that a dimension could still take."""
    rank = len(piece.shape)
    barred = {rank - 1, rank - 3} if piece.purpose is Purpose.RESIDENT_PRODUCT else set()
    barred.update(piece.mapped.values(), piece.axes(AxisKind.SERIAL))
    return [axis for axis in range(rank) if axis not in barred and piece.shape[axis] != 1]


def _mapping(piece: Piece, dimension: int, axis: int) -> Piece:
    return replace(piece, mapped={**piece.mapped, dimension: axis})


class _Propagation:
    def __init__(self, steps: Steps, pieces: Sequence[Piece], written: set[Source]) -> None:
        """The largest of `pieces` come first, and are the first to learn from a buffer."""
        self.pieces = list(pieces)
        self._root = steps.root
        self._users: dict[Source, list[int]] = {buffer: [] for buffer in written}
        for at, piece in enumerate(pieces):
            for buffer in {*map(steps.root, piece.buffers())} & written:
                self._users[buffer].append(at)
        self._strides: dict[Source, dict[int, Size]] = defaultdict(dict)
        self._lengths: list[Size] = []

    def start(self, periods: dict[Size, int], extents: Extents) -> list[Size]:
        """Map all that can be, and return the lengths of the dimensions."""
        largest = self.pieces[0]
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
        for at in range(len(self.pieces)):
            self._settle(at, self._by_length(self.pieces[at]))
        return self._lengths

    def _settle(self, at: int, piece: Piece) -> None:
        pending: list[int] = []
        while True:
            if piece is not self.pieces[at]:
                self.pieces[at] = piece
                for user in self._record(piece):
                    heapq.heappush(pending, user)
            if not pending:
                return
            piece = self._by_buffers(self.pieces[at := heapq.heappop(pending)])

    def _record(self, piece: Piece) -> set[int]:
        """Note how `piece` runs through its buffers. Returns the pieces that may learn from that."""
        users: set[int] = set()
        for access in piece.accesses():
            if (root := self._root(access.source)) in self._users:
                for dimension, axis in piece.mapped.items():
                    if access.strides[axis] != 0 and dimension not in self._strides[root]:
                        self._strides[root][dimension] = access.strides[axis]
                        users.update(self._users[root])
        return users

    def _by_buffers(self, piece: Piece) -> Piece:
        if not _free_axes(piece):
            return piece
        known = [self._strides.get(self._root(access.source), {}) for access in piece.accesses()]
        for at in sorted(range(len(known)), key=lambda at: -len(known[at])):
            for dimension, stride in known[at].items():
                if dimension not in piece.mapped:
                    piece = self._adopt(piece, list(piece.accesses())[at], dimension, stride)
        return piece

    def _adopt(self, piece: Piece, access: Access, dimension: int, stride: Size) -> Piece:
        """Map the axis along which `access` has `stride`, or the part of a longer axis that has it."""
        length = self._lengths[dimension]
        for axis in _free_axes(piece):
            inner = quotient(stride, access.strides[axis])
            outer = inner and quotient(piece.shape[axis], inner * length)
            if (
                inner
                and outer
                and at_most(0, inner)
                and ((inner, outer) == (1, 1) or piece.purpose is not Purpose.RESIDENT_PRODUCT)
            ):
                if inner != 1:
                    piece = piece.split(axis, outer * length, inner)
                if outer != 1:
                    piece, axis = piece.split(axis, outer, length), axis + 1
                return _mapping(piece, dimension, axis)
        return piece

    def _by_length(self, piece: Piece) -> Piece:
        for dimension, length in enumerate(self._lengths):
            axes = [
                x
                for x in _free_axes(piece)
                if piece.shape[x] == length and piece.kinds[x] is AxisKind.PARALLEL
            ]
            if axes and dimension not in piece.mapped:
                piece = _mapping(piece, dimension, axes[0])
        return piece


def _spread(piece: Piece, meets: Sequence[bool], extents: Extents) -> Piece:
    """Give the axes that are left to dimensions that are, whatever their lengths."""
    for dimension in reversed(range(1, len(meets))):
        lengths = {axis: extents.expected(piece.shape[axis]) for axis in _free_axes(piece)}
        parallel = [axis for axis in lengths if piece.kinds[axis] is AxisKind.PARALLEL]
        is_many = not at_most(product(lengths.values()), _MANY_POINTS)
        is_several = meets[dimension] and not at_most(
            product(lengths[axis] for axis in parallel), _FEW_POINTS
        )
        if dimension not in piece.mapped and (is_many or is_several):
            axis = max(reversed(parallel or list(lengths)), key=lambda axis: min(lengths[axis], _MANY_POINTS))
            piece = _mapping(piece, dimension, axis)
    return piece
