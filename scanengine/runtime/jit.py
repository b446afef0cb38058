"""`jit`: tracing a Python function from the arrays that it is called with."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, overload

import numpy as np

from scanengine._collector import without_full_collections
from scanengine._config import config, parse_setting
from scanengine._locks import new_lock
from scanengine.autodiff.held import holding
from scanengine.autodiff.transformed import name_in_module
from scanengine.graph.node import watermark
from scanengine.graph.tracing import traced_loops
from scanengine.loops.protocol import NOT_AN_OUTPUT, Updates
from scanengine.runtime.devices import backend_for
from scanengine.runtime.function import Function, Stats, function
from scanengine.runtime.jit_arguments import (
    NUMBERS,
    imported,
    input_for,
    kind_of,
    stand_in_for,
    with_originals,
)
from scanengine.runtime.jit_updates import Applied, OwnState, holds_updates, in_sequence, take_updates
from scanengine.runtime.profile import Profile
from scanengine.runtime.static import static_key
from scanengine.runtime.watching import Snapshot, Watched, watching
from scanengine.tensor import _pytrees as pytrees
from scanengine.tensor._variable import TensorVariable

_PLAIN = frozenset([np.ndarray, *NUMBERS, *np.sctypeDict.values()])
"""Types that are surely leaves. A call with only these need not be taken apart."""
_MAX_STATES = 16
"""How many states of its modules a function keeps a trace for. Each keeps that state's weights alive."""
_NOT_APPLIED = (
    "this jit function returns new values for shared variables, which are not applied; "
    "to apply them, use se.jit(fn, apply_updates=True)"
)
_HANDED_BACK = (
    "apply_updates=True cannot take effect in the step of a loop, nor on variables outside any jit function, "
    "so the updates stay among the results; return them from the step of scan, or give them to se.function"
)
_RETRACED = (
    "this function is being traced and compiled for the {}th time, because {} keeps changing; "
    "hold a number that changes in se.shared, and change a weight with set_value"
)
_settings = vars(config)
_applied: ContextVar[list[Applied] | None] = ContextVar("applied", default=None)
"""While a function is traced, the updates of the calls that it has made."""


class _Trace(NamedTuple):
    function: Function
    of_results: pytrees.Structure | None
    snapshot: Snapshot | None
    """What it read from modules, if anything."""
    drops_updates: bool


class _Arguments(NamedTuple):
    """The arguments of one call, by the names that messages give them."""

    positional: int
    """How many of them, from the first, are passed by position."""
    arguments: dict[str, Any]


