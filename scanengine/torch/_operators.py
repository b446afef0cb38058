"""The two PyTorch operators through which every compiled function runs: its forward and backward passes.

Where no mode, tracer or hook is watching, a call skips the dispatcher, and its autograd node holds what the
forward pass saved.

Note [Tokens]
    An operator's results must have shapes that PyTorch's compiler can foresee, and what a forward pass
    saves for its gradient does not. So the operator returns a one-byte token which keeps all that alive, and
    autograd saves the token. Checkpointing frees both together. If only a copy of the token comes back, as
    from offloading, the forward pass runs again.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor, unwrap_if_dead

from scanengine._frontend import Request, current_origin, result_shapes
from scanengine.torch._errors import refusal
from scanengine.torch._program import OperatorProgram, Saved, program_named
from scanengine.torch._tensors import torch_device

_library = torch.library.Library("scanengine", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
_library.define(
    "forward(str program, Tensor[] arguments, Tensor? ticket, int[] wanted) -> Tensor[]", tags=_TAGS
)
_library.define(
    "backward(str program, Tensor[] arguments, Tensor? ticket, Tensor token, int[] wanted, int[] seeded, "
    "Tensor[] cotangents) -> Tensor[]",
    tags=_TAGS,
)
_PLAIN = frozenset([Tensor, torch.nn.Parameter])
FORWARD, BACKWARD = torch.ops.scanengine.forward.default, torch.ops.scanengine.backward.default


class _TokenMemory(np.ndarray[Any, Any]):
    saved: Saved


_tokens: weakref.WeakValueDictionary[int, _TokenMemory] = weakref.WeakValueDictionary()


def _token_for(saved: Saved | None) -> Tensor:
    token = torch.from_numpy(memory := _TokenMemory(1, np.uint8, bytearray(1)))
    if saved is not None:
        memory.saved, _tokens[token.data_ptr()] = saved, memory
    return token


def _saved_under(token: Tensor) -> Saved | None:
    memory = _tokens.get(token.data_ptr())
    return None if memory is None else memory.saved


def run(name: str, arguments: Sequence[Tensor], *, draws: bool = False) -> Sequence[Tensor]:
    """The results of a program, recorded by autograd. See Note [Tickets] in ``_program.py``."""
    ticket = torch.randint(2**62, (), device="cpu") if draws else None
    if torch.compiler.is_compiling() or not _is_unobserved(arguments) or _has_saved_tensor_hooks():
        return list(FORWARD(name, list(arguments), ticket, []))[:-1]
    return _with_autograd(name, arguments, ticket, is_direct=True)


def _is_unobserved(tensors: Sequence[Any]) -> bool:
    """Whether the dispatcher would only pass the call on, which takes as long as a short loop."""
    has_modes = torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled()
    is_traced = torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    return not (has_modes or is_traced) and _PLAIN.issuperset(map(type, tensors))


def _has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _forward(name: str, arguments: list[Tensor], ticket: Tensor | None, wanted: list[int]) -> list[Tensor]:
    results, saved = program_named(name).forward(arguments, ticket, tuple(wanted))
    return [*results, _token_for(saved)]


def _backward(
    name: str,
    arguments: list[Tensor],
    ticket: Tensor | None,
    token: Tensor,
    wanted: list[int],
    seeded: list[int],
    cotangents: list[Tensor],
) -> list[Tensor]:
    request, saved = Request(tuple(wanted), tuple(seeded)), _saved_under(token)
    program = program_named(name)
    return program.backward(
        arguments, ticket, saved and program.reread(saved, arguments), request, cotangents
    )


def _fake_forward(
    name: str, arguments: list[Tensor], ticket: Tensor | None, wanted: list[int]
) -> list[Tensor]:
    program = program_named(name)
    given = [x.shape for x in (*arguments, *program.engine.shared_arrays())]
    shapes = result_shapes(program.engine.function, given, lambda: torch.library.get_ctx().new_dynamic_size())
    device = torch_device(program.device)
    results = [torch.empty(s, dtype=d, device=device) for s, d in zip(shapes, program.dtypes, strict=False)]
    return [*results, torch.empty(1, dtype=torch.uint8, device="cpu")]


def _fake_backward(
    name: str, arguments: list[Tensor], ticket: Tensor | None, token: Tensor, wanted: list[int], *_: Any
) -> list[Tensor]:
    return [arguments[at].new_empty(arguments[at].shape) for at in wanted]


def _with_autograd(
    name: str, arguments: Sequence[Tensor], ticket: Tensor | None, *_: Any, is_direct: bool = False
) -> Sequence[Tensor]:
    """The results, and last a token unless the call `is_direct`."""
    program, has_grad = program_named(name), torch.is_grad_enabled()
    active = tuple([at for at, x in enumerate(arguments) if x.requires_grad]) if has_grad else ()
    request = program.request(active)
    if request.wanted != active:
        # Autograd would walk the history of an argument that is only detached, and find it freed.
        arguments = [x if at in request.wanted else x.detach() for at, x in enumerate(arguments)]
    call = _Invocation(program, ticket, request, is_direct)
    if request.wanted or torch.autograd.forward_ad._current_level >= 0:  # a Function refuses a tangent
        results: Sequence[Tensor] = (
            # All that `Function.apply` would do here, without the cost of its Python.
            super(torch.autograd.Function, Scanengine).apply(call, *map(unwrap_if_dead, arguments))
            if is_direct
            else Scanengine.apply(call, *arguments)
        )
        return results
    return call.below_autograd(arguments)[0]


def _refuse_batches(cotangents: Sequence[Any]) -> None:
    if any(is_legacy_batchedtensor(g) or is_batchedtensor(g) for g in cotangents):
        way_out = "take the gradients one at a time, as with `vectorize=False`"
        raise refusal("a batch of gradients through a compiled loop", current_origin(), way_out) from None


class _Invocation(NamedTuple):
    program: OperatorProgram
    ticket: Tensor | None
    request: Request
    """For the gradient of every result that has one."""
    is_direct: bool

    def below_autograd(self, arguments: Sequence[Tensor]) -> tuple[list[Tensor], Saved | None]:
        program, ticket, (wanted, _), is_direct = self
        if is_direct:
            return program.forward(arguments, ticket, wanted)
        with torch._C._AutoDispatchBelowAutograd():
            return FORWARD(program.name, list(arguments), ticket, list(wanted)), None


class Scanengine(torch.autograd.Function):  # type: ignore[misc]
    """Its name is that of a result's `grad_fn`."""

    @staticmethod
    def forward(context: Any, call: _Invocation, *arguments: Tensor) -> tuple[Tensor, ...]:
        results, context.saved = call.below_autograd(arguments)
        context.call, seeded = call, call.request.seeded
        context.save_for_backward(None if call.is_direct else results[-1], *arguments)
        if len(seeded) < len(results):
            context.mark_non_differentiable(*[y for at, y in enumerate(results) if at not in seeded])
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> Sequence[Tensor | None]:
        (program, ticket, (wanted, _), _), saved = context.call, context.saved
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            context.saved = None  # as autograd frees the saved tensors
        request = program.request(wanted, tuple([at for at, g in enumerate(given) if g is not None]))
        if not (request.wanted and request.seeded):
            return (None,) * len(context.needs_input_grad)
        # To unpack the arguments checks that none has been written since.
        (token, *arguments), cotangents = context.saved_tensors, [given[at] for at in request.seeded]
        try:
            if torch.is_grad_enabled():
                shared = program.shared_tensors(ticket, saved if token is None else _saved_under(token))
                found = run(program.pullback(request).name, [*arguments, *shared, *cotangents])
            elif token is None and _is_unobserved(cotangents):
                found = program.backward(arguments, ticket, saved, request, cotangents)
            else:
                token = _token_for(saved) if token is None else token
                found = BACKWARD(program.name, arguments, ticket, token, *map(list, request), cotangents)
        except RuntimeError:
            _refuse_batches(cotangents)
            raise
        gradients: list[Tensor | None] = [None] * (1 + len(arguments))
        for at, gradient in zip(request.wanted, found, strict=True):
            gradients[1 + at] = gradient
        return tuple(gradients)


_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("forward", _with_autograd, "Autograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
_library.impl("backward", torch.library.fallthrough_kernel, "Autograd")
_library._register_fake("forward", _fake_forward)
_library._register_fake("backward", _fake_backward)
