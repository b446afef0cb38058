import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import scanengine as se
from scanengine.cpu.threads import available_cores
from tests.cells import assert_all_close, lstm_arrays, lstm_training


def python(script, **options):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)], stdout=subprocess.PIPE, text=True, **options
    )


@pytest.mark.parametrize(
    "sizes", [(6, 21, 8, 40), (6, 1, 8, 200), (101, 1, 8, 128)], ids=["rows", "columns", "trials"]
)
def test_callers_on_many_threads_share_the_pool(sizes):
    arrays = lstm_arrays(*sizes)
    expected = lstm_training(arrays, device="reference")(*arrays)
    with se.config.change(threads=3):
        f = lstm_training(arrays)
    with ThreadPoolExecutor(4) as callers:
        for results in callers.map(lambda _: f(*arrays), range(60)):
            assert_all_close(results, expected)


def test_a_function_works_on_both_sides_of_a_fork():
    child = python("""
        import os, numpy as np, scanengine as se, scanengine.tensor as T
        se.config.threads = 3
        x, data = T.matrix(), np.ones((300, 300), "f")
        f = se.function([x], (x @ x).max(), device="cpu")
        f(data)
        if pid := os.fork():
            os.waitpid(pid, 0)
        print(f(data), flush=True)
    """)
    assert child.communicate(timeout=120)[0] == "300.0\n" * 2


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_the_default_thread_count_respects_affinity_and_quotas(monkeypatch, tmp_path, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert available_cores(tmp_path) == expected
