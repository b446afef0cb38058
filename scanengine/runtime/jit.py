"""`jit`: tracing a Python function from the arrays that it is called with."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from scanengine._config import config, parse_setting
from scanengine._locks import new_lock
from scanengine.gpu.arrays import is_on_gpu
from scanengine.gpu.foreign import from_gpu
from scanengine.graph.node import DType
from scanengine.graph.sizes import dim
from scanengine.graph.tracing import traced_loops
from scanengine.loops import nests
from scanengine.ops.leaves import new_input
from scanengine.runtime.devices import backend_for
from scanengine.runtime.function import Function, Stats, function
from scanengine.runtime.profile import Profile
from scanengine.tensor._convert import as_tensor, to_dtype
from scanengine.tensor._variable import TensorVariable

_NUMBERS = {bool: np.dtype("bool"), int: np.dtype("int64"), float: np.dtype("float64")}
_PLAIN = frozenset([np.ndarray, *_NUMBERS, *np.sctypeDict.values()])
"""Types that are surely leaves. A call with only these need not be taken apart."""
_settings = vars(config)
_is_tracing = contextvars.ContextVar("is_tracing", default=False)


class _Trace(NamedTuple):
    function: Function
    of_results: nests.Structure | None


class _Call(NamedTuple):
    """The arguments of one call, by the names that messages give them."""

    positional: int
    """How many of them, from the first, are passed by position."""
    arguments: dict[str, Any]


class Jitted:
    """A Python function that is traced once for each kind of arguments. Make one with `jit`."""

    def __init__(self, fn: Callable[..., Any], device: str | None, static: Iterable[str]) -> None:
        if not callable(fn):
            raise TypeError(f"jit takes a function, not {fn!r}")
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._device = None if device is None else parse_setting("device", device)
        self._signature = _signature_of(fn)
        self._static = frozenset([static] if isinstance(static, str) else static)
        parameters = self._signature.parameters.values()
        self._names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        for name in self._static:
            if not isinstance(name, str) or not (takes_any or name in self._signature.parameters):
                raise ValueError(f"static names {name!r}, but the function takes {self._signature}")
        self._traces: dict[Hashable, _Trace] = {}
        self._tracing = new_lock()
        self._latest: Function | None = None

    @property
    def device(self) -> str:
        """Where the last call ran, or before any where the first would."""
        return self._latest.device if self._latest else backend_for(self._device or config.device).name

    @property
    def stats(self) -> Stats:
        """Those of the last call, with the compilations of every trace."""
        compiles = sum(trace.function.stats.compiles for trace in list(self._traces.values()))
        return dataclasses.replace(self._latest.stats if self._latest else Stats(), compiles=compiles)

    @property
    def profile(self) -> Profile | None:
        """That of the trace which the last call used, if it was made under ``config.profile``."""
        return self._latest.profile if self._latest else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        found = None if _is_tracing.get() or traced_loops() else self._find(args, kwargs)
        if found is None:
            return self._inline(args, kwargs)
        (compiled, of_results), leaves = found
        results = compiled(*leaves)
        return results[0] if of_results is None else nests.unflatten(of_results, results)

    def check(self, /, *args: Any, **kwargs: Any) -> None:
        """Run the preflight alone: raise what a call would raise before its first kernel."""
        compiled, leaves = self._compiled(args, kwargs)
        compiled.check(*leaves)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """The schedule for these arguments: what was hoisted and fused, the buffers, and each loop."""
        compiled, leaves = self._compiled(args, kwargs)
        return compiled.explain(*leaves)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if it decorates a function of a module, and otherwise with the function inside."""
        name = getattr(self, "__qualname__", "")
        module: Any = sys.modules.get(self.__module__)
        if functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), module) is self:
            return name
        return functools.partial(jit, device=self._device, static=sorted(self._static)), (self._fn,)

    def __repr__(self) -> str:
        return f"<jit of {getattr(self, '__qualname__', self._fn)}>"

    def _compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Function, Sequence[Any]]:
        if (found := self._find(args, kwargs)) is None:
            raise TypeError("check and explain take arrays, not symbolic variables")
        return found[0].function, found[1]

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Trace, Sequence[Any]] | None:
        """The trace for these arguments, and their leaves. None if any of them is symbolic."""
        if kwargs:
            args, kwargs = self._normalised(args, kwargs)
        leaves: Sequence[Any] = args
        layout: Hashable = None
        if kwargs or self._static:
            call = self._named(args, kwargs)
            leaves, structure = nests.flatten(self._traced_part(call))
            layout = (structure, self._static_part(call))
        elif not _PLAIN.issuperset(map(type, args)):
            leaves, layout = nests.flatten(args)
        kinds = tuple(map(_kind_of, leaves))
        if None in kinds and any(isinstance(leaf, TensorVariable) for leaf in leaves):
            return None
        key = (kinds, layout, *_settings.values())
        if (trace := self._traces.get(key)) is None:
            with self._tracing:
                trace = self._traces.get(key) or self._traces.setdefault(key, self._trace(args, kwargs))
        self._latest = trace.function
        return trace, leaves

    def _normalised(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The same call, with as much as can be by position, so that its spellings share a trace."""
        bound = self._signature.bind(*args, **kwargs)
        return bound.args, dict(sorted(bound.kwargs.items()))

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        names = self._names + [f"args[{at}]" for at in range(len(args) - len(self._names))]
        return _Call(len(args), dict(zip(names, args, strict=False)) | kwargs)

    def _traced_part(self, call: _Call) -> dict[str, Any]:
        return {name: given for name, given in call.arguments.items() if name not in self._static}

    def _static_part(self, call: _Call) -> Hashable:
        return tuple((name, _key_of(name, x)) for name, x in call.arguments.items() if name in self._static)

    def _apply(self, call: _Call, replaced: dict[str, Any]) -> Any:
        items = list((call.arguments | replaced).items())
        return self._fn(*(x for _, x in items[: call.positional]), **dict(items[call.positional :]))

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Add the function's operations to the graph that is being built."""
        call = self._named(*self._normalised(args, kwargs))
        leaves, structure = nests.flatten(self._traced_part(call))
        return self._apply(call, nests.unflatten(structure, map(as_tensor, leaves)))

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Trace:
        call = self._named(args, kwargs)
        traced = self._traced_part(call)
        leaves, structure = nests.flatten(traced)
        names = [path for name, x in traced.items() for path in nests.paths(nests.flatten(x)[1], name)]
        inputs = [_input_for(leaf, name) for leaf, name in zip(leaves, names, strict=True)]
        token = _is_tracing.set(True)
        try:
            results, of_results = nests.flatten(self._apply(call, nests.unflatten(structure, inputs)))
        finally:
            _is_tracing.reset(token)
        for result in results:
            if not isinstance(result, TensorVariable) and _kind_of(result) is None:
                raise TypeError(f"a jit function returns nests of arrays, but one result is {result!r}")
        name = getattr(self, "__name__", None)
        compiled = function(inputs, results, device=self._device, on_unused_input="ignore", name=name)
        return _Trace(compiled, of_results)


def _signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(fn)
    except ValueError:  # a builtin
        return inspect.signature(lambda *args, **kwargs: None)


def _key_of(name: str, static: Any) -> Hashable:
    """Tells apart what Python counts as equal but a trace does not, such as 1, 1.0 and True."""
    if isinstance(static, tuple | list):
        return type(static), *(_key_of(name, item) for item in static)
    try:
        hash(static)
    except TypeError:
        raise TypeError(
            f"the static argument `{name}` must be hashable, and a {type(static).__name__} is not"
        ) from None
    key: tuple[Any, Any] = (type(static), static.hex() if isinstance(static, float) else static)
    return key


def _kind_of(leaf: Any) -> tuple[DType, int] | type | None:
    """All that a trace knows of an argument: a dtype and a rank, or a number's type. None for others."""
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype, leaf.ndim
    if isinstance(leaf, (int, float)):
        return bool if isinstance(leaf, bool) else int if isinstance(leaf, int) else float
    if isinstance(leaf, TensorVariable):
        return None
    if is_on_gpu(leaf):
        array = from_gpu(leaf)
        return array.dtype, array.ndim
    if hasattr(leaf, "__dlpack__"):
        return _kind_of(np.from_dlpack(leaf))
    return _kind_of(np.asarray(leaf)) if hasattr(leaf, "__array__") else None


def _input_for(leaf: Any, name: str) -> TensorVariable:
    kind = _kind_of(leaf)
    if isinstance(kind, type):
        return TensorVariable(new_input(_NUMBERS[kind], (), name), weak=kind is not bool)
    if kind is None:
        raise TypeError(
            f"argument `{name}` is {leaf!r}, which is neither an array nor a number; "
            "to keep it a Python value, name it in jit's `static`"
        )
    dtype, ndim = kind
    return TensorVariable(new_input(to_dtype(dtype), tuple(dim(None).size for _ in range(ndim)), name))


@overload
def jit(fn: Callable[..., Any], *, device: str | None = None, static: Iterable[str] = ()) -> Jitted: ...
@overload
def jit(
    *, device: str | None = None, static: Iterable[str] = ()
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    fn: Callable[..., Any] | None = None, *, device: str | None = None, static: Iterable[str] = ()
) -> Any:
    """Compile `fn`, which takes and returns nests of arrays. It also serves as a decorator.

    `fn` is traced once for each combination of nests, dtypes and ranks. Its arguments' shapes are
    symbolic, so other lengths need no new trace, and Python numbers are weak scalars. Called on
    symbolic variables, or while another function or a step is traced, it joins that graph.

    Parameters
    ----------
    device
        As for `function`; by default ``config.device`` at the time of each call.
    static
        The names of the arguments that stay Python values. Each new value is traced anew.

    Examples
    --------
    >>> @se.jit(static="times")
    ... def halve(x, times):
    ...     for _ in range(times):
    ...         x = x / 2
    ...     return {"x": x}
    >>> halve(np.float32([8, 4]), times=2)
    {'x': array([2., 1.], dtype=float32)}
    """
    return (
        functools.partial(Jitted, device=device, static=static) if fn is None else Jitted(fn, device, static)
    )


jit.__module__ = "scanengine"  # the path that pickles keep
__test__ = {"jit": jit}  # which would hide its example from doctest
