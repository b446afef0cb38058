"""Rules for the ops that hold other ops: loops, batches and calls; and for checks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph import Apply

import scanengine as se
import scanengine.tensor as T
from scanengine._frontend import require
from scanengine.pymc._translate import Site, Value, as_size, core_node, is_known


def scan(site: Site, *operands: Value) -> list[Value]:
    """A state's operand is a buffer that starts with its initial rows, and so does its result."""
    op, info = site.op, site.op.info
    buffers = [T.as_tensor(x) for x in (*op.outer_mitsot(operands), *op.outer_sitsot(operands))]
    taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    heads = [buffer[: -min(each)] for buffer, each in zip(buffers, taps, strict=True)]
    tapped = [
        {"initial": head if min(each) < -1 else head[0], "taps": list(each)}
        for head, each in zip(heads, taps, strict=True)
    ]
    untraced = [T.as_tensor(x) for x in op.outer_untraced_sit_sot(operands)]

    def step(*arguments: Value) -> Any:
        outputs = [T.as_tensor(x) for x in site.call_inner([*arguments, *op.outer_non_seqs(operands)])]
        return (outputs[:-1], se.until(outputs[-1])) if info.as_while else outputs

    stacked = se.scan(
        step,
        sequences=[T.as_tensor(x) for x in op.outer_seqs(operands)],
        outputs_info=[*tapped, *[None] * info.n_nit_sot, *untraced],
        n_steps=as_size(operands[0]),
        truncate_gradient=op.truncate_gradient,
        name=None if op.name == "scan_fn" else op.name,
        return_list=True,
        return_updates=False,
    )
    results = iter(stacked)
    histories = [T.concatenate([head, next(results)]) for head in heads]
    outputs = list(itertools.islice(results, info.n_nit_sot))
    finals = [T.concatenate([start[None], next(results)[-1:]])[-1] for start in untraced]
    return [*histories, *outputs, *finals]


def differentiated(node: Apply) -> str | None:
    return "that is the gradient of another" if node.op.info.n_mit_mot else None


def blockwise(site: Site, *operands: Value) -> list[Value]:
    core = core_node(site.node)

    def batched(depth: int, *members: Value) -> list[Value]:
        if not depth:
            return site.translation.apply(core, members)
        mapped = [at for at, x in enumerate(site.node.inputs) if x.type.shape[batch_ndim - depth] != 1]
        shared = {at: x[0, ...] for at, x in enumerate(members) if at not in mapped}

        def member(*rows: Value) -> list[Value]:
            given = shared | dict(zip(mapped, rows, strict=True))
            return [T.as_tensor(x) for x in batched(depth - 1, *(given[at] for at in range(len(members))))]

        if not mapped:
            return [x[None] for x in member()]
        return list(se.vmap(member)(*(T.as_tensor(members[at]) for at in mapped)))

    batch_ndim = site.op.batch_ndim(site.node)
    return batched(batch_ndim, *operands)


def call(site: Site, *operands: Value) -> list[Value]:
    return site.call_inner(operands)


def own_gradient(node: Apply) -> str | None:
    return "with a gradient of its own" if node.op.pullback_overrides is not None else None


def if_else(site: Site, condition: Value, *sides: Value) -> list[Value]:
    first, second = list(sides[: site.op.n_outs]), list(sides[site.op.n_outs :])
    if is_known(condition):
        return first if condition else second
    return list(se.ifelse(condition, first, second))


def check(site: Site, x: Value, *conditions: Value) -> Value:
    if all(is_known(each) and each for each in conditions):
        return x
    return require(T.as_tensor(x), _all(conditions), f"{site.op.exc_type.__name__}: {site.op.msg}")


def check_parameters(site: Site, x: Value, *conditions: Value) -> Value:
    """What PyMC makes of it when it compiles."""
    if not site.translation.check_bounds:
        return x
    if not site.op.can_be_replaced_by_ninf:
        return check(site, x, *conditions)
    return T.where(_all(conditions), x, -np.inf)


def _all(conditions: Sequence[Value]) -> Value:
    return functools.reduce(T.logical_and, map(T.as_tensor, conditions))
