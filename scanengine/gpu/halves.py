"""Keeping the operands of float16 products in float16, for tensor cores.

Such a product is lowered as a float32 product of copies that were cast up. A copy that is sure to hold
only float16 values can be stored as float16 without changing anything that reads it.
"""

from __future__ import annotations

import numpy as np

from scanengine.lowering.kernel import Apply, Kernel, Write
from scanengine.lowering.program import Product, Program, flattened
from scanengine.lowering.views import Buffer, Literal, Role, Source
from scanengine.ops.elementwise import FLOAT16


def narrow_operands(program: Program) -> None:
    statements = list(flattened(program.body))
    products = [each for each in statements if isinstance(each, Product)]
    kernels = [each for each in statements if isinstance(each, Kernel)]
    stores = [(kernel, store) for kernel in kernels for store in kernel.stores]
    exact = {store.access.source for _, store in stores if _is_own_float32(store.access.source)}
    exact -= {each.result.source for each in products}
    while inexact := {
        store.access.source
        for kernel, store in stores
        if store.access.source in exact
        and (not isinstance(store, Write) or not _is_half(kernel, store.instruction, exact))
    }:
        exact -= inexact
    # Both operands of a product must have one type.
    pairs = [{each.a.buffer, each.b.buffer} for each in products]
    while mixed := [pair for pair in pairs if pair & exact and not pair <= exact]:
        exact = exact.difference(*mixed)
    for pair in pairs:
        for buffer in pair if pair <= exact else ():
            buffer.dtype = FLOAT16


def _is_own_float32(source: Source) -> bool:
    return isinstance(source, Buffer) and source.role is Role.TEMPORARY and source.dtype == np.float32


def _is_half(kernel: Kernel, at: int, exact: set[Source]) -> bool:
    """Whether the value of instruction `at` is always one that float16 can hold."""
    instruction = kernel.instructions[at]
    while (
        isinstance(instruction, Apply) and instruction.function == "cast" and instruction.dtype == np.float32
    ):
        instruction = kernel.instructions[instruction.operands[0]]
    if instruction.dtype == FLOAT16 or isinstance(instruction, Apply):
        return instruction.dtype == FLOAT16
    source = instruction.access.source
    return source in exact or (isinstance(source, Literal) and not any(source.bits))
