"""``doctor``: what works on this machine, and how to mend the rest."""

from __future__ import annotations

import argparse
import ctypes
import importlib
import importlib.metadata
import os
import platform
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

import scanengine as se
import scanengine.tensor as T
from scanengine.cpu import blas
from scanengine.cpu.compiler import NoCompilerError, find_compiler
from scanengine.cpu.threads import available_cores
from scanengine.gpu.blas import cublas_libraries
from scanengine.gpu.compiler import find_compiler as find_cuda_compiler
from scanengine.gpu.device import open_device
from scanengine.gpu.libraries import wheel_of
from scanengine.toolchain.cache import claim

SUMMARY = "Say what works on this machine, and how to mend the rest."

_NEWEST_CUDA = 99
_NEEDED = {"BLAS", "cpu"}
_GPU_REMEDY = "with the CUDA toolkit and g++ at hand, run `pip install '.[gpu]'` in scanengine's folder"
_MPI_REMEDY = "install the system's Open MPI or MPICH (`apt install openmpi-bin`, `brew install open-mpi`)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _compiler() -> str:
    program = find_compiler().command[0]
    banner = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    return banner.partition("\n")[0] or program


def _vectors() -> str:
    try:
        return f"{8 * find_compiler().vector_bytes} bits"
    except NoCompilerError:
        raise RuntimeError("only a compiler can tell; see `compiler` above") from None


def _blas() -> str:
    try:
        describe = blas.library().scipy_openblas_get_config
    except (OSError, AttributeError) as error:
        raise RuntimeError(f"{error}; run `pip install --force-reinstall scipy-openblas32`") from None
    return " ".join(describe().decode().split())


def _cache() -> str:
    folder = Path(os.path.realpath(se.config.cache_dir))
    try:
        claim(folder)
        tempfile.TemporaryFile(dir=folder).close()
        if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
            raise PermissionError("it is mounted noexec")
    except OSError as error:
        raise RuntimeError(
            f"{folder} cannot be used ({error.strerror or error}); set SCANENGINE_FLAGS=cache_dir=FOLDER"
        ) from None
    return f"{folder}, {sum(entry.lstat().st_size for entry in folder.iterdir()) / 1e6:.0f} MB"


def _version(package: str, remedy: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        raise RuntimeError(f"{package} is not installed; {remedy}") from None


def _pycuda() -> str:
    version = _version("pycuda", _GPU_REMEDY)
    try:
        importlib.import_module("pycuda.driver")
    except Exception as error:
        remedy = "see `driver` below" if "libcuda.so" in str(error) else f"uninstall it, and {_GPU_REMEDY}"
        raise RuntimeError(f"{version} cannot be imported ({error}); {remedy}") from None
    return version


def _driver_version() -> tuple[int, int] | None:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000, version.value % 1000 // 10


def _driver() -> str:
    if (version := _driver_version()) is None:
        raise RuntimeError("libcuda.so.1 was not found; install NVIDIA's driver, if there is a GPU")
    return "CUDA {}.{}".format(*version)


def _nvrtc() -> str:
    major, _ = _driver_version() or (_NEWEST_CUDA, 0)
    version = find_cuda_compiler(major).version
    return version if version.startswith("NVRTC") else f"not installed, but this stands in: {version}"


def _cublas() -> str:
    major, _ = _driver_version() or (_NEWEST_CUDA, 0)
    for version, library in cublas_libraries(major):
        return f"version {version}, {library._name}"
    raise RuntimeError(
        f"large products on a GPU are slower without it; run `pip install {wheel_of('cublas', major)}`"
    )


def _mpi() -> str:
    version = _version("mpi4py", f"run `pip install '.[mpi]'` in scanengine's folder, and {_MPI_REMEDY}")
    try:
        importlib.import_module("mpi4py").rc.initialize = False  # where that fails, it ends the process
        library = importlib.import_module("mpi4py.MPI").Get_library_version()
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise RuntimeError(f"mpi4py {version} cannot be imported ({reason}); {_MPI_REMEDY}") from None
    if (launcher := shutil.which("mpirun")) is None:
        raise RuntimeError(f"mpirun is not on the PATH; {_MPI_REMEDY}")
    return f"mpi4py {version}, {library.splitlines()[0].partition(',')[0]}, {launcher}"


def _runs_on(device: str) -> str:
    x = T.vector("x", "float32")
    sums = se.function([x], se.scan(lambda x_t, total: total + x_t, [x], [0.0])[0], device=device)
    if sums.device != device:
        raise RuntimeError("the NumPy interpreter stands in for it; see `compiler` above")
    if not np.array_equal(sums([1, 2, 3]), [1, 3, 6]):
        raise RuntimeError("a compiled loop gave a wrong result; please report this")
    return "a compiled loop ran" + (f" on {open_device(0).name}" if device == "cuda" else "")


_PROBES: dict[str, Callable[[], str]] = {
    "compiler": _compiler,
    "vectors": _vectors,
    "BLAS": _blas,
    "threads": lambda: str(se.config.threads or available_cores()),
    "cache": _cache,
    "cpu": lambda: _runs_on("cpu"),
    "PyCUDA": _pycuda,
    "driver": _driver,
    "NVRTC": _nvrtc,
    "cuBLAS": _cublas,
    "cuda": lambda: _runs_on("cuda"),
    "MPI": _mpi,
}


def _outcome(probe: Callable[[], str]) -> tuple[bool, str]:
    try:
        with warnings.catch_warnings(action="ignore"):  # they repeat what another line says
            return True, probe()
    except Exception as error:  # a broken installation can raise anything
        return False, str(error) or repr(error)


def run(arguments: argparse.Namespace) -> int:
    """Fails only if the CPU does not work, since a GPU, MPI and the cache are optional."""
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    print(f"scanengine {se.__version__}, NumPy {np.__version__}, {system}")
    failed = set()
    for name, probe in _PROBES.items():
        works, text = _outcome(probe)
        print(f"{'ok' if works else 'missing':8} {name:9}", *text.split(), flush=True)
        if not works:
            failed.add(name)
    return int(bool(failed & _NEEDED))
