"""Tracing a step, and closing it into a loop."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from scanengine.graph.dtypes import BOOL
from scanengine.graph.node import Node, Scope, Value, scalars_in, varies, watermark
from scanengine.graph.printing import titled
from scanengine.graph.rebuild import Rebuilder
from scanengine.graph.sizes import maximum
from scanengine.graph.tracing import MEMBERS, TracedLoop, tracing
from scanengine.graph.walk import ancestors, reachable
from scanengine.loops.protocol import Returned, Tapped, Updates
from scanengine.loops.sequences import checked_length, tap_sources
from scanengine.loops.settling import Kinds, settle
from scanengine.loops.states import State, StateDType, as_state
from scanengine.ops.annotations import Require, inputs_read, mention
from scanengine.ops.elementwise import cast
from scanengine.ops.gather import take_row
from scanengine.ops.leaves import from_size, parameter, step_parameter
from scanengine.ops.movement import assume, reshape
from scanengine.ops.scan import Carry, Scan, Stack, sequence_of
from scanengine.shapecheck.errors import MissingInputError
from scanengine.shapecheck.faults import ACCESSES, Code
from scanengine.shapecheck.lineage import mark_source
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._shared import storage_of
from scanengine.tensor._variable import TensorVariable

Step = Callable[[list[TensorVariable], list[TensorVariable]], Returned]
"""Given the sequences' taps and the states' taps."""


@dataclass(frozen=True)
class LoopSpec:
    sequences: Sequence[Tapped]
    states: Sequence[Tapped | None]
    """An entry for each of the first outputs. Any further outputs are not fed back."""
    n_steps: Any = None
    backwards: bool = False
    equal_lengths: bool = False
    name: str | None = None
    truncate: int | None = None
    checkpoint: int | None = None
    listed: frozenset[Value] | None = None
    """If given, the only shared variables that the step may read."""


class Built(NamedTuple):
    stacked: list[TensorVariable]
    """Every output."""
    finals: dict[int, TensorVariable]
    """By output, the newest value of each state: its initial value if no step ran."""
    updates: Updates


def positive_or_none(number: Any, what: str) -> int | None:
    if number is None:
        return None
    is_integer = isinstance(number, numbers.Integral) and not isinstance(number, bool)
    if not is_integer or number < 1:
        raise (ValueError if is_integer else TypeError)(f"{what} must be a positive integer, not {number!r}")
    return int(number)


def build_loop(step: Step, spec: LoopSpec) -> Built:
    counted = checked_length(spec.sequences, spec.n_steps, equal_lengths=spec.equal_lengths)

    def attempt(kinds: Kinds) -> tuple[Sequence[TensorVariable], tuple[_TraceAttempt, Returned]]:
        trace = _TraceAttempt(spec, counted, kinds)
        with tracing(trace.traced):
            returned = step(trace.rows, [x for state in trace.states.values() for x in state.arguments])
        return returned.outputs, (trace, returned)

    starts = {
        index: StateDType.of(given.variable) for index, given in enumerate(spec.states) if given is not None
    }
    trace, returned = settle(starts, attempt)
    with tracing(trace.traced):
        loop = trace.close(returned)
    finals, stacked, steps = loop.run()

    def shown(value: Value, *, weak: bool = False) -> TensorVariable:
        return TensorVariable(mention(value, [counted]), weak=weak)

    states = trace.states
    newest = {
        at: shown(states[at].newest(finals[carry], steps), weak=states[at].kind.is_weak)
        for at, carry in trace.last_carries.items()
    }
    updates = Updates(
        zip(returned.updates, map(shown, finals[len(finals) - len(returned.updates) :]), strict=True)
    )
    return Built([shown(value) for value in stacked], newest, updates)


class _TraceAttempt:
    """The parameters of one attempt at tracing the step."""

    def __init__(self, spec: LoopSpec, counted: Value, kinds: Kinds) -> None:
        self.spec = spec
        self.length = maximum(counted.as_size(), 0)
        self.scope = Scope()
        self.step = step_parameter(self.scope)
        self.traced = TracedLoop(spec.name, self.step, self.length)
        self.sequences = []
        for tapped in spec.sequences:
            for source in tap_sources(tapped, self.length, backwards=spec.backwards):
                self.sequences.append(sequence_of(self.scope, mention(source, [counted])))
                self.sequences[-1].row.name = tapped.variable.name
                mark_source(self.sequences[-1].row, self.sequences[-1].source)
        self.rows = [TensorVariable(sequence.row) for sequence in self.sequences]
        self.states = {
            index: self._state(index, given, kinds[index])
            for index, given in enumerate(spec.states)
            if given is not None
        }
        self.last_carries: dict[int, int] = {}
        self._begun = watermark()

    def _state(self, index: int, given: Tapped, kind: StateDType) -> State:
        title = titled("state", given.variable.name or given.label, index)
        return State(given, self.step, title, kind, truncated=self.spec.truncate is not None)

    def close(self, returned: Returned) -> Scan:
        carries: list[Carry] = []
        outputs = [output._value for output in returned.outputs]
        for index, state in self.states.items():
            outputs[index], more = state.advance(returned.outputs[index])
            carries += more
            self.last_carries[index] = len(carries) - 1
        for variable, new in returned.updates.items():
            shared, title = variable._value, titled("shared variable", variable.name)
            value = as_state(title, new, shared, Code.UPDATE)
            carries.append(Carry(parameter(self.scope, *shared.type, name=shared.name), shared, value))
        spec = self.spec
        stop = None if returned.stop is None else _condition(returned.stop._value)
        loop = Scan(
            self.step,
            self.length,
            tuple(carries),
            tuple(self.sequences),
            tuple(map(Stack, outputs)),
            stop,
            name=spec.name,
        )
        self._check_listed(loop)
        loop = self._reading_updates(loop, carries[len(carries) - len(returned.updates) :])
        stacks = tuple(
            Stack(_with_fixed_shape(loop, index, stack.value)) for index, stack in enumerate(loop.stacks)
        )
        return replace(
            loop,
            stacks=stacks,
            truncate=spec.truncate,
            checkpoint=spec.checkpoint,
            may_stack=spec.checkpoint != 1,
            is_batch=spec.name == MEMBERS,
        )

    def _is_new(self, value: Value) -> bool:
        return value.node.serial > self._begun

    def _check_listed(self, loop: Scan) -> None:
        if (listed := self.spec.listed) is None:
            return
        nodes = ancestors(loop.step_results(), lambda value: value not in listed)
        reads = {x: inputs_read(node) for node in nodes for x in node.outputs}
        for value in reachable(loop.step_results(), reads) - listed:
            if (storage := storage_of(value)) and storage.default_update is None:
                title = f"shared variable `{value.name}`" if value.name else f"the shared variable {value!r}"
                raise MissingInputError(f"the step reads {title}, which strict=True wants in non_sequences")

    def _reading_updates(self, loop: Scan, updated: Sequence[Carry]) -> Scan:
        """Have the step read each shared variable that it updates from that variable's carry."""
        if not updated:
            return loop
        rebuilder = Rebuilder(values={carry.initial: carry.current for carry in updated}, enter=self._is_new)
        rebuilder.run(loop.step_results())
        return replace(
            loop,
            carries=tuple(carry._replace(next=rebuilder.value(carry.next)) for carry in loop.carries),
            stacks=tuple(Stack(rebuilder.value(stack.value)) for stack in loop.stacks),
            stop=loop.stop and rebuilder.value(loop.stop),
        )


