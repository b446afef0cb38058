"""From a `Failure` to the error that the user reads."""

from __future__ import annotations

from collections.abc import Sequence

from scanengine._config import config
from scanengine.graph.node import Value
from scanengine.graph.origin import Origin
from scanengine.graph.printing import spell_bytes
from scanengine.graph.sizes import Size, Substitution
from scanengine.shapecheck import notes, verbose, wording
from scanengine.shapecheck.advice import advice
from scanengine.shapecheck.case import Case, dim_name
from scanengine.shapecheck.errors import ShapeError, ShapeIndexError, ShapeOverflowError
from scanengine.shapecheck.faults import Code, Failure
from scanengine.shapecheck.render import Mark, Report, render
from scanengine.shapecheck.source import Expression
from scanengine.shapecheck.verbose import Evidence, Stored

_KINDS: dict[Code, type[ShapeError]] = {
    Code.INDEX: ShapeIndexError,
    Code.TOO_MANY_INDICES: ShapeIndexError,
    Code.OVERFLOW: ShapeOverflowError,
}


def error_for(
    failure: Failure,
    roots: Sequence[Value] = (),
    evidence: Evidence | None = None,
    blamed: Origin | None = None,
) -> Exception:
    """A `ShapeError`, or for a NaN a FloatingPointError.

    `roots` are those of the whole program, once there is one. `evidence` makes the report verbose.
    The place reported is `blamed`, or else that of the failure.
    """
    if evidence is None and config.exception_verbosity == "high":
        evidence = Evidence()
    case = Case(failure, roots, blamed or failure.origin)
    message = render(
        Report(
            f"[{case.code.value}] {wording.headline(case)}",
            notes.place(case),
            case.expression.lines,
            case.expression.frame.line,
            wording.marks(case),
            list(notes.notes(case)),
            advice(case),
            verbose.sections(case, roots, evidence) if evidence else (),
        )
    )
    if case.code is Code.NOT_FINITE:
        return FloatingPointError(message)
    kind = _KINDS.get(case.code, ShapeError)
    shapes = tuple(tuple(map(_reported, operand.shape)) for operand in case.operands)
    error = kind(message, case.code.value, failure.phase, failure.steps, shapes, case.origin.user_frames())
    error.members = failure.members
    return error


def _reported(size: Size) -> int | str | None:
    return size if isinstance(size, int) else dim_name(size)


def memory_error(
    origin: Origin,
    requested: int,
    device: str,
    roots: Sequence[Value],
    known: Substitution,
    storage: dict[str, Sequence[Stored]] | None,
) -> MemoryError:
    """The error for a buffer that could not be had. A `storage` map makes it verbose."""
    expression = Expression(origin)
    inside = [f", in {origin.layer}"] * bool(origin.layer) + [", in the backward pass"] * origin.backward
    report = Report(
        f"out of memory on {device}: cannot allocate {spell_bytes(requested)}",
        notes.file_and_line(origin) + "".join(inside),
        expression.lines,
        expression.frame.line,
        [Mark(span) for span in [expression.whole] if span],
        advice=["exception_verbosity=high lists every array, with its shape and its size"]
        * (storage is None),
        sections=()
        if storage is None
        else [
            verbose.creation(origin),
            verbose.graph_around(origin, roots, known),
            verbose.storage_map(storage),
        ],
    )
    return MemoryError(render(report))
