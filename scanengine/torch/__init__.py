"""Compiled loops inside PyTorch. PyTorch itself is imported only when one of these functions is called."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, overload

__all__ = ["wrap"]


def _require_pytorch(name: str) -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise ImportError(f"scanengine.torch.{name} needs PyTorch: pip install torch") from error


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
