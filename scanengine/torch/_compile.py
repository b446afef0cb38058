"""`compile`: a recording for each signature, looked up at each call."""

from __future__ import annotations

import functools
import sys
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

import scanengine.torch
from scanengine._frontend import current_origin, new_lock, without_full_collections
from scanengine.torch._errors import CompileError, refusal
from scanengine.torch._explain import explain
from scanengine.torch._heap import Heap
from scanengine.torch._ir import NARROW, SELECT, AtenCall
from scanengine.torch._lowering.region import CompiledRegion
from scanengine.torch._modes import modes, outside_the_compiler, refuse_transforms, settings
from scanengine.torch._plan import ReplayPlan
from scanengine.torch._record.python_state import reachable_state, refuse_hooks
from scanengine.torch._record.recording import NewModules, is_tracing, record

_MAX_PLANS = 64
_MAX_PROGRAMS = 32
_LONG_LOOP = 32
_NO_LOOP = "scanengine.torch.compile found no loop in {}, so PyTorch runs all of it"
_NOT_ROLLED = (
    "the loop that reaches {} is left to PyTorch, because its steps differ: in their operations, "
    "in their weights, or in the shape of what they hand on"
)


class Compiled:
    """A function whose loops are compiled. Make one with `compile`."""

    def __init__(self, fn: Callable[..., Any], fallback: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._fallback = fn, fallback
        self._modules: list[torch.nn.Module] = []
        """The modules that `fn` was seen to call, but that could not be reached from it beforehand."""
        self._plans: OrderedDict[Hashable, ReplayPlan | CompileError] = OrderedDict()
        self._recording = new_lock()
        self._has_warned: set[str] = set()

    @outside_the_compiler
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self._fn(*args, **kwargs)
        try:
            plan, heap = self._plan(args, kwargs)
        except CompileError as error:
            if not self._fallback:
                raise
            self._warn("fallback", f"{error}\nnote: fallback=True, so the call runs in eager mode")
        else:
            return plan.run(heap)
        return self._fn(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """The loops that a call with these arguments has, and what is left to PyTorch. Nothing is changed."""
        return explain(self._plan(args, kwargs)[0].parts)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _BoundMethod(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if it decorates a function, and otherwise by the public call that makes it again."""
        owner: Any = sys.modules.get(getattr(self._fn, "__module__", ""))
        for name in (qualified := getattr(self._fn, "__qualname__", "")).split("."):
            owner = getattr(owner, name, None)
        again = functools.partial(scanengine.torch.compile, fallback=self._fallback)
        return qualified if owner is self else (again, (self._fn,))

    def _plan(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[ReplayPlan, Heap]:
        refuse_transforms()
        is_retry = False
        while True:
            given: list[Any] = [tuple(args), dict(kwargs)]
            with self._recording:  # which puts stand-ins into modules that other threads may share
                heap = Heap(roots := (given, *reachable_state(self._fn), *self._modules))
                if held := [x for function in heap.functions for x in reachable_state(function)]:
                    heap = Heap((*roots, *held))
                refuse_hooks(heap.modules)
                key: Hashable = heap.signature(), modes(), settings()
                plan = self._plans.pop(key, None)
                while isinstance(plan, ReplayPlan) and (types := plan.changed_types()):
                    self._plans[key] = plan  # a weight that is frozen now may thaw again
                    plan = self._plans.pop(key := (key, types), None)
                try:
                    if plan is None or (isinstance(plan, ReplayPlan) and not plan.suits(heap)):
                        plan = self._record(given, heap, is_retry)
                except NewModules as found:
                    self._modules, is_retry = self._modules + found.modules, True
                    continue
                self._plans[key] = plan
            if isinstance(plan, CompileError):
                raise plan.with_traceback(None)
            return plan, heap

    def _record(self, given: list[Any], heap: Heap, is_retry: bool) -> ReplayPlan | CompileError:
        def run() -> Any:
            return self._fn(*given[0], **given[1])

        if len(self._plans) >= _MAX_PLANS:
            self._plans.popitem(last=False)
            self._warn(
                "recordings",
                f"this function has been recorded for {_MAX_PLANS} signatures, each at about the cost of "
                "an eager step; pass a changing number as a tensor, and use `scan` for many lengths",
            )
        try:
            with without_full_collections():
                plan = ReplayPlan(record(run, heap, self._fn, is_retry=is_retry))
            self._check_and_lower(plan)
        except CompileError as error:
            if not self._fallback:
                raise
            return error
        return plan

    def _check_and_lower(self, plan: ReplayPlan) -> None:
        regions = [part for part in plan.parts if isinstance(part, CompiledRegion)]
        if len({region.template.key for region in regions}) > _MAX_PROGRAMS:
            raise refusal(
                f"{len(regions)} loops that all differ",
                regions[-1].statements[-1].site.origin,
                "make the steps alike, with torch.where and masks in place of Python's branches",
            )
        for region in regions:
            region.lower()
        calls = (
            part for part in plan.parts if isinstance(part, AtenCall) and part.op not in (SELECT, NARROW)
        )
        repeated = Counter((call.site, call.op) for call in calls).most_common(1)
        if repeated and repeated[0][1] >= _LONG_LOOP:
            self._warn("not rolled", _NOT_ROLLED.format(repeated[0][0][0].origin.where()))
        elif not regions:
            self._warn("no loop", _NO_LOOP.format(getattr(self._fn, "__qualname__", type(self._fn).__name__)))

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._has_warned:
            self._has_warned.add(topic)
            frame = current_origin().frame
            warnings.warn_explicit(message, RuntimeWarning, frame.filename, frame.line)


class _BoundMethod(functools.partial[Any]):
    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        assert isinstance(self.func, Compiled)
        return self.func.explain(*self.args, *args, **kwargs)


class CompiledModule(torch.nn.Module):  # type: ignore[misc]
    """It shares the original's parameters, buffers and children, and passes other attributes on to it."""

    def __init__(self, module: torch.nn.Module, fallback: bool) -> None:
        super().__init__()
        own: dict[str, Any] = self.__dict__
        own.update(_original=module, _compiled=Compiled(module, fallback))
        own.update({name: x for name, x in vars(module).items() if name in _SHARED})
        del own["training"]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """The loops that a call with these arguments has, and what is left to PyTorch."""
        return str(self._compiled.explain(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # or a deep copy would be the original's
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._original, name)

    def train(self, mode: bool = True) -> CompiledModule:
        self._original.train(mode)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> CompiledModule:
        self._original._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._original._load_from_state_dict(*args, **kwargs)

    def __reduce__(self) -> Any:
        return self._compiled.__reduce__()

    def __repr__(self) -> str:
        return f"CompiledModule({self._original!r})"


_SHARED = (
    "_parameters",
    "_buffers",
    "_modules",
    "_non_persistent_buffers_set",
    "_load_state_dict_post_hooks",
)


def compiled(fn: Callable[..., Any], fallback: bool) -> Callable[..., Any]:
    if not callable(fn):
        raise TypeError(f"compile takes a module or a function, not {fn!r}")
    return (CompiledModule if isinstance(fn, torch.nn.Module) else Compiled)(fn, fallback)
