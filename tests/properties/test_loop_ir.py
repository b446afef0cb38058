"""Generated recurrences as loop IR, interpreted, against NumPy. No C is compiled."""

from contextlib import ExitStack
from functools import partial
from random import Random
from unittest import mock

import pytest

from scanengine.loopir import outline, partition
from scanengine.loopir.pipeline import PASSES
from tests.loopir.interpreted import interpreting
from tests.properties import claims
from tests.properties.shrinking import verify
from tests.properties.strategies import write_program
from tests.properties.test_properties import IS_LONG


def as_if_large():
    """Programs small enough to interpret are then split among threads, and outlined."""
    patches = ExitStack()
    for name in ("KERNEL_GRAIN", "MATMUL_GRAIN"):
        patches.enter_context(mock.patch.object(partition, name, getattr(partition, name)._replace(least=8)))
    patches.enter_context(mock.patch.multiple(outline, _BUDGET=0, _WORTH_A_CALL=0))
    return patches


def equals_numpy(program, passes, threads):
    with interpreting(passes), as_if_large() if threads > 2 else ExitStack():
        claims.equals_numpy(program, "cpu", threads=threads)


@pytest.mark.parametrize("passes", [(), PASSES], ids=["as lowered", "after the passes"])
@pytest.mark.parametrize("seed", range(1000 if IS_LONG else 30))
def test_the_interpreted_loop_ir_equals_numpy(seed, passes):
    program = write_program(Random(seed), work=2_000, effort=28)
    verify(partial(equals_numpy, passes=passes, threads=1 + seed % 3), program)
