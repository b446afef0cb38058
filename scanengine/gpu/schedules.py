"""Choosing how a loop runs: as one kernel (*rows*, or *cooperative* if its blocks meet), or as launches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from scanengine.gpu.device import Limits
from scanengine.gpu.persistent.costs import MEMORY_BYTES
from scanengine.gpu.persistent.extents import Extents
from scanengine.gpu.persistent.plan import MOST_RANGE_STEPS, Plan, Planner
from scanengine.gpu.persistent.step_kernels import with_trips
from scanengine.graph.dtypes import FLOAT64
from scanengine.graph.sizes import Atom, Size, floor_divide, less, maximum, minimum, product, total
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import Fail, Loop, MatmulCall, Reserve, assigned_in, buffers_of, flattened
from scanengine.perform import MAX_KERNEL_ARGUMENTS

_LAUNCH_CYCLES = 3500
_OPERATIONS_PER_CYCLE = 64
"""Of one multiprocessor."""
_RANGE_MILLISECONDS = 100
"""Between two looks for Ctrl-C."""
_WATCHED_MILLISECONDS = 20
"""Where a watchdog kills a kernel after two seconds or so. The estimate may be far too low."""
_LONGEST_STEP = 8
"""In ranges."""
_MOST_STATEMENTS = 2000
_PLANS_TRIED = 4
_SHARE_AFTER_SPILL = 0.6
"""Of the registers that the plan before counted on."""

_forced: ContextVar[str | None] = ContextVar("forced", default=None)


@contextmanager
def only(schedule: str) -> Iterator[None]:
    """For tests and benchmarks: loops compiled meanwhile take `schedule` if they can.

    ``"one kernel"`` is rows or cooperative. A loop whose blocks have no reason to meet is never cooperative.
    """
    token = _forced.set(schedule)
    try:
        yield
    finally:
        _forced.reset(token)


class Choice(NamedTuple):
    plan: Plan | None
    """None for launches."""
    reason: str
    range_steps: Size = 0
    condition: Size = 1
    """Whether a call's steps are small enough for the plan."""


class Restriction(NamedTuple):
    """What earlier plans for a loop have shown, once they were compiled."""

    spills: int = 0
    """How many of them spilled registers."""
    refusal: str | None = None
    """Why the loop must run as launches."""


def choose(
    loop: Loop, limits: Limits, caps: Mapping[Atom, int], first_guard: int, restriction: Restriction
) -> Choice:
    """For calls in which each of the dims in `caps` is at most its number."""
    extents, forced = Extents(loop, caps), _forced.get()
    if forced == "launches":
        return Choice(None, "it was asked for")
    if obstacle := restriction.refusal or _obstacle(loop, extents):
        return Choice(None, obstacle)
    planner = Planner(loop, extents, limits, first_guard, _SHARE_AFTER_SPILL**restriction.spills)
    if isinstance(plan := _best_plan(planner, limits, forced), str):
        return Choice(None, plan)
    advantage = _launch_cycles(loop, extents, limits) / plan.cycles
    if advantage < 1 and not forced:
        return Choice(None, "they are estimated to be faster than one kernel")

    def bound(size: Size) -> Size:
        return extents.most(size) or extents.fixed_bound(size) or 0

    # The estimate is for the sizes expected. A call scales it by its own work.
    expected, real = extents.expected(_work(loop, extents.expected)), _work(loop, bound)
    milliseconds = _WATCHED_MILLISECONDS if limits.has_watchdog else _RANGE_MILLISECONDS
    room = int(milliseconds * limits.kilohertz * expected / plan.cycles)
    condition = less(real, _LONGEST_STEP * room + 1) if _has_inner_loops(loop) else 1
    if plan.kernel.blocks == 1 and not forced:  # a large step would leave all but one multiprocessor idle
        condition *= less(_work(loop, bound, extents.expected), int(expected * advantage) + 1)
    if condition == 0:
        return Choice(None, "one step would take too long to go without a look for Ctrl-C")
    reason = "it was asked for" if forced else "it is estimated to be the fastest that fits"
    return Choice(plan, reason, maximum(minimum(floor_divide(room, real), MOST_RANGE_STEPS), 1), condition)


def _has_inner_loops(loop: Loop) -> bool:
    return any(isinstance(each, Loop) for each in flattened(loop.body))


def _obstacle(loop: Loop, extents: Extents) -> str | None:
    statements = list(flattened(loop.body))
    if len(statements) > _MOST_STATEMENTS:
        return "one kernel with so many parts would take long to compile"
    for each in statements:
        if isinstance(each, Reserve) and (each.keeps or None in map(extents.fixed_bound, each.buffer.shape)):
            return "its buffers change size from step to step, with no bound that is known before the first"
        if isinstance(each, Loop) and extents.fixed_bound(each.count) is None:
            return "a loop inside it has a length with no bound that is known before the first step"
        if isinstance(each, Kernel | MatmulCall) and None in map(extents.fixed_bound, each.shape):
            return "its kernels change size from step to step, with no bound that is known before the first"
    facts = [len(each.facts) for each in statements if isinstance(each, Fail)]
    is_wordy = max(facts, default=0) + len(assigned_in(loop.body)) >= MAX_KERNEL_ARGUMENTS
    return "it has more variables than a kernel can report" if is_wordy else None


def _best_plan(planner: Planner, limits: Limits, forced: str | None) -> Plan | str:
    """Branch and bound: an estimate lacks only the barriers that a whole plan shows to be needed."""
    estimates = planner.estimates()
    if forced in ("rows", "cooperative"):
        wanted = [each for each in estimates if each.has_coupled_blocks == (forced == "cooperative")]
        estimates = wanted or estimates * (forced == "cooperative")
    best: Plan | str = (
        f"the weights do not fit {limits.multiprocessors} blocks of {limits.shared_bytes:,} bytes"
    )
    for tried, estimate in enumerate(estimates):
        if isinstance(best, Plan) and (tried >= _PLANS_TRIED or estimate.at_least >= best.cycles):
            break
        plan = planner.plan(estimate)
        if isinstance(best, str) or (isinstance(plan, Plan) and plan.cycles < best.cycles):
            best = plan
    return best


def _work(loop: Loop, length: Callable[[Size], Size], trips: Callable[[Size], Size] | None = None) -> Size:
    """The points of one step, if axes have `length` of their sizes, and inner loops `trips` of theirs."""
    counted = with_trips(loop.body, trips or length)
    return 1 + total(
        n * product(map(length, x.shape)) for x, n in counted if isinstance(x, Kernel | MatmulCall)
    )


def _launch_cycles(loop: Loop, extents: Extents, limits: Limits) -> float:
    """Those of a step whose kernels are launched in turn."""

    def cycles(work: Kernel | MatmulCall) -> float:
        dtypes = [buffer.dtype for buffer in buffers_of(work)]
        rate = _OPERATIONS_PER_CYCLE * limits.multiprocessors
        slowdown = limits.float64_slowdown if FLOAT64 in dtypes else 1
        points = extents.expected(product(work.shape)) if isinstance(work, Kernel) else 0
        nbytes = sum(min(extents.expected(x.count), points) * x.dtype.itemsize for x in buffers_of(work))
        return _LAUNCH_CYCLES + max(extents.expected(work.work) * slowdown / rate, nbytes / MEMORY_BYTES)

    counted = with_trips(loop.body, extents.expected)
    each = (extents.expected(n) * cycles(x) for x, n in counted if isinstance(x, Kernel | MatmulCall))
    return _LAUNCH_CYCLES + sum(each)
