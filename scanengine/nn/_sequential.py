"""`Sequential`, and `Flatten`, which joins a grid to the layers that follow it."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, Self

from numpy.lib.array_utils import normalize_axis_index

import scanengine.tensor as T
from scanengine.nn._arguments import noted
from scanengine.nn._module import Module


class Sequential(Module):
    """Each module applied to the result of the one before. They are named 0, 1, ... or by one mapping.

    >>> from scanengine.nn import Linear, ReLU
    >>> model = Sequential(Linear(3, 8), ReLU(), Linear(8, 2, bias=False))
    >>> list(model.state_dict()), model[:2](np.ones(3, "float32")).shape
    (['0.weight', '0.bias', '2.weight'], (8,))
    """

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        named = modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else None
        for name, module in enumerate(modules) if named is None else named.items():
            self._add(str(name), module)

    def _add(self, name: str, module: Any) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"Sequential holds modules, not {module!r}")
        if hasattr(type(self), name):
            raise ValueError(f"{name!r} cannot name a layer, because Sequential has such an attribute")
        setattr(self, name, module)

    def _layers(self) -> list[tuple[str, Module]]:
        return [(name, x) for name, x in vars(self).items() if isinstance(x, Module)]

    def append(self, module: Module) -> Self:
        position = len(self)
        while hasattr(self, str(position)):  # a slice keeps the names of the whole
            position += 1
        self._add(str(position), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def forward(self, input: Any) -> Any:
        for at, module in enumerate(self):
            advice = f"layer {at - 1} returned a tuple, and Sequential gives all of it to layer {at}"
            with noted(advice) if at and isinstance(input, tuple) else nullcontext():
                input = module(input)
        return input

    def __iter__(self) -> Iterator[Module]:
        return (module for _, module in self._layers())

    def __len__(self) -> int:
        return len(self._layers())

    def __getitem__(self, key: int | slice) -> Any:
        layers = self._layers()
        return Sequential(dict(layers[key])) if isinstance(key, slice) else layers[key][1]

    def __setitem__(self, position: int, module: Module) -> None:
        self._add(self._layers()[operator.index(position)][0], module)


class Flatten(Module):
    """Merge the axes from `start_dim` to `end_dim` into one.

    >>> Flatten()(np.ones((2, 3, 4), "float32")).shape
    (2, 12)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = operator.index(start_dim)
        self.end_dim = operator.index(end_dim)

    def forward(self, input: T.TensorVariable) -> T.TensorVariable:
        start, end = (normalize_axis_index(at, max(input.ndim, 1)) for at in (self.start_dim, self.end_dim))
        if start > end:
            raise ValueError(f"start_dim is axis {start}, which comes after end_dim, axis {end}")
        shape = input.shape
        return input.reshape((*shape[:start], shape[start : end + 1].prod(), *shape[end + 1 :]))
