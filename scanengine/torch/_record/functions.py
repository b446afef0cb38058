"""Recording a `torch.autograd.Function`, which no operator shows, together with its backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.autograd.graph import saved_tensors_hooks

from scanengine._frontend import new_lock
from scanengine.torch._ir import COTANGENTS, FUNCTION, Application, AtenValue, free_values
from scanengine.torch._modes import casts
from scanengine.torch._record.memory import Alias
from scanengine.torch._record.recorder import Recorder, random_state, tensors_in
from scanengine.torch._record.tracker import FOREIGN, unrecorded

current_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
_patching = new_lock()
_recorders: set[Recorder] = set()


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Patched in below `Function.apply`, so that it also intercepts an `apply` that was bound earlier."""
    recorder, apply = current_recorder.get(), super(_SingleLevelFunction, function).apply
    if recorder is None or recorder.builder.is_nested:
        return apply(*args, **kwargs)
    recorder.has_hidden_calls = True
    if kwargs:
        recorder.refuse(f"keyword arguments to `{function.__name__}.apply`", "pass them by position")
    return _FunctionRecorder(recorder, function, args).record(lambda: apply(*args, **kwargs))


@contextmanager
def intercepting_functions(recorder: Recorder) -> Iterator[None]:
    with _patching:
        _recorders.add(recorder)
        _SingleLevelFunction.apply = classmethod(_apply)
    token = current_recorder.set(recorder)
    try:
        yield
    finally:
        current_recorder.reset(token)
        with _patching:
            _recorders.remove(recorder)
            if not _recorders:
                del _SingleLevelFunction.apply


class _FunctionRecorder:
    """What cannot be recorded of it is refused only in a loop. Elsewhere PyTorch applies it again."""

    def __init__(self, recorder: Recorder, function: Any, args: Sequence[Any]) -> None:
        self._recorder, self._builder = recorder, recorder.builder
        self._function, self._args = function, args
        self._site = recorder.move_here()
        with unrecorded():
            recorder.check_random_state()
            self._arguments = tuple(recorder.read(x) if isinstance(x, Tensor) else x for x in args)
        self._writes = {id(x): recorder.alias(x).memory.root.writes for x in args if isinstance(x, Tensor)}
        self._saved: list[Tensor] = []

    def record(self, apply: Callable[[], Any]) -> Any:
        recorder, builder = self._recorder, self._builder
        outer, began = (recorder.refusal, recorder.site), len(builder.statements)
        recorder.refusal, recorder.site, builder.is_nested = None, None, True
        try:
            with saved_tensors_hooks(self._pack, self._saved.__getitem__):
                result = apply()
                returned = list(result) if isinstance(result, tuple) else [result]
                outputs = [y for y in returned if isinstance(y, Tensor)]
                with unrecorded():
                    if not all(map(recorder.known_alias, outputs)):
                        recorder.refuse("a tensor that no operator of PyTorch's has made", FOREIGN)
                    aliases, values = list(map(recorder.alias, outputs)), list(map(recorder.read, outputs))
                read = free_values(builder.statements[began:], values)
                placeholders, pairs = self._backward(returned, values)
        finally:
            reason, (recorder.refusal, recorder.site) = recorder.refusal, outer
            builder.is_nested, builder.site = False, self._site
            with unrecorded():
                recorder.random_state = random_state()  # which a backward may have put back
            self._saved.clear()
        if reason and any(not isinstance(y, Tensor | None) for y in returned):
            recorder.refusal = recorder.refusal or reason
        with unrecorded():
            self._finish(outputs, aliases, (values, placeholders, *pairs), reason, read)
        return result

    def _pack(self, tensor: Tensor) -> int:
        if alias := self._recorder.known_alias(tensor):
            alias.memory.root.is_saved = True
        self._saved.append(tensor)
        return len(self._saved) - 1

    def _finish(
        self,
        outputs: Sequence[Tensor],
        aliases: Sequence[Alias],
        arguments: Sequence[Any],
        reason: Any,
        read: Sequence[AtenValue],
    ) -> None:
        recorder = self._recorder
        dirty = [
            alias.memory.root.writes != self._writes.get(id(y), alias.memory.root.writes)
            for y, alias in zip(outputs, aliases, strict=True)
        ]
        given = [x for x in self._arguments if isinstance(x, AtenValue)]
        call = self._builder.emit(FUNCTION, (given, *arguments), *map(AtenValue.of, outputs))
        call.is_detached = not torch.is_grad_enabled()
        outside = {external.value for external in recorder.externals.values()} | recorder.constants.keys()
        is_closed = not [*tensors_in([x for x in self._args if not isinstance(x, Tensor)])] and all(
            x in given or x in outside for x in read
        )
        call.application = Application(
            self._function, self._arguments, casts(), any(dirty), is_closed, reason
        )
        for tensor, alias, value, is_dirty in zip(outputs, aliases, call.results, dirty, strict=True):
            value.is_known = False
            if is_dirty or id(tensor) in self._writes:
                recorder.bind(tensor, alias)
            else:
                recorder.create(tensor, value, is_active=tensor.requires_grad)
            if is_dirty:
                recorder.write(tensor, value, is_active=tensor.requires_grad)

    def _backward(
        self, returned: Sequence[Any], values: Sequence[AtenValue]
    ) -> tuple[Any, tuple[list[AtenValue], ...]]:
        """Record the backward on zeros. Gives its first placeholder, the arguments and their gradients."""
        recorder, builder = self._recorder, self._builder
        with unrecorded():
            nodes = [y.grad_fn for y in returned if isinstance(y, Tensor)]
            context = next((x for x in nodes if type(x) is self._function._backward_cls), None)
            if context is None or recorder.refusal or not torch.is_grad_enabled():
                return None, ([], [])
            builder.site = self._site
            results = builder.emit(COTANGENTS, [values], *(x.like() for x in [*values, *values])).results
            recorder.backward_began = len(builder.statements)
            cotangents = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in returned]
            for tensor, value in zip(tensors_in([returned, cotangents]), results, strict=True):
                value.is_known = False
                recorder.create(tensor, value)
        try:
            with torch.no_grad(), torch._C._DisableAutocast():
                found = context.apply(*cotangents)
                found = found if isinstance(found, tuple | list) else (found,)
                given = zip(self._arguments, found[: len(self._args)], context.needs_input_grad, strict=True)
                pairs = [
                    (x, g.sum_to_size(x.shape)) for x, g, is_needed in given if is_needed and g is not None
                ]
            with unrecorded():
                gradients = [builder.convert(recorder.read(g), x) for x, g in pairs]
            return results[0], ([x for x, _ in pairs], gradients)
        except Exception as error:
            name = self._function.__name__
            recorder.refuse(
                f"the backward of `{name}`, which raised {error!r}", "mend it, or detach its inputs"
            )
            return None, ([], [])
        finally:
            recorder.backward_began = None
