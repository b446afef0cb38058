"""Tracing: running the user's code once, undoing its effects, and keeping a program that does the same."""

from __future__ import annotations

import gc
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from scanengine._frontend import Origin, without_full_collections
from scanengine.torch._errors import refusal
from scanengine.torch._heap import Heap, entries_of, format_path, keys_of
from scanengine.torch._ir import AtenCall, AtenValue
from scanengine.torch._record.effects import Change, Recipe, RecipeWriter
from scanengine.torch._record.functions import current_recorder, intercepting_functions
from scanengine.torch._record.memory import Alias, Path
from scanengine.torch._record.python_calls import PythonCalls
from scanengine.torch._record.python_state import (
    Generators,
    Variables,
    first_line_after_which,
    plain_part,
    refusal_of_draw,
    refuse_hooks,
)
from scanengine.torch._record.recorder import Recorder, random_state
from scanengine.torch._record.script import Script, is_following
from scanengine.torch._record.shape_errors import shape_error
from scanengine.torch._sites import NOWHERE


class RecordedInput(NamedTuple):
    value: AtenValue
    source: int | Tensor
    """A position among the heap's tensors, or one that the code found by itself, as a global."""
    final: AtenValue | None
    """What it holds in the end, if it is written."""
    was_active: bool
    is_tracked: bool
    """Whether `final` has a history of its own."""
    is_versioned: bool
    is_detached: bool

    def tensor(self, heap: Heap) -> Tensor:
        return heap.tensors[self.source] if isinstance(self.source, int) else self.source


class RecordedOutput(NamedTuple):
    """Outputs with equal `memory` are views of one tensor. For the input at position i it is ``-1 - i``."""

    value: AtenValue
    path: Path
    memory: int
    is_active: bool


@dataclass
class Recording:
    calls: list[AtenCall]
    inputs: list[RecordedInput]
    constants: dict[AtenValue, Tensor]
    outputs: list[RecordedOutput]
    result: Recipe
    changes: list[Change]
    script: Script | None = None

    @property
    def needed(self) -> list[AtenValue]:
        return [*(each.value for each in self.outputs), *(each.final for each in self.inputs if each.final)]


class NewModules(Exception):
    """The code used modules that the heap did not hold. With them among its roots, it can be recorded."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        self.modules = modules


class _Interior(torch.autograd.Function):  # type: ignore[misc]
    """The same memory, in a tensor that is no leaf, so that it may be written in place."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        return x.data

    @staticmethod
    def backward(context: Any, _: Tensor) -> None:
        return None


def is_tracing() -> bool:
    """Whether the code is being recorded or compared with a script. A loop inside it then runs in Python."""
    return current_recorder.get() is not None or is_following.get()


def stand_in_for(tensor: Tensor, *, is_active: bool | None = None) -> Tensor:
    """A new tensor on the same memory, to record with.

    It tells an argument apart from a global that is the same tensor, and keeps autograd's record of any write
    off the original.
    """
    with torch.inference_mode(False), torch.enable_grad():
        stand_in = tensor.data
        if tensor.requires_grad if is_active is None else is_active:
            stand_in = (stand_in.clone() if stand_in.is_inference() else stand_in).requires_grad_()
            stand_in = stand_in if tensor.is_leaf and is_active is None else _Interior.apply(stand_in)
    vars(stand_in).update(vars(tensor))
    return stand_in


