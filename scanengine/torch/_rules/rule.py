"""One row of the table."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

import scanengine.tensor as T

Variable = T.TensorVariable
Lower = TypeVar("Lower", bound=Callable[..., Any])


class Promotion(Enum):
    """What the operands are cast to first. Half precision is widened, as in PyTorch's kernels."""

    NONE = auto()
    RESULT = auto()
    COMMON = auto()


@dataclass(frozen=True)
class AtenRule:
    lower: Callable[..., Any]
    """It takes the operator's arguments, and `dtype` (the first result's) and `stream` if it names them.

    A number may be a variable. The results are cast to PyTorch's dtypes afterwards.
    """
    promotion: Promotion = Promotion.NONE
    only_if: Callable[..., bool] | None = None
    """Given the arguments as they were recorded."""
    is_slower: bool = False
    """Whether PyTorch's own kernel is better, outside a loop."""

    @functools.cached_property
    def parameters(self) -> Any:
        return inspect.signature(self.lower).parameters

    def takes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        extras = {name: None for name in ("dtype", "stream") if name in self.parameters}
        try:
            inspect.Signature(list(self.parameters.values())).bind(*args, **kwargs, **extras)
        except TypeError:
            return False
        return self.only_if is None or self.only_if(*args, **kwargs)


class AtenRules(dict[str, AtenRule]):
    def __init__(self, promotion: Promotion) -> None:
        self._promotion = promotion

    def add(self, names: str, **options: Any) -> Callable[[Lower], Lower]:
        def enter(lower: Lower) -> Lower:
            self.update(
                dict.fromkeys(names.split(), AtenRule(lower, **{"promotion": self._promotion, **options}))
            )
            return lower

        return enter

    def add_all(self, lowerings: dict[str, Callable[..., Any]], **options: Any) -> None:
        for names, lower in lowerings.items():
            self.add(names, **options)(lower)


def is_literal(x: Any, number: float) -> bool:
    return not isinstance(x, Variable) and x == number


def scaled(x: Any, factor: Any) -> Any:
    return x if is_literal(factor, 1) else x * typed(factor, x)


def typed(x: Any, like: Any) -> Any:
    """A number that is a variable, in the dtype of `like`."""
    return T.cast(x, like.dtype) if isinstance(x, Variable) and isinstance(like, Variable) else x
