"""Values with operators, so that a derivative or an approximation reads as a formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Term:
    value: Any
    """A value of the graph, or an array."""
    build: Callable[..., Any]
    """Applies a scalar function, given by name, to such values and to numbers."""

    def call(self, function: str, *operands: Term | float) -> Term:
        """`function` of `operands`, which need not include this term."""
        values = (x.value if isinstance(x, Term) else x for x in operands)
        return Term(self.build(function, *values), self.build)

    def to(self, function: str, *others: Term | float) -> Term:
        return self.call(function, self, *others)

    def select(self, if_true: Term | float, if_false: Term | float) -> Term:
        return self.to("where", if_true, if_false)

    def __add__(self, other: Term | float) -> Term:
        return self.to("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self.to("subtract", other)

    def __rsub__(self, other: float) -> Term:
        return self.call("subtract", other, self)

    def __mul__(self, other: Term | float) -> Term:
        return self.to("multiply", other)

    def __truediv__(self, other: Term | float) -> Term:
        return self.to("divide", other)

    def __rtruediv__(self, other: float) -> Term:
        return self.call("divide", other, self)

    def __neg__(self) -> Term:
        return self.to("negative")

    def __abs__(self) -> Term:
        return self.to("absolute")

    def __lt__(self, other: Term | float) -> Term:
        return self.to("less", other)

    def __gt__(self, other: Term | float) -> Term:
        return self.call("less", other, self)

    def __and__(self, other: Term) -> Term:
        return self.to("and", other)


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """By Horner's rule. There are at least two `coefficients`, and the constant comes first."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * x + coefficient
    return result
