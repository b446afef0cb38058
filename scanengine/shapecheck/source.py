"""Finding, in the user's source, the expression that made a node and the operands inside it."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from scanengine.graph.origin import Frame, Origin

_MAX_QUOTE = 60
_Operation = ast.BinOp | ast.AugAssign | ast.Compare | ast.Subscript | ast.Call

_SPELLINGS = {
    **dict.fromkeys(["dot", "gemv", "gemm"], ("dot", "matmul")),
    "where": ("where", "switch"),
    "equal": ("equal", "eq"),
    "not_equal": ("not_equal", "neq"),
    "remainder": ("remainder", "mod"),
    "full": (),
    "full_like": (),
}
"""The functions whose first arguments are an operation's operands, where that is not just its namesake."""


class SourceSpan(NamedTuple):
    """Lines count from 1, and columns count characters from 0."""

    line: int
    column: int
    end_line: int
    end_column: int


class Expression:
    """What the user wrote at `origin`. With no source file it has no lines, and finds nothing."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        frame = self.frame = origin.frame
        lines = linecache.getlines(frame.filename)
        is_current = lines[frame.line - 1 : frame.line] == [frame.text]
        shown = enumerate(lines, 1) if is_current else [(frame.line, frame.text)] if frame.text else []
        self.lines = {number: line.rstrip() for number, line in shown}
        self._node = _operation_at("".join(lines), frame) if is_current else None

    @property
    def whole(self) -> SourceSpan | None:
        """From where Python says that the expression starts, which for a method is the line of its name."""
        frame = self.frame
        if frame.end_line not in self.lines or frame.column is None or frame.end_column is None:
            return None
        assert frame.end_line is not None
        return self._span(frame.line, frame.column, frame.end_line, frame.end_column)

    def operands(self, operation: str, count: int) -> Sequence[SourceSpan | None]:
        """Where the `count` operands of `operation` stand, if the user wrote that very operation here."""
        found = self._operands(re.split("[ ,]", operation)[0], count) if self._origin.is_direct else []
        is_plain = len(found) == count and not any(isinstance(each, ast.Starred) for each in found)
        return [self._span_of(each) for each in found] if is_plain else [None] * count

    def index(self, axis: int) -> SourceSpan | None:
        """Where the index of `axis` stands, in a subscript."""
        if not (isinstance(self._node, ast.Subscript) and self._origin.is_direct):
            return None
        key = self._node.slice
        entries = key.elts if isinstance(key, ast.Tuple) else [key]
        entries = [entry for entry in entries if not _is_constant(entry, None)]
        is_plain = not any(_is_constant(entry, ...) or isinstance(entry, ast.Starred) for entry in entries)
        return self._span_of(entries[axis] if is_plain and axis < len(entries) else key)

    def quote(self, span: SourceSpan | None) -> str | None:
        """The text of `span` in backquotes, if it is short."""
        if span is None or span.line != span.end_line or span.end_column - span.column > _MAX_QUOTE:
            return None
        return f"`{self.lines[span.line][span.column : span.end_column]}`"

    def _operands(self, operation: str, count: int) -> Sequence[ast.expr]:
        match self._node:
            case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
                return [left, right]
            case ast.Compare(left, [written], [right]):
                # With an ndarray on the left, Python asks the variable for the mirrored comparison.
                is_mirrored = operation.startswith(
                    "less" if isinstance(written, ast.Gt | ast.GtE) else "greater"
                )
                return [right, left] if is_mirrored else [left, right]
            case ast.Subscript(array, _) if operation == "indexing":
                return [array]
            case ast.Subscript(_, ast.Tuple(entries)) if operation == "indices":
                return [
                    each for each in entries if not (isinstance(each, ast.Slice) or _is_constant(each, None))
                ]
            case ast.Call(ast.Name(name) | ast.Attribute(_, name) as callee, arguments):
                if name not in _SPELLINGS.get(operation, [operation]):
                    return []
                if self._origin.by_method and isinstance(callee, ast.Attribute):
                    return [callee.value, *arguments][:count]
                if operation in ("concatenate", "stack") and arguments:
                    return arguments[0].elts if isinstance(arguments[0], ast.List | ast.Tuple) else []
                return arguments[1:] if operation == "einsum" else arguments[:count]
        return []

    def _span_of(self, node: ast.expr) -> SourceSpan:
        return self._span(node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0)

    def _span(self, line: int, column: int, end_line: int, end_column: int) -> SourceSpan:
        def characters(number: int, offset: int) -> int:
            return len(self.lines[number].encode()[:offset].decode(errors="ignore"))

        return SourceSpan(line, characters(line, column), end_line, characters(end_line, end_column))


def _is_constant(node: ast.expr, value: object) -> bool:
    return isinstance(node, ast.Constant) and node.value is value


def _operation_at(text: str, frame: Frame) -> _Operation | None:
    ending = _operations_by_end(text).get((frame.end_line, frame.end_column), [])
    exact = (node for node in ending if (node.lineno, node.col_offset) == (frame.line, frame.column))
    return next(exact, None) or next((node for node in ending if isinstance(node, ast.Call)), None)


@functools.lru_cache(maxsize=8)
def _operations_by_end(text: str) -> dict[tuple[int | None, int | None], list[_Operation]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):  # a notebook's cell, say, with its magics
        return {}
    found: dict[tuple[int | None, int | None], list[_Operation]] = {}
    for node in ast.walk(tree):
        if isinstance(node, _Operation):
            found.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
    return found
