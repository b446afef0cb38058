"""PyMC models whose loops are compiled by scanengine. PyMC is imported by the first call of `accelerate`.

model ──► logp, as PyTensor stabilises it ──► regions that hold Scans ──► one Op for each
                                                                              │
Numba ──► the C entry point ◄── a function for each set of shapes ◄── the table of ops
"""

from __future__ import annotations

import importlib.metadata
import re
from typing import Any

__all__ = ["accelerate"]

_TRIED = {"pymc": ("6.3.2", "6.5.1"), "pytensor": ("3.3.8", "3.4.1")}
"""The oldest and the newest. PyTensor 3.3.0 keeps some of the ops in other modules."""


def accelerate(model: Any) -> Any:
    """A copy of a ``pm.Model``, in which scanengine computes the log-density wherever it involves a Scan.

    The copy has the same variables in the same order, and data of its own. `model` is not changed.

    Warns
    -----
    UserWarning
        If an op has no translation, and so stays in PyTensor.

    Raises
    ------
    ImportError
        If PyMC is not installed, or is of a version that does not work.
    """
    for name, (oldest, _) in _TRIED.items():
        if _numbers(_installed(name)) < _numbers(oldest):
            raise _unusable()
    try:
        from scanengine.pymc._model import accelerated
    except (ImportError, AttributeError) as error:  # a later release has moved something
        raise _unusable() from error
    return accelerated(model)


def _installed(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "none"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _unusable() -> ImportError:
    tried = [
        f"{name} {oldest} to {newest} (found: {_installed(name)})"
        for name, (oldest, newest) in _TRIED.items()
    ]
    wanted = [f'"{name}>={oldest},<={newest}"' for name, (oldest, newest) in _TRIED.items()]
    return ImportError(
        f"scanengine.pymc works with {' and '.join(tried)}; "
        f"on Python 3.12 or later, run: pip install {' '.join(wanted)}"
    )
