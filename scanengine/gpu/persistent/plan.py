"""From a loop to the one kernel that runs it, for a given mesh.

``contraction`` gives moving rows buffers of their own, ``sharding`` gives axes to dimensions, and
``partials`` finds the sums that can wait. ``costs`` then proposes meshes. For one of them,
``tiers`` promotes buffers, ``localise`` makes a thread's tasks, ``barriers`` and ``prefetch`` order them,
and ``lower`` writes the IR.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from scanengine.gpu.device import Limits
from scanengine.gpu.launches import CudaKernel
from scanengine.gpu.mesh import WARP, Mesh
from scanengine.gpu.persistent import costs
from scanengine.gpu.persistent.barriers import Barrier, group_dimensions, place_barriers
from scanengine.gpu.persistent.contraction import contract_rows
from scanengine.gpu.persistent.extents import Extents
from scanengine.gpu.persistent.layout import Layout
from scanengine.gpu.persistent.localise import Localised, Range
from scanengine.gpu.persistent.lower import RangeReport, Schedule, StepsLowering
from scanengine.gpu.persistent.partials import partial_sums
from scanengine.gpu.persistent.prefetch import pipeline_for
from scanengine.gpu.persistent.products import MOST_FRAGMENTS_IN_REGISTERS, ResidentProduct
from scanengine.gpu.persistent.sharding import shard
from scanengine.gpu.persistent.step_kernels import Purpose, StepKernel, rebuilt, with_trips
from scanengine.gpu.printer import padded_bytes
from scanengine.graph.dtypes import INDEX
from scanengine.loopir import ir
from scanengine.loopir.walk import free_in, statements_in
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import Fail, Loop, Statement, assigned_in, flattened
from scanengine.lowering.views import Buffer, Variable
from scanengine.perform import MAX_KERNEL_ARGUMENTS

MOST_RANGE_STEPS = 1 << 15
_EXCHANGE_BYTES = 32
"""Shared memory that is left for each thread's allreduces."""
_LONGEST_KERNEL = 20_000
_BUSY_THREADS = 512
"""So many keep a multiprocessor busy."""
_BARRIER_CYCLES = {Barrier.BLOCK: costs.BLOCK_BARRIER, Barrier.GRID: costs.GRID_BARRIER}


@dataclass(frozen=True)
class Plan:
    kernel: CudaKernel
    range: Range
    report: RangeReport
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
    """Those across blocks. Both count places in a step's code."""

    def describe(self) -> str:
        _, blocks, threads, resident = self.kernel
        count = f"{blocks} block(s)" if isinstance(blocks, int) else "as many blocks as the call needs"
        grid = f"one kernel of {count}, each of {threads} thread(s)"
        if not resident:
            return f"rows: {grid}, which never wait for each other"
        meetings = f"{self.grid_barriers} grid barrier(s) and {self.allreduces} allreduce(s) across blocks"
        return f"cooperative: {grid}; {meetings}"


