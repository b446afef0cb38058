"""A door from PyTorch: `wrap` makes a function of scanengine's a differentiable function of tensors.

PyTorch is imported only when something is wrapped.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, overload

import numpy as np

import scanengine as se
import scanengine.tensor as T
from scanengine.gpu.streams import LEGACY_BY_NAME, on_stream
from scanengine.graph.walk import ancestors
from scanengine.runtime.static import static_key
from scanengine.tensor import _nests as nests
from scanengine.tensor._shared import storage_of

__all__ = ["wrap"]


@overload
def wrap(fn: Callable[..., Any], *, static: Iterable[str] = ()) -> Callable[..., Any]: ...
@overload
def wrap(*, static: Iterable[str] = ()) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def wrap(fn: Callable[..., Any] | None = None, *, static: Iterable[str] = ()) -> Any:
    """Make `fn`, written as for `jit`, take and return PyTorch tensors, with gradients of any order.

    It runs where the tensors are, reads contiguous ones in place, and its results own the memory
    that the engine wrote. The backward pass is one more compiled function, which computes the
    forward values again. On a GPU it works on PyTorch's current stream. `wrap` also serves as a decorator.

    Parameters
    ----------
    static
        The names of the arguments that stay Python values. Each new value is traced anew.

    Raises
    ------
    ValueError
        At the backward pass, if `fn` draws random numbers, which would not be drawn the same again.
    """
    if fn is None:
        return functools.partial(wrap, static=static)
    _autograd_function()
    signature = inspect.signature(fn)
    names = frozenset([static] if isinstance(static, str) else static)
    if unknown := names.difference(signature.parameters):
        raise ValueError(f"static names {min(unknown)!r}, but the function takes {signature}")
    traces: dict[Hashable, _Compiled] = {}

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        fixed = {name: x for name, x in given.items() if name in names}
        leaves, structure = nests.flatten({name: x for name, x in given.items() if name not in names})
        key = (structure, *map(_kind_of, leaves), *((name, static_key(x, name)) for name, x in fixed.items()))
        if key not in traces:
            _check_leaves(leaves, _names_of(structure))
            traces[key] = _Compiled(functools.partial(_call_with, fn, signature, fixed, structure))
        results = traces[key].apply(leaves)
        return nests.unflatten(traces[key].of_results, results)

    return wrapped


def _call_with(
    fn: Callable[..., Any], signature: inspect.Signature, fixed: dict[str, Any], structure: Any, *leaves: Any
) -> Any:
    for leaf, name in zip(leaves, _names_of(structure), strict=True):
        leaf.name = name
    call = inspect.BoundArguments(signature, nests.unflatten(structure, leaves) | fixed)
    return fn(*call.args, **call.kwargs)


def _names_of(arguments: Any) -> list[str]:
    """Of the leaves, from the structure of a dict of arguments."""
    pairs = zip(arguments.keys, arguments.children, strict=True)
    return [path for name, structure in pairs for path in nests.paths(structure, name)]


def _check_leaves(leaves: Sequence[Any], names: Sequence[str]) -> None:
    for leaf, name in zip(leaves, names, strict=True):
        if not (isinstance(leaf, int | float) or hasattr(leaf, "__array__")):
            raise TypeError(
                f"argument `{name}` is {leaf!r}, which is neither a tensor nor a number; "
                "to keep it a Python value, name it in wrap's `static`"
            )


def _kind_of(leaf: Any) -> object:
    return (leaf.dtype, leaf.ndim) if hasattr(leaf, "ndim") else type(leaf)


class _Alone(NamedTuple):
    """A result that is in no nest."""

    result: Any


class _Compiled:
    """A function of flat arguments of fixed kinds, with its pullbacks."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._on_device: dict[str, Callable[..., Any]] = {}
        self._pullbacks: dict[Hashable, _Compiled] = {}
        self.of_results: nests.Structure | None = None

    def apply(self, leaves: Sequence[Any]) -> Sequence[Any]:
        """The flat results, recorded by autograd."""
        results: Sequence[Any] = _autograd_function().apply(self, *leaves)
        return results

    def run(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        import torch

        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        device = _device_of(tensors)
        if device not in self._on_device:
            self._on_device[device] = se.jit(self._nested, device=device)
        arrays = (_as_array(x) if isinstance(x, torch.Tensor) else x for x in leaves)
        with _on_current_stream(device) as stream:
            nest = self._on_device[device](*arrays)
        # At every call, since a module that changes may change the nest too.
        results, self.of_results = nests.flatten(nest.result if isinstance(nest, _Alone) else nest)
        return tuple(_as_tensor(y, stream) for y in results)

    def _nested(self, *leaves: T.TensorVariable) -> Any:
        results, structure = nests.flatten(self._fn(*leaves))
        nest = nests.unflatten(structure, map(T.as_tensor, results))
        return _Alone(nest) if structure is None else nest

    def pullback(self, wanted: tuple[int, ...], seeded: tuple[int, ...]) -> _Compiled:
        """From the arguments and the `seeded` results' cotangents, to the `wanted` arguments' ones."""

        def pull_back(*leaves: T.TensorVariable) -> list[T.TensorVariable]:
            arguments, cotangents = leaves[: -len(seeded)], leaves[-len(seeded) :]
            results, _ = nests.flatten(self._nested(*arguments))
            _refuse_draws(results)
            known = {results[at].copy(): cotangent for at, cotangent in zip(seeded, cotangents, strict=True)}
            return se.grad(
                None, [arguments[at] for at in wanted], known_grads=known, disconnected_inputs="ignore"
            )

        if (wanted, seeded) not in self._pullbacks:
            self._pullbacks[wanted, seeded] = _Compiled(pull_back)
        return self._pullbacks[wanted, seeded]


def _refuse_draws(results: Sequence[T.TensorVariable]) -> None:
    for node in ancestors([y._value for y in results], bodies=True):
        if (storage := storage_of(node.outputs[0])) and storage.default_update is not None:
            raise ValueError(
                "a wrapped function that draws random numbers has no gradient, because the backward pass "
                "would draw others; draw them with PyTorch, and pass them as an argument"
            )


def _device_of(tensors: Sequence[Any]) -> str:
    devices = sorted({str(x.device) for x in tensors}) or ["cpu"]
    if len(devices) > 1:
        raise ValueError(f"the tensors must be on one device, but are on {' and '.join(devices)}")
    if devices[0].partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"a wrapped function runs on cpu or cuda, not on {devices[0]}")
    return "reference" if devices == ["cpu"] and se.config.device == "reference" else devices[0]


