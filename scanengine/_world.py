"""The processes that work together, as the engine sees them. ``scanengine.distributed`` joins others."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from numpy.typing import NDArray


class World:
    """A process by itself. Where there are more, each must call the methods in the same order."""

    rank = 0
    size = 1
    local_rank = 0
    """Among the ranks on this machine."""

    def allreduce(self, array: NDArray[Any]) -> None:
        """Replace `array`, a contiguous vector, with its sum over the ranks."""

    def gather(self, item: Any) -> list[Any]:
        return [item]

    def broadcast(self, item: Any, root: int) -> Any:
        return item

    def together(self) -> AbstractContextManager[None]:
        """A block that succeeds on every rank, or raises on every rank."""
        return nullcontext()


ALONE = World()
current = ALONE


def allreduce(array: NDArray[Any]) -> None:
    """For compiled programs, which work with whatever world there is when they run."""
    current.allreduce(array)
