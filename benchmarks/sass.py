"""Reading a cubin's machine code (SASS) with nvdisasm: its kernels, their loops, and where they wait."""

from __future__ import annotations

import functools
import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from scanengine.gpu.persistent.costs import RESERVED_SHARED_BYTES

LOAD_CYCLES = 400
"""What a global load takes: between a hit in L2 and a read of main memory."""
SHORT_CYCLES = 25
"""What shared memory, a shuffle, a special function or a block's barrier takes."""

_NO_SCOREBOARD = 7
_LINE = re.compile(
    r"^(\.L_x_\d+):|//## File .*, line (\d+)"
    r"|/\*\w{4,}\*/\s+(?:@(\S+) +)?([A-Z][\w.]*) *([^;]*);\s+/\* 0x\w+ \*/\s+/\* 0x(\w+) \*/",
    re.M,
)
_INTEGER = re.compile(r"U?(IADD3?|VIADD|IMAD|ISETP|LEA|LOP3|PLOP3|SHF|SEL|MOV|PRMT|V?IMNMX|VIADDMNMX|IABS)")


class Instruction(NamedTuple):
    guard: str | None
    name: str
    """With its modifiers, as ``LDG.E.128``."""
    operands: list[str]
    control: int
    """The scheduler's bits: see Jia et al., "Dissecting the NVIDIA Volta GPU architecture", section 2.1."""
    line: int
    """Of the source."""

    @property
    def opcode(self) -> str:
        return self.name.partition(".")[0]

    @property
    def is_global_load(self) -> bool:
        return self.opcode in ("LDG", "LD")

    @property
    def is_integer(self) -> bool:
        """Whether it is arithmetic on integers or predicates, or a move."""
        return bool(_INTEGER.fullmatch(self.opcode))

    @property
    def stall(self) -> int:
        """The cycles before its warp may issue the next."""
        return self.control & 15

    @property
    def scoreboard(self) -> int:
        """The one that it holds until its result has arrived."""
        return self.control >> 5 & 7

    @property
    def awaited(self) -> list[int]:
        """The scoreboards that must be free before it is issued."""
        return [number for number in range(6) if self.control >> 11 + number & 1]


class Counts(NamedTuple):
    """Of a stretch of code. An inner loop's instructions count once."""

    instructions: float = 0
    integer_instructions: float = 0
    global_loads: float = 0
    rereads: float = 0
    """The loads that are of memory which the kernel may write."""
    local_accesses: float = 0
    """Loads and stores of the stack."""
    waits: float = 0
    block_barriers: float = 0
    grid_barriers: float = 0
    allreduces: float = 0
    """Those across blocks: the lanes poll other blocks' results, and there is no barrier."""


