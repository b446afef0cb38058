"""A graph that is compiled for each set of shapes that it meets.

All sizes are known while it is translated, so PyTensor's arithmetic on shapes is done then, and small
matrices are unrolled. The compiled functions are also put in a linked list, where Numba's code finds them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import scanengine as se
import scanengine.tensor as T
from scanengine._frontend import entry_point, new_lock
from scanengine.pymc._origins import Trace, attributed_to

NEXT, FUNCTION, HANDLE, KEY = range(4)
"""Positions in a record of that list, which is an array of int64: the next record's address, the C entry
point and its handle. Then comes the key, which is the arguments' sizes, and then the results' sizes."""


class Parameter(NamedTuple):
    name: str | None
    dtype: str
    ndim: int
    origin: Trace
    is_static: bool
    """Whether it is an integer whose value, in place of a shape, is a part of the key."""

    def declared(self, shape: tuple[int, ...]) -> T.TensorVariable:
        with attributed_to(self.origin):
            return T.tensor(self.name, shape=shape, dtype=self.dtype)


class Program:
    """`build` makes the results from a variable for each parameter, or for a static one its value."""

    def __init__(
        self, build: Callable[[Sequence[Any]], list[T.TensorVariable]], parameters: Sequence[Parameter]
    ) -> None:
        self.parameters = parameters
        self.newest = np.zeros(1, np.int64)
        """The address of the first record, or 0. A record never changes once it is in the list."""
        self._build = build
        self._functions: dict[tuple[int, ...], Callable[..., list[NDArray[Any]]]] = {}
        self._listed: list[object] = []
        """Keeps alive what the list points to."""
        self._compiling = new_lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._build, self.parameters)

    def __call__(self, arguments: Sequence[Any]) -> list[NDArray[Any]]:
        return self.compiled_for(arguments)(*arguments)

    def compiled_for(self, arguments: Sequence[Any]) -> Callable[..., list[NDArray[Any]]]:
        """Raises a `se.ShapeError` if their shapes and integers do not fit the graph."""
        pairs = list(zip(self.parameters, map(np.asarray, arguments), strict=True))
        key = tuple(int(n) for each, x in pairs for n in ([x] if each.is_static else x.shape))
        if key not in self._functions:  # so that no call waits while other shapes compile
            with self._compiling:
                if key not in self._functions:
                    self._functions[key] = self._compile(pairs, key)
        return self._functions[key]

    def _compile(self, pairs: Sequence[tuple[Parameter, NDArray[Any]]], key: Sequence[int]) -> Any:
        # A sampler's chains are what runs in parallel, unless the user has chosen a number of threads.
        with se.config.change(floatX="float64", threads=se.config.threads or 1):
            inputs = [each.declared(x.shape) for each, x in pairs]
            values = [x.copy() if each.is_static else y for (each, x), y in zip(pairs, inputs, strict=True)]
            function = se.function(inputs, self._build(values), device="cpu", on_unused_input="ignore")
        examples = [x for _, x in pairs]
        function.check(*examples)
        try:
            entry = entry_point(function, *examples)
        except ValueError:  # a result's shape depends on values, so only Python can call it
            return function
        sizes = [n for result in entry.results for n in result.shape]
        record = np.array([self.newest[0], entry.function, entry.handle, *key, *sizes], np.int64)
        self._listed += [record, entry]
        self.newest[0] = record.ctypes.data
        return function
