"""The program as it was written: what `function` was given, closed over its inputs."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scanengine.graph.node import Scalar, Value
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.sizes import (
    Atom,
    Dim,
    Size,
    Substitution,
    as_atom,
    atoms,
    dim,
    divide_exactly,
    leaves,
    terms_of,
)
from scanengine.graph.walk import ancestors, reachable
from scanengine.loops.protocol import Updates
from scanengine.loops.states import as_state
from scanengine.ops.annotations import Annotation
from scanengine.ops.elementwise import cast
from scanengine.ops.exchange import in_turn
from scanengine.ops.gather import Gather
from scanengine.ops.leaves import Input, Parameter, new_input
from scanengine.ops.movement import assume
from scanengine.sampling.stream import RandomStream
from scanengine.shapecheck.errors import MissingInputError
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import common_dtype, converted, occurrences
from scanengine.tensor._shared import storage_of
from scanengine.tensor._variable import TensorVariable


@dataclass(frozen=True)
class Written:
    """Every input of `roots` is among `arguments` and `shared`, and has only ints and dims in its shape."""

    arguments: tuple[Value, ...]
    shared: tuple[Value, ...]
    outputs: tuple[Value, ...]
    updated: tuple[Value, ...]
    updates: tuple[Value, ...]
    """The new value for each of `updated`."""
    exchanges: tuple[Value, ...] = ()
    """The last sum over ranks, if there is any: see Note [Exchanges] in ``ops/exchange.py``."""

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.arguments + self.shared

    @property
    def roots(self) -> tuple[Value, ...]:
        return self.outputs + self.updates + self.exchanges

    def __reduce__(self) -> tuple[Any, ...]:
        from scanengine.runtime.pickling import reduce_written  # which makes one of these in turn

        return reduce_written(self)


def title_of(value: Value, kind: str, position: int | None = None) -> str:
    return (
        f"{kind} `{value.name}`" if value.name else f"a {kind}" if position is None else f"{kind} {position}"
    )


def close_over(
    inputs: Sequence[TensorVariable],
    outputs: Sequence[TensorVariable],
    updates: Updates,
    givens: Mapping[TensorVariable, TensorVariable],
    *,
    no_default_updates: Any,
    on_unused_input: str,
) -> Written:
    if len({x._value for x in inputs}) != len(inputs):
        raise ValueError("a variable is listed twice among the inputs")
    updated = [variable._value for variable in updates]
    roots = [output._value for output in outputs]
    roots += map(_checked_update, updated, updates.values())

    arguments = {x: _argument_for(x._value) for x in inputs}
    replaced = {value: given for old, new in givens.items() for value, given in _given(old, new).items()}
    computed = {
        old: cast(new, old.dtype) for x, new in arguments.items() for old in occurrences(x) if old is not new
    }
    if computed:
        rebuilt = _replace([*roots, *replaced.values()], computed, list(arguments.values()))
        roots, replaced = rebuilt[: len(roots)], dict(zip(replaced, rebuilt[len(roots) :], strict=True))
    if replaced:
        roots = _replace(roots, replaced, list(arguments.values()))

    read = _inputs_of(roots)
    frozen = _frozen(no_default_updates, read)
    for value in read:
        default = storage.default_update if (storage := storage_of(value)) else None
        if default is not None and value not in updated and value not in frozen:
            updated.append(value)
            roots.append(default)
    shared_values = tuple(dict.fromkeys(x for x in _inputs_of(roots) if storage_of(x)))
    in_order, exchanges = in_turn(roots)
    written = Written(
        tuple(arguments.values()),
        shared_values,
        tuple(in_order[: len(outputs)]),
        tuple(updated),
        tuple(in_order[len(outputs) :]),
        exchanges,
    )
    _check_closed(written, on_unused_input)
    return written


def _checked_update(shared: Value, new: TensorVariable) -> Value:
    """From one call to the next, a dim that was declared as None may change."""
    shape = list(shared.shape)
    for axis, (size, given) in enumerate(zip(shared.shape, new._value.shape, strict=False)):
        if isinstance(atom := as_atom(size), Dim) and atom.name is None:
            shape[axis] = given
    return as_state(title_of(shared, "shared variable"), new, shared, Code.UPDATE, tuple(shape))


def _frozen(no_default_updates: Any, read: list[Value]) -> list[Value]:
    """The counters that must not advance: all, none, or those of a list of streams."""
    if not isinstance(no_default_updates, list | tuple):
        return read if no_default_updates else []
    if not all(isinstance(stream, RandomStream) for stream in no_default_updates):
        raise TypeError("no_default_updates is True, False or a list of random streams")
    return [stream._counter._value for stream in no_default_updates]


def _inputs_of(roots: Sequence[Value]) -> list[Value]:
    return [node.outputs[0] for node in ancestors(roots) if isinstance(node.op, Input)]


def _argument_for(value: Value) -> Value:
    """`value` if it is a plain input, else a new one to stand in its place."""
    if isinstance(value.op, Input) and not storage_of(value):
        return value
    shape = (
        size if isinstance(size, int) or isinstance(as_atom(size), Dim) else dim(None).size
        for size in value.shape
    )
    return new_input(value.dtype, tuple(shape), value.name)


def _given(old: TensorVariable, new: TensorVariable) -> dict[Value, Value]:
    if not np.can_cast(common_dtype([TensorVariable(old._value), new]), old._value.dtype):
        raise TypeError(f"givens cannot replace {old!r} by {new!r}, whose dtype is wider")
    return {value: converted(new, value.dtype) for value in occurrences(old)}


def _replace(
    roots: Sequence[Value], replacements: Mapping[Value, Value], arguments: Sequence[Value]
) -> list[Value]:
    """`roots` with values replaced.

    A size of a replaced value that the rest of the program still determines must agree with the
    replacement's. Any other is taken from the replacement.
    """
    edges = {x: node.inputs for node in ancestors(roots) for x in node.outputs if x not in replacements}
    present = (reachable(roots, edges) - set(replacements)) | {
        *arguments,
        *_inputs_of(list(replacements.values())),
    }
    bound = set(leaves(size for x in present if isinstance(x.op, Input) for size in x.shape))
    nodes = {x.node for x in present}

    def is_determined(atom: Atom) -> bool:
        return all(
            leaf.value.node in nodes if isinstance(leaf, Scalar) else leaf in bound for leaf in atom.leaves
        )

    def unknowns(size: Size) -> list[Atom]:
        return [atom for atom in atoms(size) if atom not in solved and not is_determined(atom)]

    solved: dict[Atom, Size] = {}
    values = {}
    for old, new in replacements.items():
        for size, given in zip(old.shape, new.shape, strict=False):
            solved |= _solve(size, given, unknowns(size), solved)
        shape = Substitution(solved).shape(old.shape)
        checks = Checks(title_of(old, "replaced variable"), new, old)
        checks.same_shape(new.shape, shape, Code.SPECIFIED)
        values[old] = checks.attach(assume(new, shape))
    for old in filter(_is_spelt_out, _used_as_sizes(roots).intersection(replacements)):
        size, given = old.as_size(), values[old].as_size()
        solved |= _solve(size, given, unknowns(size), solved)
        if Substitution(solved)(size) != given:
            raise ValueError(
                f"{title_of(old, 'variable')}, made at {old.node.origin.where()}, serves as a size or "
                "an index, which is worked out from its definition; replace what it is made from instead"
            )
    return list(Rebuilder(values=values, atoms=solved).run(roots))


def _is_spelt_out(scalar: Value) -> bool:
    """Whether sizes hold the arithmetic that made `scalar`, and not `scalar` itself."""
    atom = as_atom(scalar.as_size())
    return not (isinstance(atom, Scalar) and atom.value is scalar)


def _used_as_sizes(roots: Sequence[Value]) -> set[Value]:
    """The integer scalars that went into sizes or indices, and those that they were spelt from."""
    nodes = ancestors(roots, bodies=True)
    scalars = {x for node in nodes for x in node.outputs if not x.ndim and x.dtype.kind in "iu"}
    users = (node for node in nodes if type(node.op) in (Annotation, Gather))
    sources = {x: scalars.intersection(x.inputs) for x in scalars if _is_spelt_out(x)}
    return reachable(scalars.intersection(x for node in users for x in node.inputs[1:]), sources)


def _solve(size: Size, given: Size, unknown: list[Atom], solved: dict[Atom, Size]) -> dict[Atom, Size]:
    """Values for `unknown` that make `size` equal `given`. All but the first are arbitrary."""
    if not unknown:
        return {}
    first, *others = unknown
    beside_first = {atom for monomial, _ in terms_of(size) if first in monomial for atom in monomial}
    arbitrary: dict[Atom, Size] = {atom: int(atom in beside_first) for atom in others if atom is not first}
    offset, at_one = (Substitution({**solved, **arbitrary, first: n})(size) for n in (0, 1))
    return {**arbitrary, first: divide_exactly(given - offset, at_one - offset)}


def _check_closed(written: Written, on_unused_input: str) -> None:
    nodes = ancestors(written.roots)
    for node in nodes:
        value = node.outputs[0]
        if isinstance(node.op, Parameter):
            raise MissingInputError(
                f"a variable from inside the step of the scan at {node.origin.where()} is used outside it; "
                "return it from the step, and use what scan returns"
            )
        if isinstance(node.op, Input) and value not in written.inputs:
            raise MissingInputError(
                f"{title_of(value, 'variable')}, declared at {node.origin.where()}, "
                "is needed but is not among the inputs"
            )
    bound = set(leaves(size for value in written.inputs for size in value.shape))
    for node in ancestors(written.roots, bodies=True):
        if any(isinstance(leaf, Dim) and leaf not in bound for leaf in leaves(node.sizes)):
            raise MissingInputError(f"no input gives a size that is needed at {node.origin.where()}")
    used = set(nodes)
    for position, value in enumerate(written.arguments):
        if value.node not in used and on_unused_input != "ignore":
            message = (
                f"{title_of(value, 'input', position)} is not used; on_unused_input='ignore' allows that"
            )
            if on_unused_input == "raise":
                raise ValueError(message)
            warnings.warn(message, stacklevel=4)
