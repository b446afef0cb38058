"""Measure what the estimates that choose a schedule assume: the costs of a launch and of a barrier.

    python benchmarks/gpu_costs.py

Each cost is the slope between a short run and a long one, so what a call costs once is not in it. Cycles are
at the card's highest clock rate, as the estimates' are. On a simulated driver it all runs, but is not timed.
"""

from __future__ import annotations

import argparse
import ctypes
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import scanengine as se
import scanengine.tensor as T
from benchmarks.gpu import IS_SIMULATED, best_seconds
from scanengine.gpu import assemble, schedules
from scanengine.gpu.backend import CudaBackend
from scanengine.gpu.compiler import cubin_for
from scanengine.gpu.device import Device, LoadedModule, open_device
from scanengine.gpu.memory import memory_of
from scanengine.gpu.persistent import costs
from scanengine.lowering.c_source import header
from scanengine.perform import check_driver, wait_for_stream

THREADS = 128
KERNELS = """
/* Each round needs the result of the one before. Two copies of what is traded are used in turn. */
#define ROUNDS(NAME, ...)                                                  \\
    extern "C" __global__ void NAME(u32 rounds, i64 *zeros, f32 *results) { \\
        const int thread = threadIdx.x, block = blockIdx.x;                \\
        __shared__ f32 traded[2][THREADS];                                 \\
        f32 value = thread;                                                \\
        for (u32 round = 1; round <= rounds; round++) { __VA_ARGS__; }     \\
        results[block * THREADS + thread] = value;                         \\
    }

ROUNDS(shuffle, value -= se_shuffle_xor(1, value))

ROUNDS(block_barrier,
    traded[round & 1][thread] = value;
    se_sync_block();
    value -= traded[round & 1][THREADS - 1 - thread])

ROUNDS(grid_barrier,
    f32 *const copy = (f32 *)(zeros + 16) + (round & 1) * gridDim.x * THREADS;
    copy[block * THREADS + thread] = value;
    se_sync_grid(zeros, round * gridDim.x);
    value -= copy[(gridDim.x - 1 - block) * THREADS + thread])

/* Each thread waits for one block, and so each block for all. */
#define MAILBOXES(BLOCKS) ROUNDS(mailboxes_##BLOCKS,                       \\
    i64 *const copy = zeros + (round & 1) * BLOCKS;                        \\
    if (thread == 0) se_publish(copy + block, round, &value);              \\
    se_receive<1, THREADS, 1, BLOCKS, false>(copy, thread, round, &value); \\
    se_sync_block())
"""


class Cost(NamedTuple):
    name: str
    repeat: Callable[[int], int]
    """Takes so many rounds, waits for them, and returns how often that paid the cost."""
    rounds: tuple[int, int]
    assumed: int | None = None
    """In cycles."""

    def seconds(self) -> float:
        short, long = self.rounds
        count = self.repeat(long) - self.repeat(short)
        return (best_seconds(lambda: self.repeat(long)) - best_seconds(lambda: self.repeat(short))) / count


def of_the_executor() -> Iterator[Cost]:
    """A loop of launches is replayed as a graph only from 64 steps on."""
    h, steps = T.tensor(shape=(32,)), T.scalar(dtype="int64")
    loop = se.function([h, steps], se.recur(lambda h, _: (-h, None), h, length=steps)[0], device="cuda")
    single, start = se.function([h], -h, device="cuda"), CudaBackend("cuda").resident(np.ones(32, "float32"))

    def launches(count: int) -> int:
        with schedules.only("launches"):
            loop(start, count)
        return loop.stats.launches

    yield Cost("a call of one kernel", lambda count: len([single(start) for _ in range(count)]), (1, 2))
    yield Cost("a launch", launches, (8, 56), schedules._LAUNCH_CYCLES)
    yield Cost("a launch in a graph", launches, (64, 2048), schedules._LAUNCH_CYCLES)


def of_meeting(device: Device) -> Iterator[Cost]:
    """With the generated kernels' own barriers, a block to a multiprocessor."""
    most = min(device.limits.multiprocessors, THREADS)
    grids = sorted({min(blocks, most) for blocks in (2, 16, 64, THREADS)})
    parts = [*(header(*each) for each in assemble._HEADERS), f"#define THREADS {THREADS}", KERNELS]
    source = "\n".join([*parts, *(f"MAILBOXES({blocks})" for blocks in grids)])
    cubin = cubin_for(device.compiler, source, device.limits.architecture, se.config.cache_dir)
    module, memory, words = LoadedModule(device, cubin), memory_of(device), 32 + 2 * most * THREADS
    with memory.working():
        zeros, results = memory.allocate(4 * words), memory.allocate(4 * words)

    def launch(kernel: int, blocks: int, rounds: int) -> int:
        values = ctypes.c_uint32(rounds), ctypes.c_uint64(zeros.address), ctypes.c_uint64(results.address)
        arguments, grid = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values)), (blocks, 1, 1, THREADS, 1, 1)
        with memory.working() as stream:
            device.cuda.memset_d32(zeros.address, 0, words)
            start = device.library.cuLaunchCooperativeKernel
            check_driver(start(ctypes.c_void_p(kernel), *grid, 0, ctypes.c_void_p(stream), arguments))
            wait_for_stream(stream)
        return rounds

    def cost(title: str, kernel: str, blocks: int, latency: int) -> Cost:
        assumed = latency + (blocks > 1) * blocks * costs._ARRIVAL
        return Cost(title, partial(launch, module.function(kernel, 0), blocks), (4, 10_000), assumed)

    yield cost("a shuffle", "shuffle", 1, costs._SHUFFLE)
    yield cost("a block barrier", "block_barrier", 1, costs.BLOCK_BARRIER)
    for blocks in grids:
        yield cost(f"a grid barrier of {blocks} blocks", "grid_barrier", blocks, costs.GRID_BARRIER)
    for blocks in grids:
        yield cost(f"an allreduce of {blocks} blocks", f"mailboxes_{blocks}", blocks, costs._MAILBOX)


def show(cost: Cost, device: Device) -> None:
    if IS_SIMULATED:
        cost.repeat(cost.rounds[0])
        measured = f"{'not timed':>20}"
    else:
        seconds = cost.seconds()
        measured = f"{seconds * 1e6:10.3f}{seconds * device.limits.kilohertz * 1e3:10.0f}"
    print(f"{cost.name:<40}{measured}{cost.assumed or '':>10}".rstrip(), flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    try:
        device = open_device(0)
    except RuntimeError as error:
        sys.exit(f"no GPU can be used: {error}")
    print(f"{device.name:<40}{'us':>10}{'cycles':>10}{'assumed':>10}")
    found = [*of_the_executor(), *of_meeting(device)]
    for cost in found:
        show(cost, device)
    print(f"{len(found)} costs {'ran' if IS_SIMULATED else 'measured'}")


if __name__ == "__main__":
    main()
