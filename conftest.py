"""Fixtures for the tests and for the examples in docstrings."""

import functools
import gc
import importlib.util
import os
import signal

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.passes import verify

collect_ignore = ["scanengine/distributed/_mpi.py"]  # importing it needs mpi4py, and starts MPI
collect_ignore_glob = [
    f"scanengine/{name}/_*.py" for name in ("pymc", "torch") if not importlib.util.find_spec(name)
]

SLOW_IF_SIMULATED = [pytest.mark.slow] if os.environ.get("CUDASIM") == "1" else []
DEVICES = ["reference", "cpu", pytest.param("cuda", marks=[pytest.mark.cuda, *SLOW_IF_SIMULATED])]


def pytest_configure():
    os.environ.setdefault(verify.SWITCH, "1")
    # A shell's background job ignores SIGINT, and the tests of Ctrl-C would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all the tests, and all that they import


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail the CUDA tests if they cannot run")
    parser.addoption("--require-mpi", action="store_true", help="fail the MPI tests if they cannot run")
    parser.addoption("--no-skips", action="store_true", help="fail any test or file that is skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return unless_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return unless_skipped((yield), collector.config)


def unless_skipped(report, config):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
    return report


@functools.cache
def why_no_cuda():
    try:
        se.function([], T.constant(1.0), device="cuda")
    except RuntimeError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and (reason := why_no_cuda()):
        (pytest.fail if item.config.getoption("--require-cuda") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def _defaults(doctest_namespace):
    """A test runs on the CPU unless it asks for a `device`."""
    doctest_namespace.update(np=np, se=se, T=T)
    with se.config.change(device="cpu"):
        yield


@pytest.fixture(params=DEVICES)
def device(request, _defaults):
    """Run the test with each device as the default."""
    with se.config.change(device=request.param):
        yield request.param


@pytest.fixture(params=DEVICES[1:])
def compiled_device(request, _defaults):
    with se.config.change(device=request.param):
        yield request.param
