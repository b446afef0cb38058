"""What a call returned and left in Python's objects, as recipes that make the same again from new tensors."""

from __future__ import annotations

import copy
import gc
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scanengine.torch._heap import (
    Entries,
    Heap,
    are_same,
    assign,
    closed_over,
    entries_of,
    is_record,
    tuple_like,
)


class Existing(NamedTuple):
    """An object that the call was given."""

    position: int


class Computed(NamedTuple):
    position: int


class Verbatim(NamedTuple):
    value: Any


class Items(NamedTuple):
    """A new tuple."""

    kind: type
    items: list[Recipe]


class Fresh(NamedTuple):
    """A new container or object: a copy of `blank`, given these items and attributes."""

    blank: Any
    items: dict[Any, Recipe]
    attributes: dict[str, Recipe]


Recipe = Existing | Computed | Verbatim | Items | Fresh


class Change(NamedTuple):
    """A change to one of the heap's containers."""

    container: int
    keys: list[Any]
    entries: dict[Any, Recipe]
    """Only the entries that are new."""


class RecipeWriter:
    """Makes recipes. `stand_ins` were in place of the heap's tensors."""

    def __init__(self, heap: Heap, stand_ins: Sequence[Tensor]) -> None:
        self._heap = heap
        self._recipes: dict[int, Recipe] = {key: Existing(at) for key, at in heap.positions.items()}
        for stand_in, tensor in zip(stand_ins, heap.tensors, strict=True):
            self._recipes[id(stand_in)] = self._recipes.pop(id(tensor))
        self.tensors: list[Tensor] = []
        """The tensors that `Computed` recipes refer to."""
        self.hidden: list[Any] = []
        """The new objects that hold tensors where no recipe can put others."""

    def recipe(self, x: Any) -> Recipe:
        if id(x) in self._recipes:
            return self._recipes[id(x)]
        if isinstance(x, Tensor):
            self.tensors.append(x)
            return self._recipes.setdefault(id(x), Computed(len(self.tensors) - 1))
        if isinstance(x, tuple) and not isinstance(x, torch.Size):
            return Items(type(x), list(map(self.recipe, x)))
        is_container = isinstance(x, dict | list | deque)
        if not (is_container or (is_record(x) and not isinstance(x, torch.nn.Module) and Heap(x).tensors)):
            if _hides_tensors(x):
                self.hidden.append(x)
            return Verbatim(x)
        fresh = self._recipes[id(x)] = Fresh(_blank(x), {}, {})
        fresh.items.update(
            {key: self.recipe(item) for key, item in entries_of(x if is_container else {}).items()}
        )
        fresh.attributes.update({key: self.recipe(item) for key, item in getattr(x, "__dict__", {}).items()})
        return fresh

    def changes(self, before: Sequence[Entries]) -> Iterator[Change]:
        for at, (container, old) in enumerate(zip(self._heap.containers, before, strict=True)):
            if not are_same(old, new := entries_of(container.items)):
                entries = {
                    key: self.recipe(x) for key, x in new.items() if key not in old or old[key] is not x
                }
                yield Change(at, list(new), entries)


def _hides_tensors(x: Any, depth: int = 3) -> bool:
    if isinstance(x, Tensor | Iterator):
        return True
    if isinstance(x, type | types.ModuleType) or not depth:
        return False
    parts = closed_over(x) if isinstance(x, types.FunctionType) else gc.get_referents(x)
    return any(_hides_tensors(part, depth - 1) for part in parts)


def _blank(x: Any) -> Any:
    blank = copy.copy(x)
    if isinstance(blank, dict | list | deque):
        blank.clear()
    getattr(blank, "__dict__", {}).clear()
    return blank


class RecipeRunner:
    """Follows recipes, for a heap of the structure that they were made for."""

    def __init__(self, heap: Heap, computed: Callable[[int], Any]) -> None:
        self._heap, self._computed = heap, computed
        self._made: dict[int, Any] = {}

    def make(self, recipe: Recipe) -> Any:
        match recipe:
            case Computed(position):
                return self._computed(position)
            case Existing(position):
                return self._heap.objects[position]
            case Verbatim(value):
                return value
            case Items(kind, items):
                return tuple_like(kind, list(map(self.make, items)))
        if id(recipe) not in self._made:
            made = self._made[id(recipe)] = copy.copy(recipe.blank)
            if recipe.items:
                assign(made, {key: self.make(item) for key, item in recipe.items.items()})
            getattr(made, "__dict__", {}).update({key: self.make(x) for key, x in recipe.attributes.items()})
        return self._made[id(recipe)]

    def apply(self, change: Change) -> None:
        items = self._heap.containers[change.container].items
        new = {key: self.make(recipe) for key, recipe in change.entries.items()}
        assign(items, {key: new[key] if key in new else items[key] for key in change.keys})
