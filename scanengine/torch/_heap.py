"""The Python objects that a call can reach from its arguments and modules, and the tensors among them."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import scanengine as se
from scanengine._frontend import static_key

PLAIN = frozenset([type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size, range])
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_DISTRIBUTIONS = torch.distributions.Distribution | torch.distributions.Transform
_DEEPEST_OBJECT = 2
"""How deep plain objects are entered below a module: enough for a configuration, but not a whole trainer."""

Path = tuple[Any, ...]
"""Empty at the roots, and otherwise the parent's path, a key, and whether the key is an attribute."""
Entries = dict[Any, Any]


class Container(NamedTuple):
    """A list, a deque, a dict or an object's attributes."""

    items: Any
    path: Path
    holds_attributes: bool
    is_in_module: bool


class _ByIdentity:
    __slots__ = ("_object",)

    def __init__(self, kept_alive: object) -> None:
        self._object = kept_alive

    def __hash__(self) -> int:
        return id(self._object)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self._object is other._object


class Heap:
    """Equal structures list their tensors, objects and containers in corresponding order."""

    def __init__(self, roots: Any) -> None:
        self.structure: list[Hashable] = []
        """The containers, the plain values and the aliasing: everything except the tensors' types."""
        self.plain: list[tuple[Path, Hashable]] = []
        """The leaves that are not tensors."""
        self.tensors: list[Tensor] = []
        self.paths: list[Path] = []
        """The path of each tensor."""
        self.objects: list[Any] = []
        """All that has an identity: tensors, containers and their owners."""
        self.containers: list[Container] = []
        self.modules: list[torch.nn.Module] = []
        self.generators: list[Any] = []
        self.functions: list[Any] = []
        """Those outside modules. They are not entered."""
        self.positions: dict[int, int] = {}
        """The position in `objects` of each, by its id."""
        self._visit(roots, (), 0, False)

    def signature(self) -> Hashable:
        return *self.structure, *types_of(self.tensors)

    def _visit(self, x: Any, path: Path, depth: int, is_in_module: bool) -> None:
        kind: Any = type(x)
        if kind in PLAIN:
            self._leaf(path, (kind, x))
        elif (position := self.positions.get(id(x))) is not None:
            self.structure.append(position)
        elif isinstance(x, Tensor):
            self._enter(x, Tensor)
            self.tensors.append(x)
            self.paths.append(path)
        elif isinstance(x, tuple):
            self.structure.append((kind, len(x)))
            for at, item in enumerate(x):
                self._visit(item, (path, at, False), depth, is_in_module)
        elif isinstance(x, torch.nn.Module):
            self.modules.append(x)
            self._open(x, Container(vars(x), path, True, True), 0, _MODULE_INTERNALS)
        elif isinstance(x, dict | list | deque):
            self._open(x, Container(x, path, False, is_in_module), depth)
        elif depth < _DEEPEST_OBJECT and is_record(x):
            self._open(x, Container(vars(x), path, True, is_in_module), depth + is_in_module)
        else:
            if isinstance(x, GENERATORS):
                self.generators.append(x)
            elif not is_in_module and kind in _FUNCTIONS:
                self.functions.append(x)
            self._leaf(path, _key_of(x))

    def _leaf(self, path: Path, key: Hashable) -> None:
        self.structure.append(key)
        self.plain.append((path, key))

    def _enter(self, x: Any, key: Hashable) -> None:
        self.positions[id(x)] = len(self.objects)
        self.objects.append(x)
        self.structure.append(key)

    def _open(
        self, owner: Any, container: Container, depth: int, skipped: frozenset[str] = frozenset()
    ) -> None:
        items, path, holds_attributes, is_in_module = container
        keys = [key for key in items if key not in skipped] if isinstance(items, dict) else range(len(items))
        self._enter(owner, (owner.__class__, tuple(keys)))
        self.containers.append(container)
        for key in keys:
            self._visit(items[key], (path, key, holds_attributes), depth, is_in_module)

    def replace(self, tensors: Sequence[Any]) -> None:
        """Put `tensors` in place of its own."""
        new = {id(old): x for old, x in zip(self.tensors, tensors, strict=True) if x is not old}
        for items, *_ in self.containers if new else ():
            assign(items, {key: _mapped(x, new.get) for key, x in entries_of(items).items()})

    @contextmanager
    def holding(self, tensors: Sequence[Any]) -> Iterator[None]:
        """`replace` for a while. Then undo that, and every other change."""
        before = self.entries()
        try:
            self.replace(tensors)
            yield
        finally:
            self.restore(before)

    def restore(self, before: Sequence[Entries]) -> bool:
        """Put back earlier `entries`. False if all were still there."""
        has_changed = False
        for container, entries in zip(self.containers, before, strict=True):
            if not are_same(entries_of(container.items), entries):
                assign(container.items, entries)
                has_changed = True
        return has_changed

    def entries(self) -> list[Entries]:
        """What each container holds now."""
        return [entries_of(container.items) for container in self.containers]


