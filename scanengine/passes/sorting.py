"""Expanding sorts and searches into loops of comparisons, each step of which is data-parallel.

It runs after sizes are specialised, so that a short line is known to be short.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from scanengine.graph.dtypes import BOOL, INDEX
from scanengine.graph.node import Node, Value
from scanengine.graph.sizes import Size, at_most, ceil_divide, less, maximum, total
from scanengine.ops.elementwise import add, cast, elementwise, where
from scanengine.ops.gather import gather
from scanengine.ops.iteration import Advanced, iterate
from scanengine.ops.leaves import constant, from_size, iota
from scanengine.ops.movement import assume, broadcast, full, move_axes, reshape
from scanengine.ops.order import ArgSort, OfLines, SearchSorted, TopK, take_from_lines
from scanengine.ops.reduce import identity_of, reduce
from scanengine.ops.slices import Span, along, concatenate, take_rows, take_slice
from scanengine.passes.rewrite import PassTarget, Roots, rewrite_ops

_SHORT = 128
"""On a line of at most so many elements, comparing every pair is fastest."""
_MOST_ROUNDS = 512
"""To find more of the greatest elements than this, the line is sorted."""
_MOST_BITS = 40
"""No line in memory is longer than two to this power."""
_USUAL_CHUNK = 128
_LAST = 2**62
"""A tiebreak after that of every element."""


def expand_sorts(roots: Roots, target: PassTarget) -> Roots:
    return rewrite_ops(roots, lambda op: isinstance(op, OfLines), _expanded)


def _expanded(node: Node) -> Value:
    inputs = [cast(x, np.dtype("uint8")) if x.dtype == BOOL else x for x in node.inputs]
    x, n, k = inputs[0], inputs[0].shape[-1], node.outputs[0].shape[-1]
    match node.op:
        case SearchSorted(counts_equal):
            return _searched(x, inputs[1], counts_equal)
        case TopK() if not (at_most(n, _SHORT) or at_most(_MOST_ROUNDS, k)):
            return _by_tournament(x, k)
    keys = _keys(x, iota(n), n, is_ascending=isinstance(node.op, ArgSort))
    return _by_counting(keys, k) if at_most(n, _SHORT) else _first(_by_network(keys), k)


class _Keys(NamedTuple):
    """A strict order with no NaN: the greater value comes first, and then the lesser tiebreak."""

    values: Value
    tiebreaks: Value
    """Positions. That of a NaN, whose value is an infinity, is moved past all the others."""

    def precedes(self, other: _Keys) -> Value:
        is_tie = elementwise("equal", self.values, other.values)
        wins_tie = elementwise("and", is_tie, elementwise("less", self.tiebreaks, other.tiebreaks))
        return elementwise("or", elementwise("less", other.values, self.values), wins_tie)

    def unless(self, condition: Value, other: _Keys) -> _Keys:
        return _Keys(*(where(condition, theirs, own) for own, theirs in zip(self, other, strict=True)))


def _is_nan(x: Value) -> Value:
    return elementwise("not_equal", x, x)


def _keys(x: Value, positions: Value, span: Size, *, is_ascending: bool = False) -> _Keys:
    """All `positions` lie below `span`."""
    positions = broadcast(positions, x.shape)
    if not x.is_float:
        return _Keys(elementwise("invert", x) if is_ascending else x, positions)
    values = where(_is_nan(x), math.inf, x)
    moved = where(_is_nan(x), add(positions, from_size(span if is_ascending else -span)), positions)
    return _Keys(elementwise("negative", values) if is_ascending else values, moved)


def _position(tiebreaks: Value, span: Size) -> Value:
    shift = where(elementwise("less", tiebreaks, from_size(span)), 0, from_size(-span))
    return add(tiebreaks, where(elementwise("less", tiebreaks, 0), from_size(span), shift))


def _first(x: Value, count: Size) -> Value:
    return take_slice(x, along(x.shape, x.ndim - 1, Span(0, count)))


def _as_column(x: Value) -> Value:
    return reshape(x, (*x.shape, 1))


def _as_row(x: Value) -> Value:
    return reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def _along_lines(kind: str, x: Value) -> Value:
    return reduce(kind, x, [x.ndim - 1])


def _row_sums(terms: Value) -> Value:
    return reshape(_along_lines("sum", cast(terms, INDEX)), terms.shape[:-1])


def _by_counting(keys: _Keys, k: Size) -> Value:
    """An element's rank is how many precede it."""
    ranks = _row_sums(_Keys(*map(_as_row, keys)).precedes(_Keys(*map(_as_column, keys))))
    has_rank = elementwise("equal", _as_row(ranks), _as_column(iota(k)))
    return _row_sums(where(has_rank, iota(ranks.shape[-1]), 0))


