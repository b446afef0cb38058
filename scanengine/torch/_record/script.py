"""Telling cheaply that a step would be recorded as it was before.

Its Python runs again, so nothing need be guarded. But each call of PyTorch's is only compared with the one
that was made then, and returns a placeholder: a tensor with the result's shape and dtype, and no elements.
The placeholders are the same objects at every run, so most arguments are compared by identity alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled, is_grad_enabled
from torch.overrides import TorchFunctionMode

from scanengine.torch._heap import PLAIN, tuple_like
from scanengine.torch._modes import GRAD_ONLY, CallModes, call_modes
from scanengine.torch._record.python_calls import Event, is_metadata

_PLAIN = PLAIN | {type(...), torch.layout, torch.memory_format}
is_following = ContextVar("following", default=False)


class _Differs(BaseException):
    """No `except Exception` of the user's may catch it."""


@dataclass(frozen=True, slots=True)
class _Captured:
    """Stands for a tensor that the step did not make and was not given, such as a weight."""

    position: int
    kind: tuple[Any, ...]


class _Line(NamedTuple):
    """One call. A pattern is a value with a placeholder or a `_Captured` for each tensor in it."""

    func: Any
    modes: CallModes
    positional: int
    """How many arguments were given by position."""
    arguments: tuple[Any, ...]
    """Patterns for those, then the keywords' names, then patterns for their values."""
    result: Any


_END = _Line(None, GRAD_ONLY, 0, (), None)


def _placeholder(x: Tensor) -> Tensor:
    return x.detach().new_empty((), layout=torch.strided).expand(x.shape).requires_grad_(x.requires_grad)


def _kind(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.device, x.requires_grad, type(x).__torch_dispatch__


def _pattern(x: Any, of_tensor: Callable[[Tensor], Any]) -> Any:
    if isinstance(x, Tensor):
        return of_tensor(x)
    if type(x) in _PLAIN or isinstance(x, float):
        return x
    if isinstance(x, tuple | list):
        return tuple_like(type(x), [_pattern(item, of_tensor) for item in x])
    if type(x) is slice:
        return slice(*_pattern((x.start, x.stop, x.step), of_tensor))
    raise _Differs


@dataclass
class Script:
    """The calls that a step made."""

    given: list[Tensor]
    """The placeholders for its arguments."""
    lines: list[_Line]
    returned: Any
    placeholders: dict[int, Tensor]
    """All of them, by id."""

    @staticmethod
    def of(events: Sequence[Event], returned: Any, inputs: Sequence[Tensor], given: int) -> Script | None:
        """The first `given` of the `inputs` are the step's arguments, and it has captured the others.

        None if an argument is more than a script can compare, or a tensor comes from nowhere.
        """
        patterns = {
            id(x): _placeholder(x) if at < given else _Captured(at, _kind(x)) for at, x in enumerate(inputs)
        }

        def read(x: Tensor) -> Any:
            if id(x) not in patterns:
                raise _Differs
            return patterns[id(x)]

        def made(x: Any) -> Any:
            if isinstance(x, Tensor):  # it may be an argument itself, as that of ``x.float()`` is
                return patterns.setdefault(id(x), _placeholder(x))
            return _mapped(made, x)

        try:
            lines = [
                _Line(func, modes, len(args), _pattern((*args, *kwargs, *kwargs.values()), read), made(y))
                for func, modes, args, kwargs, y in events
            ]
            returned = _pattern(returned, read)
        except _Differs:
            return None
        placeholders = {id(x): x for x in patterns.values() if isinstance(x, Tensor)}
        return Script([patterns[id(x)] for x in inputs[:given]], [*lines, _END], returned, placeholders)

    @property
    def operations(self) -> list[Any]:
        return [line.func for line in self.lines if line is not _END]

    def follow(self, run: Callable[[list[Tensor]], Any]) -> dict[int, Tensor] | None:
        """If `run` does as the script says, the tensors that it captured, by position among the inputs."""
        follower, token = _Follower(self), is_following.set(True)
        try:
            with follower:
                returned = run(self.given)
        except _Differs:
            return None
        finally:
            is_following.reset(token)
        is_same = self.lines[follower.at] is _END and follower.matches(self.returned, returned)
        return follower.captured if is_same else None


def _mapped(change: Callable[[Any], Any], x: Any) -> Any:
    """`x` with each item changed, if it is a tuple or a list of results."""
    has_items = isinstance(x, tuple | list) and not isinstance(x, torch.Size)
    return tuple_like(type(x), list(map(change, x))) if has_items else x


class _Follower(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, script: Script) -> None:
        self._lines, self._placeholders = script.lines, script.placeholders
        self.at = 0
        self.captured: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        expected, modes, positional, patterns, result = self._lines[self.at]
        if func is not expected and func != expected:
            if is_metadata(func):
                return func(*args, **kwargs or {})
            raise _Differs
        is_usual = modes is GRAD_ONLY and is_grad_enabled() and not _is_any_autocast_enabled()
        given = (*args, *kwargs, *kwargs.values()) if kwargs else args
        if len(args) != positional or len(given) != len(patterns) or not (is_usual or modes == call_modes()):
            raise _Differs
        if not (all(map(is_, patterns, given)) or all(map(self.matches, patterns, given))):
            raise _Differs
        self.at += 1
        return result if type(result) is Tensor else self._filled(result)

    def _filled(self, pattern: Any) -> Any:
        return (
            self.captured[pattern.position] if type(pattern) is _Captured else _mapped(self._filled, pattern)
        )

    def matches(self, pattern: Any, x: Any) -> bool:
        if pattern is x:
            return True
        kind = type(pattern)
        if kind is _Captured:
            if pattern.position in self.captured:
                return self.captured[pattern.position] is x
            self.captured[pattern.position] = x
            return isinstance(x, Tensor) and id(x) not in self._placeholders and _kind(x) == pattern.kind
        if kind is not type(x) or kind is Tensor:
            return False
        if kind is slice:
            pattern, x = (pattern.start, pattern.stop, pattern.step), (x.start, x.stop, x.step)
        elif kind in _PLAIN:
            return bool(pattern == x)
        elif isinstance(x, float):
            return bool(pattern.hex() == x.hex())
        return len(pattern) == len(x) and (all(map(is_, pattern, x)) or all(map(self.matches, pattern, x)))
