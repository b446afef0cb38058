"""Whether a program is better left on the CPU of a machine that has a GPU.

A loop whose step has work for one thread, or for one block, runs at the speed of that thread or block,
which is less than a CPU core's. The limits here describe a block. They have not been fitted to a GPU.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from scanengine.graph.node import Node, Value
from scanengine.graph.sizes import Atom, Size, Substitution, product
from scanengine.graph.walk import block
from scanengine.ops.product import MatMul
from scanengine.ops.scan import Scan

_BLOCK_ELEMENTS = 256
_BLOCK_MULTIPLICATIONS = 1 << 16
"""So many float32 weights fill the shared memory of a multiprocessor."""
_MULTIPLICATIONS_PER_ELEMENT = 16
"""A product does about so many in the time of one elementwise operation."""
_OUTSIDE_PER_STEP = 64 * _BLOCK_ELEMENTS
"""Elementwise operations outside the loops: enough for a cost on each step's results, and its gradient."""
_OUTSIDE_ANYWAY = 1 << 16
"""So many take a CPU no longer than a few launches."""
_GUESSED_STEPS = 1000


def suits_the_cpu(roots: Sequence[Value], dims: Mapping[Atom, int]) -> bool:
    """Whether there are loops, each fits one block, and they are most of the work."""
    sizes, nodes = _Sizes(dims), block(roots, None)
    loops = [node for node in nodes if isinstance(node.op, Scan)]
    # A backward loop is as wide as its forward one, once its sums for the weights have been moved out of it.
    loops = [node for node in loops if not node.origin.backward] or loops
    if not loops or not all(map(sizes.fits_one_block, loops)):
        return False
    outside = [node for node in nodes if node.inputs and not isinstance(node.op, Scan)]
    work = sum(map(sizes.elements, outside)) + sizes.multiplications(outside) / _MULTIPLICATIONS_PER_ELEMENT
    return work <= _OUTSIDE_ANYWAY + _OUTSIDE_PER_STEP * sum(map(sizes.steps, loops))


class _Sizes:
    """A size that depends on values counts as `_GUESSED_STEPS`: a long loop, and too wide for a block."""

    def __init__(self, dims: Mapping[Atom, int]) -> None:
        self._known = Substitution(dims, lambda atom: _GUESSED_STEPS)

    def _of(self, size: Size) -> int:
        return self._known.number(size)

    def elements(self, node: Node) -> int:
        return max(self._of(product(value.shape)) for value in node.outputs)

    def multiplications(self, nodes: Iterable[Node]) -> int:
        products = (node for node in nodes if isinstance(node.op, MatMul))
        return sum(self.elements(node) * self._of(node.inputs[0].shape[-1]) for node in products)

    def steps(self, node: Node) -> int:
        assert isinstance(node.op, Scan)
        return self._of(node.op.length)

    def fits_one_block(self, node: Node) -> bool:
        if not isinstance(loop := node.op, Scan):
            return self.elements(node) <= _BLOCK_ELEMENTS
        is_light = self.multiplications(loop.nodes) <= _BLOCK_MULTIPLICATIONS
        return is_light and all(map(self.fits_one_block, loop.nodes))
