"""Walking a PyTensor graph, and making the same computation of scanengine's variables."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.scalar import ScalarType, Switch
from pytensor.tensor import TensorType
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.type_other import NoneTypeT

import scanengine.tensor as T
from scanengine.pymc._origins import attributed_to, origin_of

Value: TypeAlias = Any
"""A variable; an array, where it is known already; or a tuple of both, for a shape that is partly known."""

_MEANING = ("perform", "impl", "pullback", "L_op", "grad")
"""A subclass that defines one of these methods means something else, so it does not get its base's rule."""


class Site(NamedTuple):
    """What a rule is told of the node that it translates."""

    node: Apply
    translation: Translation
    is_selected: bool
    """Whether a Switch may drop the result."""

    @property
    def op(self) -> Any:
        return self.node.op

    @property
    def dtype(self) -> str:
        return str(self.node.outputs[0].type.dtype)

    def call_inner(self, arguments: Sequence[Value]) -> list[Value]:
        """The outputs of the op's inner graph."""
        return self.translation.run(self.op.inner_inputs, self.op.inner_outputs, arguments)


@dataclass(frozen=True)
class Rule:
    translate: Callable[..., Any]
    """Gets the `Site` and the operands, and returns the result or a list of them."""
    obstacle: Callable[[Apply], str | None] = lambda node: None
    """For a node that it cannot translate, the words that follow the op's name in the warning."""
    is_composite: bool = False
    """Whether it translates the op's inner graph, or its core op."""
    takes_shapes: bool = False
    """Whether an operand may be a tuple."""
    is_lapack: bool = False
    """Whether PyTensor calls LAPACK for it, which is faster on large matrices."""


class Table:
    """A rule for each class of op. An Elemwise is looked up by its scalar op."""

    def __init__(self, rules: Mapping[type, Rule | Callable[..., Any]]) -> None:
        self._rules = {kind: rule if isinstance(rule, Rule) else Rule(rule) for kind, rule in rules.items()}

    def rule_for(self, op: Op) -> Rule | None:
        for kind in type(op.scalar_op if isinstance(op, Elemwise) else op).__mro__:
            if kind in self._rules:
                return self._rules[kind]
            if any(name in vars(kind) for name in _MEANING):
                break
        return None

    def obstacles(self, node: Apply) -> list[str]:
        """The names of the ops that keep `node` from being translated: itself, or those inside it."""
        op = node.op
        name = type(op.scalar_op if isinstance(op, Elemwise) else op).__name__
        if (rule := self.rule_for(op)) is None:
            return [name]
        if obstacle := rule.obstacle(node):
            return [f"{name} {obstacle}"]
        found = (
            [each for inner in _nodes_in(node) for each in self.obstacles(inner)] if rule.is_composite else []
        )
        others = [x.type for x in (*node.inputs, *node.outputs) if not _is_supported(x)]
        return found or [f"{name} of {kind}" for kind in others[:1]]

    def is_lapack(self, node: Apply) -> bool:
        rule = self.rule_for(node.op.core_op if isinstance(node.op, Blockwise) else node.op)
        return rule is not None and rule.is_lapack


@dataclass(frozen=True)
class Translation:
    table: Table
    check_bounds: bool

    def run(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], arguments: Sequence[Value]
    ) -> list[Value]:
        values = dict(zip(inputs, arguments, strict=True))

        def value_of(x: Variable) -> Value:
            if isinstance(x, Constant):
                return None if x.data is None else np.asarray(x.data, x.type.dtype)
            return values[x]

        nodes = list(toposort(outputs, blockers=inputs))
        selected = _selected(nodes)
        for node in nodes:
            with attributed_to(origin_of(node)):
                results = self.apply(node, [value_of(x) for x in node.inputs], is_selected=node in selected)
            values.update(zip(node.outputs, results, strict=True))
        return [_as_array(value_of(x)) for x in outputs]

    def apply(self, node: Apply, operands: Sequence[Value], *, is_selected: bool = False) -> list[Value]:
        rule = self.table.rule_for(node.op)
        assert rule is not None
        if not rule.is_composite and (known := _folded(node, operands)) is not None:
            return known
        if not rule.takes_shapes:
            operands = [_as_array(x) for x in operands]
        results = rule.translate(Site(node, self, is_selected), *operands)
        results = results if isinstance(results, list) else [results]
        return [_typed_as(*pair) for pair in zip(results, node.outputs, strict=True)]


def is_known(x: Value) -> bool:
    return isinstance(x, np.ndarray)


def as_size(x: Value) -> Any:
    """An integer scalar, as a Python integer if it is known."""
    return int(x) if is_known(x) else x


def shape_of(x: Value) -> tuple[Any, ...]:
    """Python integers, and variables for the sizes that are not known until the function runs."""

    def known(size: Any) -> Any:
        try:
            return operator.index(size)
        except TypeError:
            return size

    return tuple(map(known, x.shape))


def core_node(node: Apply) -> Apply:
    """What a Blockwise does for one member of its batch."""
    return node.op._create_dummy_core_node(node.inputs)


def inner_nodes(outputs: Sequence[Variable], inputs: Sequence[Variable] = ()) -> Iterator[Apply]:
    """The nodes of a graph, and those inside them, at any depth."""
    pending = list(toposort(outputs, blockers=inputs))
    while pending:
        yield (node := pending.pop())
        pending += _nodes_in(node)


def _nodes_in(node: Apply) -> list[Apply]:
    if isinstance(node.op, Blockwise):
        return [core_node(node)]
    return list(toposort(node.op.inner_outputs)) if isinstance(node.op, HasInnerGraph) else []


def _is_supported(x: Variable) -> bool:
    if isinstance(x.type, NoneTypeT):
        return isinstance(x, Constant)
    return isinstance(x.type, TensorType | ScalarType) and np.dtype(x.type.dtype).kind in "biuf"


def _selected(nodes: Sequence[Apply]) -> set[Apply]:
    """The nodes that lead to a side of a Switch by elementwise work alone."""
    found: set[Apply] = set()
    for node in reversed(nodes):
        if isinstance(getattr(node.op, "scalar_op", None), Switch):
            found.update(x.owner for x in node.inputs[1:])
        elif node in found and isinstance(node.op, Elemwise | DimShuffle):
            found.update(x.owner for x in node.inputs)
    return found


def _folded(node: Apply, operands: Sequence[Value]) -> list[Value] | None:
    """The results, if they are integers or booleans that follow from known operands: sizes, mostly."""
    if not all(map(is_known, operands)) or any(x.type.dtype.startswith("float") for x in node.outputs):
        return None
    pairs = zip(operands, node.inputs, strict=True)
    given = [x[()] if isinstance(like.type, ScalarType) else x for x, like in pairs]
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    try:
        node.op.perform(node, given, storage)
    except (ValueError, IndexError, AssertionError):
        return None  # the rule meets the same fault, and reports it with the user's line
    return [np.asarray(x, like.type.dtype) for [x], like in zip(storage, node.outputs, strict=True)]


def _as_array(x: Value) -> Value:
    return T.stack([T.cast(size, "int64") for size in x]) if isinstance(x, tuple) else x


def _typed_as(x: Value, like: Variable) -> Value:
    """PyTensor's rules for dtypes are not NumPy's, so each result is given the dtype that it has there."""
    dtype = like.type.dtype
    if isinstance(x, tuple):
        return np.array(x, dtype) if all(isinstance(size, int) for size in x) else x
    return T.cast(x, dtype) if isinstance(x, T.TensorVariable) else np.asarray(x, dtype)
