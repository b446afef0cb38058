"""Running compilers, so that Ctrl-C stops them and none is left behind.

Note [Watchdog]
    A compiler joins the process group of a shell that was started before it. So there is no
    moment, not even inside `Popen`, at which it runs and nobody knows what to kill. The shell
    waits for the end of a pipe that only this process holds open, and then kills its group.
    That covers every way for Python to die, SIGKILL too, and needs no signal handler.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import subprocess
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO, TypeVar

BUILD_SECONDS = 1800
"""After this long a compiler is taken to hang."""
QUERY_SECONDS = 60
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.25
_WATCHDOG = ("/bin/sh", "-c", "read line; kill -s KILL 0")
_OUT_OF_ROOM = {
    "No space left on device": errno.ENOSPC,
    "Disk quota exceeded": errno.EDQUOT,
    "File too large": errno.EFBIG,
    "File size limit exceeded": errno.EFBIG,
}

_Result = TypeVar("_Result")
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)

# A fork by another thread while a compiler starts would keep its pipes open, and its output would never end.
_starting = threading.Lock()
_lifelines: weakref.WeakSet[BinaryIO] = weakref.WeakSet()
"""The pipes that watchdogs wait on. A forked child must not hold them open after its parent has died."""


def _after_fork_in_child() -> None:
    for lifeline in _lifelines:
        lifeline.close()
    _starting.release()


os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_after_fork_in_child
)


class CompilerFailure(RuntimeError):
    """`summary` names the compiler and says how it ended: ``cc failed``."""

    def __init__(self, summary: str, output: str = "") -> None:
        super().__init__(summary, output)
        self.summary, self.output = summary, output

    def __str__(self) -> str:
        return f"{self.summary}\n{self.output}".strip()


def side_by_side(jobs: Sequence[Callable[[], _Result]], threads: int) -> list[_Result]:
    """The result of each job. The first error, or Ctrl-C, stops the compilers that the others run.

    The caller only waits, so it is free to take a signal even while a job is inside a library.
    A pool from `concurrent.futures` would refuse work once the main thread has ended.
    """
    futures: list[Future[_Result]] = [Future() for _ in jobs]
    waiting, abandoned = deque(zip(jobs, futures, strict=True)), threading.Event()

    def work() -> None:
        _abandoned.set(abandoned)
        with contextlib.suppress(IndexError):
            while True:
                _settle(*waiting.popleft())

    workers = [threading.Thread(target=work, name="scanengine-build") for _ in jobs[:threads]]
    try:
        if not [worker for worker in workers if _start(worker)]:
            return [job() for job in jobs]
        while True:
            # With no timeout, a signal that the kernel gave to another thread would go unseen.
            done, unfinished = wait(futures, _POLL_SECONDS, "FIRST_EXCEPTION")
            for future in done:
                future.result()
            if not unfinished:
                return [future.result() for future in futures]
    finally:
        abandoned.set()
        for future in futures:
            future.cancel()
        for worker in filter(threading.Thread.is_alive, workers):
            worker.join(_GRACE_SECONDS)  # NVRTC cannot be stopped, and is left to finish


def _start(worker: threading.Thread) -> bool:
    try:
        worker.start()
    except RuntimeError:  # a limit on threads or memory, or the interpreter is exiting
        return False
    return True


def _settle(job: Callable[[], _Result], future: Future[_Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


def ask(command: Sequence[str]) -> str:
    """What a compiler prints when it has nothing to build. Raises `CompilerFailure`."""
    return _run(command, Path(os.devnull), QUERY_SECONDS, {})


def run_compiler(command: Sequence[str | Path], source: Path, target: Path) -> str:
    """Make `target` from `source`, which is also the standard input, and return the compiler's output.

    Raises an OSError if the disk is to blame, and otherwise `CompilerFailure`.
    """
    try:
        # Its temporary files then need room in one place only, and go when that folder does.
        output = _run(command, source, BUILD_SECONDS, {"TMPDIR": str(target.parent)})
    except CompilerFailure as failure:
        for words, number in _OUT_OF_ROOM.items():
            if words in str(failure):
                raise OSError(number, words) from None
        raise
    if not target.exists() or not target.stat().st_size:
        raise CompilerFailure(f"{command[0]} wrote nothing", output)
    return output


@contextlib.contextmanager
def _watched_group() -> Iterator[int]:
    """A new process group, which is killed when the block or this process ends: see Note [Watchdog]."""
    with contextlib.ExitStack() as stack:
        with _starting:
            reading, writing = os.pipe()
            _lifelines.add(stack.enter_context(open(writing, "wb", buffering=0)))
            with open(reading, "rb", buffering=0) as stdin:
                watchdog = _spawn(_WATCHDOG, stdin, group=0, environment={})
        try:
            yield watchdog.pid
        finally:
            _kill(watchdog.pid)
            watchdog.communicate()


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # the second is macOS's word for zombies
        os.killpg(group, signal.SIGKILL)


def _spawn(
    command: Sequence[str | Path], stdin: BinaryIO, group: int, environment: dict[str, str]
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            process_group=group,
        )
    except OSError as error:
        raise CompilerFailure(f"{command[0]} could not be started ({error.strerror})") from None


def _run(command: Sequence[str | Path], source: Path, seconds: float, variables: dict[str, str]) -> str:
    with _watched_group() as group:
        with source.open("rb") as stdin, _starting:
            process = _spawn(command, stdin, group, os.environ | variables | {"LC_ALL": "C"})
        with process:
            try:
                output = _output_of(process, str(command[0]), seconds)
            except BaseException:
                _kill(group)
                process.wait()
                raise
    if process.returncode < 0:
        raise CompilerFailure(f"{command[0]} was killed ({signal.strsignal(-process.returncode)})", output)
    if process.returncode:
        raise CompilerFailure(f"{command[0]} failed", output)
    return output


def _output_of(process: subprocess.Popen[bytes], name: str, seconds: float) -> str:
    abandoned, so_far = _abandoned.get(), b""
    for _ in range(round(seconds / _POLL_SECONDS)):  # counted, so that time spent suspended is left out
        try:
            return process.communicate(timeout=_POLL_SECONDS)[0].decode(errors="replace")
        except subprocess.TimeoutExpired as pause:
            so_far = pause.output or b""
        if abandoned and abandoned.is_set():
            raise CancelledError
    raise CompilerFailure(f"{name} did not finish in {seconds:g} s", so_far.decode(errors="replace"))
