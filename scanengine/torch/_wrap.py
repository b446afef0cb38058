"""`wrap`: a function written in the engine's operations, as one of tensors.

PyTorch's compiler traces the call. So the call itself is plain code over tensors, and all that it needs of
the engine comes from functions whose results that compiler takes as constants.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import scanengine as se
import scanengine.tensor as T
from scanengine._frontend import Function, Jitted, Origin, current_origin, pytrees, static_key, trace_of
from scanengine.torch._errors import refusal
from scanengine.torch._heap import Heap, format_path, keys_of
from scanengine.torch._modes import settings
from scanengine.torch._operators import run
from scanengine.torch._program import OperatorProgram
from scanengine.torch._tensors import ENGINE_DTYPES, HALF_DTYPES, as_tensor, engine_device

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
_MAX_PROGRAMS = 16
"""As many as `jit` keeps traces for the states of its modules."""
_Constant = TypeVar("_Constant", bound=Callable[..., Any])
KeyPath = Sequence[tuple[Any, bool]]


def _constant(fn: _Constant) -> _Constant:
    """``torch.compiler.assume_constant_result``, without the seconds that importing the compiler takes."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


class _WrappedCall(NamedTuple):
    """The arguments of a call, all but its arrays."""

    structure: pytrees.Structure
    fixed: dict[str, Any]
    owners: Heap
    """The arguments that hold tensors in their attributes."""


class _WeightWatcher(TorchFunctionMode):  # type: ignore[misc]
    """Sees a trace take a weight for a constant, which is right only for calls that want no gradient."""

    origin: Origin | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        converts = func is Tensor.__array__ or (func is Tensor.numpy and not kwargs)  # `force=True` detaches
        if converts and args[0].requires_grad and torch.is_grad_enabled():
            self.origin, args = current_origin(), (args[0].detach(), *args[1:])
        return func(*args, **kwargs or {})


_tracing: ContextVar[tuple[_WrappedCall, _WeightWatcher]] = ContextVar("wrap")


class _Wrapper:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.signature = fn, inspect.signature(fn)
        self._traces: dict[Hashable, tuple[Jitted, list[Any], dict[Function, OperatorProgram]]] = {}
        self._constant_weights: weakref.WeakKeyDictionary[Function, Origin] = weakref.WeakKeyDictionary()
        self.may_expire = False
        self.structures = SimpleNamespace()
        """The pytree of each program's results, by name. Dynamo cannot guard a class in a constant."""

    def program(self, call: _WrappedCall, kinds: Sequence[Any], devices: Sequence[Any]) -> OperatorProgram:
        fixed = ((name, static_key(x, name)) for name, x in call.fixed.items())
        device = engine_device(devices)
        key = (device, call.structure, *kinds, *fixed, *call.owners.structure)
        if key not in self._traces:
            examples = list(map(_example, kinds, _names_of(call)))
            self._traces[key] = se.jit(self._traced, device=device), examples, {}
        jitted, examples, programs = self._traces[key]
        token = _tracing.set((call, watcher := _WeightWatcher()))
        try:
            function, of_results, may_expire = trace_of(jitted, examples)
        finally:
            _tracing.reset(token)
        if watcher.origin:
            self._constant_weights[function], self.may_expire = watcher.origin, True
        if function in self._constant_weights and torch.is_grad_enabled():
            raise refusal(
                "a tensor that requires a gradient and is not an argument",
                self._constant_weights[function],
                "pass it or its module as an argument; to keep its present value as a constant, detach it",
            )
        if function not in programs:
            for oldest in list(programs)[: 1 - _MAX_PROGRAMS]:
                delattr(self.structures, programs.pop(oldest).name)
                self.may_expire = True
            programs[function] = OperatorProgram(function, device, is_dense=True)
            setattr(self.structures, programs[function].name, of_results)
        self.may_expire |= may_expire
        return programs[function]

    def _traced(self, *leaves: T.TensorVariable) -> Any:
        call, watcher = _tracing.get()
        for leaf, name in zip(leaves, _names_of(call), strict=True):
            leaf.name = name
        count = len(leaves) - len(call.owners.tensors)
        # A trace serves every grad mode, so it must see which tensors would have a gradient.
        with call.owners.holding(leaves[count:]), torch.inference_mode(False), torch.enable_grad(), watcher:
            given = pytrees.unflatten(call.structure, leaves[:count]) | call.fixed | call.owners.objects[0]
            bound = inspect.BoundArguments(self.signature, given)
            results, structure = pytrees.flatten(self.fn(*bound.args, **bound.kwargs))
        return pytrees.unflatten(structure, map(T.as_tensor, results))


