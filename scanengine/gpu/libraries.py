"""Finding NVIDIA's libraries: in its wheels, or in a toolkit."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path


def toolkit() -> Path:
    return Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))


def installed(name: str) -> dict[int, Path]:
    """A copy of the library `name` for each major version of CUDA that has one."""
    wheels = importlib.util.find_spec("nvidia")
    roots = map(Path, wheels.submodule_search_locations or [] if wheels else [])
    folders = [*(folder for root in roots for folder in root.glob("*/lib")), toolkit() / "lib64"]
    # The suffix is the major version, and in CUDA 11 sometimes more: libnvrtc.so.11.2.
    paths = [path for folder in folders for path in sorted(folder.glob(f"lib{name}.so.[0-9][0-9]*"))]
    return {int(path.suffixes[1][1:3]): path for path in reversed(paths)}


def wheel_of(name: str, major: int) -> str:
    """What pip calls NVIDIA's package `name` for that major version of CUDA."""
    return f"nvidia-{name}" + (f"-cu{major}" if major < 13 else "")
