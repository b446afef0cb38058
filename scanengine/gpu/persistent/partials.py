"""Sums across blocks that can wait until the loop is over.

If all that a step does with a sum is linear, and ends in a result or another such sum, then each block can
carry on with its own terms alone. It has its own copy of every buffer on the way, and the copies are added
up afterwards. The gradient by something that all channels share is of this kind.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from scanengine.gpu.persistent.sharding import Sharding
from scanengine.gpu.persistent.step_kernels import Purpose, StepKernel
from scanengine.graph.dtypes import FLOAT32, FLOAT64
from scanengine.graph.sizes import Size
from scanengine.lowering import make_kernel
from scanengine.lowering.kernel import Apply, AxisKind, Kernel, Load, ReduceStore, Store
from scanengine.lowering.views import Buffer, Literal, Source, View, literal

_Sums = frozenset[Source]
_LINEAR_OPERANDS = {"negative": [{0}], "cast": [{0}], "divide": [{0}], "multiply": [{0}, {1}]}
_LINEAR_OPERANDS |= {"add": [{0, 1}], "subtract": [{0, 1}], "where": [{1, 2}]}
"""For each function, the sets of its operands in which it is linear."""


def partial_sums(sharding: Sharding, dimension: int) -> set[Source]:
    """The buffers that may hold only one block's terms of sums along `dimension`."""
    root, kernels = sharding.steps.root, sharding.kernels
    found = {
        root(x.access.source)
        for kernel in kernels
        for x in kernel.stores
        if _sums_along(kernel, x, dimension)
    }
    count = 0
    while count < len(found):
        count = len(found)
        for kernel in kernels:
            sums = _sums_in(kernel, found, sharding)
            found.update(root(store.access.source) for store in kernel.stores if sums[store.instruction])
    while found and (
        needed := {x for kernel in kernels for x in _needed_whole(kernel, dimension, found, sharding)}
    ):
        found -= needed
    return found


def _sums_along(kernel: StepKernel, store: Store, dimension: int) -> bool:
    is_sum = isinstance(store, ReduceStore) and store.kind == "sum"
    return (
        is_sum and dimension in kernel.mapped and kernel.kinds[kernel.mapped[dimension]] is AxisKind.REDUCED
    )


def _sums_in(kernel: StepKernel, partial: set[Source], sharding: Sharding) -> list[_Sums]:
    """For each instruction, the buffers among `partial` that its value comes from."""
    sums: list[_Sums] = []
    for each in kernel.instructions:
        if isinstance(each, Load):
            sums.append(frozenset({sharding.steps.root(each.access.source)} & partial))
        else:
            sums.append(_Sums().union(*(sums[at] for at in each.operands)))
    return sums


def _needed_whole(
    kernel: StepKernel, dimension: int, partial: set[Source], sharding: Sharding
) -> Iterator[Source]:
    sums = _sums_in(kernel, partial, sharding)
    zeros = {at for at, each in enumerate(kernel.instructions) if _is_zero(each)}
    is_plain = (
        kernel.purpose not in (Purpose.RESIDENT_PRODUCT, Purpose.ATOMIC_ADD) and kernel.variable is None
    )
    for at, each in enumerate(kernel.instructions):
        if dimension in kernel.mapped or not is_plain or not _is_linear(each, sums, zeros):
            yield from sums[at]
    for store in kernel.stores:
        target = sharding.steps.root(store.access.source)
        if target not in partial:
            yield from sums[store.instruction]
            continue
        passes_on = dimension not in kernel.mapped and (sums[store.instruction] or store.instruction in zeros)
        is_linear = not isinstance(store, ReduceStore) or store.kind == "sum"
        is_exact = target.dtype in (FLOAT32, FLOAT64)
        if not (is_plain and is_exact and is_linear and (passes_on or _sums_along(kernel, store, dimension))):
            yield target


def _is_zero(instruction: Load | Apply) -> bool:
    source = instruction.access.source if isinstance(instruction, Load) else None
    return isinstance(source, Literal) and not any(source.bits)


def _is_linear(instruction: Load | Apply, sums: Sequence[_Sums], zeros: set[int]) -> bool:
    if isinstance(instruction, Load):
        return True
    partial = {at for at, operand in enumerate(instruction.operands) if sums[operand]}
    either = partial | {at for at, operand in enumerate(instruction.operands) if operand in zeros}
    choices = _LINEAR_OPERANDS.get(instruction.function, [])
    return instruction.dtype in (FLOAT32, FLOAT64) and any(partial <= each <= either for each in choices)


def spreading(whole: Buffer, copies: Buffer) -> list[Kernel]:
    """Before the loop: the first copy is `whole`, and the others change no sum."""
    count: Size = (copies.shape[0] - 1) * whole.count
    nothing = literal(np.array(-0.0, whole.dtype), 1).repeated((count,), (1,))
    return [
        make_kernel.copy(whole.whole(), copies.whole().row(0), whole.origin),
        make_kernel.copy(nothing, View(copies, whole.count, (count,), (1,)), whole.origin),
    ]


def summing(whole: Buffer, copies: Buffer) -> Kernel:
    return make_kernel.reduce_rows(copies.whole(), whole.whole(), "sum", whole.origin)
