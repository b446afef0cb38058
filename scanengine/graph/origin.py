"""Where in the user's program a node came from."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import CodeType, FrameType
from typing import Any, NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LAYERS = _PACKAGE + "nn" + os.sep
_INSTALLED = (site.getusersitepackages(), *site.getsitepackages(), sysconfig.get_path("scripts"))
_LIBRARIES = (_PACKAGE, "<frozen ", *(path + os.sep for path in (sysconfig.get_path("stdlib"), *_INSTALLED)))
_INSTALL_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


class Frame(NamedTuple):
    """One call, as places in its source. Columns count UTF-8 bytes, and Python may leave them out."""

    filename: str
    function: str
    line: int
    end_line: int | None = None
    column: int | None = None
    end_column: int | None = None
    text: str = ""
    """The first line, which goes with a pickle to where the file is not."""
    owner: str | None = None

    def resolve(self) -> Frame:
        return self

    def summary(self) -> traceback.FrameSummary:
        return traceback.FrameSummary(
            self.filename,
            self.line,
            self.function,
            line=self.text,
            end_lineno=self.end_line,
            colno=self.column,
            end_colno=self.end_column,
        )


class RawFrame(NamedTuple):
    """A frame as it is cheap to capture; lines and columns are looked up only on a failure."""

    code: CodeType
    offset: int
    filename: str
    """Code objects compare equal whatever file they are from."""
    owner: str | None
    """For a method of a library, the class of its ``self``."""

    def resolve(self) -> Frame:
        return _resolve(self)


@functools.lru_cache(maxsize=4096)
def _resolve(call: RawFrame) -> Frame:
    code = call.code
    line, end_line, column, end_column = next(itertools.islice(code.co_positions(), call.offset // 2, None))
    line = line or code.co_firstlineno
    text = linecache.getline(call.filename, line)
    return Frame(call.filename, code.co_name, line, end_line, column, end_column, text, call.owner)


@dataclass(frozen=True, slots=True)
class Origin:
    """The calls that led to a node, outermost first, and what has been done to it since."""

    calls: tuple[RawFrame | Frame, ...]
    by_method: bool = False
    """Whether the last call was to a variable's method, as in ``x.sum()``, whose `x` is an operand."""
    backward: bool = False
    """Whether `grad` derived the node from the one that these calls made."""
    entry: str = ""
    """The part of the engine that the last call went into, such as ``tensor`` or ``loops``."""

    def __hash__(self) -> int:
        # Hashing a code object reads all of it, and all the functions that it defines.
        return hash((self.backward, *(call[1] for call in self.calls)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (
            tuple(call.resolve() for call in self.calls),
            self.by_method,
            self.backward,
            self.entry,
        )

    @property
    def frame(self) -> Frame:
        """The user's last frame."""
        own = self._own()
        return self.calls[own[-1]].resolve() if own else Frame("<unknown>", "<unknown>", 0)

    @property
    def is_direct(self) -> bool:
        """Whether the user's last frame made the node itself, with no library in between."""
        return self._depth() == len(self.calls)

    @property
    def layer(self) -> str | None:
        """What the user called in a library: ``LSTM``, ``Sequential > Linear`` or ``cross_entropy``."""
        below = [call.resolve() for call in self.calls[self._depth() :]]
        classes = _public(frame.owner for frame in below)
        return " > ".join(classes or _public(frame.function for frame in below)[:1]) or None

    def all_frames(self) -> traceback.StackSummary:
        return traceback.StackSummary.from_list([call.resolve().summary() for call in self.calls])

    def user_frames(self) -> traceback.StackSummary:
        frames = [self.calls[at].resolve() for at in self._own()] or [self.frame]
        return traceback.StackSummary.from_list([frame.summary() for frame in frames])

    def where(self) -> str:
        """The user's last frame, as ``model.py:31``."""
        return f"{os.path.basename(self.frame.filename)}:{self.frame.line}"

    def differentiated(self) -> Origin:
        return Origin(self.calls, self.by_method, True, self.entry)

    @property
    def user_calls(self) -> tuple[RawFrame | Frame, ...]:
        """The calls down to the user's last."""
        return self.calls[: self._depth()]

    def called_from(self, other: Origin) -> Origin:
        """The same work of a library, reached from the user's frames of `other`."""
        return replace(self, calls=other.user_calls + self.calls[self._depth() :])

    def _depth(self) -> int:
        """How many calls lead down to the user's last."""
        return max(self._own(), default=-1) + 1

    def _own(self) -> list[int]:
        """The positions of the user's calls. A program that is itself installed has only library frames."""
        outside = [at for at, call in enumerate(self.calls) if not call.filename.startswith(_PACKAGE)]
        own = [at for at in outside if not is_library(self.calls[at].filename)]
        return own or outside or list(range(len(self.calls)))


def _public(names: Iterable[str | None]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name and name[0] not in "_<"]


@functools.cache
def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES) or any(folder in filename for folder in _INSTALL_FOLDERS)


@functools.cache
def _is_engine(filename: str) -> bool:
    return filename.startswith(_PACKAGE) and not filename.startswith(_LAYERS)


_inherited: ContextVar[Origin | None] = ContextVar("origin", default=None)


def current_origin() -> Origin:
    """The origin for a node made now: the one handed on by `inherit`, or else the call stack."""
    return _inherited.get() or _capture(sys._getframe(1))


_recent: dict[tuple[int, int], RawFrame] = {}
"""Most nodes have their outer calls in common. A call keeps its code alive, and so the id unique."""


def _remembered(code: CodeType, offset: int) -> RawFrame:
    if len(_recent) >= 4096:
        _recent.clear()
    call = _recent[id(code), offset] = RawFrame(code, offset, code.co_filename, None)
    return call


def _capture(frame: FrameType | None) -> Origin:
    calls: list[RawFrame] = []
    entry, in_library = None, True
    while frame is not None:
        code = frame.f_code
        filename = code.co_filename
        if _is_engine(filename):
            entry = entry if calls else code
        elif in_library := in_library and is_library(filename):
            calls.append(RawFrame(code, frame.f_lasti, filename, _owner(frame)))
        else:
            calls.append(_recent.get((id(code), frame.f_lasti)) or _remembered(code, frame.f_lasti))
        frame = frame.f_back
    by_method, part = (_is_method(entry), _part_of(entry.co_filename)) if entry else (False, "")
    return Origin(tuple(reversed(calls)), by_method, entry=part)


@functools.cache
def _part_of(filename: str) -> str:
    return filename.removeprefix(_PACKAGE).partition(os.sep)[0]


def _is_method(code: CodeType) -> bool:
    return code.co_varnames[:1] == ("self",)


def _owner(frame: FrameType) -> str | None:
    if not _is_method(frame.f_code):
        return None
    kind = type(frame.f_locals.get("self"))
    if frame.f_code.co_filename.startswith(_LAYERS):
        return kind.__name__ if hasattr(kind, "forward") else None  # a layer, and not one of its helpers
    return None if kind.__module__.partition(".")[0] in sys.stdlib_module_names else kind.__name__


class inherit:
    """Give `origin` to every node made in the block. Not a generator, since it is entered for each node."""

    __slots__ = ("_origin", "_token")

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._token = _inherited.set(self._origin)

    def __exit__(self, *error: object) -> None:
        _inherited.reset(self._token)
