"""PyTorch's view operators in a few normal forms, each of which can be read, and most written back."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scanengine.torch._ir import (
    EXPAND,
    NARROW,
    PERMUTE,
    PUT_ROW,
    PUT_SLICE,
    RESHAPE,
    SELECT,
    SLICE,
    AtenBuilder,
    AtenValue,
    Operator,
    Shape,
    aten,
    operator_of,
)

_DIAGONAL, _PUT_DIAGONAL = operator_of(aten.diagonal.default), operator_of(aten.diagonal_scatter.default)
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
_SPLITS = ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
UNTRACKED = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
"""Their callers promise to drop the base, so each result counts as a tensor of its own."""
KNOWN_VIEWS = frozenset(
    ["select", "unbind", "slice", "t", "transpose", "permute", "expand", "alias", *_RESHAPES, *_SPLITS]
)


class ViewOp(NamedTuple):
    op: Operator
    arguments: tuple[Any, ...]
    """The operator's arguments after the base tensor."""
    shape: Shape
    dtype: torch.dtype

    def read(self, builder: AtenBuilder, base: AtenValue) -> AtenValue:
        result = AtenValue(self.shape, self.dtype, base.device, is_sparse=base.is_sparse)
        return builder.value(self.op, (base, *self.arguments), result)

    @property
    def interval(self) -> tuple[int, range] | None:
        """The axis and the range of positions on it, if the view is a constant row or a dense slice."""
        if self.op is NARROW:
            dim, start, length = self.arguments
            return dim, range(start, start + length)
        if self.op is SELECT and isinstance(index := self.arguments[1], int):
            return self.arguments[0], range(index, index + 1)
        return None

    @property
    def is_writable(self) -> bool:
        return self.op in (SELECT, NARROW, SLICE, PERMUTE, RESHAPE, _DIAGONAL)

    def written(self, builder: AtenBuilder, base: AtenValue, part: AtenValue) -> AtenValue:
        """`base`, with `part` where this view lies."""
        op, arguments = self.op, self.arguments
        if op is PERMUTE:
            return builder.permute(part, sorted(range(len(part.shape)), key=arguments[0].__getitem__))
        if op is RESHAPE:
            return builder.reshape(part, base.shape)
        if op is NARROW:
            dim, start, length = arguments
            op, arguments = SLICE, (dim, start, start + length, 1)
        put = {SELECT: PUT_ROW, SLICE: PUT_SLICE, _DIAGONAL: _PUT_DIAGONAL}[op]
        return builder.value(put, (base, part, *arguments), base.like())


def views_of(
    op: Operator, arguments: Sequence[Any], base: Shape, results: Sequence[Tensor]
) -> list[ViewOp | None]:
    """How each of `results` lies in its base, for one of `KNOWN_VIEWS`. None where it is all of it."""
    forms = _normal_forms(op.name, arguments[1:], base, [tuple(y.shape) for y in results])
    return [
        form and ViewOp(form[0], form[1:], tuple(y.shape), y.dtype)
        for form, y in zip(forms, results, strict=True)
    ]


def _normal_forms(name: str, arguments: Sequence[Any], base: Shape, shapes: Sequence[Shape]) -> list[Any]:
    rank = len(base)
    if name == "unbind":
        return [(SELECT, arguments[0] % rank, at) for at in range(len(shapes))]
    if name in _SPLITS:
        dim = arguments[1] % rank
        starts = itertools.accumulate((shape[dim] for shape in shapes), initial=0)
        return [(NARROW, dim, start, shape[dim]) for start, shape in zip(starts, shapes, strict=False)]
    [shape] = shapes
    if name == "select":
        dim, index = arguments[0] % rank, arguments[1]
        return [(SELECT, dim, index % base[dim] if isinstance(index, int) else index)]
    if name in ("t", "transpose", "permute"):
        dims = list(range(rank))
        if name == "permute":
            dims = [dim % rank for dim in arguments[0]]
        elif rank > 1:
            first, second = arguments or (0, 1)
            dims[first], dims[second] = dims[second], dims[first]
        return [(PERMUTE, tuple(dims)) if dims != sorted(dims) else None]
    if shape == base:
        return [None]
    if name == "slice":
        dim = arguments[0] % rank
        start, stop, step = slice(*arguments[1:]).indices(base[dim])
        return [(NARROW, dim, start, shape[dim]) if step == 1 else (SLICE, dim, start, stop, step)]
    is_repeated = name == "expand" and torch.Size(shape).numel() != torch.Size(base).numel()
    return [(EXPAND if is_repeated else RESHAPE, shape)]
