"""The updates among the results of a `jit` function: finding them, and putting several in sequence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from scanengine.graph.node import Value, watermark
from scanengine.graph.printing import titled
from scanengine.graph.rebuild import Rebuilder
from scanengine.loops.protocol import Updates, read_updates
from scanengine.loops.states import as_state
from scanengine.shapecheck.faults import Code
from scanengine.tensor import _pytrees as pytrees
from scanengine.tensor._shared import SharedVariable
from scanengine.tensor._variable import TensorVariable


def _is_updates(x: Any) -> bool:
    return isinstance(x, Mapping) and any(isinstance(key, SharedVariable) for key in x)


def holds_updates(results: Any) -> bool:
    return pytrees.holds(results, _is_updates)


def _is_pair(x: Any) -> bool:
    return isinstance(x, list | tuple) and len(x) == 2 and isinstance(x[0], SharedVariable)


def _is_pairs(x: Any) -> bool:
    return isinstance(x, list | tuple) and bool(x) and all(map(_is_pair, x))


def take_updates(results: Any) -> tuple[Any, Updates]:
    """`results` with None in the place of each mapping of updates, and all those updates."""
    pairs: list[Any] = []

    def is_taken(x: Any) -> bool:
        return _is_updates(x) or isinstance(x, Updates) or _is_pairs(x)

    def without(x: Any) -> Any:
        if _is_pairs(x):
            raise TypeError("apply_updates takes a mapping, and not a list of pairs; return dict(pairs)")
        if not is_taken(x):
            return x
        pairs.extend(x.items())
        return None

    return pytrees.map_leaves(without, results, is_taken), read_updates(pairs)


def _substituted(
    results: Any, updates: Updates, values: Mapping[Value, Value], since: int
) -> tuple[Any, Updates]:
    """Both, as if the nodes made after the serial `since` had read `values` in the place of their keys."""
    leaves, structure = pytrees.flatten(results)
    rebuilder = Rebuilder(values=values, enter=lambda value: value.node.serial > since)
    rebuilder.run(x._value for x in (*leaves, *updates.values()) if isinstance(x, TensorVariable))

    def rebuilt(x: Any) -> Any:
        if not isinstance(x, TensorVariable) or (value := rebuilder.value(x._value)) is x._value:
            return x
        return TensorVariable(value, weak=x._weak)

    return pytrees.unflatten(structure, map(rebuilt, leaves)), Updates(
        {x: rebuilt(y) for x, y in updates.items()}
    )


class OwnState:
    """The shared variables that a trace makes and then updates, such as an optimiser's moments.

    Each trace makes them anew. Those of the first are kept, or a second rank or mode would restart training.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[Any, ...], list[SharedVariable]] = {}

    def adopt(self, results: Any, updates: Updates, began: int) -> tuple[Any, Updates]:
        """Both, on the state of the first trace that had the like and updated the same other variables."""
        made = {x: None for x in updates if x._value.node.serial > began}
        others = frozenset(x._value for x in updates if x not in made)
        kept = self._kept.setdefault((others, *((x.name, x._value.type) for x in made)), list(made))
        renamed = {x: old for x, old in zip(made, kept, strict=True) if x is not old}
        if not renamed:
            return results, updates
        values = {x._value: old._value for x, old in renamed.items()}
        results, updates = _substituted(results, updates, values, began)
        return results, Updates({renamed.get(x, x): new for x, new in updates.items()})


class Applied(NamedTuple):
    """The updates of a call inside a trace, which all that is written after the serial `at` sees."""

    updates: Updates
    at: int

    @staticmethod
    def now(updates: Updates) -> Applied:
        return Applied(Updates({x: _checked(x, new) for x, new in updates.items()}), watermark())


def _checked(x: SharedVariable, new: TensorVariable) -> TensorVariable:
    return TensorVariable(as_state(titled("shared variable", x.name), new, x._value, Code.UPDATE))


def in_sequence(calls: Sequence[Applied], results: Any, updates: Updates) -> tuple[Any, Updates]:
    """A trace's results and updates, given that it made `calls` first."""
    for call in reversed(calls):
        values = {x._value: new._value for x, new in call.updates.items()}
        results, updates = _substituted(results, updates, values, call.at)
        updates = Updates({**call.updates, **updates})
    return results, updates
