"""A report as data, and the one way that it becomes text."""

from __future__ import annotations

import itertools
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scanengine.shapecheck.source import SourceSpan

MAX_LINES = 30
_MAX_EXCERPT = 7
_MAX_MARKS = 3
_MAX_ADVICE = 2


class Mark(NamedTuple):
    """An underlined part of the source. The first mark of a report is its main one."""

    span: SourceSpan
    label: str = ""


class Section(NamedTuple):
    title: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Report:
    headline: str
    place: str
    source: Mapping[int, str]
    """The lines of the file, by number, as far as they can be had."""
    line: int
    marks: Sequence[Mark] = ()
    notes: Sequence[str] = ()
    """Facts, the most telling first."""
    advice: Sequence[str] = ()
    """Guesses at the cause."""
    sections: Sequence[Section] = ()
    """What high verbosity adds. The rest has at most `MAX_LINES` lines."""


def render(report: Report) -> str:
    head = [_one_line(report.headline), f"  --> {_one_line(report.place)}", *_excerpt(report)]
    advice = [f"help: {_one_line(each)}" for each in report.advice[:_MAX_ADVICE]]
    notes = [f"note: {_one_line(each)}" for each in dict.fromkeys(report.notes)]
    lines = [*head, *notes[: MAX_LINES - len(head) - len(advice)], *advice]
    for title, body in report.sections:
        lines += ["", f"{title}:", *(f"  {line}" for line in body)] if body else []
    return "\n".join(lines)


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())  # users' names may hold anything


def _excerpt(report: Report) -> list[str]:
    if report.line not in report.source:
        return []
    marks = report.marks[:_MAX_MARKS]
    numbers = {report.line, *(mark.span.line for mark in marks)}
    around = range(min(numbers), max([*numbers, *(mark.span.end_line for mark in marks)]) + 1)
    shown = list(around) if len(around) <= _MAX_EXCERPT else sorted(numbers)
    texts = [report.source[number] for number in shown]
    indent = len(texts[0]) - len(textwrap.dedent("\n".join(texts)).split("\n")[0])
    gutter = max(len(str(shown[-1])), 2)
    lines = []
    for before, number, text in zip([shown[0] - 1, *shown], shown, texts, strict=False):
        lines += ["..."] * (number > before + 1)
        lines.append(f"{number:>{gutter}} |     {text[indent:]}".rstrip())
        here = [(mark, "-" if at else "^") for at, mark in enumerate(marks) if mark.span.line == number]
        lines += [f"{'':>{gutter}} |     {under[indent:]}" for under in _underlines(text, sorted(here))]
    return lines


def _underlines(text: str, marks: Sequence[tuple[Mark, str]]) -> list[str]:
    """The row of underlines, which ends in the last mark's label, and a row for each other label."""
    if not marks:
        return []
    row, starts, done = "", [], 0
    for (span, _), stroke in marks:
        end = span.end_column if span.end_line == span.line else len(text)
        row += _blank(text[done : span.column])
        starts.append(len(row))
        row += stroke * max(len(_blank(text[max(span.column, done) : end])), 1)
        done = end
    rows = [f"{row} {_one_line(marks[-1][0].label)}".rstrip()]
    waiting = [
        (start, mark.label) for start, (mark, _) in zip(starts, marks[:-1], strict=False) if mark.label
    ]
    while waiting:
        start, label = waiting.pop()
        stems = {at for at, _ in waiting}
        lead = ("|" if at in stems else c if c == "\t" else " " for at, c in enumerate(row[:start]))
        rows.append("".join(itertools.chain(lead, _one_line(label))))
    return rows


def _blank(text: str) -> str:
    """White space as wide as `text` is on a terminal."""
    return "".join(
        c
        if c == "\t"
        else ""
        if unicodedata.combining(c)
        else " " * (1 + (unicodedata.east_asian_width(c) in "WF"))
        for c in text
    )
