"""Combining the values of threads along dimensions of a mesh, so that each of them has the same result.

Lanes of a warp trade by shuffles, warps through shared memory, and blocks through mailboxes in global
memory (see ``sync.cuh``). Shared memory and mailboxes have two copies, used in turn: a thread that
is a round ahead then overwrites nothing that another has still to read.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from scanengine.gpu.mesh import Mesh, ravel
from scanengine.graph.sizes import Size, floor_divide, less, total
from scanengine.loopir import ir
from scanengine.loopir.builder import Builder
from scanengine.loopir.reductions import combined, identity
from scanengine.lowering.kernel import Store
from scanengine.lowering.views import Buffer

SYNC_BLOCK = ir.Call(ir.Routine("sync_block"), ())
_MOST_ROUNDS = 2**31 - 2
_POLLED_AT_ONCE = 16


class ThreadPartials(NamedTuple):
    array: Buffer
    """A thread's own, for some results of `store`."""
    store: Store
    across_blocks: Sequence[int]


class Mailboxes:
    """Hands out words of `memory`, which holds zeros when a kernel starts."""

    def __init__(self, memory: Buffer, taken: int, most_blocks: int) -> None:
        self.memory, self.taken, self.most_blocks = memory, taken, most_blocks

    def take(self, words: int) -> int:
        self.taken += words
        return self.taken - words


