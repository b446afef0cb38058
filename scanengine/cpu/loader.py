"""Shared libraries that are unloaded when they are dropped."""

from __future__ import annotations

import _ctypes
import os
import weakref
from pathlib import Path


class Library:
    """The system counts the users of a file, so any number of these may have the same one open.

    Python holds the GIL while it opens and closes one, so a fork never finds the loader half way.
    """

    def __init__(self, path: Path) -> None:
        try:
            self._handle = _ctypes.dlopen(os.fspath(path), os.RTLD_NOW | os.RTLD_LOCAL)
        except OSError as error:
            raise OSError(f"a library does not load: {str(error).removeprefix(f'{path}: ')}") from None
        # Not at exit, when a daemon thread may still be running its code.
        weakref.finalize(self, _ctypes.dlclose, self._handle).atexit = False

    def address(self, name: str) -> int:
        return _ctypes.dlsym(self._handle, name)
