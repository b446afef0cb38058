"""Cutting one optimised graph, of results and their gradients, into a forward and a backward program.

The cut comes after the passes, so they choose what to keep and what to compute again exactly as they
would for a single training step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from scanengine.graph.node import Node, Scalar, Value, apply, scalars_in
from scanengine.graph.origin import inherit
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.sizes import Atom, as_atom, dim
from scanengine.graph.walk import ancestors, users_in
from scanengine.lowering.backend import Computation
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.leaves import new_input
from scanengine.ops.movement import assume
from scanengine.ops.predicates import ALWAYS
from scanengine.ops.regions import regions_of
from scanengine.ops.scan import Scan
from scanengine.ops.slices import Slice
from scanengine.passes.time_batching import VIEWS


class Halves(NamedTuple):
    forward: Computation
    """From the arguments, to the results and then the residuals."""
    backward: Computation
    """From the arguments, the cotangents and the residuals, to the gradients."""


def input_like(value: Value) -> Value:
    """An input for the array of `value`. A size that depends on computed values becomes a dim of its own."""
    shape = tuple(dim(None).size if scalars_in([size]) else size for size in value.shape)
    with inherit(value.node.origin):
        return new_input(value.dtype, shape, value.name)


def own_dims(inputs: Sequence[Value], known: Sequence[Atom]) -> list[tuple[Atom, int, int]]:
    """The dims of `inputs` that are not `known`, each with an input and an axis that give it."""
    return [
        (atom, at, axis)
        for at, x in enumerate(inputs)
        for axis, size in enumerate(x.shape)
        if (atom := as_atom(size)) and atom.leaves == (atom,) and atom not in known
    ]


def cut(whole: Computation, arguments: int, results: int) -> Halves:
    """`whole` takes so many `arguments`, then cotangents. It gives `results`, then gradients."""
    forward = Computation(whole.inputs[:arguments], whole.token, whole.outputs[:results], is_optimised=True)
    gradients = whole.outputs[results:]
    residuals = _residuals(forward.roots, gradients)
    rebuilder, inputs = Rebuilder(), {}
    for old in sorted(residuals, key=lambda x: (x.ndim > 0, x.node.serial)):  # sizes before their arrays
        new = inputs[old] = input_like(old)
        if not (old.ndim or old.is_float) and (atom := as_atom(old.as_size())):
            new.declare_range(*atom.bounds)
        rebuilder.run(scalars_in(old.shape))
        rebuilder.bind(old, assume(new, rebuilder.sizes(old.shape)))
    return Halves(
        _with_private_histories(forward._replace(outputs=(*forward.outputs, *inputs))),
        Computation((*whole.inputs, *inputs.values()), None, rebuilder.run(gradients), is_optimised=True),
    )


def _with_private_histories(forward: Computation) -> Computation:
    """Where the states after each step and those before it are both outputs, let the steps store both.

    They would be one array, shifted by a row. But the caller may write to a result, so no residual may share
    its memory, and a row is far cheaper to copy while it is in the cache than the whole after the loop.
    """
    outputs, loops = set(forward.outputs), {}
    for node in {y.node for y in outputs}:
        if isinstance(loop := node.op, Scan):
            pairs = zip(loop.stacks, loop.results(node).stacked, strict=True)
            stacked = {stack.value for stack, rows in pairs if rows in outputs}
            twice = {each.next for each in loop.carries if {each.current, each.next} <= stacked}
            if twice:
                loops[node] = twice
    if not loops:
        return forward
    roots = _Unsharing(loops).run(forward.roots)
    return forward._replace(token=forward.token and roots[0], outputs=roots[-len(forward.outputs) :])


class _Unsharing(Rebuilder):
    """In each of `loops`, stacks a copy of these values, which fuses with the kernel that computes them."""

    def __init__(self, loops: dict[Node, set[Value]]) -> None:
        super().__init__()
        self._loops = loops

    def visit(self, node: Node) -> Sequence[Value | None]:
        if node not in self._loops:
            return super().visit(node)
        assert isinstance(node.op, Scan)
        stacks = tuple(
            each._replace(value=apply(Elementwise("cast", x.dtype), [x]))
            if (x := each.value) in self._loops[node]
            else each
            for each in node.op.stacks
        )
        return replace(node.op, stacks=stacks).rebuilt(self).run().flat()


def _residuals(forward: Sequence[Value], gradients: Sequence[Value]) -> list[Value]:
    """The values of the forward pass that `gradients` read, except those that cost nothing to recompute."""
    regions = regions_of(forward, None)
    users = users_in(ancestors([*forward, *gradients]))

    def is_kept(x: Value) -> bool:
        if isinstance(x.op, Slice) and isinstance(x.inputs[0].op, Scan) and len(users[x.inputs[0]]) == 1:
            # Checkpoints, of which the loop stores only the rows that are taken.
            return is_kept(x.inputs[0]) and all(y.node in regions.order for y in scalars_in(x.node.sizes))
        is_free = not x.inputs or isinstance(x.op, VIEWS) or _is_size_formula(x)
        # A value in a conditional branch is not kept, since as an output it would always be computed.
        needed = regions[x.node].keeping(lambda branch: isinstance(branch.condition, Value))
        return needed == ALWAYS and (isinstance(x.op, Scan) or not is_free)

    kept: dict[Value, None] = {}
    seen, pending = set(), list(gradients)
    while pending:
        if (x := pending.pop()) not in seen:
            seen.add(x)
            if is_kept(x):
                kept[x] = None
                pending += scalars_in(x.shape)
            else:
                pending += x.node.operands
    return list(kept)


def _is_size_formula(x: Value) -> bool:
    """Whether `x` is an integer scalar that the size algebra writes as a formula, and not as an atom."""
    if x.ndim or x.is_float:
        return False
    atom = as_atom(x.as_size())
    return not (isinstance(atom, Scalar) and atom.value is x)
