"""All that a front end may use beyond the public interface. The layering test holds them to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from scanengine._collector import without_full_collections
from scanengine._locks import cached_property, new_lock
from scanengine.gpu.streams import LEGACY_BY_NAME, on_stream
from scanengine.graph.dtypes import DTYPES, bfloat16
from scanengine.graph.node import Scope
from scanengine.graph.origin import Frame, Origin, RawFrame, current_origin, inherit, is_library
from scanengine.ops.custom import CustomDerivative, placeholders
from scanengine.ops.elementwise import cast
from scanengine.ops.movement import assume
from scanengine.runtime.differentiable import Differentiable, Request, Tape
from scanengine.runtime.entry import entry_point
from scanengine.runtime.function import Function
from scanengine.runtime.jit import Jitted
from scanengine.runtime.jit_arguments import imported
from scanengine.runtime.result_shapes import result_shapes
from scanengine.runtime.static import static_key
from scanengine.sampling.bits import WORD
from scanengine.sampling.stream import RandomStream
from scanengine.shapecheck.errors import ShapeIndexError
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.notes import file_and_line
from scanengine.shapecheck.obligations import Checks
from scanengine.shapecheck.render import Mark, Report, render
from scanengine.shapecheck.source import Expression
from scanengine.tensor import TensorVariable
from scanengine.tensor import _pytrees as pytrees

__all__ = [
    "DTYPES",
    "LEGACY_BY_NAME",
    "Code",
    "Differentiable",
    "Frame",
    "Function",
    "GradientRule",
    "Jitted",
    "Origin",
    "RawFrame",
    "Request",
    "ShapeIndexError",
    "Tape",
    "bfloat16",
    "cached_property",
    "current_origin",
    "entry_point",
    "file_and_line",
    "imported",
    "inherit",
    "is_library",
    "new_lock",
    "on_stream",
    "pytrees",
    "report",
    "require",
    "result_shapes",
    "seeded_stream",
    "static_key",
    "trace_of",
    "without_full_collections",
]


class Trace(NamedTuple):
    function: Function
    of_results: pytrees.Structure | None
    may_expire: bool
    """Whether it read a module, whose next change would make another trace."""


def trace_of(jitted: Jitted, examples: Sequence[Any]) -> Trace:
    """What `jitted` would call on arguments like `examples`."""
    found = jitted._find(tuple(examples), {})
    assert found is not None
    return Trace(found[0].function, found[0].of_results, found[0].snapshot is not None)


def seeded_stream(seed: TensorVariable) -> RandomStream:
    """A stream whose draws are a pure function of `seed`, an integer scalar."""
    stream = RandomStream(0)
    stream._counter = TensorVariable(cast(seed._value, WORD))  # type: ignore[assignment]
    return stream


def require(x: TensorVariable, holds: TensorVariable, title: str) -> TensorVariable:
    """`x`, whose use is a `ShapeError` that quotes `title` unless the boolean scalar `holds` is true."""
    checks = Checks(title)
    checks.forbid(checks.size_from((~holds)._value), Code.SPECIFIED)
    return TensorVariable(checks.attach(x._value))


class GradientRule:
    """A custom derivative for `values`, written out in terms of `results` and `cotangents`."""

    def __init__(self, values: Sequence[TensorVariable]) -> None:
        self._values, scope = [x._value for x in values], Scope()
        self._parameters = placeholders(scope, self._values), placeholders(scope, self._values)
        self.results, self.cotangents = (list(map(TensorVariable, each)) for each in self._parameters)

    def attach(
        self, arguments: Sequence[TensorVariable], gradients: Sequence[TensorVariable]
    ) -> list[TensorVariable]:
        """The values, through which each argument gets its gradient. That must have the argument's type."""
        rule = tuple(assume(g._value, x._value.shape) for x, g in zip(arguments, gradients, strict=True))
        op = CustomDerivative(*self._parameters, rule, has_tangent=False)
        return list(map(TensorVariable, op.attach(self._values, [x._value for x in arguments]).outputs))


def report(
    headline: str, origin: Origin, where: Sequence[str] = (), notes: Sequence[str] = (), advice: str = ""
) -> str:
    """A message in the manner of the shape checker's, which quotes the user's line."""
    expression = Expression(origin)
    place = ", ".join([file_and_line(origin), *where])
    marks = [Mark(span) for span in [expression.whole] if span]
    return render(
        Report(
            headline, place, expression.lines, expression.frame.line, marks, notes, [advice] * bool(advice)
        )
    )
