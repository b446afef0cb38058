"""The traced program: what `function` was given, closed over its inputs."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scanengine.graph.node import Value
from scanengine.graph.printing import titled
from scanengine.graph.sizes import (
    Dim,
    as_atom,
    dim,
    leaves,
)
from scanengine.graph.walk import ancestors
from scanengine.loops.protocol import Updates
from scanengine.loops.states import as_state
from scanengine.ops.allreduce import in_turn
from scanengine.ops.leaves import Input, Parameter, new_input
from scanengine.runtime.givens import inputs_of, replace_values, replacements_for
from scanengine.sampling.stream import RandomStream
from scanengine.shapecheck.errors import MissingInputError
from scanengine.shapecheck.faults import Code
from scanengine.tensor._convert import occurrences
from scanengine.tensor._narrowing import checked_cast
from scanengine.tensor._shared import storage_of
from scanengine.tensor._variable import TensorVariable


@dataclass(frozen=True)
class TracedProgram:
    """Every input of `roots` is among `arguments` and `shared`, and has only ints and dims in its shape."""

    arguments: tuple[Value, ...]
    shared: tuple[Value, ...]
    outputs: tuple[Value, ...]
    updated: tuple[Value, ...]
    updates: tuple[Value, ...]
    """The new value for each of `updated`."""
    allreduces: tuple[Value, ...] = ()
    """The last sum over ranks, if there is any: see Note [Order of allreduces] in ``ops/allreduce.py``."""

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.arguments + self.shared

    @property
    def roots(self) -> tuple[Value, ...]:
        return self.outputs + self.updates + self.allreduces

    def __reduce__(self) -> tuple[Any, ...]:
        from scanengine.runtime.pickling import reduce_traced  # which makes one of these in turn

        return reduce_traced(self)


def close_over(
    inputs: Sequence[TensorVariable],
    outputs: Sequence[TensorVariable],
    updates: Updates,
    givens: Mapping[TensorVariable, TensorVariable],
    *,
    no_default_updates: Any,
    on_unused_input: str,
) -> TracedProgram:
    if len({x._value for x in inputs}) != len(inputs):
        raise ValueError("a variable is listed twice among the inputs")
    updated = [variable._value for variable in updates]
    roots = [output._value for output in outputs]
    roots += map(_checked_update, updated, updates.values())

    arguments = {x: _argument_for(x._value) for x in inputs}
    replaced = {
        value: given for old, new in givens.items() for value, given in replacements_for(old, new).items()
    }
    computed = {
        old: checked_cast(new, old.dtype)
        for x, new in arguments.items()
        for old in occurrences(x)
        if old is not new
    }
    if computed:
        rebuilt = replace_values([*roots, *replaced.values()], computed, list(arguments.values()))
        roots, replaced = rebuilt[: len(roots)], dict(zip(replaced, rebuilt[len(roots) :], strict=True))
    if replaced:
        roots = replace_values(roots, replaced, list(arguments.values()))

    read = inputs_of(roots)
    frozen = _frozen(no_default_updates, read)
    for value in read:
        default = storage.default_update if (storage := storage_of(value)) else None
        if default is not None and value not in updated and value not in frozen:
            updated.append(value)
            roots.append(default)
    shared_values = tuple(dict.fromkeys(x for x in inputs_of(roots) if storage_of(x)))
    in_order, allreduces = in_turn(roots)
    traced = TracedProgram(
        tuple(arguments.values()),
        shared_values,
        tuple(in_order[: len(outputs)]),
        tuple(updated),
        tuple(in_order[len(outputs) :]),
        allreduces,
    )
    _check_closed(traced, on_unused_input)
    return traced


def _checked_update(shared: Value, new: TensorVariable) -> Value:
    """From one call to the next, a dim that was declared as None may change."""
    shape = list(shared.shape)
    for axis, (size, given) in enumerate(zip(shared.shape, new._value.shape, strict=False)):
        if isinstance(atom := as_atom(size), Dim) and atom.name is None:
            shape[axis] = given
    return as_state(titled("shared variable", shared.name), new, shared, Code.UPDATE, tuple(shape))


def _frozen(no_default_updates: Any, read: list[Value]) -> list[Value]:
    """The counters that must not advance: all, none, or those of a list of streams."""
    if not isinstance(no_default_updates, list | tuple):
        return read if no_default_updates else []
    if not all(isinstance(stream, RandomStream) for stream in no_default_updates):
        raise TypeError("no_default_updates is True, False or a list of random streams")
    return [stream._counter._value for stream in no_default_updates]


def _argument_for(value: Value) -> Value:
    """`value` if it is a plain input, else a new one to stand in its place."""
    if isinstance(value.op, Input) and not storage_of(value):
        return value
    shape = (
        size if isinstance(size, int) or isinstance(as_atom(size), Dim) else dim(None).size
        for size in value.shape
    )
    return new_input(value.dtype, tuple(shape), value.name)


def _check_closed(traced: TracedProgram, on_unused_input: str) -> None:
    nodes = ancestors(traced.roots)
    for node in nodes:
        value = node.outputs[0]
        if isinstance(node.op, Parameter):
            raise MissingInputError(
                f"a variable from inside the step of the scan at {node.origin.where()} is used outside it; "
                "return it from the step, and use what scan returns"
            )
        if isinstance(node.op, Input) and value not in traced.inputs:
            raise MissingInputError(
                f"{titled('variable', value.name)}, declared at {node.origin.where()}, "
                "is needed but is not among the inputs"
            )
    bound = set(leaves(size for value in traced.inputs for size in value.shape))
    needing = {node.sizes: node for node in reversed(ancestors(traced.roots, bodies=True))}
    for sizes, node in sorted(needing.items(), key=lambda item: item[1].serial):
        if any(isinstance(leaf, Dim) and leaf not in bound for leaf in leaves(sizes)):
            raise MissingInputError(f"no input gives a size that is needed at {node.origin.where()}")
    used = set(nodes)
    for position, value in enumerate(traced.arguments):
        if value.node not in used and on_unused_input != "ignore":
            message = (
                f"{titled('input', value.name, position)} is not used; on_unused_input='ignore' allows that"
            )
            if on_unused_input == "raise":
                raise ValueError(message)
            warnings.warn(message, stacklevel=4)