class MeshAllreduce:
    def __init__(self, mesh: Mesh, mailboxes: Mailboxes | None = None) -> None:
        self._mesh, self._mailboxes = mesh, mailboxes
        self.declarations = Builder()
        """What must come before all that was emitted."""

    def emit(self, out: Builder, totals: Sequence[ThreadPartials], dimensions: Sequence[int]) -> None:
        """Every thread of the mesh must get here."""
        mesh = self._mesh
        if bits := [bit for each in dimensions for bit in mesh.lane_bits(each)]:
            for each in totals:
                with out.unrolled(each.array.count) as at:
                    out.emit(
                        ir.Store(each.array, at, _shuffled(out, each.store, ir.Load(each.array, at), bits))
                    )
        if mesh.thread_number(dimensions)[1] != 1 << len(bits):
            self._across_warps(out, totals, dimensions)
        for dimension in dimensions:
            if shared := [each for each in totals if dimension in each.across_blocks]:
                self._across_blocks(out, shared, dimensions, dimension)

    def _next_round(self, out: Builder) -> tuple[Size, Size]:
        """Its number, from 1 on, and the copy that it uses."""
        self.declarations.emit(ir.Let(count := ir.Var(most=_MOST_ROUNDS), ir.Index(0)))
        out.emit(ir.Set(count, ir.Index(count.size + 1)))
        return count.size, out.index(count.size - 2 * floor_divide(count.size, 2), 1)

    def _lane_and_warp(self, out: Builder, dimension: int) -> tuple[Size, Size]:
        lanes, at = 1 << len(self._mesh.lane_bits(dimension)), self._mesh.thread_at[dimension]
        warps = self._mesh.dimensions[dimension].threads // lanes
        warp = out.index(floor_divide(at, lanes), warps - 1) if warps > 1 else 0
        return out.index(at - warp * lanes, lanes - 1), warp

    def _across_warps(
        self, out: Builder, totals: Sequence[ThreadPartials], dimensions: Sequence[int]
    ) -> None:
        mesh, (_, copy) = self._mesh, self._next_round(out)
        lanes, warps = zip(*(self._lane_and_warp(out, each) for each in dimensions), strict=True)
        counts = [mesh.dimensions[each].threads >> len(mesh.lane_bits(each)) for each in dimensions]
        (warp, parts), (column, columns) = (
            ravel(zip(warps, counts, strict=True)),
            mesh.thread_number(mesh.others(dimensions)),
        )
        assert isinstance(parts, int)
        exchanges = []
        for array, _, _ in totals:
            exchange = Buffer(array.dtype, (2, array.count, parts, columns), "exchange", array.origin)
            self.declarations.emit(ir.Alloc(exchange, is_shared=True))
            exchanges.append(exchange)

        def place(array: Buffer, at: Size, part: Size) -> Size:
            return ((copy * array.count + at) * parts + part) * columns + column

        with out.only_if(less(total(lanes), 1)):
            for (array, _, _), exchange in zip(totals, exchanges, strict=True):
                with out.unrolled(array.count) as at:
                    out.emit(ir.Store(exchange, place(array, at, warp), ir.Load(array, at)))
        out.emit(SYNC_BLOCK)
        for (array, store, _), exchange in zip(totals, exchanges, strict=True):
            with out.unrolled(array.count) as at:
                result = out.let(ir.Load(exchange, place(array, at, 0)))
                with out.unrolled(parts - 1) as part:
                    term = out.let(ir.Load(exchange, place(array, at, part + 1)))
                    out.emit(ir.Set(result, combined(store, result, term)))
                out.emit(ir.Store(array, at, result))

    def _across_blocks(
        self, out: Builder, totals: Sequence[ThreadPartials], reduced: Sequence[int], dimension: int
    ) -> None:
        """One thread of each block publishes a result. Then the lanes along `dimension` fetch all of them."""
        mesh, mailboxes, (epoch, copy) = self._mesh, self._mailboxes, self._next_round(out)
        assert mailboxes, "only a cooperative launch has them"
        (group, _), (column, columns) = (
            mesh.block_number(mesh.others([dimension])),
            mesh.thread_number(mesh.others(reduced)),
        )
        blocks, starts = mesh.dimensions[dimension].blocks, []
        for array, _, _ in totals:
            words = -(-array.dtype.itemsize // 4)
            stride = array.count * columns * words
            assert isinstance(stride, int)
            first = mailboxes.take(2 * mailboxes.most_blocks * stride)
            start = first + (copy * mailboxes.most_blocks + group * blocks) * stride + column * words
            starts.append((start, columns * words, stride))
            with out.only_if(mesh.is_first(reduced)), out.unrolled(array.count) as at:
                own = ir.Address(
                    mailboxes.memory, start + at * columns * words + mesh.block_at[dimension] * stride
                )
                out.emit(ir.Call(ir.Routine("publish"), (own, epoch, ir.Address(array, at))))
        for each, (start, spacing, stride) in zip(totals, starts, strict=True):
            with out.unrolled(each.array.count) as at:
                result = self._gather(
                    out, each, dimension, ir.Address(mailboxes.memory, start + at * spacing), stride, epoch
                )
                out.emit(
                    ir.Store(each.array, at, _shuffled(out, each.store, result, mesh.lane_bits(dimension)))
                )

    def _gather(
        self,
        out: Builder,
        totals: ThreadPartials,
        dimension: int,
        first: ir.Address,
        stride: int,
        epoch: Size,
    ) -> ir.Var:
        """Combine this lane's share of the mailboxes from `first` on."""
        lanes, blocks = 1 << len(self._mesh.lane_bits(dimension)), self._mesh.dimensions[dimension].blocks
        assert isinstance(blocks, int)
        share = -(-blocks // lanes)
        chunks = -(-share // _POLLED_AT_ONCE)
        count, (lane, _) = -(-share // chunks), self._lane_and_warp(out, dimension)
        result = out.let(identity(totals.store, totals.array.dtype))
        with out.loop(0, chunks, most=chunks - 1) if chunks > 1 else nullcontext(0) as done:
            values, start = out.alloc(result.dtype, count, "received"), lane + done * count * lanes
            is_whole = chunks * count * lanes == blocks
            receive = ir.Routine("receive", constants=(count, lanes, stride, blocks, int(is_whole)))
            out.emit(ir.Call(receive, (first, start, epoch, ir.Address(values, 0))))
            with out.unrolled(values.count) as at, out.only_if(is_whole or less(start + at * lanes, blocks)):
                out.emit(ir.Set(result, combined(totals.store, result, out.let(ir.Load(values, at)))))
        return result


def _shuffled(out: Builder, store: Store, value: ir.Expr, bits: Sequence[int]) -> ir.Expr:
    """A butterfly, after which every lane has combined the same pairs."""
    for bit in bits:
        value = out.let(value)
        other = out.let(ir.Apply("shuffle_xor", value.dtype, (ir.Index(bit), value)))
        value = combined(store, value, other)
    return value
