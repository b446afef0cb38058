"""What NVIDIA's assembler makes of the kernels for full-sized cells. Nothing is run.

By default each cell is compiled at a few sizes. ``SCANENGINE_ALL_KERNELS=1`` takes every combination.
"""

import itertools
import os
import re

import pytest

from benchmarks.gpu_cells import Cell
from scanengine.gpu.device import open_device
from tests.gpu.cards import CARDS

pytestmark = pytest.mark.cuda

SOME = [
    ("lstm", 1024, "float16", "sm_90"),
    ("lstm", 256, "float32", "sm_80"),
    ("gru", 512, "float16", "sm_80"),
    ("lnlstm", 512, "float32", "sm_90"),
    ("hmm", 1024, "float32", "sm_80"),
    ("garch", 256, "float32", "sm_90"),
]
ALL = itertools.product(
    ("lstm", "gru", "lnlstm", "garch", "hmm"), (256, 512, 1024), ("float32", "float16"), CARDS
)


class Written(Exception):
    """Carries the source out, before it is compiled."""


def source_for(workload, limits, monkeypatch):
    """The source of a training call, on a device with `limits`."""

    def stop(compiler, source, *arguments):
        raise Written(source)

    monkeypatch.setattr("scanengine.gpu.backend.cubin_for", stop)
    monkeypatch.setattr(open_device(0), "limits", limits)
    with pytest.raises(Written) as caught:
        workload.function("cuda", trains=True).explain(*workload.arguments(1))
    return str(caught.value)


@pytest.mark.parametrize(
    ("cell", "hidden", "dtype", "architecture"),
    list(ALL) if os.environ.get("SCANENGINE_ALL_KERNELS") else SOME,
)
def test_loops_are_single_kernels_and_none_spills(cell, hidden, dtype, architecture, monkeypatch, tmp_path):
    workload = Cell(cell, hidden, hidden if cell == "garch" else 16, dtype)
    source, cubin = source_for(workload, CARDS[architecture], monkeypatch), tmp_path / "loops.cubin"
    options = [f"-arch={architecture}", "-std=c++17", "-lineinfo", "-w", "--ptxas-options=-v"]
    log = open_device(0).compiler.build(source, options, cubin)
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"] * source.count("__global__"), log
    assert source.count("__global__") > 2
    # Line information leaves the PTX in the cubin.
    assert (b"mma.sync" in cubin.read_bytes()) == (dtype == "float16" and cell not in ("garch", "hmm"))


@pytest.mark.usefixtures("stand_in")
def test_the_limits_are_the_drivers_attributes():
    assert open_device(0).limits == CARDS["sm_90"]
