"""What a variable needs from the layers above it. The package's ``__init__`` connects the two."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Services:
    function: Callable[..., Any]
    """Compiles a graph, for ``x.eval()``."""
    reduce_variable: Callable[[Any], tuple[Any, ...]]
    """Gives the pickled form of a variable, which takes knowing every op."""


services = Services()
