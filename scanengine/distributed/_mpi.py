"""The world of several ranks, over mpi4py.

Note [Meetings]
    Before any data moves, the ranks *meet*: each tells all the others what it is about to do, in
    a message of one fixed size. A rank that has failed, or is ending, sends an error status at
    the next meeting. So no rank ever waits in a transfer that another will not join, and
    ranks that have lost step get an error, and not each other's data.
"""

from __future__ import annotations

import atexit
import io
import os
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5
from numpy.typing import NDArray

from scanengine._world import World
from scanengine.cpu.threads import allowed_cores, available_cores

GRACE_SECONDS = 10.0
"""How long the other ranks have to end by themselves, after an error that nothing caught."""
_SPIN_SECONDS = 2e-3
_MAX_COUNT = 1 << 27
"""MPI counts elements in 32 bits, and some of its libraries count bytes so too."""


class _Act(IntEnum):
    SUM = 0
    GATHER = 1
    BROADCAST = 2
    FINISH = 3
    FAIL = 4
    LEAVE = 5


class _Intent(NamedTuple):
    act: int
    number: int = 0
    """The length of a sum, or the root of a broadcast."""
    dtype: int = 0
    """NumPy's letter for the elements of a sum."""

    def __str__(self) -> str:
        match self.act:
            case _Act.SUM:
                return f"summing {self.number:,} {np.dtype(chr(self.dtype))} numbers"
            case _Act.BROADCAST:
                return f"in a broadcast from rank {self.number}"
        return "in a gather" if self.act == _Act.GATHER else "ending a call or a `together` block"


class MpiWorld(World):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = pkl5.Intracomm(comm.Dup())  # whose objects may be larger than 2 GB
        self.rank, self.size = comm.rank, comm.size
        machine: Any = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank = machine.rank
        sharers = sum(not allowed_cores().isdisjoint(cores) for cores in machine.allgather(allowed_cores()))
        self.cores = max(available_cores() // sharers, 1)
        """This rank's share of those that it may run on."""
        machine.Free()
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._known_error: BaseException | None = None
        """The one that every rank is raising, if the last meeting ended so."""
        self._why_closed: str | None = None
        self._unfinished: Any = None
        """The request and the buffers of a meeting that is under way, or was interrupted."""
        self._has_left = False
        self._watch_for_the_end()

    def allreduce(self, array: NDArray[Any]) -> None:
        with self._lock:
            self._meet(_Intent(_Act.SUM, array.size, ord(array.dtype.char)))
            for first in range(0, array.size, _MAX_COUNT):
                self._comm.Allreduce(MPI.IN_PLACE, array[first : first + _MAX_COUNT])

    def gather(self, item: Any) -> list[Any]:
        with self._lock, self.together():
            pickled = pickle.dumps(item)
            self._meet(_Intent(_Act.GATHER))
            return [pickle.loads(each) for each in self._comm.allgather(pickled)]

    def broadcast(self, item: Any, root: int) -> Any:
        with self._lock:
            pickled = pickle.dumps(item) if self.rank == root else None
            self._meet(_Intent(_Act.BROADCAST, root))
            pickled = self._comm.bcast(pickled, root)
            return item if self.rank == root else pickle.loads(pickled)

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with self._lock:
                if error is not self._known_error and self._is_open:
                    self._meet(_Intent(_Act.FAIL), error)
            raise
        with self._lock:
            self._meet(_Intent(_Act.FINISH))

    # Meetings.

    @property
    def _is_open(self) -> bool:
        return not (self._why_closed or self._unfinished) and os.getpid() == self._process

    def _meet(self, intent: _Intent, own_error: BaseException | None = None) -> None:
        """Return when every rank has come with `intent`. Otherwise raise, unless this rank has an error."""
        if not self._is_open:
            reason = "a wait for them was interrupted" if self._unfinished else "this is a fork of one"
            raise RuntimeError(f"the ranks can no longer work together: {self._why_closed or reason}")
        own, all_of_them = np.array(intent, np.int64), np.empty((self.size, len(intent)), np.int64)
        self._wait(self._comm.Iallgather(own, all_of_them), own, all_of_them)
        intents = [_Intent(*each) for each in all_of_them.tolist()]
        self._known_error = None
        if any(each.act >= _Act.FAIL for each in intents):
            self._known_error = self._share_errors(intents, own_error)
        elif other := next((at for at, each in enumerate(intents) if each != intents[0]), 0):
            self._known_error = RuntimeError(
                f"the ranks have lost step: rank 0 is {intents[0]}, while rank {other} is {intents[other]}"
            )
        if self._known_error is not own_error:
            assert self._known_error is not None
            raise self._known_error

    def _wait(self, request: MPI.Request, *buffers: Any) -> None:
        """MPI's own wait would hold a core, and be deaf to Ctrl-C."""
        self._unfinished = request, buffers
        began = time.perf_counter()
        while not request.Test():
            if (waited := time.perf_counter() - began) < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited / 100, 0.02))
        self._unfinished = None

    def _share_errors(self, intents: list[_Intent], own_error: BaseException | None) -> BaseException:
        """This rank's own error, or else a copy of that of the first rank that has one."""
        if leavers := [at for at, each in enumerate(intents) if each.act == _Act.LEAVE]:
            self._why_closed = f"rank {leavers[0]} has ended"
        if own_error is not None:
            own_error.add_note(f"raised on rank {self.rank} of {self.size}")
        errors = self._comm.allgather(None if own_error is None else _Portable.of(own_error))
        return own_error or next(each for each in errors if each is not None).restored()

    # Ending.

    def _watch_for_the_end(self) -> None:
        previous_hook = sys.excepthook

        def report_and_leave(*exception: Any) -> None:
            report = io.StringIO()  # in one piece, or the ranks' lines would mix
            try:
                with redirect_stderr(report):
                    previous_hook(*exception)
            finally:  # a program's own hook may exit
                print(report.getvalue(), end="", file=sys.stderr, flush=True)
                self._leave(exception[1])

        sys.excepthook = report_and_leave
        atexit.register(self._leave)
        # A program may call MPI.Finalize itself, which begins by deleting the attributes of COMM_SELF.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave()), None)

    def _leave(self, uncaught: BaseException | None = None) -> None:
        """Tell the others, and wait until they end too. After an error they must do so soon."""
        is_interactive = hasattr(sys, "ps1") or sys.flags.inspect
        if self._has_left or os.getpid() != self._process or (uncaught and is_interactive):
            return
        self._has_left = True
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        if self._unfinished:  # no other message can follow it
            time.sleep(GRACE_SECONDS)
            self._comm.Abort(1)
        if uncaught:
            deadline = threading.Timer(GRACE_SECONDS, self._comm.Abort, [1])
            deadline.daemon = True
            deadline.start()
        if self._is_open:
            ended = RuntimeError(f"rank {self.rank} has ended, but other ranks still need it")
            self._meet(_Intent(_Act.LEAVE), uncaught or ended)
        self._wait(self._comm.Ibarrier())
        if uncaught:
            deadline.cancel()


class _Portable(NamedTuple):
    """An error on its way to other ranks. One that does not survive pickling arrives as its text."""

    text: str
    pickled: bytes

    @staticmethod
    def of(error: BaseException) -> _Portable:
        text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        with suppress(Exception):
            return _Portable(text, pickle.dumps(error))
        return _Portable(text, b"")

    def restored(self) -> BaseException:
        with suppress(Exception):
            if isinstance(error := pickle.loads(self.pickled), BaseException):
                return error
        return RuntimeError(self.text)
