"""Convolution in one to three dimensions: windows of the input, times the weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import scanengine.tensor as T
from scanengine.nn._arguments import choice, count, per_axis, widened
from scanengine.nn._linear import uniform_parameter
from scanengine.nn._module import Module
from scanengine.nn._windows import Slide, as_grid, as_rows, map_windows, raveled, with_channels_last

_PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Convolution(Module):
    _axes: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.in_channels = count("in_channels", in_channels)
        self.out_channels = count("out_channels", out_channels)
        self.kernel_size = per_axis("kernel_size", kernel_size, self._axes)
        self.stride = per_axis("stride", stride, self._axes)
        self.padding = (
            choice("padding", padding, ("same", "valid"))
            if isinstance(padding, str)
            else per_axis("padding", padding, self._axes, at_least=0)
        )
        self.dilation = per_axis("dilation", dilation, self._axes)
        self.groups = count("groups", groups)
        self.padding_mode = choice("padding_mode", padding_mode, tuple(_PADDING_MODES))
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"{groups} groups must divide both {in_channels} and {out_channels} channels")
        if padding == "same" and max(self.stride) > 1:
            raise ValueError(f"padding='same' needs a stride of 1, not {stride!r}")
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        fan_in = math.prod(shape[1:])
        self.weight = uniform_parameter("weight", shape, fan_in, dtype)
        self.bias = uniform_parameter("bias", (out_channels,), fan_in, dtype) if bias else None
        self._device = device

    def forward(self, input: Any) -> T.TensorVariable:
        x = T.as_tensor(input)
        if x.ndim > self._axes:
            shape = [*[None] * (x.ndim - self._axes - 1), self.in_channels, *[None] * self._axes]
            hint = f"the {self.in_channels} channels come before the grid, as in [N, C, ...]"
            x = T.specify_shape(x, shape, name=f"the input of {type(self).__name__}", hint=hint)
        return with_channels_last(lambda x: [self._convolved(x)], x, self._axes)[0]

    def _slides(self) -> list[Slide]:
        slides = []
        for axis, (width, dilation) in enumerate(zip(self.kernel_size, self.dilation, strict=True)):
            if isinstance(self.padding, str):
                total = dilation * (width - 1) if self.padding == "same" else 0
            else:
                total = 2 * self.padding[axis]
            slides.append(Slide(width, self.stride[axis], dilation, total // 2, total - total // 2))
        return slides

    def _convolved(self, x: T.TensorVariable) -> T.TensorVariable:
        """From ``[N, *grid, in_channels]`` to ``[N, *windows, out_channels]``."""
        dtype = np.result_type(x.dtype, self.weight.dtype)
        slides = self._slides()
        positions = [slide.positions(size) for slide, size in zip(slides, x.shape[1:-1], strict=True)]
        ends = [(0, 0), *((slide.before, slide.after) for slide in slides), (0, 0)]
        x = T.pad(widened(x.astype(dtype)), ends, _PADDING_MODES[self.padding_mode])
        table = raveled(positions, x.shape[1:-1])
        weight = T.moveaxis(widened(self.weight.astype(dtype)), 1, -1)
        weight = weight.reshape(self.groups, self.out_channels // self.groups, -1)
        y = as_grid(map_windows(lambda windows: _product(windows, weight), as_rows(x), table), positions)
        return (y if self.bias is None else y + self.bias).astype(dtype)


def _product(windows: T.TensorVariable, weight: T.TensorVariable) -> T.TensorVariable:
    """From ``[N, windows, taps, in]`` to ``[N, windows, out]``. `weight` has a matrix for each group."""
    groups, outputs, columns = map(int, weight.shape)
    samples, count, taps, channels = windows.shape
    rows = samples * count
    if groups == 1:
        y = windows.reshape(rows, columns) @ weight[0].T
    else:
        by_group = T.moveaxis(windows.reshape(rows, taps, groups, channels // groups), 2, 0)
        y = (by_group.reshape(groups, rows, columns) @ weight.mT).swapaxes(0, 1)
    return y.reshape(samples, count, groups * outputs)


class Conv1d(_Convolution):
    """From ``[N, in_channels, L]`` to ``[N, out_channels, L']``. The batch axis may be left out.

    With `x` padded, and the sum over the channels of `o`'s group::

        y[n, o, p] = bias[o] + sum(weight[o, c, k] * x[n, c, p * stride + k * dilation] for c, k)
        L' = (L + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1

    Parameters
    ----------
    padding
        How much to add at both ends, or ``"valid"`` for none, or ``"same"`` for ``L' = L``.
    padding_mode
        ``"zeros"``, ``"reflect"``, ``"replicate"`` or ``"circular"``.

    Examples
    --------
    >>> Conv1d(3, 8, 5, stride=2, padding=2)(np.ones((4, 3, 20), "float32")).shape
    (4, 8, 10)
    """

    _axes = 1


class Conv2d(_Convolution):
    """`Conv1d` for ``[N, in_channels, H, W]``. Each size is one integer, or one for each axis."""

    _axes = 2


class Conv3d(_Convolution):
    """`Conv1d` for ``[N, in_channels, D, H, W]``. Each size is one integer, or one for each axis."""

    _axes = 3
