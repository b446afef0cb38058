"""The one loop form. Its body is open: see Note [Open bodies] in ``graph/node.py``."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from scanengine._locks import cached_property
from scanengine.graph.dtypes import BOOL, INDEX
from scanengine.graph.node import Node, Op, Scope, TensorType, Value, scalars_in, varies
from scanengine.graph.origin import inherit
from scanengine.graph.rebuild import Rebuilder, Rule
from scanengine.graph.saving import SIZE, VALUE, Field, SavedAs, Struct, optional, tuple_of
from scanengine.graph.sizes import Shape, Size
from scanengine.graph.tracing import MEMBERS
from scanengine.graph.validity import Problems, same_type
from scanengine.graph.walk import block
from scanengine.ops.leaves import Parameter, parameter, step_parameter
from scanengine.ops.movement import assume


class Carry(NamedTuple):
    """A state: `current` is `initial` at the first step, and after that the `next` of the step before."""

    current: Value
    initial: Value
    next: Value


class ScanSequence(NamedTuple):
    """A sequence: `row` is ``source[step]``. The source has exactly the loop's length."""

    row: Value
    source: Value


class Stack(NamedTuple):
    """A value that is stored at row ``step`` of a result. Its shape is the same at every step."""

    value: Value
    is_residual: bool = False
    """Whether the backward loop should read this result, and not compute the value again."""


_CARRY = Struct(
    Carry,
    {
        "current": Field("current", VALUE),
        "initial": Field("initial", VALUE),
        "next": Field("next", VALUE),
    },
)
_SEQUENCE = Struct(ScanSequence, {"row": Field("row", VALUE), "source": Field("source", VALUE)})
_STACK = Struct(Stack, {"value": Field("value", VALUE), "residual": Field("is_residual")})


