"""Complex numbers, which the engine lacks, as their real and imaginary parts.

PyTorch defines the gradient for a complex number as that of its real part plus i times that of its imaginary
part, so gradients need no rule here.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from scanengine.torch._ir import RESHAPE, AtenBuilder, AtenCall, AtenValue, aten, free_values, operator_of
from scanengine.torch._rolling.runs import LEAST_TRIPS

Parts = tuple[Any, Any]
"""Each a value or a number. The imaginary part of a real one is None."""

_LINEAR_NAMES = """
    select narrow slice permute reshape expand flip roll repeat diagonal detach overwrite neg sum mean cumsum
    stack cat select_scatter slice_scatter index index_select gather
"""
_LINEAR = frozenset(_LINEAR_NAMES.split())
_PRODUCTS = {
    "mul": aten.mul.Tensor,
    **{name: getattr(aten, name).default for name in ("mm", "bmm", "mv", "dot")},
}


def split_complex(calls: Sequence[AtenCall], needed: Collection[AtenValue]) -> list[AtenCall]:
    """A complex value is put together again only for a call that has no rule here, or for the caller."""
    repeats = Counter(call.token for call in calls if _has_complex(call))
    if max(repeats.values(), default=0) < LEAST_TRIPS:
        return list(calls)
    splitter = _ComplexSplitter(calls[0].site)
    for x in free_values(calls):
        splitter.split(x)
    for call in calls:
        splitter.add(call)
    splitter.join(needed)
    return splitter.statements


def _has_complex(call: AtenCall) -> bool:
    return any(x.dtype.is_complex for x in (*call.operands, *call.results))


class _ComplexSplitter(AtenBuilder):
    def __init__(self, site: Any) -> None:
        super().__init__(site)
        self._parts: dict[AtenValue, Parts] = {}
        self._apart: set[AtenValue] = set()
        self._real: AtenValue
        """The type of a part of the present call's result."""

    def split(self, x: AtenValue) -> None:
        if x.dtype.is_complex:
            real, imaginary = (
                self.value(operator_of(op.default), [x], _part(x)) for op in (aten.real, aten.imag)
            )
            self._parts[x] = real, imaginary

    def join(self, values: Collection[AtenValue]) -> None:
        for x in values:
            if x in self._apart:
                self._apart.remove(x)
                self.emit(operator_of(aten.complex.default), self._parts[x], x)

    def add(self, call: AtenCall) -> None:
        self.site, self.is_nested = call.site, call.is_nested
        self._real = _part(call.results[0])
        is_simple = _has_complex(call) and len(call.results) == 1 and not call.is_nested
        if not (found := is_simple and self._lowered(call, *call.op.split(call.arguments()))):
            self.join(call.operands)
            self.statements.append(call)
            for y in call.results:
                self.split(y)
            return
        [result] = call.results
        parts = [self._whole(part) for part in found[: 1 + result.dtype.is_complex]]
        if call.is_detached:  # a part may be an operand's own, as the imaginary one of ``z + 1`` is
            parts = list(map(self.detach, parts))
        if result.dtype.is_complex:
            self._parts[result] = parts[0], parts[1]
            self._apart.add(result)
        else:
            self.emit(RESHAPE, (parts[0], result.shape), result)

    def _lowered(self, call: AtenCall, args: list[Any], keywords: dict[str, Any]) -> Parts | None:
        name = call.op.name
        if name in _LINEAR and keywords.get("dtype") is None:
            return self._linear(call, 0), self._linear(call, 1)
        if name in _PRODUCTS:
            return self._product(_PRODUCTS[name], *map(self._of, args))
        if name in ("add", "sub") and keywords["alpha"] == 1:
            (a, b), (c, d) = map(self._of, args)
            return self._sum(a, c, name), self._sum(b, d, name)
        rule: Callable[..., Parts] | None = getattr(self, f"_rule_{name.lstrip('_')}", None)
        return rule(*args) if rule and not keywords.get("rounding_mode") else None

    def _of(self, x: Any) -> Parts:
        if not isinstance(x, AtenValue):
            return (x.real, x.imag) if isinstance(x, complex) else (x, None)
        real, imaginary = self._parts.get(x, (x, None))
        return self.convert(real, self._real), imaginary and self.convert(imaginary, self._real)

    def _whole(self, x: Any) -> AtenValue:
        shape = self._real.shape
        return self.expand(x, shape) if isinstance(x, AtenValue) else self.full(self._real, x or 0)

    def _apply(self, overload: Any, *args: Any) -> AtenValue:
        """A pointwise operator."""
        shape = np.broadcast_shapes(*(x.shape for x in args if isinstance(x, AtenValue)))
        first = args[0] if isinstance(args[0], AtenValue) else self.full(self._real.like(()), args[0])
        return self.value(operator_of(overload), (first, *args[1:]), self._real.like(shape))

    def _sum(self, a: Any, b: Any, name: str = "add") -> Any:
        if b is None or (a is None and name == "add"):
            return b if a is None else a
        return self._apply(getattr(aten, name).Tensor, 0 if a is None else a, b)

    def _linear(self, call: AtenCall, which: int) -> AtenValue:
        def part(x: AtenValue) -> AtenValue:
            is_data = x.dtype.is_complex or call.op.name in ("stack", "cat")
            return (self._of(x)[which] or self.full(self._real.like(x.shape), 0)) if is_data else x

        return self.value(call.op, call.arguments(map(part, call.operands)), self._real.like())

    def _product(self, overload: Any, x: Parts, y: Parts) -> Parts:
        def times(a: Any, b: Any) -> AtenValue | None:
            if a is None or b is None:
                return None
            if overload is aten.mul.Tensor:
                return self._apply(overload, a, b)
            return self.value(operator_of(overload), (a, b), self._real.like())

        (a, b), (c, d) = x, y
        return self._sum(times(a, c), times(b, d), "sub"), self._sum(times(a, d), times(b, c))

    def _rule_full(self, shape: Any, number: Any) -> Parts:
        return self._of(number)

    def _rule_to_copy(self, x: AtenValue) -> Parts:
        return self._of(x)

    def _rule_complex(self, real: AtenValue, imaginary: AtenValue) -> Parts:
        return real, imaginary

    def _rule_view_as_complex(self, x: AtenValue) -> Parts:
        return self.select(x, len(x.shape) - 1, 0), self.select(x, len(x.shape) - 1, 1)

    def _rule_view_as_real(self, x: AtenValue) -> Parts:
        return self.stack(self._of(x), len(x.shape)), None

    def _rule_conj(self, x: Any) -> Parts:
        real, imaginary = self._of(x)
        return real, self._sum(None, imaginary, "sub")

    def _rule_polar(self, radius: AtenValue, angle: AtenValue) -> Parts:
        turn = self._apply(aten.cos.default, angle), self._apply(aten.sin.default, angle)
        return self._product(aten.mul.Tensor, turn, (radius, None))

    def _rule_exp(self, x: AtenValue) -> Parts:
        real, imaginary = self._of(x)
        return self._rule_polar(self._apply(aten.exp.default, real), imaginary)

    def _rule_abs(self, x: AtenValue) -> Parts:
        norm = operator_of(aten.linalg_vector_norm.default)
        return self.value(norm, (self.stack(self._of(x)), 2, [0]), self._real.like()), None

    def _rule_div(self, x: Any, y: Any) -> Parts:
        (a, b), (c, d) = self._of(x), self._of(y)
        if d is not None:
            a, b = self._product(aten.mul.Tensor, (a, b), self._rule_conj(y))
            c = self._sum(self._apply(aten.mul.Tensor, c, c), self._apply(aten.mul.Tensor, d, d))
        return self._apply(aten.div.Tensor, a, c), b if b is None else self._apply(aten.div.Tensor, b, c)


def _part(x: AtenValue) -> AtenValue:
    return AtenValue(x.shape, x.dtype.to_real() if x.dtype.is_complex else x.dtype, x.device)
