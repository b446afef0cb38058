"""Layer normalisation (Ba, Kiros and Hinton, 2016)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import scanengine as se
import scanengine.tensor as T
from scanengine.nn._arguments import count, is_half, non_negative, parameter_dtype, widened
from scanengine.nn._module import Module


class LayerNorm(Module):
    """``(x - mean) / sqrt(variance + eps) * weight + bias``, over last axes of `normalized_shape`.

    >>> LayerNorm(2, eps=0)([[1.0, 5.0]]).tolist()
    [[-1.0, 1.0]]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.normalized_shape = tuple(count("normalized_shape", size) for size in sizes)
        if not sizes:
            raise ValueError("normalized_shape must have at least one axis")
        self.eps = non_negative("eps", eps)
        self.elementwise_affine = bool(elementwise_affine)
        ones = np.ones(self.normalized_shape, parameter_dtype(dtype))
        self.weight = se.shared(ones, "weight") if elementwise_affine else None
        self.bias = se.shared(0 * ones, "bias") if elementwise_affine and bias else None
        self._device = device

    def forward(self, input: T.TensorVariable) -> T.TensorVariable:
        axes = tuple(range(-len(self.normalized_shape), 0))
        shape = [*[None] * (input.ndim - len(axes)), *self.normalized_shape]
        hint = f"its last axes must be the normalized_shape, {tuple(self.normalized_shape)}"
        x = widened(T.specify_shape(input, shape, name="the input of LayerNorm", hint=hint))
        centred = x - x.mean(axes, keepdims=True)
        y = centred / T.sqrt((centred * centred).mean(axes, keepdims=True) + self.eps)
        y = y.astype(input.dtype) if is_half(input) else y
        y = y if self.weight is None else y * self.weight
        return y if self.bias is None else y + self.bias
