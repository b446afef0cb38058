"""A loop is right on whichever mesh it is given, and not only on those that the estimates prefer."""

import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.gpu_cells import Cell
from scanengine.gpu.persistent import costs
from scanengine.gpu.schedules import only
from tests.gpu.test_schedules import assert_close
from tests.properties import claims
from tests.properties.shrinking import verify
from tests.properties.strategies import programs
from tests.properties.test_properties import examples

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

CELLS = [
    Cell("lstm", 20, 5),
    Cell("gru", 40, 9, "float16"),
    Cell("lnlstm", 12, 3),
    Cell("mingru", 37, 3),
    Cell("mamba", 130, 4),  # large enough to be rematerialised
    Cell("deltanet", 53, 3),
    Cell("kalman", 3, 7, "float64"),
    Cell("hmm", 21, 1),
]
SEEDS = range(int(os.environ.get("SCANENGINE_MESHES", 1)))


@contextmanager
def any_mesh(seed):
    """Those that fit get random costs."""
    real, rng = costs._cycles, np.random.default_rng(seed)

    def at_random(demands, meshes, *arguments):
        cycles, couples = real(demands, meshes, *arguments)
        is_small = meshes.blocks.prod(axis=0) * meshes.per_block <= 2048  # for the stand-in's sake
        drawn = rng.random(len(cycles)) * 1e9 + 1e9 * ~is_small
        return np.where(np.isfinite(cycles), drawn, np.inf), couples

    with mock.patch.object(costs, "_cycles", at_random), only("one kernel"):
        yield


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_training_matches_the_reference(cell, seed):
    arguments = cell.arguments(19 if cell.name in ("mingru", "mamba", "deltanet") else 4)
    with any_mesh(seed):
        f = cell.function("cuda", trains=True)
        found = f(*arguments)
    assert "launches:" not in f.explain(*arguments)
    tolerance = 1e-2 if cell.dtype == "float16" else 1e-4
    assert_close(found, cell.function("reference", trains=True)(*arguments), tolerance)


@examples(quick=3, long=300)
@given(programs(work=20_000, effort=40), st.integers(0, 2**32))
def test_generated_recurrences_match_numpy(program, seed):
    def claim(program):
        with any_mesh(seed):
            return claims.equals_numpy(program, device="cuda")

    verify(claim, program)
