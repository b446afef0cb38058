"""Promoting a loop's small buffers to the stack, from where the C compiler can keep them in registers."""

from __future__ import annotations

from dataclasses import replace

from scanengine.loopir.builder import Builder
from scanengine.loopir.ir import REGISTERS, Address, Alloc, Block, Call, Function, Load, Store
from scanengine.loopir.partition import Target
from scanengine.loopir.walk import Copier, free_in, local_like, statements_in
from scanengine.lowering.block import SMALL_STATE
from scanengine.lowering.views import Buffer

_LARGEST_SCRATCH = 1024
_STACK_BYTES = 1 << 16


def promote(function: Function, target: Target) -> Function:
    """Scratch needs no copy. A state or an invariant is copied in, and if it is written, out again."""
    if (scratch := function.scratch) is None:
        return function
    promoted: dict[Buffer, Buffer] = {}
    room = _STACK_BYTES
    for buffer in (x for x in free_in(function) if isinstance(x, Buffer) and x is not REGISTERS):
        limit = _LARGEST_SCRATCH if buffer in scratch else 0 if function.private else SMALL_STATE
        if isinstance(buffer.count, int) and 0 < buffer.count <= min(limit, room // 8):
            room -= buffer.count * buffer.dtype.itemsize
            promoted[buffer] = local_like(buffer)
    lasting = {home: local for home, local in promoted.items() if home not in scratch}
    written = _written_in(function.body)
    body = (*map(Alloc, promoted.values()), *_copies(lasting), *Copier({}, promoted).block(function.body))
    return replace(function, body=body, epilogue=_copies({lasting[x]: x for x in lasting if x in written}))


def _written_in(block: Block) -> set[Buffer]:
    """A routine writes only to the last array that it is given."""
    statements = list(statements_in(block))
    calls = (
        [x.buffer for x in each.arguments if isinstance(x, Address)]
        for each in statements
        if isinstance(each, Call)
    )
    return {each.buffer for each in statements if isinstance(each, Store)} | {arrays[-1] for arrays in calls}


def _copies(targets: dict[Buffer, Buffer]) -> Block:
    """Element by element: after a memcpy, GCC would keep a float state in an integer register."""
    out = Builder()
    for source, target in targets.items():
        with out.loop(0, source.count) as at:
            out.emit(Store(target, at, Load(source, at)))
    return out.finish()
