"""A GPU's memory, pooled. Whoever allocates or copies is inside `working`.

Memory can be handed out again as soon as it is dropped: see Note [One order] in streams.py.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from scanengine.gpu.arrays import DeviceArray
from scanengine.gpu.device import Device
from scanengine.gpu.streams import LEGACY, given_stream
from scanengine.graph.node import Array
from scanengine.perform import Allocation, Memory, check_driver, copy_to_device, wait_for_context

_IDLE_SHARE = 8
"""The pool keeps at most one part in so many of the device's memory, which other libraries may want."""


class _Foreign(NamedTuple):
    owner: Any
    nbytes: int
    reader: int | None
    """The stream on which the other library reads it, if it has said."""


class _Loan:
    """An allocation, which goes back to its pool when the last block or array that uses it has gone."""

    __slots__ = ("_allocation", "_nbytes", "_pool")

    def __init__(self, pool: DeviceMemory, allocation: Any, nbytes: int) -> None:
        self._pool, self._allocation, self._nbytes = pool, allocation, nbytes

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # after a fault, a fork or the end of Python
            self._pool.take_back(self._allocation, self._nbytes)


class _Lent:
    """Keeps memory that another library has seen, and hands it to `reclaim` when that library lets go."""

    __slots__ = ("_loan", "_pool")

    def __init__(self, pool: DeviceMemory, loan: _Foreign) -> None:
        self._pool, self._loan = pool, loan

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self._pool.hold_back(self._loan)


def _size_class(nbytes: int) -> int:
    """The same for sizes within an eighth of each other."""
    spare = max(nbytes.bit_length() - 4, 0)
    return nbytes >> spare << spare


class DeviceMemory(Memory):
    def __init__(self, device: Device) -> None:
        super().__init__(is_host=False)
        self.idle_bytes = 0
        self.device = device
        self._held: deque[_Foreign] = deque()
        self._idle: dict[int, deque[tuple[Any, int]]] = defaultdict(deque)
        self._lock = threading.RLock()  # the garbage collector may end a loan at any point

    @contextlib.contextmanager
    def working(self) -> Iterator[int]:
        """Make the context current, and give the stream for this thread's work."""
        device = self.device
        with device.current():
            device.queue.enter(given_stream(device.ordinal))
            try:
                self._reclaim(device.queue.stream)
                yield device.queue.stream
            finally:
                device.queue.leave()

    def lend(self, owner: Any, nbytes: int, reader: int | None) -> Any:
        """An owner for memory that another library may still be reading, on `reader`, when it is dropped."""
        return _Lent(self, _Foreign(owner, nbytes, reader))

    def hold_back(self, loan: _Foreign) -> None:
        if self.device.is_inherited or loan.reader == self.device.queue.stream == LEGACY:
            return
        self._held.append(loan)
        if sum(each.nbytes for each in list(self._held)) > self.device.total_bytes // _IDLE_SHARE:
            with self.device.current():
                self._reclaim(None)

    def _reclaim(self, stream: int | None) -> None:
        """Free what is held back, for `stream`. A reader's stream may be gone, so all are waited for."""
        loans = []
        with contextlib.suppress(IndexError):
            while self._held:
                loans.append(self._held.popleft())
        if any(stream is None or loan.reader != stream for loan in loans):
            wait_for_context()

    def allocate(self, nbytes: int) -> Allocation:
        allocation, capacity = self._reuse(nbytes) or (self._fresh(nbytes), nbytes)
        return Allocation(int(allocation), nbytes, _Loan(self, allocation, capacity))

    def _reuse(self, nbytes: int) -> tuple[Any, int] | None:
        with self._lock:
            similar = self._idle[_size_class(nbytes)]
            for _ in range(len(similar)):
                if similar[-1][1] >= nbytes:
                    self.idle_bytes -= similar[-1][1]
                    return similar.pop()
                similar.rotate()
        return None

    def _fresh(self, nbytes: int) -> Any:
        cuda = self.device.cuda
        if nbytes <= self.device.total_bytes:
            with contextlib.suppress(cuda.MemoryError):
                return cuda.mem_alloc(nbytes)
            self._reclaim(None)
            self.release()
            with contextlib.suppress(cuda.MemoryError):
                return cuda.mem_alloc(nbytes)
        free, total = cuda.mem_get_info()
        raise MemoryError(
            f"{self.device.name} has no room for {nbytes:,} more bytes: {free:,} of {total:,} are free"
        )

    def take_back(self, allocation: Any, nbytes: int) -> None:
        if self.device.is_inherited:
            return
        with self._lock:
            self._idle[_size_class(nbytes)].append((allocation, nbytes))
            self.idle_bytes += nbytes
        if self.idle_bytes > self.device.total_bytes // _IDLE_SHARE:
            self.release()

    def release(self) -> None:
        """Give the driver back all that is idle."""
        with self._lock:
            idle, self._idle, self.idle_bytes = self._idle, defaultdict(deque), 0
        with self.device.current():  # without it, PyCUDA leaks what another thread allocated
            for similar in idle.values():
                for allocation, _ in similar:
                    allocation.free()

    def copy(self, target: Allocation, source: Allocation) -> None:
        places = map(
            ctypes.c_uint64, (target.address, source.address, source.nbytes, self.device.queue.stream)
        )
        check_driver(self.device.library.cuMemcpyDtoDAsync_v2(*places))

    def view(self, block: Allocation, offset: int, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        array = DeviceArray(self.device, block.address + offset, shape, dtype, block)
        array._is_pending = given_stream(self.device.ordinal) is not None
        return array

    def upload(self, array: Array, reusable: Allocation | None = None) -> Allocation:
        block = (
            reusable if reusable and reusable.nbytes >= array.nbytes else self.allocate(max(array.nbytes, 1))
        )
        copy_to_device(block.address, array.reshape(-1).view(np.uint8), self.device.queue.stream)
        return block


@functools.cache
def memory_of(device: Device) -> DeviceMemory:
    return DeviceMemory(device)
