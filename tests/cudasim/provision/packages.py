"""Provides PyCUDA and NVRTC to an interpreter that lacks them."""

import importlib.util
import platform
import sys
import sysconfig
from pathlib import Path

from .cache import cached, digest, install, pip_variables, run

BUILD_PYCUDA = Path(__file__).resolve().parents[3] / "tools/build-pycuda"
NVRTC = "nvidia-cuda-nvrtc==13.0.88"
# By import name. NumPy is left out: it is the caller's to choose.
PYCUDA_NEEDS = ("pytools", "mako", "markupsafe", "platformdirs", "siphash24", "typing_extensions")


def has_nvrtc() -> bool:
    nvidia = importlib.util.find_spec("nvidia")
    folders = (nvidia and nvidia.submodule_search_locations) or []
    return any(Path(folder, "cu13/lib/libnvrtc.so.13").exists() for folder in folders)


def provide_wheel(requirement: str, key: str) -> Path:
    name = f"{requirement.replace('==', '-')}-{key}"
    return cached(name, f"installing {requirement}", lambda folder: install(folder, requirement))


def provide_pycuda(cuda: Path, abi: str) -> Path:
    def build(folder: Path) -> None:
        variables = {"PYTHON": sys.executable, "CUDA_HOME": str(cuda), **pip_variables()}
        run([str(BUILD_PYCUDA), str(folder / "wheel")], "PyCUDA did not build", **variables)
        install(folder / "site", *map(str, folder.glob("wheel/*.whl")))

    name = f"pycuda-{abi}-{digest(BUILD_PYCUDA.read_bytes(), *platform.libc_ver())}"
    return cached(name, "building PyCUDA, once (a few minutes)", build) / "site"


def provide(cuda: Path) -> list[Path]:
    """Folders for PYTHONPATH. Each holds one package that the interpreter lacks, so none shadows."""
    abi = sysconfig.get_config_var("SOABI")
    folders = [] if has_nvrtc() else [provide_wheel(NVRTC, platform.machine())]
    folders += [provide_wheel(name, abi) for name in PYCUDA_NEEDS if not importlib.util.find_spec(name)]
    if not importlib.util.find_spec("pycuda"):
        folders.append(provide_pycuda(cuda, abi))
    return folders
