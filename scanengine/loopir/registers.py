"""Strip-mining vector loops of known length, so that their accumulators are vector registers.

Left to itself, GCC keeps a tile of sums in memory, and adds up the lanes of a reduction one by one.
"""

from __future__ import annotations

from dataclasses import replace

from scanengine.graph.origin import current_origin
from scanengine.graph.sizes import Size
from scanengine.loopir.builder import call, number
from scanengine.loopir.ir import (
    Alloc,
    Apply,
    Block,
    For,
    Function,
    Load,
    Set,
    Statement,
    Store,
    SumOfLanes,
    Var,
)
from scanengine.loopir.partition import Target
from scanengine.loopir.walk import Copier, cost_of, rewrite, statements_in
from scanengine.lowering.views import Buffer

_MOST_STRIPS = 8
_BUDGET = 160


def keep_in_registers(function: Function, target: Target) -> Function:
    tiles = {each.buffer for each in statements_in(function.body) if isinstance(each, Alloc)}

    def strip_mined(loop: Statement) -> Block | None:
        if not (
            isinstance(loop, For) and loop.is_vector and isinstance(trips := loop.stop - loop.start, int)
        ):
            return None
        if loop.reductions:
            return _summed_by_lane(loop, trips, target)
        written = [each.buffer for each in loop.body if isinstance(each, Store) and each.buffer in tiles]
        lanes = target.vector_bytes // written[0].dtype.itemsize if written else trips
        return _strips(loop, trips, lanes) if _can_unroll(loop, trips, lanes) else None

    return replace(function, body=rewrite(function.body, strip_mined))


def _can_unroll(loop: For, trips: int, lanes: int) -> bool:
    return lanes < trips <= _MOST_STRIPS * lanes and -(-trips // lanes) * cost_of(loop.body) <= _BUDGET


def _strip(loop: For, first: Size, count: int, sums: dict[Var, Buffer]) -> For:
    """`count` iterations of `loop`, each of which adds to its own lane of `sums`."""

    def by_lane(statement: Statement) -> Block | None:
        match statement:
            case Set(Var() as total, Apply("add", _, (_, term))) if total in sums:
                return (Store(sums[total], lane.size, call("add", Load(sums[total], lane.size), term)),)
        return None

    lane = Var()
    body = Copier({loop.counter: loop.start + first + lane.size}).block(loop.body)
    return For(lane, 0, count, rewrite(body, by_lane), is_vector=True)


def _strips(loop: For, trips: int, lanes: int, sums: dict[Var, Buffer] | None = None) -> Block:
    return tuple(_strip(loop, at, min(lanes, trips - at), sums or {}) for at in range(0, trips, lanes))


def _summed_by_lane(loop: For, trips: int, target: Target) -> Block | None:
    totals = [total for kind, total in loop.reductions if kind == "sum" and total.dtype.kind == "f"]
    if len(totals) < len(loop.reductions) or trips < 4:
        return None
    lanes = min(target.vector_bytes // min(x.dtype.itemsize for x in totals), 1 << trips.bit_length() - 1)
    sums = {x: Buffer(x.dtype, (lanes,), "lanes", current_origin()) for x in totals}
    if _can_unroll(loop, trips, lanes) or trips < 2 * lanes:
        strips = _strips(loop, trips, lanes, sums)
    elif trips % lanes == 0:
        strips = (For(each := Var(), 0, trips // lanes, (_strip(loop, each.size * lanes, lanes, sums),)),)
    else:
        return None
    return (
        *map(Alloc, sums.values()),
        *_zeroed(list(sums.values()), lanes),
        *strips,
        *(Set(x, call("add", x, SumOfLanes(sums[x]))) for x in totals),
    )


def _zeroed(buffers: list[Buffer], lanes: int) -> Block:
    lane = Var()
    return (
        For(lane, 0, lanes, tuple(Store(x, lane.size, number(0, x.dtype)) for x in buffers), is_vector=True),
    )
