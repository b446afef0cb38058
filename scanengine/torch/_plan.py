"""A recording, ready to run on new tensors: regions for the engine, and calls that PyTorch makes again."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from scanengine.torch._heap import Heap, types_of
from scanengine.torch._ir import STACK, AtenCall, AtenValue, Statement
from scanengine.torch._lowering.partition import partition
from scanengine.torch._lowering.region import CompiledRegion
from scanengine.torch._record.effects import RecipeRunner
from scanengine.torch._record.recording import RecordedInput, Recording, stand_in_for
from scanengine.torch._replay import EagerCall
from scanengine.torch._rolling.complex_parts import split_complex
from scanengine.torch._rolling.roll import roll
from scanengine.torch._rolling.sink import sink_into_loops

_AS_IT_IS = nullcontext()


class ReplayPlan:
    def __init__(self, recording: Recording) -> None:
        self._constants, needed = dict(recording.constants), recording.needed
        statements = fold_constants(roll(split_complex(recording.calls, needed), needed), self._constants)
        self.parts = partition(sink_into_loops(statements, needed), needed)
        self._runs = [
            (part if isinstance(part, CompiledRegion) else EagerCall(part)).run for part in self.parts
        ]
        last_use = {x: at for at, part in enumerate(self.parts) for x in part.operands}
        last_use |= dict.fromkeys(needed, len(self.parts))
        self._dying: list[list[AtenValue]] = [[] for _ in range(len(self.parts) + 1)]
        for x, at in last_use.items():
            self._dying[at].append(x)
        self._constants = {x: tensor for x, tensor in self._constants.items() if x in last_use}
        self._inputs = recording.inputs
        self._read = [each for each in self._inputs if each.value in last_use]
        self._written = [each for each in self._inputs if each.final or each.is_detached]
        self._outputs, self._result, self._changes = recording.outputs, recording.result, recording.changes
        self._outside = [each.source for each in self._inputs if isinstance(each.source, Tensor)]
        self._outside_types = types_of(self._outside)
        self._has_gradient = any(each.is_active for each in self._outputs)

    def changed_types(self) -> Hashable | None:
        """The types of the tensors that the code found by itself, unless they are as they were recorded."""
        if not self._outside or (types := types_of(self._outside)) == self._outside_types:
            return None
        return types

    def suits(self, heap: Heap) -> bool:
        """False if a tensor that the plan writes now shares its memory with another."""
        if not self._written:
            return True
        memories = [_memory_of(each.tensor(heap)) for each in self._inputs]
        return all(memories.count(_memory_of(each.tensor(heap))) == 1 for each in self._written)

    def run(self, heap: Heap) -> Any:
        values = dict(self._constants)
        with as_recorded(self._has_gradient):
            for each in self._read:  # autograd may keep the old contents of one that is written
                values[each.value] = each.tensor(heap).clone() if each.final else each.tensor(heap)
            for part, run, dying in zip(self.parts, self._runs, self._dying, strict=False):
                results = run([values[x] for x in part.operands])
                values.update(zip(part.results, results, strict=True))
                for x in dying:
                    del values[x]
            outputs = self._finish(values, heap)
        runner = RecipeRunner(heap, outputs.__getitem__)
        result = runner.make(self._result)
        for change in self._changes:
            runner.apply(change)
        return result

    def _finish(self, values: dict[AtenValue, Tensor], heap: Heap) -> list[Tensor]:
        """Write the inputs, and give the outputs, which share memory just where they do in eager mode."""
        taken = {_memory_of(x) for x in (*self._constants.values(), *(x.tensor(heap) for x in self._read))}
        roots: dict[int, Tensor] = {}
        for value, _, memory, is_active in self._outputs:
            if memory >= 0 and memory not in roots:
                tensor = (values[value] if is_active else values[value].detach()).contiguous()
                roots[memory] = tensor.clone() if _memory_of(tensor) in taken else tensor
                taken.add(_memory_of(roots[memory]))
                if is_active and not tensor.requires_grad:  # all that had a gradient was overwritten
                    roots[memory] = stand_in_for(roots[memory], is_active=True)
        for each in self._written:
            write_back(each.tensor(heap), each, each.final and values[each.final])
        outputs = []
        for _, path, memory, _ in self._outputs:
            tensor = roots[memory] if memory >= 0 else self._inputs[-1 - memory].tensor(heap)
            for view in path:
                tensor = view.op.call(view.op.bind([tensor, *view.arguments], {}))
            outputs.append(tensor)
        return outputs


def fold_constants(statements: Sequence[Statement], constants: dict[AtenValue, Tensor]) -> list[Statement]:
    """Constant folding of stacks, such as that of a tensor which each step makes from a Python number."""
    kept: list[Statement] = []
    for call in statements:
        if isinstance(call, AtenCall) and call.op is STACK and all(x in constants for x in call.operands):
            with torch.inference_mode(False):
                [constants[call.results[0]]] = EagerCall(call).run([constants[x] for x in call.operands])
        else:
            kept.append(call)
    return kept


def as_recorded(has_gradient: bool) -> AbstractContextManager[Any]:
    """The modes for a replay: no autocast, whose casts were recorded, and gradients if results have any."""
    is_casting, needs_grad = torch._C._is_any_autocast_enabled(), has_gradient and not torch.is_grad_enabled()
    if not (is_casting or needs_grad):
        return _AS_IT_IS
    modes = ExitStack()
    if is_casting:
        modes.enter_context(torch._C._DisableAutocast())
    if needs_grad:
        modes.enter_context(torch.enable_grad())
    return modes


def write_back(tensor: Tensor, how: RecordedInput, final: Tensor | None) -> None:
    if how.is_detached:
        tensor.detach_()
    if final is not None and how.is_tracked:
        tensor.copy_(final)
    elif final is not None:
        (tensor.detach() if how.is_versioned else tensor.data).copy_(final.detach())


def _memory_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout is torch.strided else id(tensor)
