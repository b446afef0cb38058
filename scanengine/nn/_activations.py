"""Layers that apply one function to each element. `inplace` is accepted, and changes nothing."""

from __future__ import annotations

import scanengine.tensor as T
from scanengine.nn._arguments import choice
from scanengine.nn._module import Module


class ReLU(Module):
    """``max(x, 0)``.

    >>> ReLU()([-1.0, 2.0]).tolist()
    [0.0, 2.0]
    """

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: T.TensorVariable) -> T.TensorVariable:
        return T.relu(input)


class LeakyReLU(Module):
    """``x if x > 0 else negative_slope * x``.

    >>> LeakyReLU(0.25)([-1.0, 2.0]).tolist()
    [-0.25, 2.0]
    """

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = float(negative_slope)
        self.inplace = inplace

    def forward(self, input: T.TensorVariable) -> T.TensorVariable:
        return T.where(input > 0, input, self.negative_slope * input)


class Sigmoid(Module):
    """``1 / (1 + exp(-x))``."""

    def forward(self, input: T.TensorVariable) -> T.TensorVariable:
        return T.sigmoid(input)


class Tanh(Module):
    """``tanh(x)``."""

    def forward(self, input: T.TensorVariable) -> T.TensorVariable:
        return T.tanh(input)


class SiLU(Module):
    """``x * sigmoid(x)``."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: T.TensorVariable) -> T.TensorVariable:
        return T.silu(input)


class GELU(Module):
    """``x`` times the normal distribution function of ``x``, or with ``"tanh"`` an approximation of that."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = choice("approximate", approximate, ("none", "tanh"))

    def forward(self, input: T.TensorVariable) -> T.TensorVariable:
        return T.gelu(input, self.approximate)
