"""From a loop to the one kernel that runs it, for a given mesh.

``rows`` gives moving rows buffers of their own, ``sharding`` gives axes to dimensions, and ``partials`` finds
the sums that can wait. ``costs`` then proposes meshes. For one of them, ``tiers`` promotes buffers,
``localise`` makes a thread's tasks, ``barriers`` and ``prefetch`` order them, and ``lower`` writes the IR.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from scanengine.gpu.device import Limits
from scanengine.gpu.kernels import CudaKernel
from scanengine.gpu.persistent import costs
from scanengine.gpu.persistent.barriers import Barrier, place_barriers, team_dimensions
from scanengine.gpu.persistent.extents import Extents
from scanengine.gpu.persistent.layout import Layout
from scanengine.gpu.persistent.localise import Localised
from scanengine.gpu.persistent.lower import Report, Schedule, StepsLowering
from scanengine.gpu.persistent.partials import partial_sums
from scanengine.gpu.persistent.pieces import Piece, Purpose, rebuilt, with_trips
from scanengine.gpu.persistent.prefetch import pipeline_for
from scanengine.gpu.persistent.products import MOST_FRAGMENTS_IN_REGISTERS, ResidentProduct
from scanengine.gpu.persistent.rows import with_own_rows
from scanengine.gpu.persistent.sharding import shard
from scanengine.gpu.persistent.tiers import Tier
from scanengine.gpu.printer import padded_bytes
from scanengine.graph.dtypes import INDEX
from scanengine.graph.sizes import Substitution, floor_divide
from scanengine.loopir import ir
from scanengine.loopir.builder import Builder
from scanengine.loopir.walk import free_in, statements_in
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import Fail, Loop, Statement, assigned_in, flattened
from scanengine.lowering.views import Buffer, Source, Variable
from scanengine.perform import MAX_KERNEL_ARGUMENTS

MOST_RANGE_STEPS = 1 << 15
_EXCHANGE_BYTES = 8192
"""Shared memory that is left for allreduces."""


class Range(NamedTuple):
    """The steps of one launch."""

    begin: Variable
    end: Variable
    most_steps: Variable
    """Those of every range but the last."""


@dataclass(frozen=True)
class Plan:
    kernel: CudaKernel
    range: Range
    report: Report
    control: Buffer
    """Memory that is zeroed before each range."""
    reserved: Sequence[Buffer]
    before: Sequence[Kernel]
    after: Sequence[Kernel]
    """What must be launched before the loop and after it."""
    cycles: float
    """Of a step, at the sizes expected."""
    grid_barriers: int
    allreduces: int
    """Those across blocks."""
    unrolled: int
    """The steps in one pass through the loop's code."""

    def describe(self) -> str:
        _, blocks, threads, resident = self.kernel
        count = f"{blocks} block(s)" if isinstance(blocks, int) else "as many blocks as the call needs"
        grid = f"one kernel of {count}, each of {threads} thread(s)"
        if not resident:
            return f"rows: {grid}, which never wait for each other"
        meetings = f"{self.grid_barriers} grid barrier(s) and {self.allreduces} allreduce(s) across blocks"
        return f"cooperative: {grid}; {meetings}"


