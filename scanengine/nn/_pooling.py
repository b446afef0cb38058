"""Pooling in one to three dimensions: the largest or the mean of each window."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

import scanengine as se
import scanengine.tensor as T
from scanengine.nn._arguments import is_float, is_half, per_axis, widened
from scanengine.nn._module import Module
from scanengine.nn._windows import Slide, as_grid, as_rows, map_windows, raveled, with_channels_last

Sizes = int | Sequence[int]


class _Pooling(Module):
    _axes: int

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
    ) -> None:
        self.kernel_size = per_axis("kernel_size", kernel_size, self._axes)
        self.stride = per_axis("stride", kernel_size if stride is None else stride, self._axes)
        self.padding = per_axis("padding", padding, self._axes, at_least=0)
        self.dilation = per_axis("dilation", dilation, self._axes)
        self.ceil_mode = bool(ceil_mode)
        if any(slide.before > slide.width // 2 for slide in self._slides()):
            raise ValueError(f"padding is {padding!r}, but can be at most half of {kernel_size!r}")

    def _slides(self) -> list[Slide]:
        sizes = zip(self.kernel_size, self.stride, self.dilation, self.padding, self.padding, strict=True)
        return [Slide(*each, self.ceil_mode) for each in sizes]


class _MaxPool(_Pooling):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)
        self.return_indices = bool(return_indices)

    def forward(self, input: Any) -> Any:
        results = with_channels_last(self._pooled, input, self._axes)
        return tuple(results) if self.return_indices else results[0]

    def _pooled(self, x: T.TensorVariable) -> list[T.TensorVariable]:
        grid = x.shape[1:-1]
        positions = [_inside(slide, size) for slide, size in zip(self._slides(), grid, strict=True)]
        rows, table = as_rows(x), raveled(positions, grid)
        results = [
            map_windows(lambda windows: _at_largest(windows, windows), widened(rows), table).astype(x.dtype)
        ]
        if self.return_indices:
            results.append(map_windows(lambda windows: _at_largest(windows, table[..., None]), rows, table))
        return [as_grid(y, positions) for y in results]


def _inside(slide: Slide, size: T.TensorVariable) -> T.TensorVariable:
    """Positions in the input. One in the padding repeats its window's first, which changes no maximum."""
    at = slide.positions(size) - slide.before
    if not (slide.before or slide.ceil_mode):
        return at
    is_real = (at >= 0) & (at < size)
    return T.where(is_real, at, T.where(is_real, at, size).min(1, keepdims=True))


def _at_largest(windows: T.TensorVariable, values: T.TensorVariable) -> T.TensorVariable:
    """`values` at the largest tap of each of ``windows: [N, windows, taps, C]``.

    `max` would share the gradient among equals. As in PyTorch, the first of them gets it all.
    """
    found = se.disconnected_grad(windows)
    is_largest = (found == found.max(2, keepdims=True)) | T.isnan(found)
    taps = T.arange(windows.shape[2], dtype="int32")[:, None]
    first = T.where(is_largest, taps, np.iinfo("int32").max).min(2, keepdims=True)
    return T.where(taps == first, values, 0).sum(2)


class _AvgPool(_Pooling):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)
        if divisor_override == 0:
            raise ValueError("divisor_override cannot be 0")
        self.count_include_pad = bool(count_include_pad)
        self.divisor_override = divisor_override

    def forward(self, input: Any) -> T.TensorVariable:
        return with_channels_last(self._pooled, input, self._axes)[0]

    def _pooled(self, x: T.TensorVariable) -> list[T.TensorVariable]:
        axes = list(zip(self._slides(), x.shape[1:-1], strict=True))
        positions = [slide.positions(size) for slide, size in axes]
        padded = T.pad(widened(x), [(0, 0), *((s.before, s.after + s.overhang) for s, _ in axes), (0, 0)])
        total = as_rows(padded)[:, raveled(positions, padded.shape[1:-1])].sum(2)
        total = as_grid(total, positions)
        counts = [self._counted(*axis, at) for axis, at in zip(axes, positions, strict=True)]
        divisor = T.as_tensor(self.divisor_override or functools.reduce(_outer_product, counts)[..., None])
        mean = total / (divisor.astype(total.dtype) if is_float(total) else divisor)
        return [mean.astype(x.dtype) if is_half(x) else mean]

    def _counted(self, slide: Slide, size: T.TensorVariable, at: T.TensorVariable) -> T.TensorVariable:
        """How many taps of each window along one axis count in the mean."""
        if self.count_include_pad:
            return (at < slide.before + size + slide.after).sum(1)
        return ((at >= slide.before) & (at < slide.before + size)).sum(1)


def _outer_product(a: T.TensorVariable, b: T.TensorVariable) -> T.TensorVariable:
    return a[..., None] * b


class MaxPool1d(_MaxPool):
    """The largest of each window, from ``[N, C, L]`` to ``[N, C, L']``. The batch axis may be left out.

    ``L' = (L + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1``, and `ceil_mode`
    rounds up instead. The stride is by default the window's size. With `return_indices` the
    result is a pair, whose second part has each maximum's position in its flattened channel.

    >>> MaxPool1d(2)([[1.0, 4.0, 3.0, 2.0]]).tolist()
    [[4.0, 3.0]]
    """

    _axes = 1


class MaxPool2d(_MaxPool):
    """`MaxPool1d` for ``[N, C, H, W]``. Each size is one integer, or one for each axis."""

    _axes = 2


class MaxPool3d(_MaxPool):
    """`MaxPool1d` for ``[N, C, D, H, W]``. Each size is one integer, or one for each axis."""

    _axes = 3


class AvgPool1d(_AvgPool):
    """The mean of each window, in the shapes of `MaxPool1d`.

    The padding is zeros, which count in the mean if `count_include_pad`. With `divisor_override`,
    each window's sum is divided by that number instead.

    >>> AvgPool1d(2)([[1.0, 4.0, 3.0, 2.0]]).tolist()
    [[2.5, 2.5]]
    """

    _axes = 1


class AvgPool2d(_AvgPool):
    """`AvgPool1d` for ``[N, C, H, W]``. Each size is one integer, or one for each axis."""

    _axes = 2


class AvgPool3d(_AvgPool):
    """`AvgPool1d` for ``[N, C, D, H, W]``. Each size is one integer, or one for each axis."""

    _axes = 3
