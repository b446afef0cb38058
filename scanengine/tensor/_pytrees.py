"""Pytrees of tuples, lists, dicts and dataclasses, with arrays for leaves. None is empty."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from scanengine.tensor._variable import SymbolicShape

IsLeaf: TypeAlias = Callable[[Any], bool] | None
"""Tells which containers are not to be entered."""


class Structure(NamedTuple):
    """A pytree without its leaves. It is hashable, and that of a leaf is None."""

    kind: Any
    keys: tuple[Any, ...]
    """A dict's keys, in its own order, or the names of a dataclass's fields."""
    children: tuple[Structure | None, ...]
    key_types: tuple[type, ...] = ()
    """So that the keys 1, 1.0 and True make different structures."""
    static: tuple[tuple[str, Any], ...] = ()
    """The fields of a dataclass whose metadata has ``static``, with their values."""


class Opaque:
    """A base for classes that are leaves, even as dataclasses."""

    __slots__ = ()


_NOTHING = Structure(type(None), (), ())


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure | None]:
    leaves: list[Any] = []
    return leaves, _take_leaves(tree, leaves, is_leaf)


def map_leaves(change: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf = None) -> Any:
    """A variable's shape counts as one leaf, since it would otherwise come back as a plain tuple."""
    leaves, structure = flatten(tree, lambda x: type(x) is SymbolicShape or bool(is_leaf and is_leaf(x)))
    return unflatten(structure, map(change, leaves))


def _take_leaves(tree: Any, leaves: list[Any], is_leaf: IsLeaf) -> Structure | None:
    if is_leaf and is_leaf(tree):
        leaves.append(tree)
        return None
    if isinstance(tree, (tuple, list)):
        kind = tuple if type(tree) is SymbolicShape else type(tree)
        return Structure(kind, (), tuple([_take_leaves(child, leaves, is_leaf) for child in tree]))
    if isinstance(tree, dict):
        children = tuple([_take_leaves(child, leaves, is_leaf) for child in tree.values()])
        return Structure(dict, tuple(tree), children, tuple(map(type, tree)))
    if tree is None:
        return _NOTHING
    if _is_record(tree):
        fields = dataclasses.fields(tree)
        static = tuple((x.name, getattr(tree, x.name)) for x in fields if x.metadata.get("static"))
        names = tuple(x.name for x in fields if not x.metadata.get("static"))
        children = tuple([_take_leaves(getattr(tree, name), leaves, is_leaf) for name in names])
        return Structure(type(tree), names, children, tuple(type(value) for _, value in static), static)
    leaves.append(tree)
    return None


def _is_record(x: Any) -> bool:
    kind = type(x)
    return hasattr(kind, "__dataclass_fields__") and not (isinstance(x, Opaque) or hasattr(kind, "__array__"))


def unflatten(structure: Structure | None, leaves: Iterable[Any]) -> Any:
    return _put_leaves(structure, iter(leaves))


def _put_leaves(structure: Structure | None, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children, _, static = structure
    items = [_put_leaves(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    if dataclasses.is_dataclass(kind):  # without __init__, whose checks may want arrays
        record = object.__new__(kind)  # type: ignore[arg-type]
        for name, item in (*zip(keys, items, strict=True), *static):
            object.__setattr__(record, name, item)
        return record
    return None if structure is _NOTHING else getattr(kind, "_make", kind)(items)


def leaves_like(structure: Structure | None, tree: Any) -> list[Any] | None:
    """The leaves of `tree` in the order of `structure`, or None if it is built otherwise.

    Dicts may differ in the order of their keys, and a list may stand for a tuple or the other way around.
    """
    if structure is None:
        return [tree] if flatten(tree)[1] is None else None
    if (items := _children_like(structure, tree)) is None:
        return None
    found = [leaves_like(child, item) for child, item in zip(structure.children, items, strict=True)]
    return None if None in found else [leaf for leaves in found for leaf in leaves or ()]


def _children_like(structure: Structure, tree: Any) -> list[Any] | None:
    kind, keys, children, _, static = structure
    if not isinstance(tree, (tuple, list) if kind in (tuple, list) else kind):
        return None
    if kind is dict:
        return [tree[key] for key in keys] if set(tree) == set(keys) else None
    if dataclasses.is_dataclass(kind):
        is_alike = all(getattr(tree, name) == value for name, value in static)
        return [getattr(tree, name) for name in keys] if is_alike else None
    return list(tree or ()) if len(tree or ()) == len(children) else None


def spread_prefix(prefix: Any, structure: Structure | None) -> list[Any] | None:
    """For each leaf of `structure`, the leaf or None of `prefix` that lies over it. None if they clash."""
    if prefix is None or flatten(prefix)[1] is None:
        return [prefix] * len(paths(structure, ""))
    if structure is None or (items := _children_like(structure, prefix)) is None:
        return None
    found = [spread_prefix(item, child) for child, item in zip(structure.children, items, strict=True)]
    return None if None in found else [leaf for leaves in found for leaf in leaves or ()]


def holds(tree: Any, is_sought: Callable[[Any], bool]) -> bool:
    """Whether `tree` has such a leaf or container, or is one."""
    return any(map(is_sought, flatten(tree, is_sought)[0]))


def _is_list_of_numbers(x: Any) -> bool:
    return isinstance(x, list) and bool(x) and all(isinstance(item, int | float) for item in x)


@contextmanager
def suggesting_arrays(tree: Any) -> Iterator[None]:
    """Add to an error in the block that a list of numbers in `tree` is no array."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        if holds(tree, _is_list_of_numbers) and error.args and "np.asarray" not in str(error):
            hint = "a list is a pytree of separate values here; if an array was meant, pass np.asarray(...)"
            error.args = (f"{error.args[0]}\nhelp: {hint}", *error.args[1:])
        raise


def paths(structure: Structure | None, root: str) -> list[str]:
    """How Python would reach each leaf from a variable called `root`, as in ``state['h'][0]``."""
    if structure is None:
        return [root]
    kind, keys, children, *_ = structure
    steps = [
        f".{field}" for field in (keys if dataclasses.is_dataclass(kind) else getattr(kind, "_fields", ()))
    ]
    steps = steps or [f"[{key!r}]" for key in keys or range(len(children))]
    return [path for step, child in zip(steps, children, strict=True) for path in paths(child, root + step)]


class _Leaf:
    def __repr__(self) -> str:
        return "*"


def outline(tree: Any) -> str:
    """`tree` with a star for each leaf."""
    leaves, structure = flatten(tree)
    return repr(unflatten(structure, [_Leaf()] * len(leaves)))
