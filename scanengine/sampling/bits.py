"""Random bits as a pure function of a key and a position.

The function is SplitMix64 (Steele, Lea and Flood, 2014), whose n-th output can be computed
without the ones before. An output serves as a further key, so keys form a tree: call, draw, the
step of each enclosing loop, element. Nothing is carried from step to step, so a backward loop
or a checkpoint that computes a draw again gets the same numbers.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from scanengine.graph.dtypes import DTYPES, INDEX, DType
from scanengine.graph.node import Value
from scanengine.graph.sizes import Shape, product
from scanengine.ops.elementwise import add, cast, elementwise, multiply
from scanengine.ops.leaves import constant, iota
from scanengine.ops.movement import reshape

WORD = np.dtype("uint64")
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def _mix(word: Value) -> Value:
    def folded(x: Value, shift: int) -> Value:
        return elementwise("xor", x, elementwise("right_shift", x, shift))

    word = elementwise("multiply", folded(word, 30), 0xBF58476D1CE4E5B9)
    word = elementwise("multiply", folded(word, 27), 0x94D049BB133111EB)
    return folded(word, 31)


@dataclass(frozen=True)
class Key:
    word: Value
    """A uint64 scalar."""

    def _outputs(self, positions: Value) -> Value:
        distance = elementwise("multiply", elementwise("add", cast(positions, WORD), 1), _GOLDEN_GAMMA)
        return _mix(add(self.word, distance))

    def child(self, number: int | Value) -> Key:
        """A key that is independent of this one's other children."""
        return Key(self._outputs(constant(number, WORD) if isinstance(number, int) else number))

    def integers(self, shape: Shape, bits: int) -> Value:
        """Uniform in ``[0, 2**bits)``. They are signed, which hardware turns into floats faster."""
        words = self._outputs(reshape(iota(product(shape)), shape))
        return cast(elementwise("right_shift", words, 64 - bits), np.dtype("int32") if bits < 32 else INDEX)

    def fractions(self, shape: Shape, dtype: DType) -> Value:
        """Uniform in ``[0, 1)``, on the finest grid that `dtype` holds exactly."""
        bits = DTYPES[dtype].digits
        return multiply(cast(self.integers(shape, bits), dtype), constant(2.0**-bits, dtype))
