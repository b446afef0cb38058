"""What `compile` made of a function, as text."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from scanengine.torch._ir import AtenCall, AtenLoop, AtenValue, Statement
from scanengine.torch._lowering.region import CompiledRegion


def explain(parts: Sequence[AtenCall | CompiledRegion]) -> str:
    lines = []
    for is_region, group in itertools.groupby(parts, lambda part: isinstance(part, CompiledRegion)):
        if not is_region:
            lines.append(f"PyTorch: {_operations(group)}")
        for region in group if is_region else ():
            assert isinstance(region, CompiledRegion)
            lines += ["compiled:", *_statements(region.statements, "  ")]
    return "\n".join(lines)


def _statements(statements: Sequence[Statement], indent: str) -> Iterator[str]:
    for is_loop, group in itertools.groupby(statements, lambda each: isinstance(each, AtenLoop)):
        if not is_loop:
            yield indent + _operations(group)
        for loop in group if is_loop else ():
            assert isinstance(loop, AtenLoop)
            yield f"{indent}loop of {loop.trips} steps at {loop.site.origin.where()}{_parts_of(loop)}:"
            yield from _statements(loop.body, indent + "  ")


def _parts_of(loop: AtenLoop) -> str:
    calls = (each for each in loop.body if isinstance(each, AtenCall))
    numbers = sum(isinstance(x, np.ndarray) and x.dtype.kind == "f" for call in calls for x in call.numbers)
    parts = {
        "carries": _types(carry.current for carry in loop.carries),
        "stacks": _types(each.row for each in loop.outputs),
        "changing numbers:": numbers,
    }
    return "".join(f"; {title} {text}" for title, text in parts.items() if text)


def _types(values: Iterable[AtenValue]) -> str:
    return ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in values)


def _operations(calls: Iterable[object]) -> str:
    names = Counter(_name(call) for call in calls if isinstance(call, AtenCall))
    return ", ".join(name if count == 1 else f"{name} x {count}" for name, count in names.items())


def _name(call: AtenCall) -> str:
    return call.application.function.__name__ if call.application else call.op.name
