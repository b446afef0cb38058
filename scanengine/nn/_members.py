"""Finding and replacing what a module holds, through other modules, lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import scanengine as se


class Holder(se.Watched):
    """An object whose attributes are searched."""


class Member(NamedTuple):
    path: str
    value: Any
    owner: Any
    """The innermost holder above it."""


_SEARCHED = (Holder, se.SharedVariable, se.RandomStream, Mapping, list, tuple)


def _items(x: Any) -> list[tuple[Any, Any]]:
    if isinstance(x, Holder | Mapping):
        items = list((vars(x) if isinstance(x, Holder) else x).items())
    else:
        items = list(enumerate(x)) if isinstance(x, list | tuple) else []
    return [(key, item) for key, item in items if isinstance(item, _SEARCHED)]


def members(root: Holder) -> Iterator[Member]:
    """`root` and everything under it, once for each path. A cycle is not followed."""

    def visit(x: Any, path: str, owner: Holder, above: tuple[int, ...]) -> Iterator[Member]:
        if id(x) in above:
            return
        yield Member(path, x, owner)
        for key, item in _items(x):
            below = f"{path}.{key}" if path else str(key)
            yield from visit(item, below, x if isinstance(x, Holder) else owner, (*above, id(x)))

    return visit(root, "", root, ())


def replace_members(root: Holder, replacements: Mapping[Any, Any]) -> None:
    """Wherever a key of `replacements` is held under `root`, hold its value instead."""
    done = {id(old): new for old, new in replacements.items()}
    alive = []  # so that no id is used twice

    def visit(x: Any) -> Any:
        if id(x) not in done:
            alive.append(x)
            done[id(x)] = x
            done[id(x)] = _changed(x, visit)
        return done[id(x)]

    visit(root)


def _changed(x: Any, change: Callable[[Any], Any]) -> Any:
    new = {key: changed for key, item in _items(x) if (changed := change(item)) is not item}
    if not new:
        return x
    if isinstance(x, tuple):
        return getattr(x, "_make", type(x))(new.get(at, item) for at, item in enumerate(x))
    if not isinstance(x, Holder | list | MutableMapping):
        return {**x, **new}
    for key, item in new.items():
        (vars(x) if isinstance(x, Holder) else x)[key] = item
    return x
