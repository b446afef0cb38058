"""Values whose derivative is given by a rule of their own, and not by how they were computed.

The rule is a graph, and like the body of a loop it is open: the nodes that depend on its parameters.
All else that it reads is an input of the node, so substitution and pickling need nothing more.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from scanengine._locks import cached_property
from scanengine.graph.node import Array, Node, Scope, TensorType, Value, scalars_in
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.saving import VALUE, VALUES, Field, SavedAs, optional, tuple_of
from scanengine.graph.sizes import Shape, Size
from scanengine.graph.validity import Problems, same_type
from scanengine.graph.walk import block
from scanengine.ops.annotations import Annotation
from scanengine.ops.elementwise import cast, elementwise, multiply
from scanengine.ops.leaves import Parameter, parameter
from scanengine.ops.movement import assume, zeros_like


@dataclass(frozen=True, eq=False)
class CustomDerivative(Annotation):
    """The inputs are the values that it passes on, then the arguments, then what the rule reads."""

    results: tuple[Value, ...]
    """A parameter for each result, through which the rule may read it."""
    cotangents: tuple[Value, ...]
    """Another, for its cotangent."""
    rule: tuple[Value | None, ...]
    """The cotangent of each argument."""
    has_tangent: bool = True
    """Whether forward mode may use the transpose of the rule."""
    refusal: str | None = None
    """If set, to differentiate it is an error with this message."""
    is_note = False

    saved_as = SavedAs(
        "custom derivative",
        {
            "results": Field("results", VALUES),
            "cotangents": Field("cotangents", VALUES),
            "rule": Field("rule", tuple_of(optional(VALUE))),
            "has tangent": Field("has_tangent"),
            "refusal": Field("refusal"),
        },
    )

    @cached_property
    def scope(self) -> Scope:
        op = self.results[0].op
        assert isinstance(op, Parameter)
        return op.scope

    def infer(self, sizes: Shape, *inputs: Value) -> list[TensorType]:
        return [x.type for x in inputs[: len(self.results)]]

    def problems(self, node: Node) -> Problems:
        for x, cotangent in zip(self.differentiable_inputs(node), self.rule, strict=True):
            yield from same_type("a cotangent", cotangent.type, x.type) if cotangent else ()

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> list[Array]:
        return list(inputs[: len(self.results)])

    def joint_vjp(self, node: Node, cotangents: Mapping[Value, Value]) -> list[Value | None]:
        if self.refusal is not None:
            raise ValueError(self.refusal)
        values = dict(zip(self.results, node.outputs, strict=True))
        for placeholder, x in zip(self.cotangents, node.outputs, strict=True):
            values[placeholder] = cotangents.get(x) or zeros_like(x)
        copy = Rebuilder(values=values, enter=self._encloses)
        copy.run(filter(None, self.rule))
        found = [*[None] * len(self.results), *(x and copy.value(x) for x in self.rule)]
        return found + [None] * (len(node.inputs) - len(found))

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Sequence[Value]:
        return inputs[: len(self.results)]

    def differentiable_inputs(self, node: Node) -> Sequence[Value]:
        return node.inputs[len(self.results) : len(self.results) + len(self.rule)]

    def as_size(self, sizes: Shape, *inputs: Value) -> Size | None:
        return inputs[0].as_size() if len(self.results) == 1 else None

    def body(self) -> tuple[Value, ...]:
        return (*self.results, *self.cotangents, *filter(None, self.rule))

    @cached_property
    def _captured(self) -> tuple[Value, ...]:
        """What the rule reads from outside."""
        read = [x for node in block(self.body(), self.scope) for x in node.operands]
        read += scalars_in(size for x in self.body() for size in x.shape)
        return tuple(x for x in dict.fromkeys([*read, *self.body()]) if self.scope not in x.node.scopes)

    def _encloses(self, value: Value) -> bool:
        """Whether `value` is computed by the rule, or by a loop or a rule inside it."""
        return any(scope.serial >= self.scope.serial for scope in value.node.scopes)

    def attach(self, values: Sequence[Value], arguments: Sequence[Value]) -> Node:
        """Make the node."""
        return Node(self, [*values, *arguments, *self._captured])

    def rebuild(self, node: Node, rebuilder: Rebuilder) -> Node:
        if rebuilder.values(node.inputs) == node.inputs:
            return node
        scope = Scope()
        for old in (*self.results, *self.cotangents):
            rebuilder.bind(old, parameter(scope, *rebuilder.type_of(old)))
        rebuilder.run_inside(self.body(), self._encloses)
        op = replace(
            self,
            results=rebuilder.values(self.results),
            cotangents=rebuilder.values(self.cotangents),
            rule=tuple(x and rebuilder.value(x) for x in self.rule),
        )
        values = rebuilder.values(node.inputs[: len(self.results)])
        return op.attach(values, rebuilder.values(self.differentiable_inputs(node)))

    @property
    def label(self) -> str:
        return "custom derivative"


def placeholders(scope: Scope, values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(parameter(scope, *x.type) for x in values)


def clip_gradient(x: Value, low: float, high: float) -> Value:
    result, cotangent = placeholders(Scope(), [x, x])
    clipped = elementwise("minimum", elementwise("maximum", cotangent, low), high) if x.is_float else None
    return CustomDerivative((result,), (cotangent,), (clipped,)).attach([x], [x]).outputs[0]


def with_gradients(scalar: Value, arguments: Sequence[Value], gradients: Sequence[Value]) -> Value:
    """`scalar`, with one of `gradients` for each of `arguments`."""
    result, cotangent = placeholders(Scope(), [scalar, scalar])
    pairs = zip(arguments, gradients, strict=True)
    rule = tuple(assume(multiply(cast(cotangent, slope.dtype), slope), x.shape) for x, slope in pairs)
    return CustomDerivative((result,), (cotangent,), rule).attach([scalar], arguments).outputs[0]


def refuse_gradient(x: Value, arguments: Sequence[Value], reason: str) -> Value:
    """`x`, whose derivative by any of `arguments` is a ValueError."""
    result, cotangent = placeholders(Scope(), [x, x])
    op = CustomDerivative((result,), (cotangent,), (None,) * len(arguments), refusal=reason)
    return op.attach([x], arguments).outputs[0]
