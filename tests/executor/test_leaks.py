"""A function gives back what it took: memory, threads, files and loaded code."""

import gc
import os
import resource
import subprocess
import sys
import textwrap
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.gpu.device import LoadedModule
from tests.cells import lstm_arrays, lstm_training

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def libraries_from(folder):
    gc.collect()
    return {
        line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    }


def adding(number):
    x = T.vector("x")
    f = se.function([x], x + number)
    assert f([0]) == number
    return f


@pytest.mark.slow
def test_many_calls_and_many_functions_leak_nothing():
    arrays = lstm_arrays(4, 3, 16, 16)
    f, x, data = lstm_training(arrays), T.vector("x"), np.ones(50_000, "f")

    def work(calls, functions):
        for _ in range(calls):
            f(*arrays)
        for _ in range(functions):
            se.function([x], x.cumsum() + 1)(data)
        return resident_bytes(), len(gc.get_objects()), threading.active_count(), len(os.listdir("/dev/fd"))

    before = work(100, 100)
    nbytes, objects, threads, files = np.subtract(work(10_000, 1_000), before)
    assert nbytes < 40e6  # the results alone come to 90 MB, and the buffers to 400
    assert objects < 1000
    assert threads <= 0
    assert files <= 0


def test_a_library_stays_loaded_for_just_as_long_as_a_function_uses_it(tmp_path):
    with se.config.change(cache_dir=tmp_path):
        first, twin, other = adding(1), adding(1), adding(2)
    assert len(libraries_from(tmp_path)) == 2
    del first, other
    assert len(libraries_from(tmp_path)) == 1
    assert twin([1]) == 2
    del twin
    assert libraries_from(tmp_path) == set()


def test_threads_can_load_and_unload_one_library_at_once():
    results = []

    def work():
        for _ in range(15):
            results.append(adding(1)([1]))
            gc.collect(1)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [2] * 45


def test_code_that_is_running_outlives_a_fork_and_the_exit():
    script = """
        import gc, os, threading, time, scanengine as se, scanengine.tensor as T
        n = T.scalar("n", "int64")
        f = se.function([n], se.scan(T.cos, outputs_info=[0.0], n_steps=n)[0][-1], device="cpu")
        f(1)
        threading.Thread(target=f, args=[2**60], daemon=True).start()
        time.sleep(0.1)
        if not os.fork():
            print(f(1), flush=True)
            del f
            gc.collect()
            os._exit(0)
        print(os.wait()[1])
        del f
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, timeout=120)
    assert (done.stdout, done.returncode) == (b"1.0\n0\n", 0), done.stderr


def test_a_graph_does_not_keep_the_locals_of_the_code_that_built_it():
    def build():
        data = np.ones(3)
        return adding(1), weakref.ref(data)

    f, data = build()
    assert data() is None
    assert f([1]) == 2


@pytest.mark.cuda
def test_a_cuda_module_is_unloaded_with_its_function(monkeypatch):
    gc.collect()
    unloaded, unload = [], LoadedModule.unload
    monkeypatch.setattr(LoadedModule, "unload", lambda module: unloaded.append(unload(module)))
    with se.config.change(device="cuda"):
        f = adding(1)
    gc.collect()
    assert len(unloaded) == 0
    del f
    gc.collect()
    assert len(unloaded) == 1