def _by_network(keys: _Keys) -> Value:
    """Batcher's bitonic sort, in the form whose comparators all point one way, which suits any length.

    At each step, a position meets the one that differs from it by the bits of a mask, if there is one.
    """
    n, axis = keys.values.shape[-1], keys.values.ndim - 1
    merges = [[(2 << bit) - 1, *(1 << low for low in reversed(range(bit)))] for bit in range(_MOST_BITS)]
    steps = total(len(masks) * less(1 << bit, n) for bit, masks in enumerate(merges))

    def exchange(step: Size, values: Value, tiebreaks: Value, mask: Value) -> Advanced:
        own, partners = _Keys(values, tiebreaks), elementwise("xor", iota(n), mask)
        partners = where(elementwise("less", partners, from_size(n)), partners, iota(n))
        other = _Keys(*(gather(x, axis, [partners]) for x in own))
        swaps = elementwise("equal", other.precedes(own), elementwise("less", iota(n), partners))
        return Advanced(own.unless(swaps, other))

    masks = take_rows(constant(np.concatenate(merges), INDEX), 0, steps)
    return _position(iterate("sort", exchange, steps, keys, [masks]).finals[1], n)


def _chunk_width(n: Size) -> int:
    """Near the root of `n`, in whole vectors. If one of those divides `n`, the line need not be copied."""
    if not isinstance(n, int):
        return _USUAL_CHUNK
    root = math.isqrt(n)
    return min(range(16, 2 * root + 17, 16), key=lambda width: abs(width - root) + root * bool(n % width))


def _by_tournament(x: Value, k: Size) -> Value:
    """Keep the best of each chunk. A round takes the best of those, and searches only that chunk again."""
    *lines, n = x.shape
    width, lowest = _chunk_width(n), identity_of("max", x.dtype)
    count = maximum(ceil_divide(n, width), 1)
    if (span := count * width) != n:
        x = concatenate([x, full((*lines, maximum(span - n, 0)), lowest, x.dtype)], len(lines))
    chunks = reshape(x, (*lines, count, width))

    def earliest(tiebreaks: Value, among: Value) -> Value:
        return _along_lines("min", where(among, tiebreaks, _LAST))

    def take_best(step: Size, values: Value, tiebreaks: Value, *taken: Value) -> Advanced:
        # The tiebreak of a chunk tells only which it is, and whether it has a NaN or nothing left.
        best = _along_lines("max", values)
        somewhere = _position(earliest(tiebreaks, elementwise("equal", values, best)), span)
        chunk = elementwise("floor_divide", somewhere, width)
        positions = add(elementwise("multiply", chunk, width), iota(width))
        keys = _keys(reshape(take_from_lines(chunks, chunk), (*lines, width)), positions, span)
        is_tied = elementwise("and", elementwise("equal", keys.values, best), _Keys(*taken).precedes(keys))
        winner = _Keys(best, earliest(keys.tiebreaks, is_tied))
        is_left = winner.precedes(keys)
        runner_up = _Keys(
            _along_lines("max", where(is_left, keys.values, constant(lowest))),
            earliest(keys.tiebreaks, is_left),
        )
        bests = _Keys(values, tiebreaks).unless(elementwise("equal", iota(count), chunk), runner_up)
        return Advanced([*bests, *winner], [reshape(winner.tiebreaks, lines)])

    bests = _keys(
        reshape(_along_lines("max", chunks), (*lines, count)),
        elementwise("multiply", iota(count), width),
        span,
    )
    before_all = full((*lines, 1), identity_of("min", x.dtype), x.dtype), full((*lines, 1), -_LAST, INDEX)
    [winners] = iterate("top_k", take_best, k, [*bests, *before_all]).stacked
    return _position(move_axes(winners, [0], len(lines)), span)


def _searched(lines: Value, wanted: Value, counts_equal: bool) -> Value:
    """A binary search, which settles one bit of every count at each step."""

    def is_below(a: Value, b: Value) -> Value:
        return elementwise("or", elementwise("less", a, b), elementwise("less", _is_nan(a), _is_nan(b)))

    def counts(element: Value, x: Value) -> Value:
        return elementwise("invert", is_below(x, element)) if counts_equal else is_below(element, x)

    if at_most(n := lines.shape[-1], _SHORT):
        return _row_sums(counts(_as_row(lines), _as_column(wanted)))

    def halve(bit: Size, found: Value) -> Advanced:
        more = add(found, elementwise("left_shift", 1, from_size(bit)))
        element = assume(take_from_lines(lines, elementwise("subtract", more, 1)), wanted.shape)
        is_inside = elementwise("less_equal", more, from_size(n))
        return Advanced([where(elementwise("and", is_inside, counts(element, wanted)), more, found)])

    bits = total(less((1 << bit) - 1, n) for bit in range(_MOST_BITS))
    return iterate("searchsorted", halve, bits, [full(wanted.shape, 0, INDEX)], reverse=True).finals[0]