def _condition(value: Value) -> Value:
    checks = Checks("until", value)
    if any(size != 1 for size in value.shape):
        checks.refuse(Code.RANK)
    return cast(reshape(value, ()), BOOL)


def _with_fixed_shape(loop: Scan, index: int, output: Value) -> Value:
    """`output`, demanded to keep the shape that it has at the first step, where that is not certain."""
    if not varies(output.shape, loop.scope):
        return output

    def without_access_checks(node: Node) -> Value | None:
        # The loop makes them itself, if it runs at all.
        is_access = isinstance(node.op, Require) and node.op.obligation.code in ACCESSES
        return node.inputs[0] if is_access else None

    first = {loop.step: from_size(0), **{carry.current: carry.initial for carry in loop.carries}}
    first |= {sequence.row: take_row(sequence.source, 0) for sequence in loop.sequences}
    at_first_step = Rebuilder(without_access_checks, values=first, enter=loop.encloses)
    at_first_step.run(scalars_in(output.shape))
    shape = tuple(maximum(size, 0) for size in at_first_step.sizes(output.shape))
    checks = Checks(f"output {index}" if loop.name != MEMBERS else f"result {index} of vmap", output)
    checks.same_shape(output.shape, shape, Code.OUTPUT_VARIES)
    return checks.attach(assume(output, shape))
