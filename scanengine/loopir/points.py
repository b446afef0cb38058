"""A kernel's scalar instructions, at the point of its grid that the open loops have reached."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from scanengine.graph.dtypes import BOOL, FLOAT16, FLOAT32, INDEX, STORAGE_ONLY, DType, compute_dtype
from scanengine.graph.sizes import Size, less, product, total
from scanengine.loopir import ir
from scanengine.loopir.builder import Builder, call, cast, number
from scanengine.lowering.kernel import Access, Apply, Kernel, Store, adds_to_memory
from scanengine.lowering.views import Buffer, IotaSource, Literal

Point = Mapping[int, Size]
"""The position along each axis whose loop is open."""


class Points:
    def __init__(self, kernel: Kernel, out: Builder) -> None:
        self._kernel, self._out = kernel, out
        self._pending = dict(enumerate(kernel.dependences()))
        self.values: dict[int, ir.Expr] = {}
        """By instruction, in the working dtype."""
        self._as_stored: dict[int, ir.Expr] = {}
        """For values of a dtype for storage: their bits, by a shorter way than converting the value back."""

    def compute(self, point: Point) -> None:
        """Emit the instructions not yet emitted that change along no axes but those of `point`."""
        for at in [at for at, axes in self._pending.items() if axes <= point.keys()]:
            del self._pending[at]
            instruction = self._kernel.instructions[at]
            if isinstance(instruction, Apply):
                self.values[at] = self._out.let(self._applied(at, instruction))
            else:
                self.values[at] = self._loaded(at, instruction.access, point)

    def _loaded(self, at: int, access: Access, point: Point) -> ir.Expr:
        source, value = access.source, self._element(access, point)
        if (exists := _exists(access)) != 1:
            value = call("where", ir.Index(exists, BOOL), value, number(0, value.dtype))
        if value.dtype in STORAGE_ONLY:
            value = self._as_stored[at] = self._out.let(value)
        return self._out.let(cast(value, compute_dtype(source.dtype)))

    def _element(self, access: Access, point: Point) -> ir.Expr:
        match access.source:
            case Literal(dtype, bits):
                return (
                    Literal(FLOAT32, np.frombuffer(bits, dtype).astype(FLOAT32).tobytes())
                    if dtype in STORAGE_ONLY
                    else access.source
                )
            case IotaSource(dtype):
                return ir.Index(self._index(access, point), dtype)
        return ir.Load(access.source, self._index(access, point))

    def _applied(self, at: int, instruction: Apply) -> ir.Expr:
        operands, dtype = [self.values[each] for each in instruction.operands], instruction.dtype
        is_cast = instruction.function == "cast"
        value = cast(operands[0], compute_dtype(dtype)) if is_cast else call(instruction.function, *operands)
        if dtype not in STORAGE_ONLY:
            return value
        stored = self._as_stored[at] = cast(exact := self._out.let(value), dtype)
        return ir.Apply("round_to_half", FLOAT32, (exact,)) if dtype == FLOAT16 else cast(stored, FLOAT32)

    def _index(self, access: Access, point: Point) -> Size:
        looked_up = (
            self._out.let(ir.Apply("position", INDEX, (cast(self.values[at], INDEX), ir.Index(size)))).size
            * stride
            for at, size, stride in access.lookups
        )
        along = (point[axis] * stride for axis, stride in enumerate(access.strides) if stride != 0)
        return total([access.offset, *looked_up, *along])

    def store(self, store: Store, point: Point, value: ir.Expr | None = None) -> None:
        """Store `value`, or by default the store's own instruction."""
        buffer, index = store.access.source, self._index(store.access, point)
        assert isinstance(buffer, Buffer)
        with self._out.only_if(_exists(store.access)):
            if adds_to_memory(store):
                old = cast(ir.Load(buffer, index), compute_dtype(buffer.dtype))
                value = call("add", old, cast(value or self.values[store.instruction], old.dtype))
            elif value is None:
                value = self._as_stored.get(store.instruction) or self.values[store.instruction]
            self._out.emit(ir.Store(buffer, index, _narrowed(value, buffer.dtype)))

    def add_atomically(self, store: Store, point: Point) -> None:
        buffer, index = store.access.source, self._index(store.access, point)
        assert isinstance(buffer, Buffer)
        with self._out.only_if(_exists(store.access)):
            self._out.emit(ir.Store(buffer, index, self.values[store.instruction], adds_atomically=True))


def _narrowed(value: ir.Expr, dtype: DType) -> ir.Expr:
    return value if value.dtype == dtype else cast(cast(value, compute_dtype(dtype)), dtype)


def _exists(access: Access) -> Size:
    """Whether an indexed array has any element."""
    return product(less(0, size) for _, size, _ in access.lookups)
