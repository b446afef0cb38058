"""Running tests' functions on several ranks, under a real mpirun that talks only over loopback."""

import importlib.util
import inspect
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import scanengine as se

HANG_SECONDS = 120
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "127.0.0.1/8",
    "OMPI_MCA_oob_tcp_if_include": "127.0.0.1/8",
}
ONE_RANK = """
import pathlib, pickle, runpy, sys
import scanengine as se
folder = pathlib.Path(sys.argv[1])
file, name, arguments = pickle.loads((folder / "task").read_bytes())
work = runpy.run_path(file)[name]
se.distributed.init()
(folder / f"result-{se.distributed.rank()}").write_bytes(pickle.dumps(work(*arguments)))
"""


@pytest.fixture
def mpirun(request, tmp_path):
    """Run `python *arguments` as so many ranks, in the test's own folder."""
    if not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")):
        stop = pytest.fail if request.config.getoption("--require-mpi") else pytest.skip
        stop("this needs mpirun, and the `mpi` extra")

    def run(count, *arguments, **variables):
        flags = f"device={se.config.device},cache_dir={se.config.cache_dir}"
        environment = os.environ | OPEN_MPI | {"SCANENGINE_FLAGS": flags} | variables
        command = ["mpirun", "-n", str(count), sys.executable, *map(str, arguments)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes) as job:
            try:
                printed, errors = job.communicate(timeout=HANG_SECONDS)
            finally:
                job.terminate()  # unlike a kill, it is passed on to the ranks
        return subprocess.CompletedProcess(command, job.returncode, printed, errors)

    return run


@pytest.fixture
def launch(mpirun, tmp_path):
    """Call a function of a test module on so many ranks, and return the finished job."""

    def run(count, work, *arguments, **variables):
        task = inspect.getfile(work), work.__name__, arguments
        (tmp_path / "task").write_bytes(pickle.dumps(task))
        return mpirun(count, "-c", ONE_RANK, tmp_path, **variables)

    return run


@pytest.fixture
def on_ranks(launch, tmp_path):
    """As `launch`, but the job must succeed, and what each rank returned is returned."""

    def run(count, work, *arguments, **variables):
        job = launch(count, work, *arguments, **variables)
        assert job.returncode == 0, job.stderr
        return [pickle.loads(Path(tmp_path, f"result-{rank}").read_bytes()) for rank in range(count)]

    return run
