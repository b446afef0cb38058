"""PyTorch's global modes, such as autocast, which change what a call does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

import scanengine as se
from scanengine._frontend import current_origin
from scanengine.torch._errors import refusal

Casts = tuple[tuple[str, torch.dtype], ...]


def casts() -> Casts:
    """The devices for which autocast is on, with their dtypes."""
    devices = ("cpu", "cuda") if torch._C._is_any_autocast_enabled() else ()
    return tuple(
        (each, torch.get_autocast_dtype(each)) for each in devices if torch.is_autocast_enabled(each)
    )


class CallModes(NamedTuple):
    """What one of PyTorch's calls depends on, besides its arguments."""

    has_grad: bool
    is_in_function: bool
    """Whether forward mode is off too, as it is in the `forward` of a `torch.autograd.Function`."""
    casts: Casts


GRAD_ONLY = CallModes(True, False, ())


def call_modes() -> CallModes:
    has_grad = torch.is_grad_enabled()
    found = CallModes(has_grad, not (has_grad or torch._C._is_fwd_grad_enabled()), casts())
    return GRAD_ONLY if found == GRAD_ONLY else found


def autocasting(wanted: Casts) -> ExitStack:
    stack = ExitStack()
    for device, dtype in wanted:
        stack.enter_context(torch.autocast(device, dtype))
    return stack


def modes() -> Hashable:
    """The global switches that change which operators a call reaches."""
    defaults = torch.get_default_dtype(), torch._C._len_torch_function_stack() and torch.get_default_device()
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), casts(), defaults


def settings() -> tuple[Any, ...]:
    """The engine's settings. They belong in a cache's key, since a function keeps those it was made with."""
    return tuple(vars(se.config).values())


def refuse_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise refusal("a call under a torch.func transform", current_origin(), "use torch.autograd")


def outside_the_compiler(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Under `torch.compile`, a call of `fn` breaks the graph. Nothing imports that compiler otherwise."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(fn) if torch.compiler.is_compiling() else fn)(*args, **kwargs)

    return call
