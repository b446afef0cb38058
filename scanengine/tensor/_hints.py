"""Our spelling of what people write from habit, for the errors that such habits raise."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection
from typing import ParamSpec, TypeVar

from scanengine.graph.node import Value
from scanengine.graph.walk import ancestors
from scanengine.ops.leaves import Input, Parameter

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
_DEVICE = "choose the device with `device=` of `se.function` or `se.jit`"
_EITHER = {
    "unsqueeze": "write `T.expand_dims(x, axis)` or `x[None]`",
    "detach": "write `se.disconnected_grad(x)`",
    "permute": "write `x.transpose(...)`",
    "movedim": "write `T.moveaxis(x, source, destination)`",
    "t": "write `x.T`",
    "clamp": "write `T.clip(x, low, high)`",
    "clamp_min": "write `T.maximum(x, low)`",
    "clamp_max": "write `T.minimum(x, high)`",
    "masked_fill": "write `T.where(mask, value, x)`",
    "gather": "write `T.take_along_axis(x, indices, axis)`",
    "index_select": "write `T.take(x, indices, axis)`",
    "scatter": "write `T.set_subtensor(x[key], y)`",
    "narrow": "write a slice, as in `x[start : start + length]`",
    "chunk": "write `T.split(x, n, axis)`",
    "unbind": "write `list(T.moveaxis(x, axis, 0))`",
    "repeat_interleave": "write `T.repeat(x, repeats, axis)`",
    "topk": "write `T.top_k(x, k, axis)`",
    "logsigmoid": "write `T.log_sigmoid(x)`",
    "numel": "write `x.size`",
    "norm": "write `T.linalg.norm(x)`",
    "amax": "write `x.max(axis)`",
    "amin": "write `x.min(axis)`",
    "mul": "write `x * y`",
    "div": "write `x / y`",
    "sub": "write `x - y`",
    "neg": "write `-x`",
    **dict.fromkeys(["mm", "bmm", "mv"], "write `x @ y`"),
    **dict.fromkeys(["clone", "contiguous"], "leave it out, since a variable never changes"),
}
"""What PyTorch has both as a method and as a function."""
_METHODS = {
    **_EITHER,
    **{
        name: f"write `x.astype('{dtype}')`"
        for name, dtype in (_DTYPES | {"bool": "bool", "bfloat16": "bfloat16"}).items()
    },
    **dict.fromkeys(["view", "view_as", "reshape_as", "unflatten"], "write `x.reshape(...)`"),
    **dict.fromkeys(["expand", "expand_as"], "write `T.broadcast_to(x, shape)`"),
    **dict.fromkeys(["item", "numpy", "tolist"], "return it from `se.function` or `se.jit`, or `eval` it"),
    **dict.fromkeys(["backward", "grad", "requires_grad"], "write `se.grad(cost, x)`"),
    **dict.fromkeys(["cpu", "cuda", "device"], _DEVICE),
    "to": f"write `x.astype(dtype)`, or {_DEVICE}",
    "type_as": "write `x.astype(y.dtype)`",
    "type": "write `x.astype(dtype)`, or `x.dtype`",
    "values": "`x.max(axis)` and `x.min(axis)` are the values themselves",
    "indices": "write `x.argmax(axis)` or `x.argmin(axis)`",
    "dim": "write `x.ndim`",
    "data": "write `se.disconnected_grad(x)`, or for a shared variable `x.get_value()`",
    "new_zeros": "write `T.zeros(shape, x.dtype)`",
    "new_ones": "write `T.ones(shape, x.dtype)`",
    "new_full": "write `T.full(shape, value, x.dtype)`",
}
_FUNCTIONS = {
    **_EITHER,
    **dict.fromkeys(["cat", "concat"], "write `T.concatenate(arrays, axis)`"),
    **dict.fromkeys(["rand", "rand_like"], "write `se.RandomStream(seed).uniform(size=shape)`"),
    **dict.fromkeys(["randn", "randn_like"], "write `se.RandomStream(seed).normal(size=shape)`"),
    **dict.fromkeys(["empty", "empty_like"], "write `T.zeros(shape)` or `T.zeros_like(x)`"),
    "from_numpy": "write `T.as_tensor(array)`",
    "no_grad": "leave it out, or write `se.disconnected_grad(x)`",
}
_KEYWORDS = {
    **dict.fromkeys(["dim", "dims"], "write `axis=`"),
    **dict.fromkeys(["dim0", "dim1", "dim2"], "give the axes by position"),
    **dict.fromkeys(["start_dim", "end_dim"], "write `x.reshape(...)`"),
    "keepdim": "write `keepdims=`",
    **dict.fromkeys(["unbiased", "correction"], "write `ddof=`"),
    "device": _DEVICE,
    "requires_grad": "leave it out, since `se.grad` takes any variable",
}


def missing_method(name: str, functions: Collection[str]) -> str:
    """The message for ``x.name``, given the names of the array functions."""
    plain = name.removesuffix("_")  # PyTorch's mark for working in place
    hint = _METHODS.get(plain) or (f"write `T.{plain}(x, ...)`" if plain in functions else None)
    return f"'TensorVariable' object has no attribute {name!r}" + (f"; {hint}" if hint else "")


def missing_function(name: str) -> str:
    hint = _FUNCTIONS.get(name)
    return f"module 'scanengine.tensor' has no attribute {name!r}" + (f"; {hint}" if hint else "")


def hints_keywords(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Have `function` answer PyTorch's keywords with NumPy's."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if hints := [f"no `{name}=`: {_KEYWORDS[name]}" for name in kwargs if name in _KEYWORDS]:
            raise TypeError(f"{function.__name__} takes {'; and '.join(hints)}")
        return function(*args, **kwargs)

    return call


def static_hint(x: Value) -> str:
    """How to make `x` a Python value, if it comes from scalar arguments alone. It ends a message."""
    sources = [node.outputs[0] for node in ancestors([x]) if isinstance(node.op, Input | Parameter)]
    if x.ndim or any(y.ndim or not isinstance(y.op, Input) or y.op.storage for y in sources):
        return ""
    names = list(dict.fromkeys(re.split(r"[.\[]", y.name)[0] for y in sources if y.name))
    static = repr(names[0] if len(names) == 1 else names) if names else "..."
    return f"; or if it is an argument of a `jit` function, keep it a Python value with `static={static}`"
