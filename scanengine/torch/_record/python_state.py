"""The Python state that a recording depends on, and the changes to it that a replay could not make."""

from __future__ import annotations

import functools
import inspect
import itertools
import linecache
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as every_module

from scanengine._frontend import Frame, Origin, RawFrame, current_origin
from scanengine.torch._errors import CompileError, refusal
from scanengine.torch._heap import GENERATORS, Heap, closed_over, is_record

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_NONE = [key for _, key in Heap(None).plain]
_UNTRACED = ("torch", "scanengine", "numpy", "random")
_STATELESS = frozenset(
    [type(None), bool, int, float, str, types.ModuleType, torch.Tensor, torch.nn.Parameter]
)
_FIRST_ITEMS = 8
_FIRST_ENTRIES = 64
_DEEPEST_CALL = 4


def reachable_state(fn: Any) -> list[Any]:
    """What `fn` holds or names that has tensors or a state of its own: modules, their holders, generators."""
    found = [x for x in _named_by(fn, _DEEPEST_CALL) if type(x) not in _STATELESS and _has_state(x)]
    if type(fn) is not types.FunctionType and (isinstance(fn, types.MethodType) or is_record(fn)):
        found.append(getattr(fn, "__self__", fn))
    return found


def _has_state(x: Any) -> bool:
    if isinstance(x, (tuple, list)):
        return bool(x) and isinstance(x[0], torch.nn.Module)
    if isinstance(x, (torch.nn.Module, *GENERATORS)):
        return True
    items = x.values() if isinstance(x, dict) else vars(x).values() if is_record(x) else ()
    return any(isinstance(item, (torch.nn.Module, torch.Tensor)) for item in items)


class Variables:
    """Which tensors a function's free and global variables hold now, to detect an assignment to one."""

    def __init__(self, fn: Any) -> None:
        self._fn = type(fn).forward if isinstance(fn, torch.nn.Module) else fn
        self._own, self._in_lists = self._tensors()

    def have_changed(self) -> bool:
        """Appending to a list, as a log does, does not count."""
        own, in_lists = self._tensors()
        return own.keys() != self._own.keys() or not self._in_lists.keys() <= in_lists.keys()

    def _tensors(self) -> tuple[dict[int, Any], dict[int, Any]]:
        named = _named_by(self._fn, _DEEPEST_CALL)
        items = [item for x in named if type(x) is list for item in x[:_FIRST_ITEMS]]
        own, in_lists = ({id(x): x for x in each if isinstance(x, torch.Tensor)} for each in (named, items))
        return own, in_lists


def numbers_named_by(fn: Any) -> list[Any]:
    """The numbers in `fn`'s free and global variables or just inside them, and the lengths of its lists."""
    found: list[Any] = []
    for x in _named_by(fn, _DEEPEST_CALL):
        if isinstance(x, list | deque):
            found += len(x), *itertools.islice(x, _FIRST_ITEMS)
        elif isinstance(x, dict) or is_record(x):
            found += itertools.islice((x if isinstance(x, dict) else vars(x)).values(), _FIRST_ENTRIES)
        else:
            found.append(x)
    return [x for x in found if isinstance(x, int | float)]


def _named_by(fn: Any, depth: int) -> list[Any]:
    """The objects that `fn` closes over or names as globals, and those of the functions among them."""
    if isinstance(fn, types.FunctionType):
        named, scope = closed_over(fn), fn.__globals__
        for name in _names_in(fn.__code__):
            if name in scope and (type(x := scope[name]) is not types.FunctionType or x.__globals__ is scope):
                named.append(x)
    elif isinstance(fn, functools.partial):
        named = [fn.func, *fn.args, *fn.keywords.values()]
    elif isinstance(fn, types.MethodType):
        named = [fn.__self__]
    else:
        return [fn]
    found: list[Any] = []
    for x in named if depth else ():
        found += _named_by(x, depth - 1) if callable(x) else [x]
    return found


@functools.lru_cache(maxsize=256)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names_in(each))
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def refuse_hooks(modules: Iterable[torch.nn.Module]) -> None:
    for module in modules:
        for name in _HOOKS:
            if hooks := vars(module)[name] or getattr(every_module, f"_global{name}"):
                hook = inspect.unwrap(next(iter(hooks.values())))
                title = getattr(hook, "__qualname__", type(hook).__name__)
                code = getattr(hook, "__code__", None)
                defined = f", defined at {code.co_filename}:{code.co_firstlineno}" if code else ""
                raise refusal(
                    f"a {type(module).__name__} with a hook (`{title}`{defined})",
                    current_origin(),
                    "remove the hook, or put it on the compiled module itself",
                )


class Generators:
    """Python's and NumPy's global generators and some others, as they are now."""

    def __init__(self, others: Sequence[Any]) -> None:
        self._all: list[Any] = [random._inst, np.random.mtrand._rand, *others]
        self._states = list(map(_state_of, self._all))

    def have_drawn(self) -> bool:
        return pickle.dumps(self._states) != pickle.dumps(list(map(_state_of, self._all)))

    def restore(self) -> None:
        for generator, state in zip(self._all, self._states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def plain_part(x: Any) -> list[Any]:
    """What `x` holds apart from tensors and None."""
    return [key for _, key in Heap(x).plain if key not in _NONE]


class _Found(BaseException):
    pass


def first_line_after_which(holds: Callable[[], bool], run: Callable[[], Any]) -> Origin:
    """Run the code again, a line at a time, until `holds`."""
    entry, found = sys._getframe(), current_origin()
    lines: dict[types.FrameType, int] = {}

    def trace(frame: types.FrameType, event: str, _: Any) -> Any:
        nonlocal found
        if frame.f_globals.get("__name__", "").partition(".")[0] in _UNTRACED:
            return None
        if holds():
            if event == "call":  # too late to be the cause: a finaliser, say, which would swallow `_Found`
                return None
            found = Origin((*_callers(frame, entry), _line(frame, lines[frame])))
            raise _Found
        lines[frame] = frame.f_lineno
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except _Found:
        pass
    finally:
        sys.settrace(outer)
    return found


def _line(frame: types.FrameType, number: int) -> Frame:
    filename = frame.f_code.co_filename
    return Frame(filename, frame.f_code.co_name, number, number, text=linecache.getline(filename, number))


def _callers(frame: types.FrameType, entry: types.FrameType) -> list[RawFrame]:
    calls = []
    while (caller := frame.f_back) is not None and caller is not entry:
        calls.append(RawFrame(caller.f_code, caller.f_lasti, caller.f_code.co_filename, None))
        frame = caller
    return calls[::-1]


def refusal_of_draw(origin: Origin) -> CompileError:
    return refusal(
        "a draw from Python's or NumPy's generator, which would be the same at every call",
        origin,
        "draw with torch.rand and choose with torch.where, or draw outside and pass the numbers in",
    )
