"""Choosing how a loop runs: as one kernel (*rows*, or *cooperative* if its blocks meet), or as launches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from scanengine.gpu.device import Limits
from scanengine.gpu.persistent.costs import Estimate
from scanengine.gpu.persistent.extents import Extents
from scanengine.gpu.persistent.pieces import with_trips
from scanengine.gpu.persistent.plan import MOST_RANGE_STEPS, Plan, Planner
from scanengine.graph.sizes import Atom, Size, floor_divide, less, maximum, minimum, product, total
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import Fail, Loop, Product, Reserve, assigned_in, flattened
from scanengine.perform import MAX_KERNEL_ARGUMENTS

_LAUNCH_CYCLES = 3500
_OPERATIONS_PER_CYCLE = 64
"""Of one multiprocessor."""
_RANGE_MILLISECONDS = 60
"""Between two looks for Ctrl-C, and far below the two seconds that a display's watchdog allows."""
_LONGEST_STEP = 8
"""In ranges."""
_MOST_STATEMENTS = 2000
_PLANS_TRIED = 4

_forced: ContextVar[str | None] = ContextVar("forced", default=None)


@contextmanager
def only(schedule: str) -> Iterator[None]:
    """For tests and benchmarks: loops compiled meanwhile take `schedule` if they can.

    One whose blocks have no reason to meet is never cooperative.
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


def choose(loop: Loop, limits: Limits, caps: Mapping[Atom, int], first_guard: int) -> Choice:
    """For calls in which each of the dims in `caps` is at most its number."""
    extents, forced = Extents(loop, caps), _forced.get()
    if obstacle := "it was asked for" if forced == "launches" else _obstacle(loop, extents):
        return Choice(None, obstacle)
    plan = _best_plan(Planner(loop, extents, limits, first_guard), limits, forced)
    if isinstance(plan, str):
        return Choice(None, plan)
    launches = _launch_cycles(loop, extents, limits)
    if plan.cycles > launches and not forced:
        return Choice(None, "they are estimated to be faster than one kernel")

    # The estimate is for the sizes expected. A call scales it by its own work.
    expected = extents.expected(_work(loop, extents.expected))
    real = _work(loop, lambda size: extents.most(size) or extents.fixed_bound(size) or 0)
    room = int(_RANGE_MILLISECONDS * limits.kilohertz * expected / plan.cycles)
    steps = maximum(minimum(floor_divide(room, real), MOST_RANGE_STEPS), 1)
    condition = less(real, _LONGEST_STEP * room + 1) if _has_inner_loops(loop) else 1
    if plan.kernel.blocks == 1 and not forced:  # a large step would leave all but one multiprocessor idle
        widest = _work(
            loop, lambda size: extents.most(size) or extents.fixed_bound(size) or 0, extents.expected
        )
        condition *= less(widest, int(expected * launches / plan.cycles) + 1)
    if condition == 0:
        return Choice(None, "one step would take too long to go without a look for Ctrl-C")
    return Choice(
        plan,
        "it was asked for" if forced else "it is estimated to be the fastest that fits",
        steps,
        condition,
    )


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
        if isinstance(each, Kernel | Product) and None in map(extents.fixed_bound, each.shape):
            return "its kernels change size from step to step, with no bound that is known before the first"
    facts = [len(each.facts) for each in statements if isinstance(each, Fail)]
    is_wordy = max(facts, default=0) + len(assigned_in(loop.body)) >= MAX_KERNEL_ARGUMENTS
    return "it has more variables than a kernel can report" if is_wordy else None


def _best_plan(planner: Planner, limits: Limits, forced: str | None) -> Plan | str:
    """Branch and bound: an estimate lacks only the barriers that a whole plan shows to be needed."""
    estimates = planner.estimates()
    if forced:
        wanted = [each for each in estimates if each.has_coupled_blocks == (forced == "cooperative")]
        estimates = wanted or estimates * (forced == "cooperative")
    best: Plan | str = (
        f"the weights do not fit {limits.multiprocessors} blocks of {limits.shared_bytes:,} bytes"
    )
    for tried, estimate in enumerate(estimates):
        if isinstance(best, Plan) and (tried >= _PLANS_TRIED or _bound(estimate) >= best.cycles):
            break
        plan = planner.plan(estimate)
        if isinstance(best, str) or (isinstance(plan, Plan) and plan.cycles < best.cycles):
            best = plan
    return best


def _bound(estimate: Estimate) -> float:
    return estimate.cycles + estimate.least_barriers


def _work(loop: Loop, length: Callable[[Size], Size], trips: Callable[[Size], Size] | None = None) -> Size:
    """The points of one step, if axes have `length` of their sizes, and inner loops `trips` of theirs."""
    counted = with_trips(loop.body, trips or length)
    return 1 + total(n * product(map(length, x.shape)) for x, n in counted if isinstance(x, Kernel | Product))


def _launch_cycles(loop: Loop, extents: Extents, limits: Limits) -> float:
    rate = _OPERATIONS_PER_CYCLE * limits.multiprocessors
    return _LAUNCH_CYCLES + sum(
        extents.expected(trips) * (_LAUNCH_CYCLES + extents.expected(each.work) / rate)
        for each, trips in with_trips(loop.body, extents.expected)
        if isinstance(each, Kernel | Product)
    )