class Results(NamedTuple):
    finals: tuple[Value, ...]
    stacked: tuple[Value, ...]
    steps: Value

    def flat(self) -> tuple[Value, ...]:
        return (*self.finals, *self.stacked, self.steps)


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """Runs its body `length` times, or until `stop` is true.

    `step` counts from 0 up, or with `reverse` down to 0. A reversed loop has no `stop`.
    """

    step: Value
    length: Size
    carries: tuple[Carry, ...] = ()
    sequences: tuple[ScanSequence, ...] = ()
    stacks: tuple[Stack, ...] = ()
    stop: Value | None = None
    reverse: bool = False
    name: str | None = None
    truncate: int | None = None
    """How many of the last steps the gradient goes back through, if not all."""
    checkpoint: int | None = None
    """The distance between the states that the gradient keeps, if it does not keep all."""
    may_stack: bool = True
    """Whether a pass may spend memory in proportion to the length."""
    is_gradient: bool = False
    """Whether it is part of a backward pass, which may widen its totals and flush subnormals to zero."""
    is_batch: bool = False
    """Whether its steps are the members of a `vmap`: see Note [Members] in ``passes/vectorise``."""
    owes_residuals: bool = True
    """Whether `run` has yet to add what a gradient would read. Passes come later, and owe none."""

    saved_as = SavedAs(
        "scan",
        {
            "step": Field("step", VALUE),
            "length": Field("length", SIZE),
            "carries": Field("carries", tuple_of(_CARRY)),
            "sequences": Field("sequences", tuple_of(_SEQUENCE)),
            "stacks": Field("stacks", tuple_of(_STACK)),
            "stop": Field("stop", optional(VALUE)),
            "reverse": Field("reverse"),
            "name": Field("name"),
            "truncate": Field("truncate"),
            "checkpoint": Field("checkpoint"),
            "may stack": Field("may_stack"),
            "gradient": Field("is_gradient"),
            "batch": Field("is_batch", default=False),
        },
        lambda **fields: Scan(**fields, owes_residuals=False),
        unsaved=("owes_residuals",),
    )

    @cached_property
    def scope(self) -> Scope:
        assert isinstance(self.step.op, Parameter)
        return self.step.op.scope

    def owns(self, value: Value) -> bool:
        """Whether `value` is computed at every step."""
        return self.scope in value.node.scopes

    def encloses(self, value: Value) -> bool:
        """Whether `value`, which the steps read, is computed by them or by a loop inside them."""
        return not value.node.scopes <= self._outer_scopes

    @cached_property
    def _outer_scopes(self) -> frozenset[Scope]:
        return frozenset[Scope]().union(*(x.node.scopes for x in self._outside()))

    def _outside(self) -> tuple[Value, ...]:
        return (
            *(carry.initial for carry in self.carries),
            *(sequence.source for sequence in self.sequences),
            *self.invariants,
        )

    def step_results(self) -> tuple[Value, ...]:
        stop = () if self.stop is None else (self.stop,)
        return (*(carry.next for carry in self.carries), *(stack.value for stack in self.stacks), *stop)

    def parameters(self) -> tuple[Value, ...]:
        return (
            self.step,
            *(carry.current for carry in self.carries),
            *(sequence.row for sequence in self.sequences),
        )

    def body(self) -> tuple[Value, ...]:
        return (*self.parameters(), *self.step_results())

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes of one step, its parameters aside."""
        return [node for node in block(self.step_results(), self.scope) if not isinstance(node.op, Parameter)]

    @cached_property
    def reads(self) -> Counter[Value]:
        """How many times one step reads each value, its own results included."""
        return Counter([*(x for node in self.nodes for x in node.operands), *self.step_results()])

    @cached_property
    def invariants(self) -> tuple[Value, ...]:
        """The values from outside that the steps read."""
        read = [operand for node in self.nodes for operand in node.operands]
        read += scalars_in(size for value in self.body() for size in value.shape)
        return tuple(x for x in dict.fromkeys((*read, *self.step_results())) if not self.owns(x))

    def run(self) -> Results:
        """Make the node. Its op may have more stacks than this, which are not among the results."""
        from scanengine.ops.residuals import with_residuals  # which looks at the regions of a loop

        loop = with_residuals(self) if self.owes_residuals else self
        finals, stacked, steps = loop.results(Node(loop, loop._outside(), [loop.length]))
        return Results(finals, stacked[: len(self.stacks)], steps)

    def results(self, node: Node) -> Results:
        return Results(
            node.outputs[: len(self.carries)], node.outputs[len(self.carries) : -1], node.outputs[-1]
        )

    def infer(self, sizes: Shape, *inputs: Value) -> list[TensorType]:
        finals = [carry.current.type for carry in self.carries]
        stacked = [TensorType(stack.value.dtype, (self.length, *stack.value.shape)) for stack in self.stacks]
        return [*finals, *stacked, TensorType(INDEX, ())]

    def problems(self, node: Node) -> Problems:
        yield from self._scope_problems(node)
        yield from same_type("the step", self.step.type, TensorType(INDEX, ()))
        for carry in self.carries:
            yield from same_type("the initial value of a carry", carry.initial.type, carry.current.type)
            yield from same_type("the next value of a carry", carry.next.type, carry.current.type)
        for sequence in self.sequences:
            rows = TensorType(sequence.row.dtype, (self.length, *sequence.row.shape))
            yield from same_type("a sequence", sequence.source.type, rows)
        if self.stop is not None:
            yield from same_type("the stop", self.stop.type, TensorType(BOOL, ()))
            if self.reverse:
                yield "a reversed loop has a stop"

    def _scope_problems(self, node: Node) -> Problems:
        parameters = set(self.parameters())
        if len(parameters) != len(self.parameters()):
            yield "a parameter is listed twice"
        if not all(isinstance(x.op, Parameter) and x.op.scope is self.scope for x in parameters):
            yield "a parameter does not belong to it"
        for x in self.reads:
            if isinstance(x.op, Parameter) and x.op.scope is self.scope and x not in parameters:
                yield f"its step reads {x!r}, a parameter that it does not have"
        if any(map(self.owns, node.operands)):
            yield "its length, an initial value or a sequence depends on its own steps"
        if any(outer.serial >= self.scope.serial for outer in node.scopes):
            yield "its scope is older than that of a loop around it"
        for x in (*parameters, *(each.next for each in self.carries), *(each.value for each in self.stacks)):
            if varies(x.shape, self.scope):
                yield f"the shape of {x!r} varies by step"

    def finish(self, node: Node) -> None:
        if self.stop is not None:
            results = self.results(node)
            results.steps.declare_range(0, math.inf)
            for stacked in results.stacked:
                stacked.shape = (results.steps.as_size(), *stacked.shape[1:])

    def steps_run(self, node: Node) -> Size:
        return self.length if self.stop is None else self.results(node).steps.as_size()

    def scopes(self, inherited: frozenset[Scope]) -> frozenset[Scope]:
        return inherited - {self.scope}

    def substituted(self, values: Mapping[Value, Value], rule: Rule | None = None) -> Scan:
        """The loop in the same scope, its steps reading each of `values` in place of the key."""
        rebuilder = Rebuilder(rule, values=values, enter=self.encloses)
        rebuilder.run(self.step_results())
        return replace(
            self,
            carries=tuple(carry._replace(next=rebuilder.value(carry.next)) for carry in self.carries),
            stacks=tuple(stack._replace(value=rebuilder.value(stack.value)) for stack in self.stacks),
            stop=self.stop and rebuilder.value(self.stop),
        )

    def rebuild(self, node: Node, rebuilder: Rebuilder) -> Node:
        return self.rebuilt(rebuilder).run().steps.node

    def rebuilt(self, rebuilder: Rebuilder) -> Scan:
        """A copy, for a `rebuilder` that has visited what lies outside."""
        may_keep = rebuilder.keeps_scopes
        keeps = may_keep and all(rebuilder.type_of(x) == x.type for x in self.parameters())
        scope = self.scope if keeps else Scope()

        def renew(old: Value) -> Value:
            with inherit(old.node.origin):
                new = old if keeps else parameter(scope, *rebuilder.type_of(old))
            rebuilder.bind(old, new)
            return new

        step = self.step if keeps else step_parameter(scope)
        rebuilder.bind(self.step, step)
        currents = [renew(carry.current) for carry in self.carries]
        sequences = [
            ScanSequence(renew(sequence.row), rebuilder.value(sequence.source)) for sequence in self.sequences
        ]
        rebuilder.keeps_scopes = keeps  # the scopes inside a new one must be newer still
        rebuilder.run(self.step_results())
        rebuilder.keeps_scopes = may_keep

        def result(old: Value) -> Value:
            # A rewrite may respell a shape in terms that vary by step, which a result's may not.
            return assume(rebuilder.value(old), rebuilder.sizes(old.shape))

        return replace(
            self,
            step=step,
            length=rebuilder.sizes([self.length])[0],
            carries=tuple(
                Carry(current, rebuilder.value(carry.initial), result(carry.next))
                for current, carry in zip(currents, self.carries, strict=True)
            ),
            sequences=tuple(sequences),
            stacks=tuple(Stack(result(stack.value), stack.is_residual) for stack in self.stacks),
            stop=None if self.stop is None else rebuilder.value(self.stop),
        )

    @property
    def label(self) -> str:
        return "vmap" if self.name == MEMBERS else f"scan `{self.name}`" if self.name else "scan"


def sequence_of(scope: Scope, source: Value) -> ScanSequence:
    return ScanSequence(parameter(scope, source.dtype, source.shape[1:]), source)
