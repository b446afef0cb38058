"""The variables that a `jit` function is traced on: inputs, or stand-ins if it joins another graph."""

from __future__ import annotations

from typing import Any

import numpy as np

from scanengine.gpu.arrays import is_on_gpu
from scanengine.gpu.foreign import from_gpu
from scanengine.graph.dtypes import DType, category_of
from scanengine.graph.sizes import dim
from scanengine.ops.leaves import constant, new_input
from scanengine.shapecheck.data import read_array
from scanengine.tensor import _pytrees as pytrees
from scanengine.tensor._convert import as_tensor, to_dtype
from scanengine.tensor._shared import SharedVariable, Storage
from scanengine.tensor._variable import TensorVariable

NUMBERS = {bool: np.dtype("bool"), int: np.dtype("int64"), float: np.dtype("float64")}


def imported(leaf: Any) -> Any:
    """Importing a GPU array may order two streams, or copy it, so a call does that once."""
    return from_gpu(leaf) if not isinstance(leaf, TensorVariable) and is_on_gpu(leaf) else leaf


def kind_of(leaf: Any) -> tuple[DType, int] | type | None:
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
        return kind_of(np.from_dlpack(leaf))
    return kind_of(np.asarray(leaf)) if hasattr(leaf, "__array__") else None


def input_for(leaf: Any, name: str) -> TensorVariable:
    kind = kind_of(leaf)
    if isinstance(kind, type):
        return TensorVariable(new_input(NUMBERS[kind], (), name), weak=kind is not bool)
    if kind is None:
        raise TypeError(
            f"argument `{name}` is {leaf!r}, which is neither an array nor a number; "
            "to keep it a Python value, name it in jit's `static`"
        )
    dtype, ndim = kind
    if not category_of(dtype):
        read_array(leaf, f"argument `{name}`")  # which names the column of a table that is to blame
    return TensorVariable(new_input(to_dtype(dtype), tuple(dim(None).size for _ in range(ndim)), name))


class _SharedArgument(SharedVariable):
    """To `grad` a variable of its own, and to an optimiser still the shared variable that was passed."""

    def __init__(self, original: SharedVariable) -> None:
        super().__init__(original._value)
        self._original = original

    @property
    def _storage(self) -> Storage:
        return self._original._storage


def stand_in_for(leaf: Any, name: str) -> TensorVariable:
    """`leaf` as a variable that nothing else is, with the dtype that `input_for` would give it."""
    result: TensorVariable
    if isinstance(leaf, SharedVariable):
        result = _SharedArgument(leaf)
    elif isinstance(leaf, TensorVariable):
        result = leaf.copy()
    elif type(leaf) is float:
        result = TensorVariable(constant(leaf, NUMBERS[float]), weak=True)
    else:
        result = as_tensor(leaf)
    result.name = (leaf.name if isinstance(leaf, TensorVariable) else None) or name
    return result


def with_originals(results: Any, stand_ins: list[TensorVariable]) -> Any:
    """`results`, in terms of the shared variables that were passed, so that the caller can update them."""
    originals = {id(x): x._original for x in stand_ins if isinstance(x, _SharedArgument)}

    def restored(tree: Any) -> Any:
        return pytrees.map_leaves(original, tree, lambda x: isinstance(x, dict))

    def original(x: Any) -> Any:
        if isinstance(x, dict):  # in place, since an optimiser is a dict with state of its own
            items = [(restored(key), restored(item)) for key, item in x.items()]
            if len(dict(items)) < len(items):
                raise ValueError(
                    "a shared variable that was passed twice, or also closed over, is updated twice"
                )
            x.clear()
            x.update(items)
        return originals.get(id(x), x)

    return restored(results) if originals else results
