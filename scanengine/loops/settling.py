"""Finding the dtypes of states that start from Python numbers, by tracing the step until they settle.

Each further trace of a step builds its inner loops again. If those started afresh, the innermost of
`d` loops would be traced ``2**d`` times. So an inner loop first tries the kinds that it came to last
time, and starts afresh only if they prove wrong. The result is the same either way.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import numpy as np

from scanengine.graph.dtypes import DType
from scanengine.graph.origin import Origin, current_origin
from scanengine.loops.states import StateDType
from scanengine.tensor._variable import TensorVariable

_Trace = TypeVar("_Trace")
Kinds = Mapping[int, StateDType]
"""By output, for those that are states."""
Attempt = Callable[[Kinds], tuple[Sequence[TensorVariable], _Trace]]
"""Traces the step with states of these kinds, and returns its outputs and the trace."""


class _Settled(NamedTuple):
    """What one loop came to."""

    guesses: Kinds
    """For the states that started weak."""
    inner: _Loops


_Loops = Mapping[Origin, Sequence[_Settled | None]]
"""The loops that one trace of a step built, by place and then in order."""


class _TracedStep(NamedTuple):
    """A trace in progress: the loops of the trace before it, and its own so far."""

    earlier: _Loops
    built: defaultdict[Origin, list[_Settled | None]]


_step: ContextVar[_TracedStep | None] = ContextVar("step", default=None)


def settle(starts: Kinds, attempt: Attempt[_Trace]) -> _Trace:
    """The trace in which each state has the narrowest kind, from `starts` on, that holds its new value."""
    outer, origin = _step.get() or _TracedStep({}, defaultdict(list)), current_origin()
    built, earlier = outer.built[origin], outer.earlier.get(origin, ())
    last_time = earlier[len(built)] if len(built) < len(earlier) else None
    trace, settled = _from_guess(starts, attempt, last_time) or _afresh(starts, attempt)
    built.append(settled)
    return trace


def _afresh(starts: Kinds, attempt: Attempt[_Trace]) -> tuple[_Trace, _Settled]:
    kinds = starts
    inner: _Loops = {}
    while True:
        outputs, trace, inner = _traced(attempt, kinds, inner)
        found = {at: kind.meeting(outputs[at]) for at, kind in kinds.items()}
        if found == kinds:
            return trace, _Settled({at: kinds[at] for at in starts if starts[at].is_weak}, inner)
        narrowed = {found[at].dtype for at in kinds if not np.can_cast(kinds[at].dtype, found[at].dtype)}
        kinds, inner = found, _no_wider_than(narrowed, inner)


def _from_guess(
    starts: Kinds, attempt: Attempt[_Trace], last_time: _Settled | None
) -> tuple[_Trace, _Settled] | None:
    if last_time is None:
        return None
    guesses = {at: last_time.guesses.get(at, start) for at, start in starts.items() if start.is_weak}
    # A wrong guess may make a sound step fail. A fault of the step's own is raised by the fresh start.
    with contextlib.suppress(Exception) if guesses else contextlib.nullcontext():
        outputs, trace, inner = _traced(attempt, {**starts, **guesses}, last_time.inner)
        if all(starts[at].meeting(outputs[at]) == guess for at, guess in guesses.items()):
            return trace, _Settled(guesses, inner)
    return None


def _traced(
    attempt: Attempt[_Trace], kinds: Kinds, earlier: _Loops
) -> tuple[Sequence[TensorVariable], _Trace, _Loops]:
    token = _step.set(step := _TracedStep(earlier, defaultdict(list)))
    try:
        return *attempt(kinds), step.built
    finally:
        _step.reset(token)


def _no_wider_than(dtypes: set[DType], loops: _Loops) -> _Loops:
    """Forget the loops that may owe a wide dtype to an outer state, which has narrowed to one of `dtypes`.

    A guess that is too narrow shows in the step's result, but one that is too wide confirms itself.
    """

    def kept(loop: _Settled | None) -> _Settled | None:
        strong = [kind.dtype for kind in loop.guesses.values() if not kind.is_weak] if loop else []
        if loop is None or not all(np.can_cast(guess, dtype) for guess in strong for dtype in dtypes):
            return None
        return loop._replace(inner=_no_wider_than(dtypes, loop.inner))

    return {origin: [kept(loop) for loop in made] for origin, made in loops.items()} if dtypes else loops
