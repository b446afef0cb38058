"""`scan`: the step is recorded once, and later calls check that the recording still holds.

They compare a snapshot of all that the step can read. Failing that, they run its Python against a script.
"""

from __future__ import annotations

import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import scanengine as se
from scanengine._frontend import Code, current_origin, new_lock, pytrees, report
from scanengine.torch._errors import refusal
from scanengine.torch._heap import Heap, closed_over
from scanengine.torch._modes import modes, outside_the_compiler, refuse_transforms, settings
from scanengine.torch._record.python_state import numbers_named_by, reachable_state, refuse_hooks
from scanengine.torch._record.recording import NewModules, is_tracing, record, stand_in_for
from scanengine.torch._record.script import Script
from scanengine.torch._record.snapshot import AttributeGuards, StepSnapshot
from scanengine.torch._step import RecordedStep, Unsettled

_MAX_EAGER_STEPS = 3
_MAX_REMEMBERED = 256
_CARRY_IT = "keep what changes in the state or pass it in `xs`, and return what it collects as its output"


class _Shortcut(NamedTuple):
    """What every call with one snapshot does, with no need to run the step's Python."""

    step: RecordedStep
    sources: list[tuple[int, int]]
    """For each tensor that the loop reads, its positions among the step's inputs and in the snapshot."""
    length: int
    of_state: pytrees.Structure | None
    of_output: pytrees.Structure | None
    guards: AttributeGuards

    def run(self, tensors: Sequence[Tensor]) -> tuple[Any, Any]:
        states, stacked = self.step.run({at: tensors[source] for at, source in self.sources}, self.length)
        return pytrees.unflatten(self.of_state, states), pytrees.unflatten(self.of_output, stacked)


_scripts: OrderedDict[Hashable, tuple[Script, RecordedStep]] = OrderedDict()
_shortcuts: OrderedDict[Hashable, _Shortcut | None] = OrderedDict()
_recording = new_lock()


@outside_the_compiler
def scan(
    step: Callable[[Any, Any], Any],
    init: Any,
    xs: Any,
    length: int | None,
    reverse: bool,
    checkpoint: int | None,
) -> tuple[Any, Any]:
    refuse_transforms()
    call = step, init, xs, length, reverse, checkpoint
    if is_tracing() or (snapshot := StepSnapshot.of(call)) is None:
        return _Scan(*call).run()
    key = snapshot.key, modes(), settings()
    if (shortcut := _shortcuts.get(key)) and shortcut.guards.hold():
        return shortcut.run(snapshot.tensors)
    results = (loop := _Scan(*call)).run()
    if loop.followed and key not in _shortcuts and snapshot.is_unchanged_in(StepSnapshot.of(call)):
        with _recording:
            _remember(_shortcuts, key, loop.shortcut(snapshot))
    return results