class Planner:
    def __init__(self, loop: Loop, extents: Extents, limits: Limits, first_guard: int) -> None:
        self._extents, self._limits = extents, limits
        self._range, self._steps = Range(Variable(), Variable(), Variable()), ir.Var(most=MOST_RANGE_STEPS)
        begin, steps = self._range.begin.size, self._steps.size
        part = replace(
            loop, first=loop.first + (loop.count - begin - steps if loop.reverse else begin), count=steps
        )
        guards = [each for each in flattened(loop.body) if isinstance(each, Fail)]
        self._report = Report(assigned_in(loop.body), guards, first_guard, loop.stop != 0)
        self.sharding = shard(with_own_rows(part, extents), extents)
        self._partial = [partial_sums(self.sharding, at) for at in range(len(self.sharding.lengths))]

    def estimates(self) -> list[costs.Estimate]:
        """The most promising first."""
        return costs.estimates(self.sharding, self._partial, self._limits)

    def plan(self, estimate: costs.Estimate) -> Plan | str:
        """A plan, or why there is none."""
        extents, limits = self._extents, self._limits
        layout = Layout(self.sharding.lengths, estimate.divisions, extents)
        statements, products = self._with_products(layout)
        on_chip = [(x.fragments, not x.is_in_registers) for x in products.values()]
        on_chip += [(each.sums, True) for each in products.values()]
        room = (
            limits.shared_bytes
            - _EXCHANGE_BYTES
            - sum(padded_bytes(x) for x, is_shared in on_chip if is_shared)
        )
        prologue = Builder()
        prologue.emit(ir.Let(self._steps, ir.Index(self._range.end.size - self._range.begin.size)))
        ranges = floor_divide(self._range.begin.size, self._range.most_steps.size)
        turn, at_start = ranges - 2 * floor_divide(ranges, 2), Substitution({self._range.begin: 0})
        local = Localised(self.sharding.of(statements), layout, products, self._partial, room, turn, at_start)
        on_chip += [
            (x.buffer, tier is Tier.SHARED)
            for each in local.tiers.copies.values()
            for tier, x in each.items()
        ]
        for buffer, is_shared in on_chip:
            prologue.emit(ir.Alloc(buffer, is_shared))
        for each in products.values():
            prologue.emit(each.loading())

        schedule = self._schedule(statements, local, {buffer for buffer, _ in on_chip}, bool(products))
        most_blocks = math.prod(each.blocks for each in estimate.divisions)
        control = Buffer(INDEX, (0,), "loop control", self.sharding.steps.loop.origin)
        lowering = StepsLowering(layout.mesh, schedule, self._report, control, most_blocks)
        function = lowering.function(prologue.finish())
        control.shape = (lowering.words.taken,)
        grid_barriers = [*schedule.barriers.values()].count(Barrier.GRID)
        is_cooperative = bool(grid_barriers or lowering.allreduce.across_blocks)
        if is_cooperative and (
            extents.most(layout.mesh.blocks) is None
            or not self._can_be_resident(most_blocks, layout.mesh.threads)
        ):
            return "its blocks would wait for each other, and cannot all be resident"
        if reason := _excess(function, limits):
            return reason
        kernel = CudaKernel(function, layout.mesh.blocks, layout.mesh.threads, most_blocks * is_cooperative)
        reserved = [*self.sharding.steps.reserved, *local.reserved]
        cycles = estimate.cycles + self._barrier_cycles(schedule)
        [loop] = [each for each in statements if isinstance(each, Loop)]
        counts = (grid_barriers, lowering.allreduce.across_blocks, schedule.pipelines[loop].steps)
        return Plan(
            kernel, self._range, self._report, control, reserved, local.before, local.after, cycles, *counts
        )

    def _with_products(self, layout: Layout) -> tuple[list[Statement], dict[Piece, ResidentProduct]]:
        products: dict[Piece, ResidentProduct] = {}

        def expanded(piece: Statement) -> list[Statement]:
            if not (isinstance(piece, Piece) and piece.purpose is Purpose.RESIDENT_PRODUCT):
                return [piece]
            free = MOST_FRAGMENTS_IN_REGISTERS - sum(each.fragments_taken for each in products.values())
            product = ResidentProduct(piece, layout, self._extents, free)
            products[product.start] = product
            return [product.start, product.finish]

        return rebuilt(self.sharding.steps.statements, expanded), products

    def _schedule(
        self, statements: Sequence[Statement], local: Localised, on_chip: set[Source], has_products: bool
    ) -> Schedule:
        uses, work = local.uses, dict(local.work)
        barriers = place_barriers(statements, uses)
        is_long = has_products or Barrier.GRID in barriers.values()
        pipelines = {
            each: pipeline_for(each, work, on_chip, {*self._report.variables}, is_long)
            for each in flattened(statements)
            if isinstance(each, Loop)
        }
        return Schedule(
            statements, work, pipelines, barriers, team_dimensions(x for each in uses.values() for x in each)
        )

    def _can_be_resident(self, blocks: int, threads: int) -> bool:
        limits, each = self._limits, -(-blocks // self._limits.multiprocessors)
        fits = (
            each <= limits.blocks_per_multiprocessor
            and each * max(threads, 32) <= limits.threads_per_multiprocessor
        )
        return fits and bool(limits.launches_cooperatively)

    def _barrier_cycles(self, schedule: Schedule) -> int:
        [loop] = [each for each in schedule.statements if isinstance(each, Loop)]
        each = {Barrier.NONE: 0, Barrier.BLOCK: costs.BLOCK_BARRIER, Barrier.GRID: costs.GRID_BARRIER}
        counted = with_trips(loop.body, self._extents.expected)
        return sum(
            each[schedule.barriers.get(x, Barrier.NONE)] * self._extents.expected(n) for x, n in counted
        )


def _excess(function: ir.Function, limits: Limits) -> str | None:
    shared = (
        each.buffer for each in statements_in(function.body) if isinstance(each, ir.Alloc) and each.is_shared
    )
    if sum(map(padded_bytes, shared)) > limits.shared_bytes:
        return f"it needs more than the {limits.shared_bytes:,} bytes of shared memory that a block can have"
    return "it has more operands than a kernel can" if len(free_in(function)) > MAX_KERNEL_ARGUMENTS else None
