"""Compiled loops inside PyTorch. PyTorch itself is imported only when one of these functions is called."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, overload

from scanengine.torch._errors import CompileError

__all__ = ["CompileError", "compile", "scan", "wrap"]


def _require_pytorch(name: str) -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise ImportError(f"scanengine.torch.{name} needs PyTorch: pip install torch") from error


def compile(fn: Callable[..., Any] | None = None, *, fallback: bool = False) -> Any:
    """`fn`, a module or a function in PyTorch's own operations, with its Python loops compiled.

    The result has the same values and gradients. That for a module is a module, with the same parameters and
    `state_dict`. It is recorded once for each signature, and globals are read then. Its ``explain(*args)``
    lists the loops that were found. `compile` also serves as a decorator.

    Parameters
    ----------
    fallback
        Where a call cannot be compiled, warn once and run it eagerly.

    Raises
    ------
    CompileError
        At a call, if the code cannot be compiled faithfully, as when it branches on a tensor's value.
    """
    if fn is None:
        return functools.partial(compile, fallback=fallback)
    _require_pytorch("compile")
    from scanengine.torch._compile import compiled

    return compiled(fn, bool(fallback))


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
    checkpoint: int | None = None,
) -> tuple[Any, Any]:
    """`se.recur` for a step in PyTorch's own operations: the last state, and the stacked outputs.

    ``step(state, x)`` returns ``(state, y)``, each a pytree of tensors. It may close over tensors and
    modules, and gradients reach them. Its Python runs about once for a call, and a new length compiles
    nothing. `length`, `reverse` and `checkpoint` are those of `se.recur`.

    Raises
    ------
    CompileError
        If the step cannot be compiled faithfully.
    """
    _require_pytorch("scan")
    from scanengine.torch import _scan

    return _scan.scan(step, init, xs, length, reverse, checkpoint)  # type: ignore[no-any-return]


@overload
def wrap(fn: Callable[..., Any], *, static: Iterable[str] = ()) -> Callable[..., Any]: ...
@overload
def wrap(*, static: Iterable[str] = ()) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def wrap(fn: Callable[..., Any] | None = None, *, static: Iterable[str] = ()) -> Any:
    """Make `fn`, written as for `jit`, take and return PyTorch tensors, with gradients of any order.

    It runs where the tensors are, on PyTorch's current stream, and reads contiguous ones in place.
    `wrap` also serves as a decorator. In a method, the tensors that `self` holds are variables too.

    Parameters
    ----------
    static
        The names of the arguments that stay Python values. Each new value is traced anew.
    """
    if fn is None:
        return functools.partial(wrap, static=static)
    _require_pytorch("wrap")
    from scanengine.torch._wrap import wrapped

    return wrapped(fn, frozenset([static] if isinstance(static, str) else static))
