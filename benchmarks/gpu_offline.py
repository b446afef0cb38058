"""Compiling for a GPU that is not there, and finding what the executor would launch on it."""

from __future__ import annotations

import ctypes
import inspect
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import scanengine as se
from benchmarks.sass import Kernel, disassemble
from scanengine.executor import records
from scanengine.executor.assemble import ARITHMETIC
from scanengine.gpu.compiler import find_compiler
from scanengine.gpu.device import _LOCAL_SIZE, _REGISTERS, Device, Limits
from scanengine.gpu.persistent.costs import RESERVED_SHARED_BYTES
from scanengine.gpu.streams import Queue
from scanengine.graph.sizes import FORMULAS, Dim
from scanengine.perform import Opcode

_NEWEST_CUDA = 99
_ARITHMETIC = {
    Opcode.ADD: operator.add,
    Opcode.MULTIPLY: operator.mul,
    **{opcode: FORMULAS[kind] for kind, opcode in ARITHMETIC.items()},
}


class OfflineDevice(Device):
    """Answers the driver's calls that compiling makes. It has no memory and no cuBLAS, and runs nothing."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.name, self.ordinal, self.total_bytes = limits, limits.architecture, 0, 1 << 62
        self.compiler, self.driver_major = find_compiler(_NEWEST_CUDA), 0
        self.listings: list[str] = []
        self.kernels: list[Kernel] = []
        """By handle."""
        self.cuda = SimpleNamespace(mem_alloc=lambda nbytes: 0, MemoryError=())
        self.library: Any = SimpleNamespace(
            cuModuleLoadData=self._load,
            cuModuleGetFunction=self._function,
            cuOccupancyMaxActiveBlocksPerMultiprocessor=self._occupancy,
            cuFuncGetAttribute=self._attribute,
            cuFuncSetAttribute=lambda *_: 0,
        )
        self.queue = Queue(self.library)

    @contextmanager
    def opened(self) -> Iterator[OfflineDevice]:
        """Meanwhile, this is the device ``"cuda"``."""
        with (
            mock.patch("scanengine.gpu.device._open", lambda ordinal: self),
            mock.patch("scanengine.gpu.memory.copy_to_device"),
        ):
            yield self

    @property
    def is_inherited(self) -> bool:
        return True  # so nothing is given back to a driver

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _load(self, handle: Any, cubin: bytes) -> int:
        handle._obj.value = len(self.listings)
        self.listings.append(disassemble(cubin))
        return 0

    def _function(self, handle: Any, module: ctypes.c_void_p, name: bytes) -> int:
        handle._obj.value = len(self.kernels)
        self.kernels.append(Kernel(name.decode(), self.listings[module.value or 0]))
        return 0

    def _attribute(self, value: Any, attribute: int, function: ctypes.c_void_p) -> int:
        kernel = self.kernels[function.value or 0]
        value._obj.value = {_REGISTERS: kernel.registers, _LOCAL_SIZE: kernel.stack_bytes}[attribute]
        return 0

    def _occupancy(
        self, blocks: Any, function: ctypes.c_void_p, threads: int, shared: ctypes.c_size_t
    ) -> int:
        """A warp's registers come in 256s, from one of the four quarters of a multiprocessor."""
        kernel, limits, warps = self.kernels[function.value or 0], self.limits, -(-threads // 32)
        warp_registers = -(-kernel.registers // 8) * 256
        blocks._obj.value = min(
            limits.blocks_per_multiprocessor,
            limits.threads_per_multiprocessor // 32 // warps,
            limits.registers_per_multiprocessor // 4 // warp_registers * 4 // warps,
            limits.shared_bytes_per_multiprocessor
            // (kernel.shared_bytes + shared.value + RESERVED_SHARED_BYTES),
        )
        return 0


class Launches(NamedTuple):
    """A loop: the kernels of one step, or the one kernel that takes it through a range of steps."""

    launches: list[records.Launch]
    range_steps: int | None = None
    """Those of one launch of that kernel."""

    @property
    def is_one_kernel(self) -> bool:
        return self.range_steps is not None


class DryRun(NamedTuple):
    loops: list[Launches]
    peak_bytes: int
    source: str


def _record(kind: Any, registers: Sequence[int], first: int) -> Any:
    fields = []
    for name, annotation in inspect.get_annotations(kind).items():
        at = first + records.place_of(kind, name)
        is_list = getattr(annotation, "__origin__", None) is list
        fields.append(registers[at + 1 : at + 1 + registers[at]] if is_list else registers[at])
    return kind(*fields)


def _executed(code: Sequence[Any], r: list[int]) -> Iterator[int]:
    """Do the arithmetic and the jumps, and give the position of every other instruction that is reached."""
    at = 0
    while at < len(code):
        opcode, target, a, b, c = code[at]
        at += 1
        if opcode in _ARITHMETIC:
            operands = (a, b, c) if opcode == Opcode.SELECT else (a, b)
            r[target] = _ARITHMETIC[opcode](*(r[each] for each in operands))
        elif opcode in (Opcode.JUMP_UNLESS, Opcode.REPEAT_UNLESS):
            at = at if r[a] else target
        elif opcode == Opcode.READ:
            raise RuntimeError("what this program launches depends on its data")
        else:
            yield at - 1


def dry_run(f: se.Function, arrays: Sequence[Any]) -> DryRun:
    """Compile `f` for arrays of these shapes, and follow its instructions."""
    _, (variant, dims) = f._checked(arrays, {})
    program = variant.program
    assembler = (program.for_sizes(dims) if hasattr(program, "for_sizes") else program)._assembler
    code, r = assembler.code, list(assembler.registers)
    for atom, register in assembler.atoms.items():
        r[register] = dims[atom] if isinstance(atom, Dim) else r[register]
    rounds = [range(each.target, at) for at, each in enumerate(code) if each.opcode == Opcode.REPEAT_UNLESS]
    loops: dict[object, Launches] = {}
    slots, seen = defaultdict[int, int](int), set()
    for at in _executed(code, r):
        opcode, _, a, b, _ = code[at]
        if opcode == Opcode.RESERVE:
            slot = _record(records.Request, r, b).slot
            slots[slot] = max(slots[slot], r[a])
        elif at in seen:
            continue
        elif opcode == Opcode.RANGES:
            ranges = _record(records.Ranges, r, a)
            loops[at] = Launches([_record(records.Launch, r, ranges.launch)], ranges.range_steps)
        elif opcode == Opcode.REPLAY:
            loops[at] = Launches(
                [_record(records.Launch, r, x) for x in _record(records.Replay, r, a).launches]
            )
        elif opcode == Opcode.LAUNCH and (around := [each for each in rounds if at in each]):
            loops.setdefault(min(around, key=len), Launches([])).launches.append(
                _record(records.Launch, r, a)
            )
        seen.add(at)
    return DryRun(list(loops.values()), sum(slots.values()), assembler.source())
