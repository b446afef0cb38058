"""Fusing kernels of one grid that sum along different axes, so that a large state is swept once.

The fused kernel sums along its last axis in registers, and along the others in memory. That is for
one thread, so it is done only where threads have a batch tile each.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from scanengine.graph.sizes import at_most, product
from scanengine.loopir.builder import number
from scanengine.loopir.reductions import FLOAT32_TERMS
from scanengine.lowering.kernel import (
    Access,
    Accumulate,
    Apply,
    AxisKind,
    Kernel,
    Load,
    ReduceStore,
    Store,
    Write,
    adds_to_memory,
)
from scanengine.lowering.program import Loop, Statement, buffers_of, written_in
from scanengine.lowering.views import Source

_LEAST_POINTS = 1024
_MOST_INSTRUCTIONS = 64
_LOOK_BACK = 8


def fuse_sweeps(loop: Loop) -> Loop:
    """A kernel joins an earlier one if it may pass those between. Unread scratch is then not stored."""
    groups: list[list[Statement]] = []
    for statement in loop.body:
        group = _group_for(statement, groups[-_LOOK_BACK:]) if _is_sweep(statement) else None
        if group is None:
            groups.append(group := [])
        group.append(statement)
    if len(groups) == len(loop.body):
        return loop
    body = [x for group in groups for x in (_fused(_kernels(group)) if len(group) > 1 else group)]
    unread = set(loop.scratch).difference(*map(_read_by, body))
    return replace(loop, body=[_without_stores(x, unread) if isinstance(x, Kernel) else x for x in body])


def _kernels(group: Sequence[Statement]) -> list[Kernel]:
    return [each for each in group if isinstance(each, Kernel)]


def _is_sweep(statement: Statement) -> bool:
    if not isinstance(statement, Kernel) or AxisKind.SERIAL in statement.kinds or 1 in statement.shape:
        return False
    is_plain = all(
        not access.lookups and access.strides[-1:] in ((0,), (1,)) for access in statement.accesses()
    )
    sums = [store for store in statement.stores if not isinstance(store, Write)]
    outer = zip(statement.shape[:-1], statement.kinds, strict=False)
    are_short = at_most(product(n for n, kind in outer if kind is AxisKind.REDUCED), FLOAT32_TERMS)
    are_floats = all(_is_sum(store) and store.access.source.dtype in ("f4", "f8") for store in sums)
    return is_plain and are_short and are_floats and at_most(_LEAST_POINTS, product(statement.shape))


def _is_sum(store: Store) -> bool:
    return isinstance(store, ReduceStore) and store.kind == "sum"


def _read_by(statement: Statement) -> set[Source]:
    if not isinstance(statement, Kernel):
        return set(buffers_of(statement))
    updated = (store.access for store in statement.stores if adds_to_memory(store))
    return {access.source for access in (*_loads(statement), *updated)}


def _loads(kernel: Kernel) -> list[Access]:
    return [each.access for each in kernel.instructions if isinstance(each, Load)]


def _group_for(kernel: Statement, groups: Sequence[list[Statement]]) -> list[Statement] | None:
    assert isinstance(kernel, Kernel)
    reads, writes = _read_by(kernel), written_in([kernel])
    for group in reversed(groups):
        if len(members := _kernels(group)) < len(group):
            return None
        if any(not writes.isdisjoint(each.buffers()) for each in members):
            return None
        written = written_in(group)
        at_same_point = {
            store.access for each in members for store in each.stores if isinstance(store, Write)
        }
        size = sum(len(each.instructions) for each in (kernel, *members))
        if _is_sweep(members[0]) and members[0].shape == kernel.shape and size <= _MOST_INSTRUCTIONS:
            return (
                group if all(x.source not in written or x in at_same_point for x in _loads(kernel)) else None
            )
        if not reads.isdisjoint(written):
            return None
    return None


def _fused(kernels: Sequence[Kernel]) -> list[Kernel]:
    """The kernels that clear the sums in memory, and then the one for all the work."""
    shape, origins = kernels[0].shape, tuple(origin for kernel in kernels for origin in kernel.origins)
    instructions: dict[Load | Apply, int] = {}
    stored: dict[Access, int] = {}
    stores: list[Store] = []
    for kernel in kernels:
        moved: list[int] = []
        for each in kernel.instructions:
            if isinstance(each, Apply):
                each = replace(each, operands=tuple(moved[at] for at in each.operands))
            forwarded = stored.get(each.access) if isinstance(each, Load) else None
            moved.append(instructions.setdefault(each, len(instructions)) if forwarded is None else forwarded)
        stores += [replace(store, instruction=moved[store.instruction]) for store in kernel.stores]
        stored |= {store.access: store.instruction for store in stores if isinstance(store, Write)}
    sums = [store.access for store in stores if _is_sum(store)]
    kinds = [
        AxisKind.SERIAL if any(x.strides[at] == 0 for x in sums) else AxisKind.PARALLEL
        for at in range(len(shape))
    ]
    kinds[-1] = AxisKind.REDUCED if kinds[-1] is AxisKind.SERIAL else AxisKind.PARALLEL
    whole = Kernel(shape, tuple(kinds), tuple(instructions), (), origins)
    in_memory = [x for x in sums if x.strides[-1] != 0 or 0 in x.strides[:-1]]
    stores = [_summed_in_memory(store) if store.access in in_memory else store for store in stores]
    return [*(_clearing(access, whole) for access in in_memory), replace(whole, stores=tuple(stores))]


def _summed_in_memory(store: Store) -> Store:
    if store.access.strides[-1] == 0:
        return ReduceStore(store.instruction, store.access, "sum", accumulates=True)
    return Accumulate(store.instruction, store.access)


def _clearing(access: Access, kernel: Kernel) -> Kernel:
    shape = tuple(
        size if stride != 0 else 1 for size, stride in zip(kernel.shape, access.strides, strict=True)
    )
    zero = Load(Access(number(0, access.source.dtype), 0, (0,) * len(shape)))
    return Kernel(shape, (AxisKind.PARALLEL,) * len(shape), (zero,), (Write(0, access),), kernel.origins[:1])


def _without_stores(kernel: Kernel, unread: Collection[Source]) -> Kernel:
    kept = tuple(store for store in kernel.stores if store.access.source not in unread)
    return replace(kernel, stores=kept or kernel.stores)
