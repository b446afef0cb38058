"""The programs for a real GPU still run, and judge rightly. Nothing here depends on a time."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu import Case, Outcome, Row, as_record
from benchmarks.gpu_cells import Cell

REPOSITORY = Path(__file__).parents[2]


def run(program, *arguments):
    command = [sys.executable, REPOSITORY / program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def gpu_check():
    return runpy.run_path(str(REPOSITORY / "tools/gpu-check"))


def outcome(name, dtype, peer, ours):
    return Outcome(Case(Cell(name, 8, 2, dtype), True, 10), [Row("peer", *peer), Row("ours", *ours)])


@pytest.mark.slow
@pytest.mark.cuda
def test_a_case_is_compared_with_its_peer_and_recorded(tmp_path):
    table = tmp_path / "table.json"
    done = run("benchmarks/gpu.py", "mingru:8:2:float16", "--toy", "--only=training", f"--json={table}")
    assert done.stdout.endswith("1 of 1 cases agreed\n"), done.stdout + done.stderr
    [record] = json.loads(table.read_text())
    assert record["arguments"] == ["mingru:8:2:float16", "--only=training", "--steps=4"]
    assert all(0 < row["error"] < 5e-3 for row in record["rows"]) and record["ratio"] is None


@pytest.mark.slow
@pytest.mark.cuda
def test_a_case_that_is_cut_short_or_not_reached_fails_the_run():
    done = run("benchmarks/gpu.py", "gru:8,16:2", "--only=forward", "--jobs=1", "--seconds=0.05")
    assert done.stdout.splitlines()[2::2] == ["  OUT OF TIME", "  NOT STARTED"] and done.returncode == 1


@pytest.mark.slow
@pytest.mark.cuda
def test_every_cost_can_be_measured():
    done = run("benchmarks/gpu_costs.py")
    assert done.returncode == 0, done.stderr
    assert all(f"\n{x} " in done.stdout for x in ["a launch in a graph", "a grid barrier of 2 blocks"])


@pytest.mark.parametrize(
    ("peer", "ours", "agrees"),
    [
        (0, 9e-3, True),
        (1e-3, 2e-2, False),
        (4e-2, 5e-2, True),
        (0.5, 0.5, False),
        (float("nan"), 2e-2, False),
        (1e-3, float("nan"), False),
    ],
)
def test_an_error_is_held_to_the_tolerance_or_to_the_peers_own(peer, ours, agrees):
    found = outcome("lstm", "float16", (peer, 3e-3), (ours, 1e-3))
    assert (found.agrees, "DIFFERS" not in str(found)) == (agrees, agrees)
    assert "100.00 us a step  ratio 3.00" in str(found)


def test_the_profile_is_of_the_case_with_the_worst_ratio(gpu_check, tmp_path):
    check, times = gpu_check["Check"](tmp_path), {"garch": 9, "gru": 1, "lstm": 3, "mamba": None}
    with pytest.raises(gpu_check["StageError"], match="run the stage `table`"):
        check.worst_case()
    records = [as_record(outcome(name, "float32", (0, 2), (0, ours))) for name, ours in times.items()]
    (tmp_path / "table.json").write_text(json.dumps(records))
    assert check.worst_case() == ("lstm:8:2:float32", "--only=training", "--steps=10")


def test_tests_that_run_out_of_time_still_say_what_they_found(gpu_check, tmp_path):
    (tmp_path / "test_slow.py").write_text(
        "import pytest, time\n"
        "@pytest.mark.parametrize('n', range(4))\n"
        "def test(n):\n"
        "    assert n != 1\n"
        "    time.sleep(99 * (n == 3))\n"
    )
    log = tmp_path / "log"
    with log.open("w") as output:
        command = [sys.executable, "-um", "pytest", "-v", "-n1"]
        process = subprocess.Popen(command, cwd=tmp_path, stdout=output, start_new_session=True)
    while process.poll() is None and "PASSED test_slow.py::test[2]" not in log.read_text():
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert gpu_check["progress_in"](log) == "out of time at 75%, 2 passed, 1 failed"
    assert log.read_text().split()[-2:] == ["FAILED", "test_slow.py::test[1]"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("-- -k lstm", {"arrays": [], "costs": [], "table": [], "sanitizer": [], "tests": ["-k", "lstm"]}),
        ("table --seconds 9 -- gru --steps 9", {"table": ["gru", "--steps", "9"]}),
        ("table profile", {"table": [], "profile": []}),
    ],
)
def test_arguments_go_to_the_stage_that_is_named(gpu_check, monkeypatch, given, expected):
    monkeypatch.setattr(sys, "argv", ["gpu-check", *given.split()])
    assert gpu_check["parse"]()[1] == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("tools/gpu-check benchmark", "there is no stage 'benchmark'"),
        ("tools/gpu-check table tests -- -x", "can go to only one stage"),
        ("benchmarks/gpu.py lstm:8,0:2", "nor name:hidden:batch[:dtype]"),
        ("benchmarks/gpu.py --schedules rows,fast", "'fast' is not auto"),
    ],
)
def test_a_wrong_argument_is_named(command, message):
    assert message in run(*command.split()).stderr
