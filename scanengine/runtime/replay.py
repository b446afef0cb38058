"""Computing in NumPy what the operands of a failed check were, for a verbose report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from scanengine._config import Config
from scanengine.graph.node import Array, Value, apply
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.sizes import Atom, Dim, leaves
from scanengine.ops.allreduce import allreduces_in
from scanengine.ops.gather import take_row
from scanengine.ops.leaves import from_size
from scanengine.ops.movement import Assume
from scanengine.ops.scan import Scan, ScanSequence
from scanengine.ops.slices import take_rows
from scanengine.runtime.preflight import guarded
from scanengine.runtime.reference import ReferenceBackend
from scanengine.runtime.traced import TracedProgram
from scanengine.shapecheck.sites import CheckSite


@dataclass(frozen=True, eq=False)
class _Keep(Assume):
    """Keeps its input as the interpreter has it. A result would be a copy, with strides of its own."""

    kept: list[Array] = field(default_factory=list)

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array:
        self.kept.append(inputs[0])
        return inputs[0]


def replay(
    traced: TracedProgram, site: CheckSite, arrays: Sequence[Any], known: Mapping[Atom, int]
) -> list[Array]:
    """The operands of `site` at the steps in `known`, or at the first. Empty if they cannot be had."""
    if any(loop.reverse for loop in site.enclosing):
        return []
    operands = site.node.inputs[1:]
    for loop in reversed(site.enclosing):
        [step] = leaves([loop.step.as_size()])
        operands = _at_step(loop, known.get(step, 0), operands)
    if allreduces_in(operands):  # which the other ranks are not there for
        return []
    keep = _Keep()
    program = TracedProgram(
        traced.arguments, traced.shared, tuple(apply(keep, [x], x.shape) for x in operands), (), ()
    )
    dims: dict[Atom, int] = {atom: size for atom, size in known.items() if isinstance(atom, Dim)}
    backend = ReferenceBackend()
    try:
        executable = backend.compile(guarded(program, [], "runtime", dims), Config({}))
        executable.run([backend.resident(array) for array in arrays], dims)
    except (ValueError, IndexError, MemoryError):  # the earlier steps may hold a fault of their own
        return []
    return keep.kept


def _at_step(loop: Scan, step: int, values: Sequence[Value]) -> tuple[Value, ...]:
    """`values` of the loop's body, computed outside it from the states that its first `step` steps leave."""
    sequences = tuple(
        ScanSequence(sequence.row, take_rows(sequence.source, 0, step)) for sequence in loop.sequences
    )
    before = replace(loop, length=step, sequences=sequences, stacks=(), stop=None)
    states = before.run().finals if step else [carry.initial for carry in loop.carries]
    arguments = {
        loop.step: from_size(step),
        **{carry.current: state for carry, state in zip(loop.carries, states, strict=True)},
        **{sequence.row: take_row(sequence.source, step) for sequence in loop.sequences},
    }
    return Rebuilder(values=arguments, enter=loop.encloses).run(values)
