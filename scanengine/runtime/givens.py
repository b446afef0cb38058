"""Replacing variables in a program, for ``givens`` and for inputs that were computed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from scanengine.graph.dtypes import INTEGERS
from scanengine.graph.node import Scalar, Value
from scanengine.graph.printing import titled
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.sizes import (
    Atom,
    Size,
    Substitution,
    as_atom,
    atoms,
    divide_exactly,
    leaves,
    terms_of,
)
from scanengine.graph.walk import ancestors, reachable
from scanengine.ops.annotations import Annotation
from scanengine.ops.gather import Gather
from scanengine.ops.leaves import Input
from scanengine.ops.movement import assume
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import common_dtype, converted, occurrences
from scanengine.tensor._narrowing import checked_cast
from scanengine.tensor._variable import TensorVariable


def inputs_of(roots: Sequence[Value]) -> list[Value]:
    return [node.outputs[0] for node in ancestors(roots) if isinstance(node.op, Input)]


def replacements_for(old: TensorVariable, new: TensorVariable) -> dict[Value, Value]:
    if not np.can_cast(common_dtype([TensorVariable(old._value), new]), old._value.dtype):
        raise TypeError(f"givens cannot replace {old!r} by {new!r}, whose dtype is wider")
    return {
        value: converted(new, value.dtype) if new._weak else checked_cast(new._value, value.dtype)
        for value in occurrences(old)
    }


def replace_values(
    roots: Sequence[Value], replacements: Mapping[Value, Value], arguments: Sequence[Value]
) -> list[Value]:
    """`roots` with values replaced.

    A size of a replaced value that the rest of the program still determines must agree with the
    replacement's. Any other is taken from the replacement.
    """
    edges = {x: node.inputs for node in ancestors(roots) for x in node.outputs if x not in replacements}
    present = (reachable(roots, edges) - set(replacements)) | {
        *arguments,
        *inputs_of(list(replacements.values())),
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
        checks = Checks(titled("replaced variable", old.name), new, old)
        checks.same_shape(new.shape, shape, Code.SPECIFIED)
        values[old] = checks.attach(assume(new, shape))
    for old in filter(_is_spelt_out, _used_as_sizes(roots).intersection(replacements)):
        size, given = old.as_size(), values[old].as_size()
        solved |= _solve(size, given, unknowns(size), solved)
        if Substitution(solved)(size) != given:
            raise ValueError(
                f"{titled('variable', old.name)}, made at {old.node.origin.where()}, serves as a size or "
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
    scalars = {x for node in nodes for x in node.outputs if not x.ndim and x.dtype in INTEGERS}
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