class Kernel:
    """Positions in `code` stand for instructions, and a loop is the list of its positions."""

    def __init__(self, name: str, listing: str) -> None:
        sections = dict(
            re.findall(r"^\s\.section\s+([^,]+),(.*?)(?=^\s\.section\s|\Z)", listing, re.M | re.S)
        )
        self.name = name
        self.registers = _attribute(sections[".nv.info"], "REGCOUNT", name)
        self.stack_bytes = _attribute(sections[".nv.info"], "FRAME_SIZE", name)
        static = re.findall(r"\.zero\s+(\d+)", sections.get(f".nv.shared.{name}", ""))
        reserved = RESERVED_SHARED_BYTES if static and ".nv.shared.reserved.0" in sections else 0
        self.shared_bytes = sum(map(int, static)) - reserved
        """Those that it declares, beside what a launch asks for."""
        self.code: list[Instruction] = []
        labels, line = {}, 0
        for label, number, guard, opcode, operands, high in _LINE.findall(sections[f".text.{name}"]):
            if label:
                labels[label] = len(self.code)
            elif number:
                line = int(number)
            else:
                parts = [each.strip().removesuffix(".reuse") for each in operands.split(",") if each.strip()]
                self.code.append(Instruction(guard or None, opcode, parts, int(high, 16) >> 41, line))
        self._successors = self._reachable(labels)

    def _reachable(self, labels: dict[str, int]) -> dict[int, list[int]]:
        """Calls, as of division's slow path, and the branches that only a divided warp takes are left out."""
        successors: dict[int, list[int]] = {}
        pending = [0]
        while pending:
            if (at := pending.pop()) in successors:
                continue
            each, successors[at] = self.code[at], []
            jumps = each.opcode in ("BRA", "BRX") and not each.name.startswith("BRA.DIV")
            # ptxas writes a long jump as a call that never returns.
            is_far = each.opcode == "CALL" and ".L_x_" in each.operands[-1]
            if jumps or is_far:
                successors[at] += [labels[x] for x in re.findall(r"\.L_x_\d+", " ".join(each.operands))]
            is_conditional = each.guard or (each.opcode == "BRA" and len(each.operands) > 1)
            if is_conditional or not (jumps or is_far or each.opcode in ("EXIT", "BPT")):
                successors[at].append(at + 1)
            pending += successors[at]
        return dict(sorted(successors.items()))

    @property
    def whole(self) -> list[int]:
        return list(self._successors)

    @functools.cached_property
    def loops(self) -> list[list[int]]:
        """The natural loops, each from its header on."""
        before: dict[int, list[int]] = {at: [] for at in self._successors}
        for at, successors in self._successors.items():
            for each in successors:
                before[each].append(at)
        loops: dict[int, set[int]] = {}
        for header, latch in ((x, at) for x in before for at in before[x] if at >= x):
            body, pending = {header}, [latch]
            while pending:
                if (at := pending.pop()) not in body:
                    body.add(at)
                    pending += before[at]
            if 0 not in body:  # or there is a way round the header, and this is only a jump backwards
                loops.setdefault(header, set()).update(body)
        return [sorted(body, key=lambda at: (at < header, at)) for header, body in loops.items()]

    def loop_at(self, line: int) -> list[int]:
        """The largest loop that was written on that line of the source, or nothing."""
        latches = ((loop, at) for loop in self.loops for at in loop if loop[0] in self._successors[at])
        return max((loop for loop, at in latches if self.code[at].line == line), key=len, default=[])

    def opcodes(self, positions: Iterable[int]) -> Counter[str]:
        return Counter(self.code[at].opcode for at in positions)

    def counts(self, positions: Sequence[int], *, repeats: bool) -> Counts:
        """With `repeats`, `positions` are a loop, and a load may be for a later pass."""
        inside, opcodes = set(positions), self.opcodes(positions)
        spins = [loop for loop in self.loops if inside > set(loop) and self._only_polls(loop)]
        gathers = [loop for loop in spins if any(".64" in self.code[at].name for at in loop)]
        polls = {at for loop in spins for at in loop}
        loads = {at for at in inside - polls if self.code[at].is_global_load}
        return Counts(
            instructions=len(positions),
            integer_instructions=sum(self.code[at].is_integer for at in positions),
            global_loads=len(loads),
            rereads=sum(".CONSTANT" not in self.code[at].name for at in loads),
            local_accesses=opcodes["LDL"] + opcodes["STL"],
            waits=self._waits(positions, loads, {loop[0] for loop in spins}, 4 if repeats else 1),
            block_barriers=opcodes["BAR"],
            grid_barriers=len(spins) - len(gathers),
            allreduces=len(gathers),
        )

    def _only_polls(self, loop: Sequence[int]) -> bool:
        """Whether `loop` waits for a word that another block writes."""
        accesses = [self.code[at] for at in loop if re.match("LD[GS]?$|ST|ATOM|BAR", self.code[at].opcode)]
        return bool(accesses) and all(".STRONG" in x.name and "ST" not in x.opcode for x in accesses)

    def _waits(self, positions: Sequence[int], loads: set[int], meetings: set[int], passes: int) -> int:
        """How often a lone warp stalls on a global load in its last pass, by the code's own scoreboards.

        Loads that are in flight together cost one wait. A scoreboard is free only when all that hold it have
        arrived, so an early load gains nothing if a late one shares its scoreboard.
        """
        now, waits, loaded, ready = 0, 0, [0] * 6, [0] * 6
        for _ in range(passes):
            waits = 0
            for at in positions:
                if (each := self.code[at]).opcode == "CALL":  # the slow path of a division or a root
                    continue
                waits += any(loaded[number] - now > LOAD_CYCLES // 4 for number in each.awaited)
                now = max([now, *(ready[number] for number in each.awaited)])
                if (number := each.scoreboard) != _NO_SCOREBOARD:
                    ready[number] = max(ready[number], now + (LOAD_CYCLES if at in loads else SHORT_CYCLES))
                    loaded[number] = ready[number] if at in loads else loaded[number]
                now += each.stall + SHORT_CYCLES * (each.opcode == "BAR") + LOAD_CYCLES * (at in meetings)
        return waits


def _attribute(info: str, kind: str, kernel: str) -> int:
    [value] = re.findall(rf"EIATTR_{kind}\n[^@]*index@\({kernel}\)\n.*\.word\s+(0x\w+)", info)
    return int(value, 16)


def find_nvdisasm() -> str:
    wheels = importlib.util.find_spec("nvidia")
    roots = map(Path, wheels.submodule_search_locations or [] if wheels else [])
    found = [str(path) for root in roots for path in root.glob("*/bin/nvdisasm")]
    if tool := next(iter(found), None) or shutil.which("nvdisasm"):
        return tool
    raise RuntimeError("there is no nvdisasm; run `pip install nvidia-cuda-nvdisasm`")


def disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run(
            [find_nvdisasm(), "--print-instruction-encoding", "--print-line-info", file.name],
            capture_output=True,
            text=True,
            check=True,
        ).stdout
