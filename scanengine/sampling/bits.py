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
from scanengine.ops.elementwise import add, cast, elementwise, multiply, where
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


def _halves(word: Value) -> tuple[Value, Value]:
    return elementwise("right_shift", word, 32), elementwise("and", word, 2**32 - 1)


def _high_product(a: Value, b: Value) -> Value:
    """The upper word of the product of two."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    carried, kept = _halves(add(multiply(a_high, b_low), _halves(multiply(a_low, b_low))[0]))
    return add(add(multiply(a_high, b_high), carried), _halves(add(multiply(a_low, b_high), kept))[0])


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

    def words(self, shape: Shape) -> Value:
        return self._outputs(reshape(iota(product(shape)), shape))

    def up_to(self, shape: Shape, last: Value) -> Value:
        """Uniform words from 0 to `last`: a fraction of 128 bits is scaled, so no bias can be seen."""
        count, upper, lower = (
            elementwise("add", last, 1),
            self.child(0).words(shape),
            self.child(1).words(shape),
        )
        middle = multiply(count, upper)
        carry = elementwise("less", add(middle, _high_product(count, lower)), middle)
        return where(
            elementwise("equal", count, 0), upper, add(_high_product(count, upper), cast(carry, WORD))
        )

    def integers(self, shape: Shape, bits: int) -> Value:
        """Uniform in ``[0, 2**bits)``. They are signed, which hardware turns into floats faster."""
        high = elementwise("right_shift", self.words(shape), 64 - bits)
        return cast(high, np.dtype("int32") if bits < 32 else INDEX)

    def fractions(self, shape: Shape, dtype: DType) -> Value:
        """Uniform in ``[0, 1)``, on the finest grid that `dtype` holds exactly."""
        bits = DTYPES[dtype].digits
        return multiply(cast(self.integers(shape, bits), dtype), constant(2.0**-bits, dtype))
