"""Weight gradients as one product.

A carry that is only ever added to is a sum over time, and can be taken apart term by term:

    sum of a[t].T @ g[t]          ->  stack a and g, and multiply once over all their rows
    sum of g[t].sum(axis=0)       ->  add up g as it is, and sum its rows once
    sum of scatters of g[t]       ->  stack the indices and g, and scatter once

Besides saving work, that leaves nothing in the loop that mixes batch items.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from scanengine.graph.node import Node, Value, apply, varies
from scanengine.graph.origin import inherit
from scanengine.graph.sizes import at_most, product
from scanengine.ops.elementwise import Elementwise, add
from scanengine.ops.gather import Scatter, scatter
from scanengine.ops.leaves import parameter
from scanengine.ops.movement import (
    Reshape,
    Transpose,
    assume,
    is_filled_with,
    move_axes,
    reshape,
    swap_last,
    zeros_like,
)
from scanengine.ops.product import MatMul
from scanengine.ops.reduce import Reduce, reduce
from scanengine.ops.scan import Carry, Scan
from scanengine.passes.rewrite import PassTarget, Roots, rewrite_loops
from scanengine.passes.stacking import can_stack, run_stacking
from scanengine.passes.time_batching import TimeBatcher

_MAX_TERMS = 64
_SMALL_SUM = 64
_SMALL_MATRIX = 256
_DEPTHS = range(4, 17)
"""Thinner factors are cheap to store. Deeper ones are a batch, whose items the sum would tie together."""

Finish = Callable[[Value, TimeBatcher, dict[Carry, Value]], Value]
"""Adds a term's sum over time to a total, given the stacked values and the final carries."""


class _Term(NamedTuple):
    value: Value
    is_scatter: bool = False
    """Whether `value` is a `Scatter`, and the term is only what that adds to its base."""

    def added_to(self, total: Value) -> Value:
        value = self.value
        return apply(value.op, [total, *value.inputs[1:]]) if self.is_scatter else add(total, value)


def sum_after_loops(roots: Roots, target: PassTarget) -> Roots:
    return rewrite_loops(roots, lambda loop: _Sums(loop, target).take_apart())


