"""Which stream a device's work goes to, and whether a call waits for it.

Note [One order]
    A call works on the legacy default stream and waits, unless it is made under `on_stream`. Whichever
    streams they use, the calls on one device run in the order in which they were made: a stream that
    takes over first waits for the last one. So workspaces, pooled memory and shared variables pass from
    call to call with no further care. Only another library's reads lie outside that order: see `lend`
    in memory.py.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from scanengine.perform import check_driver

LEGACY = 0
LEGACY_BY_NAME = 1
"""CU_STREAM_LEGACY, which DLPack and the CUDA array interface use, since 0 depends on compiler flags."""
_EVENT_DISABLE_TIMING = 2

_given: ContextVar[tuple[int, int] | None] = ContextVar("given", default=None)


@contextmanager
def on_stream(ordinal: int, stream: int) -> Iterator[None]:
    """Meanwhile, calls on that GPU put their work on `stream`, a ``CUstream``, and may return before it ends.

    They still wait where the host needs a value, and between the ranges of a long loop.
    """
    token = _given.set((ordinal, LEGACY if stream == LEGACY_BY_NAME else stream))
    try:
        yield
    finally:
        _given.reset(token)


def given_stream(ordinal: int) -> int | None:
    given = _given.get()
    return given[1] if given and given[0] == ordinal else None


class Queue:
    """The order of one device's calls. Its callers have made the device's context current."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.stream = LEGACY
        """That of the calls in progress, or else of the last."""
        self.has_run_ahead = False
        """Whether any call has been allowed to return before its work ended."""
        self._library = library
        self._event = ctypes.c_void_p()
        self._threads: set[int] = set()
        self._changed = threading.Condition()

    def enter(self, given: int | None) -> None:
        """Calls on one stream may overlap. One on another stream waits until they have returned."""
        thread, stream = threading.get_ident(), given or LEGACY
        with self._changed:
            self.has_run_ahead |= given is not None
            while stream != self.stream and self._threads - {thread}:
                self._changed.wait()
            self.precede(stream)
            self.stream = stream
            self._threads.add(thread)

    def leave(self) -> None:
        with self._changed:
            self._threads.discard(threading.get_ident())
            self._changed.notify_all()
            if self.stream != LEGACY:  # its owner may destroy it before we next look
                self._record()

    def precede(self, stream: int) -> None:
        """Have `stream` wait for the work of all the calls that have returned."""
        with self._changed:
            if stream != self.stream:
                if self.stream == LEGACY or self._threads:
                    self._record()
                check_driver(self._library.cuStreamWaitEvent(ctypes.c_void_p(stream), self._event, 0))

    def _record(self) -> None:
        if not self._event:
            check_driver(self._library.cuEventCreate(ctypes.byref(self._event), _EVENT_DISABLE_TIMING))
        check_driver(self._library.cuEventRecord(self._event, ctypes.c_void_p(self.stream)))
