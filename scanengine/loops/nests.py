"""Nests: tuples, lists and dicts inside one another, with arrays for leaves. None is an empty nest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from scanengine.tensor._variable import SymbolicShape


class Structure(NamedTuple):
    """A nest without its leaves. It is hashable, and that of a leaf is None."""

    kind: Any
    keys: tuple[Any, ...]
    """A dict's keys, in its own order."""
    children: tuple[Structure | None, ...]
    key_types: tuple[type, ...] = ()
    """So that the keys 1, 1.0 and True make different structures."""


_NOTHING = Structure(type(None), (), ())


def flatten(nest: Any) -> tuple[list[Any], Structure | None]:
    leaves: list[Any] = []
    return leaves, _take_leaves(nest, leaves)


def _take_leaves(nest: Any, leaves: list[Any]) -> Structure | None:
    if isinstance(nest, (tuple, list)):
        kind = tuple if type(nest) is SymbolicShape else type(nest)
        return Structure(kind, (), tuple([_take_leaves(child, leaves) for child in nest]))
    if isinstance(nest, dict):
        children = tuple([_take_leaves(child, leaves) for child in nest.values()])
        return Structure(dict, tuple(nest), children, tuple(map(type, nest)))
    if nest is None:
        return _NOTHING
    leaves.append(nest)
    return None


def unflatten(structure: Structure | None, leaves: Iterable[Any]) -> Any:
    return _put_leaves(structure, iter(leaves))


def _put_leaves(structure: Structure | None, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children, _ = structure
    items = [_put_leaves(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    return None if structure is _NOTHING else getattr(kind, "_make", kind)(items)


def leaves_like(structure: Structure | None, nest: Any) -> list[Any] | None:
    """The leaves of `nest` in the order of `structure`, or None if it is built otherwise.

    Dicts may differ in the order of their keys.
    """
    if structure is None:
        return [nest] if flatten(nest)[1] is None else None
    kind, keys, children, _ = structure
    if not isinstance(nest, kind) or (
        nest.keys() != set(keys) if kind is dict else len(nest or ()) != len(children)
    ):
        return None
    items = [nest[key] for key in keys] if kind is dict else nest or ()
    found = [leaves_like(child, item) for child, item in zip(children, items, strict=True)]
    return None if None in found else [leaf for leaves in found for leaf in leaves or ()]


def paths(structure: Structure | None, root: str) -> list[str]:
    """How Python would reach each leaf from a variable called `root`, as in ``state['h'][0]``."""
    if structure is None:
        return [root]
    kind, keys, children, _ = structure
    steps = [f".{field}" for field in getattr(kind, "_fields", ())]
    steps = steps or [f"[{key!r}]" for key in keys or range(len(children))]
    return [path for step, child in zip(steps, children, strict=True) for path in paths(child, root + step)]


class _Leaf:
    def __repr__(self) -> str:
        return "*"


def outline(nest: Any) -> str:
    """`nest` with a star for each leaf."""
    leaves, structure = flatten(nest)
    return repr(unflatten(structure, [_Leaf()] * len(leaves)))
