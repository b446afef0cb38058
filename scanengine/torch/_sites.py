"""Where in the user's program an operation was called, and at which step of its loops."""

from __future__ import annotations

import dis
import functools
import itertools
import os
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from scanengine._frontend import Origin, RawFrame, current_origin

_OWN = os.path.dirname(__file__) + os.sep
_PYTORCH = os.path.dirname(torch.__file__) + os.sep
_MAX_SITES = 1 << 16


def is_pytorchs(filename: str) -> bool:
    return filename.startswith(_PYTORCH)


class CallSite:
    """A stack of calls, from the function being recorded down. Equal stacks are one object."""

    def __init__(self, calls: tuple[RawFrame, ...]) -> None:
        self.calls = calls
        self.offsets = tuple(call.offset for call in calls)
        """Within one step of a loop, later operations have greater offsets."""

    @property
    def origin(self) -> Origin:
        """The frames that are not PyTorch's own, or the current stack if there are none."""
        own = tuple(call for call in self.calls if not is_pytorchs(call.filename))
        return Origin(own) if own else current_origin()


NOWHERE = CallSite(())
_by_frames: dict[tuple[int, ...], CallSite] = {}
_by_calls: dict[tuple[int, ...], CallSite] = {}
"""A site keeps its code alive, and so the ids unique."""


def site_below(entry: FrameType) -> CallSite:
    """The present stack, as far up as `entry`."""
    key: list[int] = []
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not entry:
        frames.append(frame)
        key += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    return _by_frames.get(tuple(key)) or _new_site(tuple(key), frames)


def _new_site(key: tuple[int, ...], frames: Sequence[FrameType]) -> CallSite:
    if len(_by_frames) >= _MAX_SITES:
        _by_frames.clear()
        _by_calls.clear()
    codes = ((frame.f_code, frame.f_lasti) for frame in reversed(frames))
    calls = tuple(
        RawFrame(code, _expression_starts(code)[offset // 2], code.co_filename, None)
        for code, offset in codes
        if not code.co_filename.startswith(_OWN)
    )
    same = tuple(number for call in calls for number in (id(call.code), call.offset))
    site = _by_frames[key] = _by_calls.setdefault(same, CallSite(calls))
    return site


@functools.lru_cache(maxsize=1024)
def _expression_starts(code: CodeType) -> list[int]:
    """For each instruction, the offset of the first one with the same source position.

    Python's specialisation changes which instruction makes a call, but not that position.
    """
    starts: list[int] = []
    for _, same in itertools.groupby(code.co_positions()):
        starts += [2 * len(starts)] * len(list(same))
    return starts


class _PythonLoop(NamedTuple):
    callers: tuple[RawFrame, ...]
    code: CodeType
    offsets: range


class Iteration(NamedTuple):
    loop: RawFrame
    number: int


@functools.lru_cache(maxsize=1024)
def _loops_in(code: CodeType) -> list[range]:
    """Outer loops first."""
    jumps = (each for each in dis.get_instructions(code) if "BACKWARD" in each.opname)
    ends = {jump.argval: jump.offset for jump in jumps}
    return [range(start, end + 1) for start, end in sorted(ends.items())]


def _loops_around(site: CallSite) -> list[_PythonLoop]:
    return [
        _PythonLoop(site.calls[:depth], call.code, offsets)
        for depth, call in enumerate(site.calls)
        for offsets in _loops_in(call.code)
        if call.offset in offsets
    ]


def iterations_after(history: Sequence[CallSite]) -> list[Iteration]:
    """Where each of the user's loops stands at the last call of `history`, outermost first."""
    loops_around = functools.cache(_loops_around)
    counts: dict[Any, int] = {}
    for before, site in itertools.pairwise(history):
        shared = [loop for loop in loops_around(site) if loop in loops_around(before)]
        counts = {loop: counts.get(loop, 0) for loop in shared}
        if shared and site.offsets <= before.offsets:
            depth = sum(1 for _ in itertools.takewhile(bool, map(RawFrame.__eq__, site.calls, before.calls)))
            inner = [loop for loop in loops_around(site) if len(loop.callers) <= depth and loop in shared]
            counts[inner[-1]] += 1
    return [
        Iteration(RawFrame(loop.code, loop.offsets.start, loop.code.co_filename, None), counts.get(loop, 0))
        for loop in _loops_around(history[-1])
        if not is_pytorchs(loop.code.co_filename)
    ]