def record(
    run: Callable[[], Any], heap: Heap, fn: Any, *, is_retry: bool, scripted: int | None = None
) -> Recording:
    """`run` calls the user's `fn`, with arguments that it finds in the heap.

    If those are the heap's first `scripted` tensors, the recording comes with a `Script` where it can.

    Raises
    ------
    CompileError
        If no program could be relied on to do the same.
    NewModules
        If the heap is incomplete. At a retry, other modules are taken to be made anew by each call.
    """
    refuse_hooks(heap.modules)
    owned = {id(x) for module in heap.modules for x in module._parameters.values()}
    stand_ins = [x if id(x) in owned else stand_in_for(x) for x in heap.tensors]
    generators, unlisted, variables = Generators(heap.generators), _UnlistedModules(heap), Variables(fn)
    with without_full_collections(), _Sandbox(heap, stand_ins, scripted) as sandbox:
        with unlisted:
            result = sandbox.run(run)
        recording, changed = sandbox.finish(result), sandbox.changed_attribute()
        has_drawn, reason = generators.have_drawn(), sandbox.recorder.refusal
    del result, sandbox
    generators.restore()
    if reason:
        raise reason

    def blame(holds: Callable[[_Sandbox], Any]) -> Origin:
        with _Sandbox(heap, stand_ins, None) as again:
            origin = first_line_after_which(lambda: bool(holds(again)), lambda: again.run(run))
        generators.restore()
        return origin

    if has_drawn:
        raise refusal_of_draw(blame(lambda _: generators.have_drawn()))
    if changed:
        way_out = "change it outside the call, or keep it in a tensor, as with register_buffer"
        raise refusal(f"a change to {changed}", blame(_Sandbox.changed_attribute), way_out)
    if variables.have_changed():
        what = "a new tensor in a global or a nonlocal variable, where later calls would not look"
        variables = Variables(fn)
        origin = blame(lambda _: variables.have_changed())
        raise refusal(what, origin, "return it, or keep it in an attribute of a module")
    if not is_retry and (modules := unlisted.survivors()):
        raise NewModules(modules)
    return recording


class _UnlistedModules:
    """Notices the modules that are called though the heap does not hold them, and undoes what they do."""

    def __init__(self, heap: Heap) -> None:
        self._known, self._undo = set(heap.positions), ExitStack()
        self._found: list[weakref.ref[torch.nn.Module]] = []

    def __enter__(self) -> None:
        self._undo.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(self._notice))

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def _notice(self, module: torch.nn.Module, _: Any) -> None:
        if id(module) not in self._known and current_recorder.get() is not None:
            heap = Heap(module)
            self._known.update(heap.positions)
            self._undo.enter_context(heap.holding(heap.tensors))
            self._found.append(weakref.ref(module))

    def survivors(self) -> list[torch.nn.Module]:
        """Without those that the code made for the moment, as in ``nn.ReLU()(x)``."""
        if any(reference() is not None for reference in self._found):
            gc.collect(1)
        return [module for reference in self._found if (module := reference()) is not None]


