"""Watching PyTorch's Python interface while recording, for what reaches no operator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scanengine.torch._modes import CallModes, call_modes
from scanengine.torch._record.recorder import USE_WHERE, Recorder, tensors_in
from scanengine.torch._record.tracker import FOREIGN
from scanengine.torch._sites import CallSite

_METADATA = frozenset(
    [
        *("size", "dim", "numel", "__len__", "stride", "is_floating_point", "is_contiguous"),
        *(f"{name}.__get__" for name in ("shape", "dtype", "device", "ndim")),
    ]
)
_NUMBERS = frozenset(["item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__complex__"])
_FROM_DATA = frozenset(["tensor", "as_tensor", "asarray", "new_tensor", "new"])
_RECURRENT = frozenset(["lstm", "gru", "rnn_tanh", "rnn_relu"])
_LONG_LIST = 32
_NUMPY = "a tensor's elements as a NumPy array", "use PyTorch's operations, or convert outside the call"
_HOOK = "a hook on a tensor", "return the tensor and hook it outside, or use a torch.autograd.Function"
_GRADIENT = "a backward pass inside the function", "write the derivative out, or take it outside the call"
_REFUSED = {
    **dict.fromkeys(["numpy", "__array__", "__dlpack__", "apply_", "map_", "map2_"], _NUMPY),
    **dict.fromkeys(["register_hook", "retain_grad", "register_post_accumulate_grad_hook"], _HOOK),
    **dict.fromkeys(["backward", "grad"], _GRADIENT),
    **dict.fromkeys(["data_ptr", "__cuda_array_interface__.__get__"], ("a tensor's address", FOREIGN)),
    "data.__set__": ("an assignment to `.data`", "use a new tensor, or `copy_` under torch.no_grad()"),
    "grad.__get__": ("a use of `.grad`", "pass the gradient in as an argument"),
    "grad.__set__": ("a use of `.grad`", "set it outside the call"),
}


class FailedCall(NamedTuple):
    """The latest exception that a call raised. The user's code may yet catch it."""

    error: Exception
    func: Any
    args: Any
    history: list[CallSite]


class Event(NamedTuple):
    func: Any
    modes: CallModes
    args: Any
    kwargs: dict[str, Any]
    result: Any


def name_of(func: Any) -> str:
    """That of a property's accessor has the property's too, as in ``shape.__get__``."""
    name = getattr(func, "__name__", "")
    return f"{getattr(func.__self__, '__name__', '')}.{name}" if name in ("__get__", "__set__") else name


def is_metadata(func: Any) -> bool:
    return name_of(func) in _METADATA


class PythonCalls(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, recorder: Recorder, *, keeps_events: bool) -> None:
        super().__init__()
        self.events: list[Event] | None = [] if keeps_events else None
        self._recorder = recorder
        self.failure: FailedCall | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs, name = self._recorder, kwargs or {}, name_of(func)
        if name in _METADATA:
            return func(*args, **kwargs)
        if name in ("__repr__", "__format__"):  # printing happens while recording, and not later
            recorder.has_hidden_calls = True  # so no script could be followed
            with torch._C._DisableTorchDispatch():
                return func(*args, **kwargs)
        outer, recorder.site = recorder.site, recorder.move_here()
        recorder.history.append(recorder.site)
        try:
            self._check(name, args, kwargs)
            result = self._call(name, lambda: func(*args, **kwargs), args, kwargs)
            if self.events is not None:
                keywords = {key: _frozen(x) for key, x in kwargs.items()}
                self.events.append(Event(func, call_modes(), _frozen(args), keywords, _frozen(result)))
            return result
        except Exception as error:
            self.failure = FailedCall(error, func, (args, kwargs), list(recorder.history))
            raise
        finally:
            recorder.site, recorder.indices, recorder.allows_items = outer, (), False

    def _check(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        recorder, read = self._recorder, []
        if name in _REFUSED:
            recorder.refuse(*_REFUSED[name])
            if _REFUSED[name] is _GRADIENT:  # which must not reach the weights' own `grad`
                raise RuntimeError("a recording has no backward pass")
        elif name in _NUMBERS and _is_validation(recorder.builder.site):
            recorder.allows_items = True
        elif name in _NUMBERS:
            read = args[:1]
        elif name in _FROM_DATA:
            read = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
        elif name in ("__getitem__", "__setitem__"):
            read = [x for x in _indices_in(args[1]) if isinstance(x, list | tuple)]
        elif name == "tensor_split":
            read = [*args[1:2], kwargs.get("tensor_indices_or_sections")]
        elif name == "_pad_packed_sequence" or (name in _RECURRENT and _is_packed(args)):
            read = args[1:2]
        if read and not all(recorder.read(x).is_known for x in tensors_in(read)):
            if name in _NUMBERS:
                what = "a branch on a tensor's value" if name == "__bool__" else "a number read from a tensor"
                recorder.refuse(what + " (`.item()`)" * (name == "item"), USE_WHERE)
            else:
                recorder.refuse(
                    f"`{name}` of tensors that it reads as Python numbers",
                    "use torch.stack, or Python numbers",
                )

    def _call(self, name: str, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if name in ("__getitem__", "__setitem__"):
            key = _indices_in(args[1])
            scalars = [x for x in key if isinstance(x, Tensor) and not x.ndim and x.dtype is not torch.bool]
            recorder.indices = [x for x in scalars if not recorder.read(x).is_known]
        elif name == "one_hot":  # which reads the indices only to check them, if it is told the classes
            recorder.allows_items = kwargs.get("num_classes", (*args, -1)[1]) > 0
        elif name in _RECURRENT and not _is_packed(args) and args[0].shape[int(args[-1])] == 1:
            with _without_fused_layers():
                return call()
        elif name == "detach_":
            memory = recorder.alias(args[0]).memory
            with torch._C._DisableTorchDispatch():
                result = call()
            memory.cut_history()
            if external := recorder.externals.get(memory):
                external.is_detached = True
            return result
        result = call()
        if name == "data.__get__":
            recorder.alias(result).memory.is_unversioned = True
        return result


def _frozen(x: Any) -> Any:
    """`x` with copies of its lists, which the code may go on to change."""
    return type(x)(map(_frozen, x)) if type(x) in (tuple, list) else x


def _indices_in(key: Any) -> Sequence[Any]:
    """PyTorch takes a short list that holds tensors or lists for a tuple, and a long one for one index."""
    is_short_list = isinstance(key, list) and len(key) < _LONG_LIST
    return key if isinstance(key, tuple) or is_short_list else (key,)


def _is_validation(site: CallSite) -> bool:
    """Whether a distribution is checking its arguments, which it does while recording and not later."""
    return bool(site.calls) and site.calls[-1].filename == torch.distributions.constraints.__file__


def _is_packed(args: Any) -> bool:
    return isinstance(args[1], Tensor) and args[1].dtype is torch.int64


@contextmanager
def _without_fused_layers() -> Iterator[None]:
    """A recurrent layer that is called for one step at a time then shows the operators of its cell."""
    backends = torch.backends.mkldnn, torch.backends.cudnn
    before = [backend.enabled for backend in backends]
    try:
        for backend in backends:
            backend.enabled = False
        yield
    finally:
        for backend, enabled in zip(backends, before, strict=True):
            backend.enabled = enabled
