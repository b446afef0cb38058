"""`Dropout`, and the masks that it shares with the recurrent layers."""

from __future__ import annotations

import copy
from typing import Any, Self

import scanengine as se
import scanengine.tensor as T
from scanengine.nn._arguments import fraction
from scanengine.nn._module import Module
from scanengine.nn._random import new_stream


def dropout_mask(random: se.RandomStream, p: float, like: T.TensorVariable) -> T.TensorVariable:
    """Each element is 0 with probability `p`, and otherwise ``1 / (1 - p)``."""
    kept = random.uniform(0.0, 1.0, size=like.shape, dtype="float32") >= p
    return kept.astype(like.dtype) * (1 / (1 - p) if p < 1 else 0)


class RandomModule(Module):
    """A layer that draws masks. A deep copy draws its own, as in PyTorch; a pickle goes on with the same."""

    _random: se.RandomStream

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(twin), memo))
        [twin._random] = self._random.spawn(1)
        return twin


class Dropout(RandomModule):
    """While training, zero each element with probability `p`, and scale the rest by ``1 / (1 - p)``.

    >>> sorted(set(Dropout(0.5)(np.ones(100, "float32")).tolist()))
    [0.0, 2.0]
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = fraction("p", p)
        self.inplace = inplace
        self._random = new_stream()

    def forward(self, input: T.TensorVariable) -> T.TensorVariable:
        return input * dropout_mask(self._random, self.p, input) if self.training and self.p else input
