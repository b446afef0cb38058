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

LOAD_CYCLES = 400
"""What a global load takes: between a hit in L2 and a read of main memory."""
SHORT_CYCLES = 25
"""What shared memory, a shuffle, a special function or a block's barrier takes."""
RESERVED_SHARED_BYTES = 1024
"""What the system takes for each block."""

_NO_SCOREBOARD = 7
_REGISTER = re.compile(r"\bU?[RP]\d+\b")
_PREDICATE = re.compile(r"U?P(\d+|T)")
_LINE = re.compile(
    r"^(\.L_x_\d+):|/\*\w{4,}\*/\s+(?:@(\S+) +)?([A-Z][\w.]*) *([^;]*);\s+/\* 0x\w+ \*/\s+/\* 0x(\w+) \*/",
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

    @property
    def _results(self) -> int:
        """How many of the first operands it writes."""
        operands = self.operands
        if self.opcode in ("BRA", "BAR", "EXIT", "RET", "WARPSYNC") or not operands or "[" in operands[0]:
            return 0
        if self.opcode in ("LOP3", "ULOP3", "SHFL", "ATOM", "ATOMG") and _PREDICATE.fullmatch(operands[0]):
            return 2
        count = 1
        while count < min(len(operands) - 1, 3) and _PREDICATE.fullmatch(operands[count]):
            count += 1
        return min(count, 2) if _PREDICATE.fullmatch(operands[0]) else count

    @property
    def width(self) -> int:
        """Of its result, in registers."""
        modifiers = self.name.split(".")
        if "128" in modifiers or self.opcode == "HMMA":
            return 4
        return 2 if {"64", "WIDE", "CS2R", "DADD", "DMUL", "DFMA"} & set(modifiers) else 1

    @property
    def sources(self) -> list[str]:
        return self.operands[self._results :]

    def _registers(self, operands: Sequence[str]) -> list[str]:
        """``PR`` stands for the predicates that the last operand, a mask, picks."""
        names = _REGISTER.findall(" ".join(operands))
        for file in {"PR", "UPR"}.intersection(operands):
            mask = int(self.operands[-1], 16) if self.operands[-1].startswith("0x") else -1
            names += [f"{file[:-1]}{number}" for number in range(7) if mask >> number & 1]
        return names

    def written(self) -> list[str]:
        names = self._registers(self.operands[: self._results])
        pairs = [(name.rstrip("0123456789"), int(name.lstrip("URP"))) for name in names]
        return [
            f"{file}{first + at}" for file, first in pairs for at in range(self.width if "R" in file else 1)
        ]

    def read(self) -> list[str]:
        return self._registers([self.guard or "", *self.sources])

    def reads_constant(self, offset: int) -> bool:
        starts = [int(x, 16) for x in re.findall(r"c\[0x0\]\[(0x\w+)\]", " ".join(self.sources))]
        nbytes = 4 * (self.width if "LDC" in self.opcode else 1)
        return any(start <= offset < start + nbytes for start in starts)


class Counts(NamedTuple):
    """Of a stretch of code. An inner loop's instructions count once."""

    instructions: float = 0
    integer_instructions: float = 0
    global_loads: float = 0
    local_accesses: float = 0
    """Loads and stores of the stack."""
    waits: float = 0
    block_barriers: float = 0
    grid_barriers: float = 0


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
        self._info = sections[f".nv.info.{name}"]
        self.code: list[Instruction] = []
        labels = {}
        for label, guard, opcode, operands, high in _LINE.findall(sections[f".text.{name}"]):
            if label:
                labels[label] = len(self.code)
            else:
                parts = [each.strip().removesuffix(".reuse") for each in operands.split(",") if each.strip()]
                self.code.append(Instruction(guard or None, opcode, parts, int(high, 16) >> 41))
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

    def _exits(self, loop: Sequence[int]) -> set[int]:
        inside = set(loop)
        leaving = {at for at in loop if not inside.issuperset(self._successors[at])}
        return leaving | {at for at in loop if self.code[at].opcode == "EXIT"}

    def loop_until(self, parameter: int) -> list[int]:
        """The largest loop whose end depends on the kernel's parameter of that number."""
        numbers = r"(?:(?!EIATTR).)*?\.short\s+(0x\w+)\s+\S+\s+\.short\s+(0x\w+)"
        [(bank, _)] = re.findall("EIATTR_PARAM_CBANK" + numbers, self._info, re.S)
        offsets = {int(n, 16): int(x, 16) for n, x in re.findall("KPARAM_INFO" + numbers, self._info, re.S)}
        dependent = self._depending_on(int(bank, 16) + offsets[parameter])
        if not (found := [loop for loop in self.loops if dependent & self._exits(loop)]):
            raise ValueError(f"no loop of the kernel {self.name} is ended by its parameter {parameter}")
        return max(found, key=len)

    def _depending_on(self, offset: int) -> set[int]:
        """The instructions whose operands may come from the constant at `offset`."""
        tainted: dict[int, frozenset[str]] = {0: frozenset()}
        found, pending = set(), {0}
        while pending:
            pending.remove(at := min(pending))
            each, names = self.code[at], tainted[at]
            if each.reads_constant(offset) or not names.isdisjoint(each.read()):
                found.add(at)
                names = names.union(each.written())
            elif not each.guard:
                names = names.difference(each.written())
            for successor in self._successors[at]:
                if successor not in tainted or not names <= tainted[successor]:
                    tainted[successor] = names | tainted.get(successor, frozenset())
                    pending.add(successor)
        return found

    def stride_of(self, loop: Sequence[int]) -> int | None:
        """What one pass adds to the counter that ends `loop`: how many times it is unrolled."""
        values: dict[str, tuple[str, int] | None] = {}  # a register at the header, plus a number
        origins: dict[str, set[str]] = {}
        deciding, exits = set(), self._exits(loop)
        for at in loop:
            each = self.code[at]
            sources = set().union(*(origins.get(name, {name}) for name in each.read()))
            deciding |= sources if at in exits else set()
            value = _sum_of(each, values)
            for place, name in enumerate(each.written()):
                values[name], origins[name] = None if place else value, sources
        strides = [abs(x[1]) for name in deciding if (x := values.get(name)) and x[0] == name and x[1]]
        return min(strides, default=None)

    def opcodes(self, positions: Iterable[int]) -> Counter[str]:
        return Counter(self.code[at].opcode for at in positions)

    def counts(self, positions: Sequence[int], *, repeats: bool) -> Counts:
        """With `repeats`, `positions` are a loop, and a load may be for a later pass."""
        inside, opcodes = set(positions), self.opcodes(positions)
        spins = [loop for loop in self.loops if inside > set(loop) and self._only_polls(loop)]
        polls = {at for loop in spins for at in loop}
        loads = {at for at in inside - polls if self.code[at].is_global_load}
        return Counts(
            instructions=len(positions),
            integer_instructions=sum(self.code[at].is_integer for at in positions),
            global_loads=len(loads),
            local_accesses=opcodes["LDL"] + opcodes["STL"],
            waits=self._waits(positions, loads, {loop[0] for loop in spins}, 4 if repeats else 1),
            block_barriers=opcodes["BAR"],
            grid_barriers=len(spins),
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
                each = self.code[at]
                waits += any(loaded[number] - now > LOAD_CYCLES // 4 for number in each.awaited)
                now = max([now, *(ready[number] for number in each.awaited)])
                if (number := each.scoreboard) != _NO_SCOREBOARD:
                    ready[number] = max(ready[number], now + (LOAD_CYCLES if at in loads else SHORT_CYCLES))
                    loaded[number] = ready[number] if at in loads else loaded[number]
                now += each.stall + SHORT_CYCLES * (each.opcode == "BAR") + LOAD_CYCLES * (at in meetings)
        return waits


def _sum_of(each: Instruction, values: dict[str, tuple[str, int] | None]) -> tuple[str, int] | None:
    """The result as a register at the loop's header plus a number, if `each` only moves or adds."""
    terms = each.sources[2:] if each.name.startswith("IMAD.MOV") else each.sources
    adds = each.name in ("IADD3", "UIADD3", "VIADD", "MOV", "UMOV", "R2UR") or each.name.startswith(
        "IMAD.MOV"
    )
    terms = [term for term in terms if term not in ("RZ", "URZ")]
    names = [term for term in terms if not re.fullmatch(r"-?0x\w+", term)]
    if not adds or len(names) != 1 or not (value := values.get(names[0], (names[0], 0))):
        return None
    added = sum(int(term, 16) for term in terms if term not in names)
    return value[0], (value[1] + added + 2**31) % 2**32 - 2**31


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
            [find_nvdisasm(), "--print-instruction-encoding", file.name],
            capture_output=True,
            text=True,
            check=True,
        ).stdout
