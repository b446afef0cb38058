"""Which of the lists given to `fit` hold sequences.

A list of lists that have one length could be either sequences or a matrix. That is decided for the training
data, the validation data and every rank together, so that it does not depend on which samples each has.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from scanengine import distributed
from scanengine.nn._module import Module


class Given(NamedTuple):
    """A set of samples, as the user wrote it."""

    inputs: tuple[Any, ...]
    target: Any
    lengths: Any

    @staticmethod
    def of(x: Any, y: Any, lengths: Any = None) -> Given:
        return Given(x if isinstance(x, tuple) else (x,), y, lengths)


class Reading(NamedTuple):
    sequences: frozenset[int]
    """The positions of the inputs that are lists of sequences."""
    is_per_step: bool
    """Whether the target is a list with a value for each step of each sequence."""


def read_together(sets: Sequence[Given], model: Module) -> list[Reading]:
    """A reading for each of `sets`."""
    everywhere = _from_all_ranks([(_evident_sequences(x), x.lengths is not None) for x in sets])
    known = frozenset[int]().union(*(evident for evident, _ in everywhere))
    has_lengths = bool(known) or any(is_padded for _, is_padded in everywhere)
    if has_lengths or _needs_lengths(model):
        found = [_sequences(x, known) if x.lengths is None else _evident_sequences(x) for x in sets]
    else:
        found = [frozenset() for _ in sets]
    targets = list(map(_Target.of, sets, found))
    every = _from_all_ranks(targets)
    is_per_step = any(each.is_uneven for each in every) or (
        all(each.follows_steps for each in every) and (not has_lengths or any(x.has_arrays for x in every))
    )
    return [Reading(x, is_per_step and y.follows_steps) for x, y in zip(found, targets, strict=True)]


class _Target(NamedTuple):
    follows_steps: bool
    is_uneven: bool
    has_arrays: bool

    @staticmethod
    def of(given: Given, sequences: frozenset[int]) -> _Target:
        if (own := lengths_of(given.target)) is None:
            return _Target(False, False, False)
        steps = lengths_of(given.inputs[min(sequences)]) if sequences else np.asarray(given.lengths).tolist()
        return _Target(own == steps, len(set(own)) > 1, is_list_of_arrays(given.target))


def lengths_of(x: Any) -> list[int] | None:
    """Those of the items of `x`, if it is a list of things that could be sequences."""
    if isinstance(x, list) and x and all(isinstance(each, list | tuple) or _is_array(each) for each in x):
        return [len(each) for each in x]
    return None


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.ndim > 0


def is_list_of_arrays(x: Any) -> bool:
    return isinstance(x, list) and bool(x) and all(map(_is_array, x))


def _evident_sequences(given: Given) -> frozenset[int]:
    lengths = ((at, x, lengths_of(x)) for at, x in enumerate(given.inputs))
    return frozenset(at for at, x, own in lengths if own and (len(set(own)) > 1 or is_list_of_arrays(x)))


def _sequences(given: Given, known: frozenset[int]) -> frozenset[int]:
    """The lists at the positions `known`, or else all that have the lengths of the first."""
    lists = {at: own for at, x in enumerate(given.inputs) if (own := lengths_of(x))}
    if known or not lists:
        return known.intersection(lists)
    return frozenset(at for at, own in lists.items() if own == lists[min(lists)])


def _needs_lengths(model: Module) -> bool:
    parameter = inspect.signature(model.forward).parameters.get("lengths")
    return parameter is not None and parameter.default is parameter.empty


def _from_all_ranks(items: list[Any]) -> list[Any]:
    return [item for theirs in distributed.gather(items) for item in theirs]
