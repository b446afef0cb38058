"""The command that checks new programs: what it counts, and that no failure escapes it."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

import scanengine.tensor as T
from tests.properties import fuzz, script
from tests.properties.features import GOALS, features_of

ROOT = Path(__file__).parents[2]
ON_THE_REFERENCE = ["--device", "reference", "--jobs", "1"]


def test_the_command_counts_programs_and_features():
    command = [ROOT / "tools" / "fuzz", *ON_THE_REFERENCE, "--count", "3", "--seed", "7"]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        [*command, "--having", "own view"], capture_output=True, text=True, env=os.environ | {"PATH": path}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^own view +3 +0$", done.stdout, re.MULTILINE)
    assert re.search(r"^programs: 3\ncompared: [1-9].*^failures: 0$", done.stdout, re.MULTILINE | re.DOTALL)


def test_a_seed_gives_the_same_program_in_every_process():
    code = "from tests.properties import fuzz, script\n"
    code += "for seed in range(20): print(script.source(fuzz.case_of(seed, 'cpu').program))"
    printed = subprocess.check_output(
        [sys.executable, "-c", code],
        text=True,
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "1"},
    )
    assert printed == "".join(f"{script.source(fuzz.case_of(n, 'cpu').program)}\n" for n in range(20))


@pytest.mark.parametrize("device", fuzz.LIMITS)
def test_a_short_run_meets_every_goal(device):
    cases = [fuzz.case_of(seed, device) for seed in range(1000, 1000 + 2 * len(GOALS))]
    assert set(GOALS) <= set().union(*(features_of(case.program) for case in cases))


def check_with_a_wrong_sine(*arguments):
    with mock.patch.object(T, "sin", T.cos):
        return fuzz.check(*arguments)


@pytest.mark.slow
def test_a_failure_is_printed_with_its_seed_and_a_script_that_runs(capsys):
    options = fuzz.parse([*ON_THE_REFERENCE, "--count", "1", "--seed", "5", "--having", "grad in a step"])
    options.shrink = 1
    tally = fuzz.run(options, check_with_a_wrong_sine)
    assert tally.summary().endswith("failures: 1 (seeds 5)")
    message, start, rest = capsys.readouterr().out.partition("from zlib")
    assert message.startswith("===== seed 5 fails\nAssertionError: result")
    # In a process of its own, because it changes the settings.
    assert "array(" in subprocess.check_output([sys.executable, "-c", start + rest], text=True, cwd=ROOT)


def check_that_dies_at_seed_1(case, *_):
    return os._exit(1) if case.seed == 1 else Counter()


def test_a_crash_is_a_failure_and_the_run_goes_on(capsys):
    options = fuzz.parse([*ON_THE_REFERENCE, "--count", "3", "--seed", "0"])
    summary = fuzz.run(options, check_that_dies_at_seed_1).summary()
    assert "programs: 3" in summary and summary.endswith("failures: 1 (seeds 1)")
    assert "crashed or hung" in capsys.readouterr().out