class _Sandbox:
    """On leaving, all that the code has changed is as it was."""

    def __init__(self, heap: Heap, stand_ins: Sequence[Tensor], scripted: int | None) -> None:
        self._heap, self._stand_ins, self._scripted = heap, stand_ins, scripted
        self._undo = ExitStack()

    def __enter__(self) -> _Sandbox:
        self._undo.enter_context(self._heap.holding(self._stand_ins))
        self._before = self._heap.entries()
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def run(self, run: Callable[[], Any]) -> Any:
        recorder = self.recorder = Recorder(sys._getframe())
        calls = self._calls = PythonCalls(recorder, keeps_events=self._scripted is not None)
        recorder.random_state = random_state()
        self._undo.callback(self._restore, recorder.random_state)
        for stand_in in self._stand_ins:
            recorder.alias(stand_in)

        def forget(tensor: Tensor) -> None:  # no backward pass follows, so nothing need be kept
            if alias := recorder.known_alias(tensor):
                alias.memory.root.is_saved = True

        try:
            with (
                intercepting_functions(recorder),
                saved_tensors_hooks(forget, _no_backward),
                _casting_afresh(),
                calls,
                recorder,
            ):
                return run()
        except Exception as error:
            if calls.failure and calls.failure.error is error and (found := shape_error(*calls.failure)):
                raise found from None
            if recorder.refusal:
                raise recorder.refusal from error
            raise

    def _restore(self, states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])
        for device, state in enumerate(states[1:]):
            torch.cuda.set_rng_state(state, device)
        for external in self.recorder.externals.values():
            if external.backup is not None and external.backup.shape == external.tensor.shape:
                external.tensor.data.copy_(external.backup)
            if external.tensor.requires_grad and not external.was_active:
                external.tensor.detach_()

    def changed_attribute(self) -> str | None:
        """The first plain attribute of a module that is not as it was."""
        for container, old in zip(self._heap.containers, self._before, strict=True):
            new = entries_of(container.items) if container.is_in_module else old
            for key in {**old, **new}:
                before, after = old.get(key), new.get(key)
                if before is not after and plain_part(before) != plain_part(after):
                    keys = keys_of((container.path, key, container.holds_attributes))
                    first = next(at for at, (_, is_attribute) in enumerate(keys) if is_attribute)
                    return f"the plain attribute `{format_path('', keys[first:])[1:]}` of a module"
        return None

    def finish(self, result: Any) -> Recording:
        recorder, writer = self.recorder, RecipeWriter(self._heap, self._stand_ins)
        recorder.check_random_state()
        recipe, changes = writer.recipe(result), list(writer.changes(self._before))
        outputs = list(self._outputs(list(map(recorder.checked_alias, writer.tensors))))
        for x in writer.hidden:
            recorder.builder.site = NOWHERE
            recorder.refuse(
                f"a call that returns or leaves behind tensors inside a {type(x).__name__}",
                "keep them in tuples, lists, dicts or plain objects",
            )
        for tensor, value, memory, site in recorder.borrowed:
            if memory.writes or not torch.equal(tensor.nan_to_num(), recorder.constants[value].nan_to_num()):
                recorder.builder.site = site
                recorder.refuse(
                    "a write to memory that a tensor shares with a NumPy array", "use torch.tensor"
                )
        inputs = list(self._inputs())
        recording = Recording(
            recorder.builder.statements, inputs, recorder.constants, outputs, recipe, changes
        )
        if self._calls.events is not None and not recorder.has_hidden_calls:
            outside = [external.tensor for external in recorder.externals.values()]
            recording.script = Script.of(self._calls.events, result, outside, self._scripted or 0)
        return recording

    def _outputs(self, aliases: Sequence[Alias]) -> Iterator[RecordedOutput]:
        numbers = {memory: -1 - at for at, memory in enumerate(self.recorder.externals)}
        sharers = Counter([*numbers, *(alias.memory for alias in aliases)])
        for at, alias in enumerate(aliases):
            memory, path = alias.memory, alias.path
            if sharers[memory] > 1 and not any(
                isinstance(x, AtenValue) for view in path for x in view.arguments
            ):
                yield RecordedOutput(memory.read(), path, numbers.setdefault(memory, at), memory.is_active)
            else:
                yield RecordedOutput(alias.read(), (), at, memory.is_active)

    def _inputs(self) -> Iterator[RecordedInput]:
        positions = {id(stand_in): at for at, stand_in in enumerate(self._stand_ins)}
        for memory, external in self.recorder.externals.items():
            tensor, final = external.tensor, None if external.backup is None else memory.read()
            if tensor.is_leaf and tensor.requires_grad != external.was_active and not external.is_detached:
                tensor.requires_grad_(external.was_active)
                self.recorder.refuse(
                    "a change of an argument's or a parameter's requires_grad", "use detach()"
                )
            source = positions.get(id(tensor), tensor)
            is_tracked = tensor.grad_fn is not None
            yield RecordedInput(
                external.value,
                source,
                final,
                external.was_active,
                is_tracked,
                external.is_versioned,
                external.is_detached,
            )


def _no_backward(_: None) -> Tensor:
    raise RuntimeError("a tensor that was made while recording has no backward pass")


@contextmanager
def _casting_afresh() -> Iterator[None]:
    """Autocast keeps its casts of weights, and a recording would take an old one for a constant."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