def wrapped(fn: Callable[..., Any], static: frozenset[str]) -> Callable[..., Any]:
    wrapper = _Wrapper(fn)
    signature = wrapper.signature
    if unknown := static.difference(signature.parameters):
        raise ValueError(f"static names {min(unknown)!r}, but the function takes {signature}")

    @_constant
    def paths_in(names: tuple[str, ...], *owners: Any) -> tuple[tuple[KeyPath, ...], tuple[KeyPath, ...]]:
        heap = Heap(dict(zip(names, owners, strict=True)))
        numbers = (keys_of(path) for path, _ in heap.plain)
        found = [keys for keys in numbers if type(_follow(heap.objects[0], keys)) in (*_NUMBERS, str)]
        return tuple(map(keys_of, heap.paths)), tuple(found)

    @_constant
    def compiled(about: tuple[Any, ...], *others: Any) -> tuple[str, bool]:
        structure, kinds, devices, names, count, _ = about
        given = list(zip(names, others, strict=True))
        call = _WrappedCall(structure, dict(given[:count]), Heap(dict(given[count:])))
        program = wrapper.program(call, kinds, devices)
        return program.name, program.engine.has_updates

    def looked_up(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[str, bool, list[Tensor]]:
        given = signature.bind(*args, **kwargs).arguments
        fixed = {name: _specialised(x) for name, x in given.items() if name in static}
        owners = {name: x for name, x in given.items() if name not in static and _is_owner(name, x)}
        arrays = {name: x for name, x in given.items() if name not in fixed and name not in owners}
        leaves, structure = pytrees.flatten(arrays)
        plain: list[Any] = []
        if owners and torch.compiler.is_compiling():
            # What is read here is guarded, so a change of `training` compiles again.
            of_tensors, of_plain = paths_in(tuple(owners), *owners.values())
            leaves += [_follow(owners, keys) for keys in of_tensors]
            plain = [_specialised(_follow(owners, keys)) for keys in of_plain]
        elif owners:
            leaves += Heap(owners).tensors
        devices = tuple([x.device for x in leaves if isinstance(x, Tensor)])
        leaves = _widened([_from_numpy(x) for x in leaves], devices)
        kinds: tuple[Any, ...] = tuple(
            [(x.dtype, x.ndim) if isinstance(x, Tensor) else _kind_of(x) for x in leaves]
        )
        about = structure, kinds, devices, (*fixed, *owners), len(fixed), tuple(plain)
        name, draws = compiled(about, *fixed.values(), *owners.values())
        tensors = [
            x if isinstance(x, Tensor) else torch.tensor(x, dtype=_NUMBERS[kind], device="cpu")
            for x, kind in zip(leaves, kinds, strict=True)
        ]
        return name, draws, tensors

    seen: dict[Hashable, tuple[str, bool]] = {}
    """A fast path for calls whose arguments are all positional pytrees of tensors."""

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        key, tensors = (None, []) if torch.compiler.is_compiling() or static or kwargs else _plain_key(args)
        if key is not None and key in seen and not wrapper.may_expire:
            name, draws = seen[key]
        else:
            name, draws, tensors = looked_up(args, kwargs)
            # A dataclass is a pytree, but as an owner it lists its tensors in another order.
            if key is not None and not any(
                itertools.starmap(_is_owner, signature.bind(*args).arguments.items())
            ):
                seen[key] = name, draws
        return pytrees.unflatten(getattr(wrapper.structures, name), run(name, tensors, draws=draws))

    return call


def _plain_key(args: Sequence[Any]) -> tuple[Hashable, list[Tensor]]:
    leaves, structure = pytrees.flatten(args)
    kinds = [(x.dtype, x.ndim, x.device) for x in leaves if isinstance(x, Tensor)]
    if len(kinds) < len(leaves) or torch._C._is_any_autocast_enabled():
        return None, []
    return (structure, *kinds, *settings()), leaves


def _is_owner(name: str, x: Any) -> bool:
    return isinstance(x, torch.nn.Module | se.Watched) or (
        name in ("self", "cls") and not isinstance(x, Tensor)
    )


def _follow(x: Any, keys: KeyPath) -> Any:
    for key, is_attribute in keys:
        x = getattr(x, key) if is_attribute else x[key]
    return x


def _specialised(x: Any) -> Any:
    """Have Dynamo specialise on a number, where it would make a symbol of one that changes."""
    if torch.compiler.is_compiling() and type(x) in (int, float):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(x)
    return x


def _from_numpy(x: Any) -> Any:
    if isinstance(x, Tensor) or type(x) in _NUMBERS or not hasattr(x, "__array__"):
        return x
    return (
        torch.as_tensor(x)
        if torch.compiler.is_compiling()
        else as_tensor(np.require(x, None, ["C", "W", "E"]))
    )


def _widened(leaves: list[Any], devices: Sequence[Any]) -> list[Any]:
    """Under autocast, half-precision arguments are cast to float32 if the precisions are mixed."""
    dtypes = {x.dtype for x in leaves if isinstance(x, Tensor) and x.is_floating_point()}
    if len(dtypes) < 2 or not torch.is_autocast_enabled("cuda" if "cuda" in str(devices[:1]) else "cpu"):
        return leaves
    return [x.float() if isinstance(x, Tensor) and x.dtype in HALF_DTYPES else x for x in leaves]


def _kind_of(leaf: Any) -> Any:
    """The type of a number. Anything else is described, for an error."""
    for kind in _NUMBERS:
        if isinstance(leaf, kind):
            return kind
    return repr(leaf)


def _example(kind: Any, name: str) -> Any:
    if isinstance(kind, str):
        raise TypeError(
            f"argument `{name}` is {kind}, which is neither a tensor nor a number; "
            "to keep it a Python value, name it in wrap's `static`"
        )
    if isinstance(kind, type):
        return kind()
    dtype, ndim = kind
    if dtype not in ENGINE_DTYPES:
        raise TypeError(f"argument `{name}` is a tensor of {dtype}, which scanengine does not have")
    return np.empty((0,) * ndim, ENGINE_DTYPES[dtype])


def _names_of(call: _WrappedCall) -> list[str]:
    pairs = zip(call.structure.keys, call.structure.children, strict=True)
    held = map(keys_of, call.owners.paths)
    return [
        *(path for name, structure in pairs for path in pytrees.paths(structure, name)),
        *(format_path(name, keys) for (name, _), *keys in held),
    ]
