"""Layer normalisation (Ba, Kiros and Hinton, 2016), and RMS normalisation (Zhang and Sennrich, 2019)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import scanengine as se
import scanengine.tensor as T
from scanengine.nn._arguments import count, is_half, non_negative, parameter_dtype, widened
from scanengine.nn._module import Module


class _Norm(Module):
    """Divides by a root mean square over the last axes, and multiplies by `weight`."""

    def __init__(
        self, normalized_shape: int | Sequence[int], elementwise_affine: bool, device: str | None, dtype: Any
    ) -> None:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.normalized_shape = tuple(count("normalized_shape", size) for size in sizes)
        if not sizes:
            raise ValueError("normalized_shape must have at least one axis")
        self.elementwise_affine = bool(elementwise_affine)
        ones = np.ones(self.normalized_shape, parameter_dtype(dtype))
        self.weight = se.shared(ones, "weight") if elementwise_affine else None
        self._device = device

    def _normalised(self, input: T.TensorVariable, eps: float | None, *, centres: bool) -> T.TensorVariable:
        axes = tuple(range(-len(self.normalized_shape), 0))
        shape = [*[None] * (input.ndim - len(axes)), *self.normalized_shape]
        hint = f"its last axes must be the normalized_shape, {tuple(self.normalized_shape)}"
        name = f"the input of {'LayerNorm' if centres else 'RMSNorm'}"
        x = widened(T.specify_shape(input, shape, name=name, hint=hint))
        x = x - x.mean(axes, keepdims=True) if centres else x
        power = (x * x).mean(axes, keepdims=True)
        y: T.TensorVariable = x / T.sqrt(power + (float(np.finfo(power.dtype).eps) if eps is None else eps))
        y = y.astype(input.dtype) if is_half(input) else y
        return y if self.weight is None else y * self.weight


class LayerNorm(_Norm):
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
        super().__init__(normalized_shape, elementwise_affine, device, dtype)
        self.eps = non_negative("eps", eps)
        zeros = np.zeros(self.normalized_shape, parameter_dtype(dtype))
        self.bias = se.shared(zeros, "bias") if elementwise_affine and bias else None

    def forward(self, input: T.TensorVariable) -> T.TensorVariable:
        y = self._normalised(input, self.eps, centres=True)
        return y if self.bias is None else y + self.bias


class RMSNorm(_Norm):
    """``x / sqrt(mean(x * x) + eps) * weight``. `eps` is by default that of the dtype that it works in.

    >>> RMSNorm(4, eps=0)([[0.0, 0.0, 0.0, -6.0]]).tolist()
    [[0.0, 0.0, 0.0, -2.0]]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, device, dtype)
        self.eps = None if eps is None else non_negative("eps", eps)

    def forward(self, input: T.TensorVariable) -> T.TensorVariable:
        return self._normalised(input, self.eps, centres=False)
