"""What the functions that transformations return have in common."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from scanengine.graph.dtypes import FLOAT64
from scanengine.ops.leaves import constant
from scanengine.tensor._convert import as_tensor
from scanengine.tensor._variable import TensorVariable


def name_in_module(function: Any) -> str | None:
    """The name by which pickle finds `function` itself, as it does one that decorates a definition."""
    name = getattr(function, "__qualname__", "")
    module: Any = sys.modules.get(function.__module__)
    found = functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), module)
    return name if found is function else None


class Transformed:
    """It has the name and the signature of the function inside, serves as a method, and pickles."""

    def __init__(self, title: str, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"{title} takes a function, not {fn!r}")
        functools.update_wrapper(self, fn, updated=())
        self._title = title
        self._fn = fn

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return name_in_module(self) or super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<{self._title} of {getattr(self, '__qualname__', self._fn)}>"

    def _names(self, args: Sequence[Any]) -> list[str]:
        """What messages call each positional argument."""
        try:
            parameters = list(inspect.signature(self._fn).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        named = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        return [named[at] if at < len(named) else f"args[{at}]" for at in range(len(args))]


def own_variable(leaf: Any, name: str) -> TensorVariable:
    """`leaf` as a variable that nothing else is. A Python float keeps its digits, as under `jit`."""
    if type(leaf) is float:
        result = TensorVariable(constant(leaf, FLOAT64), weak=True)
    elif isinstance(leaf, TensorVariable | int) or hasattr(leaf, "__array__"):
        result = as_tensor(leaf).copy()
    else:
        raise TypeError(f"`{name}` is {leaf!r}, which is neither an array nor a number")
    result.name = (leaf.name if isinstance(leaf, TensorVariable) else None) or name
    return result
