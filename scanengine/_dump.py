"""``config.dump_dir``: each compilation writes what it makes to a folder of its own, numbered in order."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_current: ContextVar[tuple[Path, Iterator[int]] | None] = ContextVar("dump", default=None)


@contextmanager
def dumping(parent: str | None, device: str) -> Iterator[None]:
    if parent is None:
        yield
        return
    Path(parent).mkdir(parents=True, exist_ok=True)
    earlier = sum(1 for _ in Path(parent).iterdir())
    folder = Path(tempfile.mkdtemp(prefix=f"{earlier:03}-{device}-", dir=parent))
    token = _current.set((folder, itertools.count()))
    try:
        yield
    finally:
        _current.reset(token)


def dump(name: str, text: Callable[[], str]) -> None:
    if current := _current.get():
        folder, numbers = current
        (folder / f"{next(numbers):03}-{name}").write_text(text(), "utf-8")