@contextmanager
def _on_current_stream(device: str) -> Iterator[int | None]:
    """Like PyTorch's own operators, a call on a GPU goes to the current stream and need not wait."""
    import torch

    if not device.startswith("cuda"):
        yield None
        return
    ordinal = int(device.partition(":")[2])
    with torch.cuda.device(ordinal):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a wrapped function cannot be captured in a CUDA graph: its memory is not the graph's own"
            )
        stream = torch.cuda.current_stream().cuda_stream or LEGACY_BY_NAME
        with on_stream(ordinal, stream):
            yield stream


def _as_tensor(array: Any, stream: int | None) -> Any:
    import torch

    if isinstance(array, np.ndarray):
        return torch.from_numpy(array)
    return torch.from_dlpack(array.__dlpack__(stream=stream, copy=False))  # PyTorch takes any alignment


def _as_array(tensor: Any) -> Any:
    """The tensor's own memory: as a NumPy array, or for the engine to take by DLPack."""
    tensor = tensor.detach().resolve_neg()
    return tensor if tensor.is_cuda else tensor.numpy()


@functools.cache
def _autograd_function() -> Any:
    try:
        import torch
    except ImportError as error:
        raise ImportError("scanengine.torch.wrap needs PyTorch: pip install torch") from error

    class Scanengine(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, compiled: _Compiled, *leaves: Any) -> tuple[Any, ...]:
            results = compiled.run(leaves)
            context.compiled = compiled
            context.others = [None if isinstance(x, torch.Tensor) else x for x in leaves]
            context.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in leaves))
            context.mark_non_differentiable(*(y for y in results if not y.is_floating_point()))
            context.set_materialize_grads(False)
            return results

        @staticmethod
        def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
            saved = zip(context.saved_tensors, context.others, strict=True)
            leaves = [other if tensor is None else tensor for tensor, other in saved]
            wanted = tuple(at for at, is_needed in enumerate(context.needs_input_grad[1:]) if is_needed)
            seeded = tuple(at for at, cotangent in enumerate(cotangents) if cotangent is not None)
            gradients = {}
            if seeded:
                pullback = context.compiled.pullback(wanted, seeded)
                found = pullback.apply([*leaves, *(cotangents[at] for at in seeded)])
                gradients = dict(zip(wanted, found, strict=True))
            return None, *map(gradients.get, range(len(leaves)))

    return Scanengine