class _Scan:
    """Steps run eagerly until the state's types have settled. So does the first, if it changes a module."""

    def __init__(
        self, step: Callable[..., Any], init: Any, xs: Any, length: int | None, reverse: bool, checkpoint: Any
    ) -> None:
        if checkpoint is not None and (isinstance(checkpoint, bool) or operator.index(checkpoint) < 1):
            raise ValueError(f"checkpoint must be a positive integer, not {checkpoint!r}")
        self._step, self._reverse, self._checkpoint = step, bool(reverse), checkpoint
        self._states, self._of_state = pytrees.flatten(init)
        self._sequences, self._of_row = pytrees.flatten(xs)
        _check_leaves("init", self._states, (Tensor, int, float))
        _check_leaves("xs", self._sequences, Tensor)
        self._left = _length_of(self._sequences, length)
        self._has_tensor_options = any(isinstance(x, Tensor) for x in (length, reverse, checkpoint))
        self._of_output: Any = None
        self._eager: list[list[Tensor]] = []
        self._modules: list[torch.nn.Module] = []
        self.followed: tuple[Script, RecordedStep, dict[int, Tensor]] | None = None
        """The script, its step and that step's inputs, if no step was recorded or ran eagerly."""

    def run(self) -> tuple[Any, Any]:
        stacked = None
        if is_tracing():  # the outer recording will find the loop
            while self._left:
                self._eager_step()
        while stacked is None and (self._left or not self._eager):
            try:
                stacked = self._compiled_steps()
            except NewModules as found:
                self._modules += found.modules
            except Unsettled:
                if len(self._eager) == _MAX_EAGER_STEPS:
                    what = (
                        "a step that keeps changing a Python value, "
                        "or the types or the number of the tensors that it hands on"
                    )
                    raise refusal(what, current_origin(), _CARRY_IT) from None
                self._eager_step()
        outputs = self._with_eager_outputs(stacked) if self._eager else stacked or ()
        return pytrees.unflatten(self._of_state, self._states), pytrees.unflatten(self._of_output, outputs)

    def shortcut(self, snapshot: StepSnapshot) -> _Shortcut | None:
        """After a call that `followed` a script, if any call with an equal `snapshot` would too."""
        assert self.followed is not None
        if self._has_tensor_options:  # a snapshot has their types, and not their values
            return None
        script, step, tensors = self.followed
        positions = {id(x): at for at, x in enumerate(snapshot.tensors)}
        guards = snapshot.guards(script.operations)
        if guards is None or not all(id(x) in positions for x in tensors.values()):
            return None
        sources = [(at, positions[id(x)]) for at, x in tensors.items()]
        return _Shortcut(step, sources, self._left, self._of_state, self._of_output, guards)

    def _with_eager_outputs(self, stacked: Sequence[Tensor] | None) -> list[Tensor]:
        order = -1 if self._reverse else 1
        first = list(map(torch.stack, zip(*self._eager[::order], strict=True)))
        return [torch.cat(pair[::order]) for pair in zip(first, stacked, strict=True)] if stacked else first

    def _call(self, states: Sequence[Any], rows: Sequence[Tensor]) -> tuple[Any, ...]:
        """The leaves of the new state, then those of the output."""
        state = pytrees.unflatten(self._of_state, states)
        returned = self._step(state, pytrees.unflatten(self._of_row, rows))
        if not isinstance(returned, (tuple, list)) or len(returned) != 2:
            raise TypeError(
                f"the step must return a pair (state, output), but returned {pytrees.outline(returned)}; "
                "the output may be None"
            )
        if (advanced := pytrees.leaves_like(self._of_state, returned[0])) is None:
            raise TypeError(
                f"the state starts as {pytrees.outline(state)}, "
                f"but the step returned {pytrees.outline(returned[0])}"
            )
        outputs, self._of_output = pytrees.flatten(returned[1])
        return tuple(_as_tensors([*advanced, *outputs]))

    def _eager_step(self) -> None:
        rows = [x[self._left - 1 if self._reverse else len(self._eager)] for x in self._sequences]
        returned, count = self._call(self._states, rows), len(self._states)
        self._check_shapes([x.shape for x in returned])
        self._states = list(returned[:count])
        self._eager.append([y.clone() for y in returned[count:]])
        self._left -= 1

    def _compiled_steps(self) -> Sequence[Tensor]:
        states = _as_tensors(self._states)
        if self._left and not all(map(operator.is_, states, self._states)):
            raise Unsettled  # a Python number takes the type that the step gives it
        with _recording:
            heap = Heap((*reachable_state(self._step), *self._modules))
            refuse_hooks(heap.modules)
            key = self._key(heap, states)
            if (known := _scripts.get(key)) and (tensors := self._follow(known[0], heap)) is not None:
                step = known[1]
                self.followed = (*known, tensors) if self._left and not self._eager else None
            else:
                step, tensors, heap = self._record(key, states)
        if not self._left:
            return [
                torch.empty((0, *y.shape), dtype=y.dtype, device=y.device)
                for y in step.returned[len(states) :]
            ]
        rest = self._sequences
        if done := len(self._eager):
            rest = [x[:-done] if self._reverse else x[done:] for x in rest]
        tensors.update(enumerate(states + rest))
        self._states, stacked = step.run(tensors, self._left, heap)
        return stacked

    def _key(self, heap: Heap, states: list[Tensor]) -> Hashable:
        """The script's key in the cache, which covers everything that following it does not check."""
        return (
            _identity(self._step),
            *map(id, heap.modules[:1]),
            *[x.training for x in heap.modules],
            *[(x.shape, x.dtype, x.device) for x in states],
            *[(x.shape[1:], x.dtype, x.device, x.requires_grad) for x in self._sequences],
            (self._of_state, self._of_row, self._reverse, self._checkpoint),
            modes(),
            settings(),
        )

    def _follow(self, script: Script, heap: Heap) -> dict[int, Tensor] | None:
        """The tensors that the step captures, if it does as `script` says and changes no Python object."""
        count, before = len(self._states), heap.entries()
        try:
            captured = script.follow(lambda given: self._call(given[:count], given[count:]))
        finally:
            has_changed = heap.restore(before)
        return None if has_changed else captured

    def _record(self, key: Hashable, states: list[Tensor]) -> tuple[RecordedStep, dict[int, Tensor], Heap]:
        """The step, its inputs by position, and the heap that they are positions in."""
        rows = [x[0] if self._left else x.new_zeros(x.shape[1:]) for x in self._sequences]
        given = [
            *(stand_in_for(x, is_active=torch.is_grad_enabled() and x.is_floating_point()) for x in states),
            *(stand_in_for(row, is_active=row.requires_grad) for row in rows),
        ]
        heap, count = Heap((given, *reachable_state(self._step), *self._modules)), len(states)
        numbers = numbers_named_by(self._step)
        recording = record(
            lambda: self._call(given[:count], given[count:]),
            heap,
            self._step,
            is_retry=bool(self._modules),
            scripted=len(given),
        )
        tensors = {at: each.tensor(heap) for at, each in enumerate(recording.inputs)}
        if recording.script and self._left > 1 and numbers != numbers_named_by(self._step):
            self._check_repeats(recording.script, heap, tensors)
        step = RecordedStep(recording, heap, count, len(rows))
        if self._left:
            self._check_settled(step, states)
            step.build_loop(reverse=self._reverse, checkpoint=self._checkpoint)
            if recording.script and not step.has_effects:
                _remember(_scripts, key, (recording.script, step))
        return step, tensors, heap

    def _check_repeats(self, script: Script, heap: Heap, tensors: dict[int, Tensor]) -> None:
        """A step may keep a count or a log, but the next step must not depend on it."""
        count = len(self._states)
        with heap.holding(heap.tensors):
            captured = script.follow(lambda given: self._call(given[:count], given[count:]))
        if captured is None or any(x is not tensors[at] for at, x in captured.items()):
            what = "a step that changes a Python variable on which the next step depends"
            raise refusal(what, current_origin(), _CARRY_IT)

    def _check_settled(self, step: RecordedStep, states: Sequence[Tensor]) -> None:
        self._check_shapes([y.shape for y in step.returned])
        pairs = zip(states, step.returned, strict=False)
        if any((x.dtype, x.device) != (y.dtype, y.device) for x, y in pairs):
            raise Unsettled
        if step.has_effects and not self._eager:  # the first step may meet tensors that others hold too
            raise Unsettled

    def _check_shapes(self, shapes: Sequence[Sequence[int]]) -> None:
        for name, state, shape in zip(
            pytrees.paths(self._of_state, "init"), self._states, shapes, strict=False
        ):
            if isinstance(state, Tensor) and (both := (tuple(state.shape), tuple(shape)))[0] != both[1]:
                text = f"the state `{name}` has shape {both[0]}, but the step returns {both[1]} for it"
                raise _shape_error(Code.STATE, text, both)