class Jitted:
    """A Python function that is traced once for each kind of arguments. Make one with `jit`."""

    def __init__(
        self, fn: Callable[..., Any], device: str | None, static: Iterable[str], apply_updates: bool
    ) -> None:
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
        self._applies_updates = bool(apply_updates)
        self._own_state = OwnState()
        self._traces: dict[Hashable, tuple[_Trace, ...]] = {}
        """For each kind of arguments, a trace for each state of the modules, newest first."""
        self._dropped_compiles = 0
        self._tracing = new_lock()
        self._latest: Function | None = None

    @property
    def device(self) -> str:
        """Where the last call ran, or before any where the first would."""
        return self._latest.device if self._latest else backend_for(self._device or config.device).name

    @property
    def stats(self) -> Stats:
        """Those of the last call, with the compilations of every trace."""
        traces = [trace for each in list(self._traces.values()) for trace in each]
        compiles = self._dropped_compiles + sum(trace.function.stats.compiles for trace in traces)
        return dataclasses.replace(self._latest.stats if self._latest else Stats(), compiles=compiles)

    @property
    def profile(self) -> Profile | None:
        """That of the trace which the last call used, if it was made under ``config.profile``."""
        return self._latest.profile if self._latest else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        found = self._find(args, kwargs) if _applied.get() is None and not traced_loops() else None
        if found is None:
            return self._inline(args, kwargs)
        (compiled, of_results, _, drops_updates), leaves = found
        if drops_updates:
            warnings.warn(_NOT_APPLIED, stacklevel=2)
        results = compiled(*leaves)
        return results[0] if of_results is None else pytrees.unflatten(of_results, results)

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
        if name := name_in_module(self):
            return name
        options = {
            "device": self._device,
            "static": sorted(self._static),
            "apply_updates": self._applies_updates,
        }
        return functools.partial(jit, **options), (self._fn,)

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
            leaves, layout = self._taken_apart(args, kwargs)
        elif not _PLAIN.issuperset(map(type, args)):
            has_module = any(isinstance(x, Watched) for x in args)
            leaves, layout = self._taken_apart(args, kwargs) if has_module else pytrees.flatten(args)
        if not _PLAIN.issuperset(map(type, leaves)):
            leaves = list(map(imported, leaves))
        kinds = tuple(map(kind_of, leaves))
        if None in kinds and any(isinstance(leaf, TensorVariable) for leaf in leaves):
            return None
        key = (kinds, layout, *_settings.values())
        for trace in self._traces.get(key, ()):
            if trace.snapshot is None or trace.snapshot.is_untouched():
                break
        else:
            trace = self._current_trace(key, self._named(args, kwargs), leaves)
        self._latest = trace.function
        return trace, leaves

    def _current_trace(self, key: Hashable, call: _Arguments, leaves: Sequence[Any]) -> _Trace:
        """The trace for the modules as they are now, which is made if there is none."""
        with self._tracing:
            traces = self._traces.get(key, ())
            for trace in traces:
                if trace.snapshot is None or trace.snapshot.is_current():
                    return trace
            if len(traces) == _MAX_STATES - 1 and (newest := traces[0].snapshot):
                warnings.warn(_RETRACED.format(_MAX_STATES, ", ".join(newest.changes()[:3])), stacklevel=4)
            with without_full_collections():
                traces = (self._trace(call, leaves), *traces)
            self._dropped_compiles += sum(each.function.stats.compiles for each in traces[_MAX_STATES:])
            self._traces[key] = traces[:_MAX_STATES]
            return traces[0]

    def _normalised(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The same call, with as much as can be by position, so that its spellings share a trace."""
        bound = self._signature.bind(*args, **kwargs)
        return bound.args, dict(sorted(bound.kwargs.items()))

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        names = self._names + [f"args[{at}]" for at in range(len(args) - len(self._names))]
        return _Arguments(len(args), dict(zip(names, args, strict=False)) | kwargs)

    def _taken_apart(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Hashable]:
        """The leaves, and a key for all the rest."""
        call = self._named(args, kwargs)
        leaves, structure = pytrees.flatten(traced := self._traced_part(call))
        static = [(name, static_key(x, name)) for name, x in call.arguments.items() if name not in traced]
        return leaves, (structure, *static)

    def _traced_part(self, call: _Arguments) -> dict[str, Any]:
        given = call.arguments.items()
        return {name: x for name, x in given if name not in self._static and not isinstance(x, Watched)}

    def _variables(
        self, call: _Arguments, make: Callable[[Any, str], TensorVariable]
    ) -> list[TensorVariable]:
        """One for each leaf, from the leaf and its name."""
        nested = ((name, *pytrees.flatten(x)) for name, x in self._traced_part(call).items())
        return [
            make(leaf, path)
            for name, leaves, structure in nested
            for leaf, path in zip(leaves, pytrees.paths(structure, name), strict=True)
        ]

    def _apply(self, call: _Arguments, variables: list[TensorVariable]) -> Any:
        _, structure = pytrees.flatten(self._traced_part(call))
        items = list((call.arguments | pytrees.unflatten(structure, variables)).items())
        return self._fn(*(x for _, x in items[: call.positional]), **dict(items[call.positional :]))

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Add the function's operations to the graph that is being built.

        Its arguments are as independent as inputs are: of each other, and of what it closes over.
        """
        call, began = self._named(*self._normalised(args, kwargs)), watermark()
        stand_ins = self._variables(call, stand_in_for)
        with holding(x._value for x in stand_ins):
            results = with_originals(self._apply(call, stand_ins), stand_ins)
        if not self._applies_updates:
            return results
        if (applied := _applied.get()) is None or traced_loops():
            if take_updates(results)[1]:
                warnings.warn(_HANDED_BACK, stacklevel=3)
            return results
        results, updates = self._own_state.adopt(*take_updates(results), began)
        applied.append(Applied.now(updates))
        return results

    def _trace(self, call: _Arguments, leaves: Sequence[Any]) -> _Trace:
        """`leaves` are those of `call`, with other libraries' GPU arrays imported."""
        pending = iter(leaves)
        inputs, began = self._variables(call, lambda _, name: input_for(next(pending), name)), watermark()
        applied: list[Applied] = []
        token = _applied.set(applied)
        try:
            with watching() as log, pytrees.suggesting_arrays(self._traced_part(call)):
                results, updates = self._apply(call, inputs), Updates()
        finally:
            _applied.reset(token)
        if self._applies_updates:
            results, updates = self._own_state.adopt(*take_updates(results), began)
        if isinstance(results, Updates) and not results:
            raise TypeError(NOT_AN_OUTPUT)
        results, updates = in_sequence(applied, results, updates)
        outputs, of_results = pytrees.flatten(results)
        for output in outputs:
            if not isinstance(output, TensorVariable) and kind_of(output) is None:
                raise TypeError(f"a jit function returns pytrees of arrays, but one result is {output!r}")
        name = getattr(self, "__name__", None)
        compiled = function(
            inputs, outputs, updates=updates, device=self._device, on_unused_input="ignore", name=name
        )
        return _Trace(compiled, of_results, log.snapshot(), holds_updates(results))


def _signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(fn)
    except ValueError:  # a builtin
        return inspect.signature(lambda *args, **kwargs: None)


@overload
def jit(
    fn: Callable[..., Any],
    *,
    device: str | None = None,
    static: Iterable[str] = (),
    apply_updates: bool = False,
) -> Jitted: ...
@overload
def jit(
    *, device: str | None = None, static: Iterable[str] = (), apply_updates: bool = False
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    *,
    device: str | None = None,
    static: Iterable[str] = (),
    apply_updates: bool = False,
) -> Any:
    """Compile `fn`, which takes and returns pytrees of arrays. It also serves as a decorator.

    `fn` is traced once for each combination of structure, dtypes and ranks. Its arguments' shapes are
    symbolic, so other lengths need no new trace, and Python numbers are weak scalars. Called on
    symbolic variables, or while another function or a step is traced, it joins that graph.
    It is traced again when an attribute that it read from a module has changed, as by ``eval()``.

    Parameters
    ----------
    device
        As for `function`; by default ``config.device`` at the time of each call.
    static
        The names of the arguments that stay Python values. Each new value is traced anew.
        A module is static without being named.
    apply_updates
        Apply each mapping of shared variables to new values among the results, and return None
        in its place. Without this, returning one warns.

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
    make = functools.partial(Jitted, device=device, static=static, apply_updates=apply_updates)
    return make if fn is None else make(fn)


jit.__module__ = "scanengine"  # the path that pickles keep
__test__ = {"jit": jit}  # which would hide its example from doctest
