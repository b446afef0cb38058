"""What convolution and pooling share: sliding windows, as arrays of positions.

Both work with the channels last, where reading a position copies one contiguous row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import scanengine as se
import scanengine.tensor as T

_CHUNK = 2**20
"""The most elements of windows that exist at once, unless one sample has more."""


class Slide(NamedTuple):
    """How a window moves along one axis, which is padded by `before` and `after`."""

    width: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil_mode: bool = False
    """Whether a last window counts though it overhangs the padding."""

    @property
    def span(self) -> int:
        return self.dilation * (self.width - 1) + 1

    @property
    def overhang(self) -> int:
        return self.stride - 1 if self.ceil_mode else 0

    def positions(self, size: T.TensorVariable) -> T.TensorVariable:
        """``[windows, width]``, counted from the start of the padding. A ShapeError if no window fits."""
        room = self.before + size + self.after + self.overhang
        axis = T.arange(room)
        axis.name = "padded input, which must hold one window"
        first = T.specify_shape(axis[: self.span], [self.span], name="one window")[:: self.dilation]
        windows = (room - self.span) // self.stride + 1
        if self.ceil_mode:  # but it must not start in the padding at the end
            windows = T.minimum(windows, _ceil_divide(self.before + size, self.stride))
        return self.stride * T.arange(T.maximum(windows, 0))[:, None] + first


def _ceil_divide(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def raveled(positions: Sequence[T.TensorVariable], grid: Sequence[T.TensorVariable]) -> T.TensorVariable:
    """Positions in the flattened `grid` as ``[windows, taps]``, from a ``[windows, width]`` for each axis."""
    table, *others = positions
    for at, size in zip(others, grid[1:], strict=True):
        crossed = table[:, None, :, None] * size + at[:, None]
        table = crossed.reshape(crossed.shape[:2].prod(), crossed.shape[2:].prod())
    return table


def map_windows(
    combine: Callable[[T.TensorVariable], T.TensorVariable], x: T.TensorVariable, table: T.TensorVariable
) -> T.TensorVariable:
    """``combine(x[:, table])``, a few samples at a time. The gradient gathers their windows again."""
    samples, *sample = x.shape
    most = T.maximum(_CHUNK // T.maximum(table.size * x.shape[2], 1), 1)
    chunks = T.maximum(_ceil_divide(samples, most), 1)
    size = _ceil_divide(samples, chunks)
    x = T.pad(x, [(0, T.maximum(chunks * size - samples, 0)), (0, 0), (0, 0)]).reshape(chunks, size, *sample)

    def step(_: None, chunk: T.TensorVariable) -> tuple[None, T.TensorVariable]:
        return None, combine(chunk[:, table])

    y: T.TensorVariable = se.recur(step, None, x, checkpoint=1)[1]
    y = y.reshape(chunks * size, *y.shape[2:])[:samples]
    return T.specify_shape(y, [samples, None, None])


def as_rows(x: T.TensorVariable) -> T.TensorVariable:
    """From ``[N, *grid, C]`` to ``[N, flattened grid, C]``."""
    return x.reshape(x.shape[0], x.shape[1:-1].prod(), x.shape[-1])


def as_grid(y: T.TensorVariable, positions: Sequence[T.TensorVariable]) -> T.TensorVariable:
    """From ``[N, windows, C]`` to an axis of windows for each of `positions`."""
    return y.reshape(y.shape[0], *(at.shape[0] for at in positions), y.shape[-1])


def with_channels_last(
    layer: Callable[[T.TensorVariable], Sequence[T.TensorVariable]], input: Any, axes: int
) -> list[T.TensorVariable]:
    """Apply `layer`, which is for ``[N, *grid, C]``, to ``[N, C, *grid]`` or ``[C, *grid]``."""
    x = T.as_tensor(input)
    if x.ndim == axes + 1:
        return [y[0] for y in with_channels_last(layer, x[None], axes)]
    hint = f"the input must have {axes + 2} axes, for the batch, the channels and the grid, or no batch"
    x = T.specify_shape(x, [None] * (axes + 2), name="the layer's input", hint=hint)
    return [T.moveaxis(y, -1, 1) for y in layer(T.moveaxis(x, 1, -1))]