def _remember(cache: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> None:
    cache[key] = value
    if len(cache) > _MAX_REMEMBERED:
        cache.popitem(last=False)


def _identity(step: Any) -> Hashable:
    """A hint of which script to try. It tells apart layers that share code but close over other numbers."""
    if not isinstance(step, types.FunctionType):
        return id(getattr(step, "__func__", step)), id(getattr(step, "__self__", None))
    return id(step.__code__), *[x for x in closed_over(step) if type(x) in (bool, int, float, str)]


def _check_leaves(name: str, leaves: Sequence[Any], kinds: Any) -> None:
    for x in leaves:
        if not isinstance(x, kinds):
            raise TypeError(f"`{name}` must be a pytree of tensors, but holds a {type(x).__name__}")


def _as_tensors(leaves: Sequence[Any]) -> list[Tensor]:
    return [x if isinstance(x, Tensor) else torch.tensor(x) for x in leaves]


def _length_of(sequences: Sequence[Tensor], length: int | None) -> int:
    lengths = [x.shape[0] if x.ndim else None for x in sequences]
    lengths += [] if length is None else [operator.index(length)]
    if not lengths:
        raise ValueError("scan needs a sequence or a length, to know how many steps to run")
    first = lengths[0]
    if first is not None and first >= 0 and lengths.count(first) == len(lengths):
        return int(first)
    shapes = tuple(tuple(x.shape) for x in sequences)
    if None in lengths:
        raise _shape_error(Code.RANK, "a sequence of shape () has no axis to run along", shapes)
    if len(distinct := dict.fromkeys(lengths)) > 1:
        text = f"the sequences must have one length, but have {' and '.join(map(str, distinct))}"
        raise _shape_error(Code.SEQUENCE_LENGTHS, text, shapes)
    raise _shape_error(Code.N_STEPS, f"length cannot be negative, but is {length}", ())


def _shape_error(code: Code, text: str, shapes: Any) -> se.ShapeError:
    origin = current_origin()
    return se.ShapeError(
        report(f"[{code.value}] {text}", origin), code.value, "build", (), shapes, origin.user_frames()
    )
