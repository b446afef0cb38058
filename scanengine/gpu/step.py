"""What the schedules need to know of a loop's body, however it is divided."""

from __future__ import annotations

from collections.abc import Iterable

from scanengine.graph.sizes import Atom, Size, Substitution, leaves
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import Assign, Fail, Loop, Product, Read, assigned_in, flattened, written_in
from scanengine.lowering.views import Variable

Work = Kernel | Product | Read


class Step:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.statements = list(flattened(loop.body))
        self.work = [each for each in self.statements if isinstance(each, Work)]
        self.assigned = assigned_in(loop.body)
        self.varying = {loop.counter, *self.assigned}
        self.written = written_in(loop.body)
        can_fail = any(isinstance(each, Fail) for each in self.statements)
        self.reports = can_fail or bool(self.assigned) or loop.stop != 0
        """Whether the host needs to hear how the steps went."""
        self.rows = None if self.reports else loop.rows
        self.products = {each for each in loop.body if isinstance(each, Product) and self._has_weights(each)}
        """Those whose right operand can be loaded once, before the steps."""
        self.clock = self._clock()
        self._pair = Variable()
        self._times: dict[int, Substitution] = {}

    def _has_weights(self, product: Product) -> bool:
        weights = product.b
        sizes = (weights.offset, *weights.shape, *weights.strides, weights.buffer.count)
        is_fixed = weights.source not in self.written and all(isinstance(size, int) for size in sizes)
        return is_fixed and len(weights.shape) == 2 and 0 not in weights.shape

    def _clock(self) -> Atom:
        """The variable that addresses count steps by: a loop that may stop has one beside its counter."""
        match self.loop.body:
            case [Assign(variable, value), *others] if self.is_fixed([value - self.loop.counter.size]):
                return self.loop.counter if variable in assigned_in(others) else variable
        return self.loop.counter

    def is_fixed(self, sizes: Iterable[Size]) -> bool:
        """Whether `sizes` are the same at every step."""
        return self.varying.isdisjoint(leaves(sizes))

    def is_regular(self, sizes: Iterable[Size]) -> bool:
        """Whether `sizes` change with the clock alone."""
        return self.varying.intersection(leaves(sizes)) <= {self.clock}

    def at(self, size: Size, time: int) -> Size:
        """`size`, `time` steps after an even one. Counting in pairs resolves a ring of two rows."""
        if time not in self._times:
            clock = 2 * self._pair.size + (-time if self.loop.reverse else time)
            self._times[time] = Substitution({self.clock: clock})
        return self._times[time](size)