class _Sums:
    def __init__(self, loop: Scan, target: PassTarget) -> None:
        self.loop = loop
        self.target = target
        self.wanted: list[Value] = []
        self.new_carries: list[Carry] = []

    def take_apart(self) -> Sequence[Value] | None:
        carries, finishes = [], []
        for carry in self.loop.carries:
            terms = [(term, self._move(term)) for term in self._terms_of(carry)]
            finishes.append([(term.value.node.origin, finish) for term, finish in terms if finish])
            total = carry.current
            for term, finish in terms:
                total = total if finish else term.added_to(total)
            carries.append(carry._replace(next=total) if finishes[-1] else carry)
        if not any(finishes):
            return None
        smaller = replace(self.loop, carries=(*carries, *self.new_carries))
        batcher = TimeBatcher(self.loop)
        finals, stacked, steps = run_stacking(smaller, self.wanted, batcher)
        final_of = dict(zip(smaller.carries, finals, strict=True))
        totals = [
            c.initial if c.next is c.current else final for c, final in zip(carries, finals, strict=False)
        ]
        for at, moved in enumerate(finishes):
            for origin, finish in moved:
                with inherit(origin):
                    totals[at] = assume(finish(totals[at], batcher, final_of), finals[at].shape)
        return (*totals, *stacked, steps)

    def _terms_of(self, carry: Carry) -> list[_Term]:
        """What is added to `carry` at each step, if that is all that is done with it."""
        terms: list[_Term] = []
        pending = [carry.next] if carry.current.is_float and self.loop.reads[carry.current] == 1 else []
        while pending and len(terms) + len(pending) < _MAX_TERMS:
            value = pending.pop()
            is_private = self.loop.reads[value] == 1 and self.loop.owns(value)
            match value:
                case Value(Elementwise("add"), [a, b]) if is_private and a.shape == b.shape:
                    pending += [a, b]
                case Value(Scatter(_, True), [base, *_]) if is_private:
                    terms.append(_Term(value, is_scatter=True))
                    pending.append(base)
                case _:
                    terms.append(_Term(value))
        itself = _Term(carry.current)
        return [term for term in terms if term != itself] if itself in terms and not pending else []

    def _move(self, term: _Term) -> Finish | None:
        if term.is_scatter:
            return self._scatter_once(term.value.node)
        value, wrappers = term.value, []
        while _commutes_with_sums(value) and not varies(value.inputs[0].shape, self.loop.scope):
            wrappers.append(value.node)
            value = value.inputs[0]
        summed = self._summed(value) if self.loop.owns(value) and self.loop.reads[value] == 1 else None
        if summed is None:
            return None

        def finish(total: Value, batcher: TimeBatcher, finals: dict[Carry, Value]) -> Value:
            result = summed(total, batcher, finals)
            for wrapper in reversed(wrappers):
                result = apply(wrapper.op, [result], wrapper.sizes)
            return result if is_filled_with(total, 0) else add(total, result)

        return finish

    def _stacks(self, *values: Value) -> bool:
        """Ask for `values` at every step, unless memory would then grow where the user has kept it small."""
        is_allowed = (self.loop.reverse or bool(self.loop.stacks)) and can_stack(self.loop, values)
        self.wanted += values if is_allowed else ()
        return is_allowed

    def _summed(self, value: Value) -> Finish | None:
        match value:
            case Value(MatMul(), [a, g]) if (
                a.ndim == 2 and not _is_small(a, g, self.target) and self._stacks(a, g)
            ):
                return lambda _, batcher, finals: _over_all_steps(
                    swap_last(_all_rows(swap_last(batcher.of(a)))), _all_rows(batcher.of(g))
                )
            case Value(Reduce("sum", (0, *others)), [g]) if not varies(g.shape, self.loop.scope):
                rows = reduce("sum", g, others)
                total = parameter(self.loop.scope, *rows.type)
                self.new_carries.append(carry := Carry(total, zeros_like(rows), add(total, rows)))
                return lambda _, batcher, finals: reduce("sum", finals[carry], [0])
        return None

    def _scatter_once(self, node: Node) -> Finish | None:
        assert isinstance(node.op, Scatter)
        axis, is_gradient, (_, part, *indices) = node.op.axis, node.op.is_gradient, node.inputs
        if not indices[0].ndim or not self._stacks(part, *indices):
            return None  # one row, added in place, costs less than stacking it
        return lambda total, batcher, finals: scatter(
            total,
            axis,
            [batcher.of(index) for index in indices],
            move_axes(batcher.of(part), [0], axis),
            adds=True,
            is_gradient=is_gradient,
        )


def _commutes_with_sums(value: Value) -> bool:
    """So does a cast within a float16 gradient, which is then rounded once and not at every step."""
    is_cast = isinstance(op := value.op, Elementwise) and op.function == "cast" and op.is_relaxed
    return is_cast or isinstance(op, Reshape | Transpose)


def _is_small(a: Value, g: Value, target: PassTarget) -> bool:
    """Whether a step adds the product to its total in less time than it would take to store the factors."""
    count = a.shape[0] * g.shape[1]
    is_in_registers = target.product_rows is not None and at_most(count, _SMALL_MATRIX)
    return (a.shape[1] == 1 and at_most(count, _SMALL_SUM)) or (is_in_registers and a.shape[1] in _DEPTHS)


def _over_all_steps(a: Value, g: Value) -> Value:
    return apply(MatMul(is_hoisted=True, sums_steps=True), [a, g])


def _all_rows(x: Value) -> Value:
    return reshape(x, (product(x.shape[:2]), x.shape[2]))
