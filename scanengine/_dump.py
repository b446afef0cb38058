"""``config.dump_dir``: each compilation writes what it makes to a folder of its own, numbered in order."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path


class _Folder:
    def __init__(self, parent: Path, device: str) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        earlier = sum(1 for _ in parent.iterdir())
        # The random ending keeps apart threads and processes that compile at once.
        self._path = Path(tempfile.mkdtemp(prefix=f"{earlier:03}-{device}-", dir=parent))
        self._names: list[str] = []

    def write(self, name: str, text: str) -> None:
        continues = self._names[-1:] == [name]
        if not continues:
            self._names.append(name)
        path = self._path / f"{len(self._names) - 1:03}-{name}"
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write("\n" * continues + text.rstrip("\n") + "\n")


_current: ContextVar[_Folder | None] = ContextVar("dump", default=None)


@contextmanager
def dumping(parent: str | None, device: str) -> Iterator[None]:
    """Encloses one compilation."""
    token = _current.set(None if parent is None else _Folder(Path(parent), device))
    try:
        yield
    finally:
        _current.reset(token)


def dump(name: str, text: Callable[[], str]) -> None:
    """Dumps of one `name` in a row share a file. No part of `name` may come from the user."""
    if folder := _current.get():
        folder.write(name, text())
