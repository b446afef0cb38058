"""The race's workloads and harness still run. Nothing here depends on a time."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import scanengine as se
from benchmarks.workloads import CELLS, FIELD, make

RACE = Path(__file__).parent.parent / "benchmarks" / "race.py"


def race(*arguments):
    return subprocess.run([sys.executable, RACE, *arguments], capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CELLS, *FIELD])
def test_a_workload_gives_the_same_results_when_optimised(name):
    if name == "biquads":
        pytest.importorskip("scipy")
    scale = {"biquads": 0.001, "seir-grad": 0.02}.get(name, 0.04)
    prepare = (make(name, sizes=[5, 2, 3, 4]) if name in CELLS else make(name, scale))["scanengine"]
    is_long = name.startswith("kalman")  # at any scale, and too long for the interpreter
    with se.config.change(**{"optimizer": "None"} if is_long else {"device": "reference"}):
        wanted = prepare()()
    for got, expected in zip(prepare()(), wanted, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-3 * abs(expected).max(), equal_nan=False)


def test_a_race_with_no_peer_has_no_ratio_and_fails_a_requirement():
    done = race("garch-grad", "--who", "scanengine", "--rounds", "1", "--scale", "0.01", "--mean", "1")
    assert done.stdout.startswith("garch-grad: x0.00  scanengine ")
    assert (done.returncode, done.stderr) == (1, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["lstm"], "there is no workload lstm"), (["dtw", "--sizes", "1,2,3,4"], "--sizes takes four numbers")],
)
def test_the_race_refuses_what_it_cannot_run(arguments, message):
    assert message in race(*arguments).stderr
