"""Theano's ways of describing a loop, and of returning from a step, read into records."""

from __future__ import annotations

import inspect
import numbers
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from scanengine.tensor._convert import TensorLike, as_tensor
from scanengine.tensor._narrowing import warn
from scanengine.tensor._pytrees import Opaque
from scanengine.tensor._shared import SharedVariable
from scanengine.tensor._variable import SymbolicShape, TensorVariable

NOT_AN_OUTPUT = (
    "this is the updates, and no array: scan returns a pair, (outputs, updates), so `scan(...)[-1]` is not "
    "the last step; write `outputs, updates = se.scan(...)`, and use the two separately"
)


class Updates(dict[SharedVariable, TensorVariable]):
    """New values for shared variables. ``+`` joins them with another mapping, or with pairs."""

    def __add__(self, other: Any) -> Updates:
        if isinstance(other, TensorVariable | numbers.Number | np.ndarray):
            self._refuse()
        return read_updates([*self.items(), *read_updates(other).items()])

    __radd__ = __add__

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(NOT_AN_OUTPUT)

    __array__ = __neg__ = __abs__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __missing__(self, key: Any) -> NoReturn:
        raise KeyError(key if isinstance(key, TensorVariable) else NOT_AN_OUTPUT)

    def __getattr__(self, name: str) -> NoReturn:
        is_of_arrays = not name.startswith("_") and hasattr(TensorVariable, name)
        raise AttributeError(NOT_AN_OUTPUT if is_of_arrays else f"'Updates' object has no attribute {name!r}")


def refuse_as_output(updates: Updates) -> None:
    """For updates that are all that a function returns. As a dict of new values, they may be meant."""
    if not updates:
        raise TypeError(NOT_AN_OUTPUT)
    warn(NOT_AN_OUTPUT)


def read_updates(given: Any) -> Updates:
    """A mapping or pairs, checked. None is no updates."""
    updates = Updates()
    for pair in given.items() if isinstance(given, Mapping) else () if given is None else given:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], SharedVariable)):
            raise TypeError(f"an update is a pair of a shared variable and its new value, not {pair!r}")
        if pair[0] in updates:
            raise ValueError(f"{pair[0]!r} is updated twice")
        updates[pair[0]] = as_tensor(pair[1])
    return updates


@dataclass(frozen=True)
class until(Opaque):
    """Returned last from a step: stop after the first step at which the scalar `condition` is true."""

    condition: TensorLike


class Tapped(NamedTuple):
    variable: TensorVariable
    taps: tuple[int, ...]
    label: str | None = None
    """What messages call it, if the variable has no name."""


def as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _tapped(entry: Any, key: str, default: int) -> Tapped | None:
    if isinstance(entry, Updates):
        raise TypeError(NOT_AN_OUTPUT)
    if not isinstance(entry, Mapping):
        entry = {key: entry}
    if unknown := set(entry) - {key, "taps"}:
        raise ValueError(
            f"a dict given to scan has the keys {key!r} and 'taps', not {sorted(map(str, unknown))}"
        )
    if entry.get(key) is None:
        if entry.get("taps") is not None:
            raise ValueError(f"taps were given without {key!r}")
        return None
    given = default if entry.get("taps") is None else entry["taps"]
    try:
        taps = tuple(map(operator.index, given if hasattr(given, "__iter__") else [given]))
    except TypeError:
        raise TypeError(f"taps must be Python integers, not {given!r}") from None
    if not taps:
        raise ValueError("a list of taps cannot be empty")
    return Tapped(as_tensor(entry[key]), taps)


def read_sequences(given: Any) -> list[Tapped]:
    sequences = [_tapped(entry, "input", 0) for entry in as_list(given)]
    if any(sequence is None for sequence in sequences):
        raise ValueError("a sequence cannot be None, and as a dict it needs an 'input'")
    return [sequence for sequence in sequences if sequence is not None]


def read_states(given: Any) -> list[Tapped | None]:
    """An entry for each output: None for one that is not fed back."""
    states = [_tapped(entry, "initial", -1) for entry in as_list(given)]
    for taps in (state.taps for state in states if state):
        if max(taps) >= 0 or len(set(taps)) != len(taps):
            raise ValueError(
                f"a state's taps must be negative and must not repeat, but they are {list(taps)}"
            )
    return states


class Returned(NamedTuple):
    outputs: list[TensorVariable]
    updates: Updates
    stop: TensorVariable | None


def _is_updates(item: Any) -> bool:
    if isinstance(item, Mapping):
        return True
    is_filled = isinstance(item, list | tuple) and len(item) > 0
    return is_filled and all(
        isinstance(pair, list | tuple) and pair and isinstance(pair[0], SharedVariable) for pair in item
    )


def read_returned(returned: Any) -> Returned:
    """Sort what a step returned into outputs, updates and a condition."""
    is_several = isinstance(returned, list | tuple) and not isinstance(returned, SymbolicShape)
    items = (
        list(returned) if is_several and not _is_updates(returned) else [] if returned is None else [returned]
    )
    stop = as_tensor(items.pop().condition) if items and isinstance(items[-1], until) else None
    updates = read_updates(
        [pair for item in items if _is_updates(item) for pair in read_updates(item).items()]
    )
    outputs: list[Any] = []
    for item in items:
        if not _is_updates(item):
            outputs += (
                item if isinstance(item, list | tuple) and not isinstance(item, SymbolicShape) else [item]
            )
    return Returned([read_output(output) for output in outputs], updates, stop)


def read_output(output: Any) -> TensorVariable:
    if isinstance(output, until):
        raise ValueError("until(...) must be the last thing that a step of scan returns")
    if not isinstance(output, TensorVariable | int | float | list | tuple) and not hasattr(
        output, "__array__"
    ):
        raise TypeError(f"the outputs of a step must be arrays or numbers, but one is {output!r}")
    return as_tensor(output)


def parameter_names(step: Any, count: int, passed: str) -> list[str | None]:
    """What `step` calls `count` positional arguments. If it cannot take them, `passed` says what they are."""
    if not callable(step):
        raise TypeError(f"the step must be a function, not {step!r}")
    try:
        signature = inspect.signature(step)
    except (TypeError, ValueError):
        return [None] * count  # a builtin: calling it will tell
    try:
        bound = signature.bind(*range(count))
    except TypeError:
        raise TypeError(f"the step takes ({', '.join(signature.parameters)}), but {passed}") from None
    names = {at: name for name, at in bound.arguments.items() if isinstance(at, int)}
    return [names.get(at) for at in range(count)]


def name_unnamed(variables: Iterable[TensorVariable], names: Iterable[str | None]) -> None:
    """So that reports can quote a step's arguments."""
    for variable, name in zip(variables, names, strict=False):
        variable.name = variable.name or name