class Planner:
    def __init__(self, loop: Loop, extents: Extents, limits: Limits, first_guard: int, share: float) -> None:
        """Plans count on that `share` of a thread's registers."""
        self._extents, self._limits, self._share = extents, limits, share
        self._range, self._steps = Range(Variable(), Variable(), Variable()), ir.Var(most=MOST_RANGE_STEPS)
        begin, steps = self._range.begin.size, self._steps.size
        part = replace(
            loop, first=loop.first + (loop.count - begin - steps if loop.reverse else begin), count=steps
        )
        guards = [each for each in flattened(loop.body) if isinstance(each, Fail)]
        self._report = RangeReport(assigned_in(loop.body), guards, first_guard, loop.stop != 0)
        self.sharding = shard(contract_rows(part, extents), extents)
        self._partial = [partial_sums(self.sharding, at) for at in range(len(self.sharding.lengths))]

    def estimates(self) -> list[costs.Estimate]:
        """The most promising first."""
        return costs.estimates(self.sharding, self._partial, self._limits, self._share)

    def plan(self, estimate: costs.Estimate) -> Plan | str:
        """A plan, or why there is none."""
        layout = Layout(self.sharding.lengths, estimate.partitions, self._extents)
        mesh, blocks = layout.mesh, math.prod(each.blocks for each in estimate.partitions)
        statements, products = self._with_products(layout)
        room = self._shared_room(blocks, mesh.threads, estimate.has_coupled_blocks)
        local = Localised(self.sharding.of(statements), layout, products, self._partial, room, self._range)
        schedule = self._schedule(statements, local, has_products=bool(products))
        control = Buffer(INDEX, (0,), "loop control", self.sharding.steps.loop.origin)
        lowering = StepsLowering(mesh, schedule, self._report, control, blocks)
        function = lowering.function((
            ir.Let(self._steps, ir.Index(self._range.end.size - self._range.begin.size)),
            *(ir.Alloc(buffer, is_shared) for buffer, is_shared in local.on_chip.items()),
            *(each.loading() for each in products.values()),
        ))  # fmt: skip
        control.shape = (lowering.words.taken,)

        is_cooperative = bool(schedule.allreduces or Barrier.GRID in schedule.barriers.values())
        if is_cooperative and not self._can_be_resident(mesh, blocks):
            return "its blocks would wait for each other, and cannot all be resident"
        kernel = CudaKernel(function, mesh.blocks, mesh.threads, blocks * is_cooperative)
        return _excess(kernel, self._limits) or Plan(
            kernel=kernel,
            range=self._range,
            report=self._report,
            control=control,
            reserved=[*self.sharding.steps.reserved, *local.reserved],
            before=local.before,
            after=local.after,
            cycles=estimate.cycles + sum(_BARRIER_CYCLES[x] * n for x, n in self._barriers_of_step(schedule)),
            grid_barriers=sum(x is Barrier.GRID for x, _ in self._barriers_of_step(schedule)),
            allreduces=schedule.allreduces,
        )

    def _shared_room(self, blocks: int, threads: int, are_coupled: bool) -> int:
        """The bytes of shared memory that a block may fill, and still leave room for its neighbours."""
        limits, neighbours = self._limits, -(-blocks // self._limits.multiprocessors)
        neighbours = (
            neighbours if are_coupled else min(neighbours, max(_BUSY_THREADS // max(threads, WARP), 1))
        )
        share = limits.shared_bytes_per_multiprocessor // neighbours - costs.RESERVED_SHARED_BYTES
        return min(share, limits.shared_bytes) - _EXCHANGE_BYTES * threads

    def _with_products(self, layout: Layout) -> tuple[list[Statement], dict[StepKernel, ResidentProduct]]:
        products: dict[StepKernel, ResidentProduct] = {}

        def expanded(kernel: Statement) -> list[Statement]:
            if not (isinstance(kernel, StepKernel) and kernel.purpose is Purpose.RESIDENT_PRODUCT):
                return [kernel]
            free = MOST_FRAGMENTS_IN_REGISTERS - sum(each.fragments_taken for each in products.values())
            product = ResidentProduct(kernel, layout, self._extents, free)
            products[product.start] = product
            return [product.start, product.finish]

        return rebuilt(self.sharding.steps.statements, expanded), products

    def _schedule(self, statements: Sequence[Statement], local: Localised, *, has_products: bool) -> Schedule:
        barriers, work = place_barriers(statements, local.uses), dict(local.work)
        is_long, varying = has_products or Barrier.GRID in barriers.values(), {*self._report.variables}
        pipelines = {
            each: pipeline_for(each, work, {*local.on_chip}, varying, is_long, self._share)
            for each in flattened(statements)
            if isinstance(each, Loop)
        }
        group = group_dimensions(use for each in local.uses.values() for use in each)
        return Schedule(statements, work, local.on_chip, pipelines, barriers, group)

    def _can_be_resident(self, mesh: Mesh, blocks: int) -> bool:
        limits, each = self._limits, -(-blocks // self._limits.multiprocessors)
        most = min(
            limits.blocks_per_multiprocessor, limits.threads_per_multiprocessor // max(mesh.threads, WARP)
        )
        return (
            bool(limits.launches_cooperatively)
            and each <= most
            and self._extents.most(mesh.blocks) is not None
        )

    def _barriers_of_step(self, schedule: Schedule) -> list[tuple[Barrier, int]]:
        """Each with how often a step is expected to pass it."""
        [loop], expected = [x for x in schedule.statements if isinstance(x, Loop)], self._extents.expected
        counted = with_trips(loop.body, expected)
        return [(schedule.barriers[x], expected(trips)) for x, trips in counted if x in schedule.barriers]


def _excess(kernel: CudaKernel, limits: Limits) -> str | None:
    allocations = (each for each in statements_in(kernel.function.body) if isinstance(each, ir.Alloc))
    if sum(padded_bytes(each.buffer) for each in allocations if each.is_shared) > limits.shared_bytes:
        return f"it needs more than the {limits.shared_bytes:,} bytes of shared memory that a block can have"
    if kernel.length > _LONGEST_KERNEL:
        return "one kernel would be so long as to take minutes to compile"
    if len(free_in(kernel.function)) > MAX_KERNEL_ARGUMENTS:
        return "it has more operands than a kernel can"
    return None
