"""Strip-mining vector loops of known length, so that their sums are vector variables.

Left to itself, GCC adds up the lanes of a reduction one by one. It also keeps an array of sums in
memory once the loop reads another array on the stack, and then each addition waits for a store.
So a strip computes only its terms, into an array that lasts until they are added.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from scanengine.graph.sizes import Size
from scanengine.loopir.builder import Builder, call
from scanengine.loopir.ir import (
    Alloc,
    Apply,
    Block,
    Expr,
    For,
    Function,
    Load,
    Set,
    Statement,
    Store,
    Var,
    Zeros,
)
from scanengine.loopir.partition import Target
from scanengine.loopir.walk import Copier, cost_of, rewrite, statements_in, uses_of
from scanengine.lowering.views import Buffer

_MOST_STRIPS = 8
_BUDGET = 160
_NARROWEST = 4
"""Fewer terms than this are added one by one."""

_Sum = Var | Buffer
"""A total along the lanes, or a tile on the stack with a total for each lane."""


class Strip(NamedTuple):
    first: int
    lanes: int


def strips_of(count: int, lanes: int) -> list[Strip]:
    """Whole vectors, and then ever narrower ones."""
    strips = [Strip(first, lanes) for first in range(0, count - lanes + 1, lanes)]
    while (done := sum(strips[-1]) if strips else 0) < count:
        strips.append(Strip(done, 1 << (count - done).bit_length() - 1))
    return strips


def keep_in_registers(function: Function, target: Target) -> Function:
    tiles = {each.buffer for each in statements_in(function.body) if isinstance(each, Alloc)}

    def with_sums(loop: Statement) -> Block | None:
        match loop:
            case For(is_vector=True, reductions=[_, *_]):
                return _summed_along_lanes(loop, target)
            case For(is_vector=False, body=[*_, For(is_vector=True, start=0, reductions=[]) as inner]):
                return _summed_across_lanes(loop, inner, tiles, target)
        return None

    def with_other_tiles(loop: Statement) -> Block | None:
        """At constant indices, the C compiler can often keep a tile of maxima in registers."""
        if not (isinstance(loop, For) and loop.is_vector and not loop.reductions):
            return None
        written, trips = _tiles_written(loop, tiles), loop.stop - loop.start
        if not (written and isinstance(trips, int) and (lanes := _lanes(written, target)) < trips):
            return None
        strips = [Strip(first, min(lanes, trips - first)) for first in range(0, trips, lanes)]
        return tuple(_part_of(loop, *strip) for strip in strips) if _can_unroll(loop, len(strips)) else None

    return replace(function, body=rewrite(rewrite(function.body, with_sums), with_other_tiles))


def _tiles_written(loop: For, tiles: Collection[Buffer]) -> list[Buffer]:
    return [each.buffer for each in loop.body if isinstance(each, Store) and each.buffer in tiles]


def _lanes(sums: Collection[_Sum], target: Target) -> int:
    return target.vector_bytes // max(each.dtype.itemsize for each in sums)


def _can_unroll(loop: For, strips: int) -> bool:
    return strips == 1 or (strips <= _MOST_STRIPS and strips * cost_of(loop.body) <= _BUDGET)


def _summed_along_lanes(loop: For, target: Target) -> Block | None:
    totals = [total for kind, total in loop.reductions if kind == "sum" and total.dtype.kind == "f"]
    trips = loop.stop - loop.start
    if len(totals) < len(loop.reductions) or not isinstance(trips, int) or trips < _NARROWEST:
        return None
    out, lanes, done = Builder(), _lanes(totals, target), 0
    while lanes >= _NARROWEST or not done:
        if count := (trips - done) // lanes:
            sums: dict[_Sum, Var] = {total: out.let(Zeros(total.dtype, lanes)) for total in totals}
            if _can_unroll(loop, count):
                for each in range(count):
                    _add_strip(out, loop, done + each * lanes, sums)
            else:
                with out.loop(0, count) as at:
                    _add_strip(out, loop, done + at * lanes, sums)
            for total in totals:
                out.emit(Set(total, call("add", total, Apply("sum_of_lanes", total.dtype, (sums[total],)))))
        done, lanes = done + count * lanes, lanes // 2
    rest = replace(_part_of(loop, done, trips - done), is_vector=False)
    return (*out.finish(), *[rest] * (done < trips))


def _summed_across_lanes(loop: For, inner: For, tiles: Collection[Buffer], target: Target) -> Block | None:
    """`loop` runs along the terms, and `inner` along the tiles, which are loaded before and stored after."""
    written = _tiles_written(inner, tiles)
    summed = [found[0] for each in inner.body if (found := _addition(each, inner)) and found[0] in tiles]
    uses = sum(x in written for each in statements_in(loop.body) for x in uses_of(each))
    are_only_summed = summed == written and uses == 2 * len(written)
    if not (written and are_only_summed and isinstance(inner.stop, int)):
        return None
    if not _can_unroll(inner, len(strips := strips_of(inner.stop, _lanes(written, target)))):
        return None
    out, step = Builder(), Builder()
    sums = {strip: {tile: out.let(Load(tile, *strip)) for tile in written} for strip in strips}
    for strip, totals in sums.items():
        _add_strip(step, inner, strip.first, dict(totals.items()))
    out.emit(replace(loop, body=(*loop.body[:-1], *step.finish())))
    for strip, totals in sums.items():
        for tile, total in totals.items():
            out.emit(Store(tile, strip.first, total))
    return out.finish()


def _addition(statement: Statement, loop: For, first: Size = 0) -> tuple[_Sum, Expr] | None:
    """The sum of floats that `statement` adds to, and the term. `loop` starts at `first` in a tile."""
    match statement:
        case Set(Var() as total, Apply("add", dtype, (old, term))) if old is total and dtype.kind == "f":
            return total, term
        case Store(tile, at, Apply("add", dtype, (old, term))) if old == Load(tile, at) and dtype.kind == "f":
            return (tile, term) if at == first + loop.counter.size else None
    return None


def _part_of(loop: For, first: Size, count: int) -> For:
    lane = Var()
    body = Copier({loop.counter: loop.start + first + lane.size}).block(loop.body)
    return For(lane, 0, count, body, is_vector=True)


def _add_strip(out: Builder, loop: For, first: Size, sums: Mapping[_Sum, Var]) -> None:
    """As many iterations of `loop` as the variables of `sums` have lanes, whose terms go to those."""
    [lanes] = {total.lanes for total in sums.values()}
    strip = _part_of(loop, first, lanes)
    terms = {each: out.alloc(each.dtype, lanes, "terms") for each in sums}

    def term_alone(statement: Statement) -> Block | None:
        total, term = _addition(statement, strip, first) or (None, None)
        return (
            (Store(terms[total], strip.counter.size, term),) if term is not None and total in terms else None
        )

    out.emit(replace(strip, body=rewrite(strip.body, term_alone)))
    for each, total in sums.items():
        out.emit(Set(total, call("add", total, Load(terms[each], 0, lanes))))
