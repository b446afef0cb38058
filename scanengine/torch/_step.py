"""One recorded step of `scan`, as a loop of any length."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from scanengine.torch._heap import Heap, entries_of
from scanengine.torch._ir import (
    FLIP,
    AtenBuilder,
    AtenCarry,
    AtenLoop,
    AtenValue,
    Rows,
    free_values,
    live_statements,
)
from scanengine.torch._lowering.region import CompiledRegion
from scanengine.torch._lowering.support import first_refusal, hoist_unsupported
from scanengine.torch._plan import as_recorded, fold_constants, write_back
from scanengine.torch._record.effects import Computed, Existing, Fresh, Items, Recipe, Verbatim
from scanengine.torch._record.python_state import plain_part
from scanengine.torch._record.recording import Recording
from scanengine.torch._replay import EagerCall
from scanengine.torch._rolling.decompose import decomposed
from scanengine.torch._rolling.roll import roll

_ANY_LENGTH = (1 << 61) - 1
"""Stands for the length. No other size is near this prime or a multiple of it, so none is taken for it."""


class Unsettled(Exception):
    """The step changes a Python value, or the types or the number of its tensors, so it must run eagerly."""


class RecordedStep:
    """The heap's first tensors are the `states`, then the `rows`. The step returns the new states first."""

    def __init__(self, recording: Recording, heap: Heap, states: int, rows: int) -> None:
        self._builder = AtenBuilder()
        self._recording, self._inputs = recording, recording.inputs
        self._states, self._rows = states, rows
        self._tensor_at = {heap.positions[id(x)]: at for at, x in enumerate(heap.tensors)}
        assert isinstance(recording.result, Items)
        recipes = recording.result.items
        self.returned = list(map(self._value, recipes))
        self._next = dict(enumerate(self.returned[:states]))
        """By position among the inputs, the next value of each that is carried."""
        self._rebound = self._rebindings(heap)
        self._next |= self._rebound
        self._written = [at for at, each in enumerate(self._inputs) if each.final]
        self._written_in_place = [
            at for at in self._written if at >= states or recipes[at] == self._existing(at)
        ]
        """The inputs that the step writes and does not replace, so that they must hold their last value."""
        self.has_effects = bool(self._written or recording.changes)

    def _existing(self, at: int) -> Existing:
        return Existing(next(position for position, tensor in self._tensor_at.items() if tensor == at))

    def _value(self, recipe: Recipe) -> AtenValue:
        if isinstance(recipe, Existing):
            given = self._inputs[self._tensor_at[recipe.position]]
            return given.final or given.value
        assert isinstance(recipe, Computed)
        value, path, _, _ = self._recording.outputs[recipe.position]
        for view in path:
            value = view.read(self._builder, value)
        return value

    def _rebindings(self, heap: Heap) -> dict[int, AtenValue]:
        """The new value for each tensor that the step replaces in a module."""
        found: defaultdict[int, list[Recipe]] = defaultdict(list)
        for container, keys, entries in self._recording.changes:
            old = entries_of(heap.containers[container].items)
            if keys != list(old):
                raise Unsettled
            for key, recipe in entries.items():
                for tensor, successor in _paired(old[key], recipe):
                    found[heap.positions[id(tensor)]].append(successor)
        rebound = {}
        for position, recipes in found.items():
            at, places = self._tensor_at[position], 1 + heap.structure.count(position)
            if len(recipes) != places or len(set(recipes)) > 1 or self._inputs[at].final:
                raise Unsettled
            new, old_tensor = self._value(recipes[0]), heap.tensors[at]
            is_active = (
                isinstance(recipes[0], Computed) and self._recording.outputs[recipes[0].position].is_active
            )
            if not _is_like(new, self._inputs[at].value) or is_active > old_tensor.requires_grad:
                raise Unsettled
            rebound[at] = new
        return rebound

    def build_loop(self, *, reverse: bool, checkpoint: int | None) -> None:
        """Raises a `CompileError` if the engine cannot run the step."""
        inputs, site = self._inputs, self._builder.site
        of_rows = range(self._states, self._states + self._rows)
        following = {at: final for at in self._written if at not in of_rows and (final := inputs[at].final)}
        following |= self._next
        if any(each.final and each.is_tracked and not each.was_active for each in inputs[of_rows.stop :]):
            raise Unsettled
        carries = [AtenCarry(inputs[at].value, x.like(), x, x.like()) for at, x in following.items()]
        written_rows = [final for at in of_rows if (final := inputs[at].final)]
        sequences = [Rows(inputs[at].value, _whole(inputs[at].value)) for at in of_rows]
        outputs = [Rows(y, _whole(y)) for y in (*self.returned[self._states :], *written_rows)]
        loop = AtenLoop(_ANY_LENGTH, [], carries, sequences, outputs, site, checkpoint)
        calls = live_statements([*self._recording.calls, *self._builder.statements], loop.step_results)
        self._constants = dict(self._recording.constants)
        hoisted, calls = hoist_unsupported(decomposed(calls), loop.parameters)
        self._hoisted = [(call, EagerCall(call)) for call in hoisted]
        body = fold_constants(roll(calls, loop.step_results, is_step=True), self._constants)
        loop.body = live_statements(body, loop.step_results)
        if reason := first_refusal(loop.body):
            raise reason
        before, after = AtenBuilder(site), AtenBuilder(site)
        sources = {each.value: at for at, each in enumerate(inputs)}
        sources |= {carry.initial: at for at, carry in zip(following, carries, strict=True)}
        sources |= {each.whole: at for at, each in zip(of_rows, sequences, strict=True)}
        stacked = [each.whole for each in outputs]
        if reverse:
            loop.sequences = [Rows(row, before.value(FLIP, (x, [0]), x.like())) for row, x in sequences]
            stacked = [after.value(FLIP, (y, [0]), y.like()) for y in stacked]
        self._carried = list(following)
        statements = [*before.statements, loop, *after.statements]
        self._region = CompiledRegion(statements, [*(carry.final for carry in carries), *stacked])
        self._region.lower()
        self._given = [(x, sources[x]) for x in free_values(hoisted, self._region.operands) if x in sources]
        # Drop what would keep this call's tensors alive in the cache.
        self._inputs = [each._replace(source=0) for each in inputs]
        del self._recording, self._builder

    def run(
        self, tensors: Mapping[int, Tensor], length: int, heap: Heap | None = None
    ) -> tuple[list[Tensor], Sequence[Tensor]]:
        """The final states and the stacked outputs. `tensors` has each input, and whole sequences.

        Only a step that `has_effects` needs the `heap`.
        """
        inputs, region, values = self._inputs, self._region, dict(self._constants)
        for x, at in self._given:
            values[x] = tensors[at].clone() if at in self._written_in_place else tensors[at]
        with as_recorded(has_gradient=False):
            for call, replay in self._hoisted:
                values.update(zip(call.results, replay.run([values[x] for x in call.operands]), strict=True))
            results = region.run([values[x] for x in region.operands], length)
        if not self.has_effects:
            return list(results[: self._states]), results[self._states :]
        count = len(self._carried) + len(self.returned) - self._states
        finals = dict(zip(self._carried, results, strict=False))
        written_rows = iter(results[count:])
        for at in self._written_in_place:
            write_back(tensors[at], inputs[at], finals[at] if at in finals else next(written_rows))
            finals[at] = tensors[at]
        if self._rebound:
            assert heap is not None
            heap.replace([finals[at] if at in self._rebound else x for at, x in enumerate(heap.tensors)])
        return [finals[at] for at in range(self._states)], results[len(self._carried) : count]


def _whole(row: AtenValue) -> AtenValue:
    return row.like((_ANY_LENGTH, *row.shape))


def _is_like(a: AtenValue, b: AtenValue) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _paired(old: Any, new: Recipe) -> Iterator[tuple[Tensor, Recipe]]:
    """The tensors in `old`, each with what takes its place."""
    items: Sequence[tuple[Any, Recipe]] | None = None
    if isinstance(old, torch.Tensor) and isinstance(new, Computed | Existing):
        yield old, new
        return
    if isinstance(new, Items) and isinstance(old, tuple) and len(old) == len(new.items):
        items = list(zip(old, new.items, strict=True))
    elif isinstance(new, Fresh) and type(old) is type(new.blank) and not new.attributes:
        entries = entries_of(old)
        items = (
            [(entries[key], x) for key, x in new.items.items()] if list(entries) == list(new.items) else None
        )
    elif isinstance(new, Verbatim) and not Heap(old).tensors:
        items = [] if plain_part(old) == plain_part(new.value) else None
    if items is None:
        raise Unsettled
    for pair in items:
        yield from _paired(*pair)
