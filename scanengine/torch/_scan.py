"""`scan`: the step is recorded once for a call, or only checked against an earlier recording."""

from __future__ import annotations

import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

import scanengine as se
from scanengine._frontend import Code, current_origin, new_lock, pytrees, report
from scanengine.torch._errors import refusal
from scanengine.torch._heap import Heap, are_same, closed_over
from scanengine.torch._modes import modes, outside_the_compiler, refuse_transforms, settings
from scanengine.torch._record.functions import current_recorder
from scanengine.torch._record.python_state import reachable_state, refuse_hooks
from scanengine.torch._record.recording import NewModules, record, stand_in_for
from scanengine.torch._record.script import Script
from scanengine.torch._step import Step, Unsettled

_MAX_EAGER_STEPS = 3
_MAX_SCRIPTS = 256
_scripts: OrderedDict[Hashable, tuple[Script, Step]] = OrderedDict()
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
    if checkpoint is not None and (isinstance(checkpoint, bool) or operator.index(checkpoint) < 1):
        raise ValueError(f"checkpoint must be a positive integer, not {checkpoint!r}")
    refuse_transforms()
    return _Scan(step, init, xs, length, bool(reverse), checkpoint).run()


class _Scan:
    """Steps run eagerly until the state's types have settled. So does the first, if it changes a module."""

    def __init__(
        self, step: Callable[..., Any], init: Any, xs: Any, length: int | None, reverse: bool, checkpoint: Any
    ) -> None:
        self._step, self._reverse, self._checkpoint = step, reverse, checkpoint
        self._states, self._of_state = pytrees.flatten(init)
        self._sequences, self._of_row = pytrees.flatten(xs)
        for what, leaves, kinds in (
            ("init", self._states, Tensor | int | float),
            ("xs", self._sequences, Tensor),
        ):
            if wrong := [x for x in leaves if not isinstance(x, kinds)]:
                raise TypeError(
                    f"`{what}` must be a pytree of tensors, but holds a {type(wrong[0]).__name__}"
                )
        self._left = _length_of(self._sequences, length)
        self._of_output: Any = None
        self._eager: list[list[Tensor]] = []
        self._modules: list[torch.nn.Module] = []

    def run(self) -> tuple[Any, Any]:
        stacked = None
        if current_recorder.get() is not None:  # `compile` will find the loop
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
                        "a step that keeps changing the types or the number of the tensors that it hands on"
                    )
                    raise refusal(what, current_origin(), "return what it collects as its output") from None
                self._eager_step()
        blocks = [list(map(torch.stack, zip(*self._eager[:: -1 if self._reverse else 1], strict=True)))]
        blocks = [each for each in (blocks[0], stacked)[:: -1 if self._reverse else 1] if each]
        outputs = blocks[0] if len(blocks) == 1 else map(torch.cat, zip(*blocks, strict=True))
        return pytrees.unflatten(self._of_state, self._states), pytrees.unflatten(self._of_output, outputs)

    def _call(self, states: Sequence[Any], rows: Sequence[Tensor]) -> tuple[Any, ...]:
        """The leaves of the new state, then those of the output."""
        state = pytrees.unflatten(self._of_state, states)
        returned = self._step(state, pytrees.unflatten(self._of_row, rows))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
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
        return tuple(x if isinstance(x, Tensor) else torch.tensor(x) for x in (*advanced, *outputs))

    def _eager_step(self) -> None:
        rows = [x[self._left - 1 if self._reverse else len(self._eager)] for x in self._sequences]
        returned, count = self._call(self._states, rows), len(self._states)
        self._check_shapes([x.shape for x in returned])
        self._states = list(returned[:count])
        self._eager.append([y.clone() for y in returned[count:]])
        self._left -= 1

    def _compiled_steps(self) -> list[Tensor]:
        if self._left and not all(isinstance(x, Tensor) for x in self._states):
            raise Unsettled  # a Python number takes the type that the step gives it
        states = [x if isinstance(x, Tensor) else torch.tensor(x) for x in self._states]
        with _recording:
            heap = Heap((*reachable_state(self._step), *self._modules))
            refuse_hooks(heap.modules)
            step, tensors, heap = self._looked_up(heap, states)
        if not self._left:
            return [
                torch.empty((0, *y.shape), dtype=y.dtype, device=y.device)
                for y in step.returned[len(states) :]
            ]
        done = len(self._eager)
        rest = [(x[:-done] if self._reverse else x[done:]) if done else x for x in self._sequences]
        tensors |= dict(enumerate([*states, *rest]))
        self._states, stacked = step.run(tensors, self._left, heap)
        return stacked

    def _looked_up(self, held: Heap, states: list[Tensor]) -> tuple[Step, dict[int, Tensor], Heap]:
        """The step, its inputs by position, and the heap that they are positions in."""
        kinds: list[Hashable] = [(x.shape, x.dtype, x.device) for x in states]
        kinds += [(x.shape[1:], x.dtype, x.device, x.requires_grad) for x in self._sequences]
        options = self._of_state, self._of_row, self._reverse, self._checkpoint
        key = (
            _identity(self._step),
            *map(id, held.modules[:1]),
            *(x.training for x in held.modules),
            *kinds,
            *options,
            modes(),
            settings(),
        )
        if known := _scripts.get(key):
            script, step = known
            with held.holding(held.tensors) as before:
                tensors = script.follow(lambda given: self._call(given[: len(states)], given[len(states) :]))
                is_pure = all(map(are_same, before, held.entries()))
            if tensors is not None and is_pure:
                return step, tensors, held
        rows = [x[0] if self._left else x.new_zeros(x.shape[1:]) for x in self._sequences]
        given = [
            *(stand_in_for(x, is_active=torch.is_grad_enabled() and x.is_floating_point()) for x in states),
            *(stand_in_for(row, is_active=row.requires_grad) for row in rows),
        ]
        heap, count = Heap((given, *reachable_state(self._step), *self._modules)), len(states)
        recording = record(
            lambda: self._call(given[:count], given[count:]),
            heap,
            self._step,
            is_retry=bool(self._modules),
            scripted=len(given),
        )
        step = Step(recording, heap, count, len(rows))
        if self._left:
            self._check_settled(step, states)
            step.close(reverse=self._reverse, checkpoint=self._checkpoint)
            if recording.script and not step.has_effects:
                _scripts[key] = recording.script, step
                if len(_scripts) > _MAX_SCRIPTS:
                    _scripts.popitem(last=False)
        return step, {at: each.tensor(heap) for at, each in enumerate(recording.inputs)}, heap

    def _check_settled(self, step: Step, states: Sequence[Tensor]) -> None:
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


