"""Rewriting arrays that grow by a piece at each step, whose changing shapes would prevent rolling."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from scanengine.torch._ir import (
    CAT,
    NARROW,
    PUT_SLICE,
    STACK,
    AtenBuilder,
    AtenCall,
    AtenValue,
    live_statements,
)
from scanengine.torch._rolling.joins import Subarray, pieces_of, subarray_of
from scanengine.torch._rolling.runs import LEAST_TRIPS

_FARTHEST = 32
"""How many steps back a part of a growing concatenation is still read as its pieces."""
_MAX_INTERLEAVED = 64
"""How many arrays one line may grow in turn, as it does for the layers of a decoder."""


def flatten_growing(calls: Sequence[AtenCall], needed: Collection[AtenValue]) -> list[AtenCall]:
    """``out = cat([out, y])`` at each step becomes one call, if the steps read only its last pieces."""
    growing = {call.results[0]: call for call in calls if call.op is CAT and not call.is_nested}
    sites = {call.site for call in growing.values() if _earlier(call, growing)}
    growing = {x: call for x, call in growing.items() if call.site in sites}
    if not growing:
        return list(calls)
    builder = AtenBuilder()
    for call in calls:
        subarray, builder.site, builder.is_nested = subarray_of(call), call.site, call.is_nested
        if subarray and subarray.source in growing and (pieces := _pieces_under(subarray, growing, builder)):
            part = builder.cat(pieces, subarray.dim)
            builder.define(call.results[0], builder.reshape(part, call.results[0].shape))
        else:
            builder.statements.append(call)
    uses = Counter(
        [*needed, *(x for call in live_statements(builder.statements, needed) for x in call.operands)]
    )
    for call in reversed(growing.values()):
        if uses[call.results[0]]:
            _splice(call, growing, uses)
    return builder.statements


def _earlier(call: AtenCall, growing: dict[AtenValue, AtenCall]) -> list[AtenValue]:
    """The operands that the same line has made, by joining along the same axis."""
    values, dim = pieces_of(call)
    makers = ((x, growing[x]) for x in values if x in growing)
    alike = call.site, dim, call.is_detached, call.results[0].dtype
    return [x for x, made in makers if (made.site, pieces_of(made)[1], made.is_detached, x.dtype) == alike]


def _pieces_under(
    subarray: Subarray, growing: dict[AtenValue, AtenCall], builder: AtenBuilder
) -> list[AtenValue]:
    """The latest pieces of a growing concatenation, cut to `subarray`. Empty if that reaches far back."""
    call, begin, end = growing[subarray.source], subarray.start, subarray.start + (subarray.width or 1)
    values, dim = pieces_of(call)
    if (
        dim != subarray.dim
        or call.is_detached
        or subarray.source.shape[dim] - begin > _FARTHEST * values[-1].shape[dim]
    ):
        return []
    pieces, stop = [], subarray.source.shape[dim]
    while values and stop > begin:
        if (x := values.pop()) in _earlier(call, growing):
            call = growing[x]
            values += pieces_of(call)[0]
            continue
        start = stop - x.shape[dim]
        if start < end and start < stop:
            first = max(begin, start)
            part = builder.narrow(x, dim, first - start, min(end, stop) - first)
            pieces.append(builder.convert(part, subarray.source))
        stop = start
    return pieces[::-1]


def _splice(call: AtenCall, growing: dict[AtenValue, AtenCall], uses: Counter[AtenValue]) -> None:
    """Have `call` join the pieces of those earlier concatenations which only it needs."""
    pending, dim = pieces_of(call)
    inner, pieces = set(_earlier(call, growing)), []
    while pending:
        if (x := pending.pop()) in inner and uses[x] == 1:
            uses[x] = 0
            pending += pieces_of(growing[x])[0]
            inner.update(_earlier(growing[x], growing))
        else:
            pieces.append(x)
    flat = AtenCall.of(CAT, (pieces[::-1], dim), call.results, call.site)
    call.form, call.operands = flat.form, flat.operands


def preallocate_growing(calls: Sequence[AtenCall]) -> list[AtenCall]:
    """Where each step reads all that has been joined so far, as attention does, that becomes a buffer."""
    chains: dict[Any, list[list[tuple[AtenCall, list[AtenValue]]]]] = {}
    for call in calls:
        if call.op in (STACK, CAT) and not (call.is_nested or call.is_detached):
            own = chains.setdefault((call.op, call.site, pieces_of(call)[1]), [])
            for chain in reversed(own[-_MAX_INTERLEAVED:]):
                if added := _added(chain[-1][0], call):
                    chain.append((call, added))
                    break
            else:
                own.append([(call, [])])
    rewritten: dict[AtenCall, list[AtenCall]] = {}
    for chain in (chain for own in chains.values() for chain in own if len(chain) > LEAST_TRIPS):
        rewritten |= _in_a_buffer(chain)
    return [new for call in calls for new in rewritten.get(call, [call])]


def _added(before: AtenCall, call: AtenCall) -> list[AtenValue]:
    """The pieces that `call` has after those of `before`, if it has all of those."""
    (old, _), (new, _), [result] = pieces_of(before), pieces_of(call), call.results
    if any(x.dtype != result.dtype for x in (*before.results, *new)):
        return []
    if call.op is CAT and new[0] is before.results[0]:
        return new[1:]
    return new[len(old) :] if len(new) > len(old) and new[: len(old)] == old else []


def _in_a_buffer(chain: Sequence[tuple[AtenCall, list[AtenValue]]]) -> dict[AtenCall, list[AtenCall]]:
    buffer, filled, rewritten = None, 0, {}
    for call, added in chain:
        builder, dim, [result] = AtenBuilder(call.site), pieces_of(call)[1], call.results
        if buffer is None:
            builder.statements.append(call)
            buffer, part = builder.full(chain[-1][0].results[0], 0), result
        else:
            part = builder.stack(added, dim) if call.op is STACK else builder.cat(added, dim)
        buffer = builder.value(PUT_SLICE, (buffer, part, dim, filled, result.shape[dim], 1), buffer.like())
        if added:
            builder.emit(NARROW, (buffer, dim, 0, result.shape[dim]), result)
        filled, rewritten[call] = result.shape[dim], builder.statements
    return rewritten
