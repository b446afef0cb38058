"""Count what each step loop does in the machine code for an A100, an RTX 4090 and an H100. Needs no driver.

    python benchmarks/gpu_static.py [CELL ...] [--arch sm_90] [--only forward] [--opcodes] [--sass FOLDER]

A CELL is a name, or name:hidden:batch[:dtype]. These are counts for one step, and not times. An inner loop's
instructions count once. A wait is a stall on a global load that was issued too recently to have arrived. A
reread is a load of memory that the kernel writes.
It needs the wheels nvidia-cuda-nvrtc and nvidia-cuda-nvdisasm.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.gpu_cards import CARDS
from benchmarks.gpu_cells import TABLE, Cell, cells_named
from benchmarks.gpu_offline import Launches, OfflineDevice, dry_run
from benchmarks.sass import Counts, Kernel

STEPS = 2048
_STEPS_MARK = re.compile(r"/\* (\d+) step\(s\) \*/")
CELLS = {
    **TABLE,
    "lstm-float32": Cell("lstm", 768, 16),
    "lstm-256": Cell("lstm", 768, 256, "float16"),
    "mingru-1": Cell("mingru", 1024, 1),
}


class StepLoop(NamedTuple):
    """Of a loop whose steps are launched one by one: the most of any kernel, and the sums of their counts."""

    name: str
    """``2.1`` is the first loop inside the second."""
    launches: int
    """Those of each step. 0 if one kernel takes many steps."""
    is_cooperative: bool
    blocks: int
    threads: int
    registers: int
    stack_bytes: int
    shared_bytes: int
    unrolled: int
    """The steps in one pass through the loop's code."""
    inner_loops: int
    instructions: float
    integer_instructions: float
    global_loads: float
    rereads: float
    local_accesses: float
    waits: float
    block_barriers: float
    grid_barriers: float
    allreduces: float
    opcodes: dict[str, float]


class Report(NamedTuple):
    loops: list[StepLoop]
    """In the order in which they run."""
    peak_bytes: int
    """What the call's buffers hold."""
    listing: str


def report_on(cell: Cell, architecture: str, *, trains: bool, steps: int = STEPS) -> Report:
    """Compile `cell` for the card of `architecture`, and count."""
    rows, parameters = cell.shapes()
    shapes = [*((steps, *row) for row in rows), *parameters]
    with OfflineDevice(CARDS[architecture]).opened() as device:
        f = cell.function("cuda", trains=trains)
        run = dry_run(f, [np.empty(shape, cell.dtype) for shape in shapes])
    loops = [x for at, each in enumerate(run.loops, 1) for x in counted(str(at), each, run.source, device)]
    return Report(loops, run.peak_bytes, "".join(device.listings))


def counted(name: str, loop: Launches, source: str, device: OfflineDevice) -> Iterator[StepLoop]:
    """A kernel whose loop holds other recurrences gives those, and not itself."""
    kernels = [device.kernels[each.function] for each in loop.launches]
    if not loop.is_one_kernel:
        yield _step_loop(name, loop, [(kernel, kernel.whole) for kernel in kernels], 1)
        return
    [kernel] = kernels
    marks = ((at, _STEPS_MARK.search(text)) for at, text in enumerate(source.splitlines(), 1))
    found = [(code, int(mark[1])) for at, mark in marks if mark and (code := kernel.loop_at(at))]
    innermost = [x for x in found if not any(set(other) < set(x[0]) for other, _ in found)]
    for number, (code, steps) in enumerate(innermost, 1):
        yield _step_loop(name if innermost == found else f"{name}.{number}", loop, [(kernel, code)], steps)


def _step_loop(name: str, loop: Launches, parts: Sequence[tuple[Kernel, list[int]]], steps: int) -> StepLoop:
    kernels = [kernel for kernel, _ in parts]
    each_kernels = (kernel.counts(code, repeats=loop.is_one_kernel) for kernel, code in parts)
    counts = Counts(*(sum(each) / steps for each in zip(*each_kernels, strict=True)))
    opcodes = sum((kernel.opcodes(code) for kernel, code in parts), Counter[str]())
    inner = sum(set(each) < set(code) for kernel, code in parts for each in kernel.loops)
    return StepLoop(
        name=name,
        launches=0 if loop.is_one_kernel else len(kernels),
        is_cooperative=any(each.is_cooperative for each in loop.launches),
        blocks=max(each.blocks for each in loop.launches),
        threads=max(each.threads for each in loop.launches),
        registers=max(kernel.registers for kernel in kernels),
        stack_bytes=max(kernel.stack_bytes for kernel in kernels),
        shared_bytes=max(
            x.shared_bytes + k.shared_bytes for x, k in zip(loop.launches, kernels, strict=True)
        ),
        unrolled=steps,
        inner_loops=inner - round((counts.grid_barriers + counts.allreduces) * steps),
        opcodes={name: count / steps for name, count in opcodes.most_common()},
        **counts._asdict(),
    )


_COLUMNS = {
    "blocks": "blocks",
    "threads": "threads",
    "registers": "registers",
    "stack": "stack_bytes",
    "shared": "shared_bytes",
    "unrolled": "unrolled",
    "inner": "inner_loops",
    "instructions": "instructions",
    "integer": "integer_instructions",
    "loads": "global_loads",
    "rereads": "rereads",
    "local": "local_accesses",
    "waits": "waits",
    "block-bar": "block_barriers",
    "grid-bar": "grid_barriers",
    "allreduce": "allreduces",
}


def _row(title: str, launch: str, cells: Sequence[str]) -> str:
    columns = (cell.rjust(max(len(name), 6)) for name, cell in zip(_COLUMNS, cells, strict=True))
    return f"{title:<22}{launch:<13}{' '.join(columns)}"


def show(work: str, report: Report, has_opcodes: bool) -> None:
    for loop in report.loops:
        launch = (
            f"{loop.launches} a step" if loop.launches else "cooperative" if loop.is_cooperative else "plain"
        )
        values = [getattr(loop, field) for field in _COLUMNS.values()]
        print(_row(f"  {work}, loop {loop.name}", launch, [f"{round(x, 2):g}" for x in values]))
        if has_opcodes:
            print("     ", ", ".join(f"{count:g} {name}" for name, count in loop.opcodes.items()))
    print(f"  {work}: {report.peak_bytes / 1e6:,.0f} MB of buffers", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "cells", nargs="*", type=lambda x: cells_named(x, CELLS), default=[CELLS.values()], metavar="CELL"
    )
    parser.add_argument("--arch", action="append", choices=list(CARDS), help="by default, all")
    parser.add_argument("--only", choices=["forward", "training"])
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--opcodes", action="store_true", help="also list each step's instructions by opcode")
    parser.add_argument("--sass", type=Path, metavar="FOLDER", help="keep the machine code here")
    options = parser.parse_args()
    for architecture in options.arch or CARDS:
        print(_row(f"{architecture}, T={options.steps}", "launch", list(_COLUMNS)))
        for cell in (cell for each in options.cells for cell in each):
            print(cell)
            for work in [options.only] if options.only else ["forward", "training"]:
                try:
                    report = report_on(cell, architecture, trains=work == "training", steps=options.steps)
                except RuntimeError as error:
                    sys.exit(f"error: {error}")
                show(work, report, options.opcodes)
                if options.sass:
                    options.sass.mkdir(parents=True, exist_ok=True)
                    name = "-".join(map(str, (*cell, work, architecture)))
                    (options.sass / f"{name}.sass").write_text(report.listing)


if __name__ == "__main__":
    main()
