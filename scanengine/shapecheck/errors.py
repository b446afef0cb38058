"""The exceptions that users catch."""

from __future__ import annotations

import traceback
from typing import Any

ReportedShape = tuple[int | str | None, ...]


class ShapeError(ValueError):
    """Shapes or indices that do not fit.

    For an index out of range it is also an IndexError, and for an integer beyond its dtype an OverflowError.

    Attributes
    ----------
    code
        The kind of fault, such as ``"S002"``: see ``docs/errors.md``.
    phase
        ``"build"``, ``"preflight"`` (at the call, before any launch) or ``"runtime"``.
    steps
        The iteration of each enclosing loop, outermost first; empty where every step fails alike.
    members
        The same for the member of each enclosing `vmap`.
    shapes
        The operands' shapes. A dim that is not known yet is its name, or None.
    origin
        The user's frames, ending at the line that made the faulty operation.
    """

    code: str
    phase: str
    steps: tuple[int, ...]
    shapes: tuple[ReportedShape, ...]
    origin: traceback.StackSummary
    members: tuple[int, ...] = ()

    def __init__(
        self,
        message: str = "",
        code: str = "",
        phase: str = "build",
        steps: tuple[int, ...] = (),
        shapes: tuple[ReportedShape, ...] = (),
        origin: traceback.StackSummary | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.phase = phase
        self.steps = steps
        self.shapes = shapes
        self.origin = origin or traceback.StackSummary()

    @property
    def step(self) -> int | None:
        """The iteration of the outermost loop."""
        return self.steps[0] if self.steps else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, vars(self)


class ShapeIndexError(ShapeError, IndexError):
    """An index out of range."""


class ShapeOverflowError(ShapeError, OverflowError):
    """A size or a Python integer that does not fit the dtype that it meets."""


class MissingInputError(ValueError):
    """A graph reads a variable that it was not given."""


ShapeError.__module__ = MissingInputError.__module__ = "scanengine"
