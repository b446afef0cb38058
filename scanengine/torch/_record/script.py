"""Telling cheaply that a step would be recorded as it was before.

Its Python runs again, so nothing need be guarded. But each call of PyTorch's is only compared with the one
that was made then, and gets a hollow tensor for its result. That is some ten times faster than recording.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scanengine.torch._heap import tuple_like
from scanengine.torch._modes import Casts, casts
from scanengine.torch._record.python_calls import Event, is_metadata

_PLAIN = (type(None), type(...), bool, int, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Differs(BaseException):
    """No `except Exception` of the user's may catch it."""


@dataclass(slots=True)
class _Line:
    func: Any
    modes: tuple[bool, Casts]
    arguments: Any
    result: Any
    needs_filling: bool
    """Whether the result is more than one hollow tensor."""
    same: tuple[Any, ...] | None = None
    """Positional arguments that have matched and cannot change, so that they match again by identity."""


def _hollow(x: Tensor) -> Tensor:
    return x.detach().new_empty(()).expand(x.shape).requires_grad_(x.requires_grad)


def _kind(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.device, x.requires_grad, type(x).__torch_dispatch__


def _pattern(x: Any, name: Callable[[Tensor], int]) -> Any:
    """Equal for arguments that are the same, with a tensor standing for its name."""
    kind = type(x)
    if isinstance(x, Tensor):
        return name(x)
    if kind in _PLAIN:
        return kind, x
    if isinstance(x, tuple | list):
        return kind, *[_pattern(item, name) for item in x]
    if isinstance(x, float):
        return x.hex()
    if kind is dict:
        return kind, *x, *[_pattern(item, name) for item in x.values()]
    if kind is slice:
        return kind, *[_pattern(bound, name) for bound in (x.start, x.stop, x.step)]
    raise _Differs


class Script:
    """The calls that a step made. Its arguments and what it made count from 0 up, and other tensors down."""

    def __init__(self) -> None:
        self._lines: list[_Line] = []
        self._hollow: dict[int, int] = {}
        """The names of the results' stand-ins, by id."""
        self._kinds: list[tuple[Any, ...]] = []
        self._given: list[Tensor] = []
        self._returned: Any = None

    @staticmethod
    def of(events: Sequence[Event], returned: Any, outside: Sequence[Tensor], given: int) -> Script | None:
        """The first `given` tensors from `outside` are the step's arguments.

        None if an argument is more than a script can compare, or a tensor comes from nowhere.
        """
        script, names = Script(), {id(x): -1 - at for at, x in enumerate(outside)}
        script._kinds = list(map(_kind, outside))
        script._given = list(map(_hollow, outside[:given]))
        made = {id(x): blank for x, blank in zip(outside, script._given, strict=False)}
        names |= {key: at for at, key in enumerate(made)}
        script._hollow = {id(blank): at for at, blank in enumerate(script._given)}

        def name(x: Tensor) -> int:
            if id(x) not in names:
                raise _Differs
            return names[id(x)]

        def hollow(x: Any) -> Any:
            if isinstance(x, tuple | list) and not isinstance(x, torch.Size):
                return tuple_like(type(x), list(map(hollow, x)))
            if not isinstance(x, Tensor):
                return x
            if names.setdefault(id(x), len(made)) < 0:
                return _Outside(-1 - names[id(x)])
            if id(x) not in made:
                blank = made[id(x)] = _hollow(x)
                script._hollow[id(blank)] = names[id(x)]
            return made[id(x)]

        try:
            for func, modes, args, kwargs, result in events:
                arguments, blank = _pattern((args, kwargs), name), hollow(result)
                script._lines.append(_Line(func, modes, arguments, blank, not isinstance(blank, Tensor)))
            script._returned = _pattern(returned, name)
        except _Differs:
            return None
        return script

    def follow(self, run: Callable[[list[Tensor]], Any]) -> dict[int, Tensor] | None:
        """If `run` does as the script says, the tensors that it used in place of the `outside` ones."""
        reader = _Reader(self)
        try:
            with reader:
                returned = run(self._given)
            if reader.upcoming is None and reader.matches(self._returned, returned):
                return reader.outside
        except _Differs:
            pass
        return None


class _Outside(NamedTuple):
    """A result that is an argument itself, as that of ``x.float()`` may be."""

    position: int


class _Reader(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, script: Script) -> None:
        super().__init__()
        self._lines = iter(script._lines)
        self.upcoming = next(self._lines, None)
        self.outside: dict[int, Tensor] = {}
        self._hollow, self._kinds = script._hollow, script._kinds

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        line = self.upcoming
        if line is None or line.func != func:
            if is_metadata(func):
                return func(*args, **kwargs or {})
            raise _Differs
        if line.modes != (torch.is_grad_enabled(), casts()):
            raise _Differs
        same = line.same
        if kwargs or same is None or len(same) != len(args) or not all(map(operator.is_, same, args)):
            if not self.matches(line.arguments, (args, kwargs or {})):
                raise _Differs
            if not kwargs and all(id(x) in self._hollow or type(x) in (*_PLAIN, float) for x in args):
                line.same = args
        self.upcoming = next(self._lines, None)
        return self._filled(line.result) if line.needs_filling else line.result

    def _filled(self, result: Any) -> Any:
        if type(result) is _Outside:
            return self.outside[result.position]
        if isinstance(result, tuple | list) and not isinstance(result, torch.Size):
            return tuple_like(type(result), list(map(self._filled, result)))
        return result

    def matches(self, pattern: Any, x: Any) -> bool:
        if type(pattern) is int:
            if not isinstance(x, Tensor) or pattern >= 0:
                return self._hollow.get(id(x)) == pattern
            if (position := -1 - pattern) not in self.outside:
                self.outside[position] = x
                return id(x) not in self._hollow and _kind(x) == self._kinds[position]
            return self.outside[position] is x
        kind = type(x)
        if type(pattern) is not tuple or kind in _PLAIN:
            return bool(
                pattern == (x.hex() if isinstance(x, float) else (kind, x) if kind in _PLAIN else None)
            )
        if pattern[0] is not kind:
            return False
        if kind is dict:
            keys, items = pattern[1 : 1 + len(x)], pattern[1 + len(x) :]
            return keys == tuple(x) and len(items) == len(x) and all(map(self.matches, items, x.values()))
        items = (x.start, x.stop, x.step) if kind is slice else x
        return len(pattern) == len(items) + 1 and all(map(self.matches, pattern[1:], items))
