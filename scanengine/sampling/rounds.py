"""Repeating a random trial on every element of an array, until each has had its result."""

from __future__ import annotations

from collections.abc import Callable

from scanengine.graph.dtypes import FLOAT64
from scanengine.graph.tracing import traced_loops
from scanengine.loops.protocol import until
from scanengine.loops.scan import scan
from scanengine.sampling.bits import Key
from scanengine.tensor import TensorVariable, where, zeros_like

_MAX_ROUNDS = 1000
"""The chance that an element needs this many is below 1e-300."""

Round = Callable[..., tuple[list[TensorVariable], TensorVariable]]


def fractions_like(key: Key, like: TensorVariable) -> TensorVariable:
    return TensorVariable(key.fractions(like._value.shape, FLOAT64))


def this_step(key: Key) -> Key:
    return key.child(traced_loops()[-1].step)


def in_rounds(name: str, advance: Round, key: Key, states: list[TensorVariable]) -> TensorVariable:
    """The first state, after ``advance(key, *states)`` has said of every element that it is done."""

    def step(*current: TensorVariable) -> tuple[list[TensorVariable], until]:
        advanced, is_done = advance(this_step(key), *current)
        return advanced, until(is_done.all())

    rows, _ = scan(step, outputs_info=states, n_steps=_MAX_ROUNDS, name=name, return_list=True)
    last: TensorVariable = rows[0][-1]
    return last


def by_rejection(
    name: str,
    propose: Callable[[Key], tuple[TensorVariable, TensorVariable]],
    key: Key,
    is_wanted: TensorVariable,
) -> TensorVariable:
    """For each element that `is_wanted`, the first candidate that `propose` accepts, as float64."""

    def advance(
        key: Key, found: TensorVariable, is_done: TensorVariable
    ) -> tuple[list[TensorVariable], TensorVariable]:
        candidate, is_accepted = propose(key)
        now_done = is_done | is_accepted
        return [where(is_done, found, candidate), now_done], now_done

    return in_rounds(name, advance, key, [zeros_like(is_wanted, FLOAT64), ~is_wanted])
