"""Keeping the operands of float16 products in float16, for tensor cores.

Such a product is lowered as a float32 product of copies that were cast up. A copy that is sure to hold
only float16 values can be stored as float16 without changing anything that reads it. If it then merely
repeats an array that is still there, the product reads that one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from scanengine.graph.dtypes import FLOAT16
from scanengine.lowering.kernel import Access, Apply, Kernel, Load, Store, Write
from scanengine.lowering.program import (
    If,
    Loop,
    MatmulCall,
    Program,
    Reserve,
    Statement,
    buffers_of,
    flattened,
    written_in,
)
from scanengine.lowering.views import Buffer, Literal, Role, Source


def with_half_operands(program: Program) -> Program:
    _narrow_operands(program)
    uses = Counter(
        x for each in flattened(program.body) if not isinstance(each, Reserve) for x in buffers_of(each)
    )
    return program._replace(body=_without_copies(program.body, uses))


def _narrow_operands(program: Program) -> None:
    statements = list(flattened(program.body))
    products = [each for each in statements if isinstance(each, MatmulCall)]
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
    instruction = _before_widening(kernel, at)
    if instruction.dtype == FLOAT16 or isinstance(instruction, Apply):
        return instruction.dtype == FLOAT16
    source = instruction.access.source
    return source in exact or (isinstance(source, Literal) and not any(source.bits))


def _before_widening(kernel: Kernel, at: int) -> Load | Apply:
    instruction = kernel.instructions[at]
    while (
        isinstance(instruction, Apply) and instruction.function == "cast" and instruction.dtype == np.float32
    ):
        instruction = kernel.instructions[instruction.operands[0]]
    return instruction


def _without_copies(statements: Sequence[Statement], uses: Counter[Buffer]) -> list[Statement]:
    """`uses` counts the statements that touch each buffer."""
    done: list[Statement] = []
    for statement in statements:
        if isinstance(statement, If | Loop):
            statement = replace(statement, body=_without_copies(statement.body, uses))
        elif (
            isinstance(statement, MatmulCall)
            and uses[copy := statement.a.buffer] == 2
            and copy is not statement.b.source
        ):
            at = next((at for at in reversed(range(len(done))) if copy in written_in([done[at]])), None)
            if at is not None and isinstance(kernel := done[at], Kernel):
                store, *others = (each for each in kernel.stores if each.access.source is copy)
                original = None if others else _original(kernel, store)
                if original and original.source not in written_in([*done[at:], statement]):
                    rest = tuple(each for each in kernel.stores if each is not store)
                    done[at : at + 1] = [replace(kernel, stores=rest)] if rest else []
                    left = replace(
                        statement.a, source=original.source, offset=original.offset + statement.a.offset
                    )
                    statement = replace(statement, a=left)
        done.append(statement)
    return done


def _original(kernel: Kernel, store: Store) -> Access | None:
    """The float16 elements that `store` copies, if they lie as it lays them."""
    load = _before_widening(kernel, store.instruction)
    if not (isinstance(load, Load) and isinstance(load.access.source, Buffer) and isinstance(store, Write)):
        return None
    is_alike = (
        replace(load.access, source=store.access.source, offset=0) == store.access and not load.access.lookups
    )
    return load.access if is_alike and load.dtype == store.access.source.dtype == FLOAT16 else None