def _identity(step: Any) -> Hashable:
    """Only a hint of which script to try. The same code may serve several layers, with other numbers."""
    if not isinstance(step, types.FunctionType):
        return id(getattr(step, "__func__", step)), id(getattr(step, "__self__", None))
    return id(step.__code__), *(x for x in closed_over(step) if type(x) in (bool, int, float, str))


def _length_of(sequences: Sequence[Tensor], length: int | None) -> int:
    shapes = tuple(tuple(x.shape) for x in sequences)
    if () in shapes:
        raise _shape_error(Code.RANK, "a sequence of shape () has no axis to run along", shapes)
    lengths = [*(shape[0] for shape in shapes), *([] if length is None else [operator.index(length)])]
    if not lengths:
        raise ValueError("scan needs a sequence or a length, to know how many steps to run")
    if len(set(lengths)) > 1:
        text = (
            f"the sequences must have one length, but have {' and '.join(map(str, dict.fromkeys(lengths)))}"
        )
        raise _shape_error(Code.SEQUENCE_LENGTHS, text, shapes)
    if lengths[0] < 0:
        raise _shape_error(Code.N_STEPS, f"length cannot be negative, but is {length}", ())
    return int(lengths[0])


def _shape_error(code: Code, text: str, shapes: Any) -> se.ShapeError:
    origin = current_origin()
    return se.ShapeError(
        report(f"[{code.value}] {text}", origin), code.value, "build", (), shapes, origin.user_frames()
    )