def types_of(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """All that a recording assumes of each."""
    return tuple(
        (x.shape, x.layout is torch.strided and x.stride(), x.dtype, x.device, x.requires_grad, type(x))
        for x in tensors
    )


def is_record(x: Any) -> bool:
    """Whether `x` is data with attributes, as a configuration, a cache or a distribution is."""
    if isinstance(x, types.SimpleNamespace | argparse.Namespace | _DISTRIBUTIONS):
        return True
    package = type(x).__module__.partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package in ("torch", "numpy", "scanengine")
    return not is_foreign and hasattr(x, "__dict__") and not isinstance(x, type | se.Watched)


def _key_of(x: Any) -> Hashable:
    if isinstance(x, np.ndarray):
        return x.dtype, x.shape, x.tobytes()
    if isinstance(x, float | complex | np.generic):
        return static_key(x)
    if isinstance(x, set | frozenset):
        return frozenset(x)
    if isinstance(x, slice):
        return slice, *map(_key_of, (x.start, x.stop, x.step))
    if isinstance(x, types.MethodType):
        return x.__func__, _ByIdentity(x.__self__)
    if isinstance(x, types.FunctionType):  # a lambda is a new object each time that it is written
        return _ByIdentity(x.__code__), *map(_ByIdentity, closed_over(x))
    if dataclasses.is_dataclass(x) and not (isinstance(x, type) or hasattr(x, "__dict__")):  # it has slots
        return type(x), *(_key_of(getattr(x, field.name, None)) for field in dataclasses.fields(x))
    return x if type(x) in PLAIN else _ByIdentity(x)


def closed_over(function: types.FunctionType) -> list[Any]:
    """The values of its free variables and of its defaults."""
    found = []
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # a variable that is not bound yet
            continue
    found += function.__defaults__ or ()
    return [*found, *function.__kwdefaults__.values()] if function.__kwdefaults__ else found


def _mapped(x: Any, replacement: Callable[[int, Any], Any]) -> Any:
    if not isinstance(x, tuple):
        return replacement(id(x), x)
    items = [_mapped(item, replacement) for item in x]
    return x if all(a is b for a, b in zip(items, x, strict=True)) else tuple_like(type(x), items)


def tuple_like(kind: type, items: Sequence[Any]) -> Any:
    return getattr(kind, "_make", kind)(items)


def entries_of(items: Any) -> Entries:
    return dict(items.items()) if isinstance(items, dict) else dict(enumerate(items))


def are_same(a: Entries, b: Entries) -> bool:
    return list(a) == list(b) and all(map(operator.is_, a.values(), b.values()))


def assign(items: Any, entries: Entries) -> None:
    if are_same(entries_of(items), entries):
        return
    if list(entries_of(items)) == list(entries):
        for key, x in entries.items():
            items[key] = x
    else:
        items.clear()
        items.update(entries) if isinstance(items, dict) else items.extend(entries.values())


def keys_of(path: Path) -> tuple[tuple[Any, bool], ...]:
    """The keys from the roots down. A module's parameters, buffers and children count as its attributes."""
    keys: list[tuple[Any, bool]] = []
    while path:
        path, key, is_attribute = path
        if is_attribute and key in ("_parameters", "_buffers", "_modules") and keys:
            keys[-1] = keys[-1][0], True
        else:
            keys.append((key, is_attribute))
    return tuple(reversed(keys))


def format_path(root: str, keys: Sequence[tuple[Any, bool]]) -> str:
    return root + "".join(f".{key}" if is_attribute else f"[{key!r}]" for key, is_attribute in keys)
