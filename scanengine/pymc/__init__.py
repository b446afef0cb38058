"""PyMC models whose loops are compiled by scanengine. PyMC is imported by the first call of `accelerate`.

model ──► logp, as PyTensor stabilises it ──► regions round its Scans ──► one Op for each
                                                                              │
Numba ──► the C entry point ◄── a function for each set of shapes ◄── the table of ops
"""

from __future__ import annotations

import importlib.metadata
import re
from typing import Any

__all__ = ["accelerate"]

_OLDEST = {"pymc": (6, 3), "pytensor": (3, 3)}
"""Before these, the ops that are translated had other operands, and lived in other modules."""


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
        If PyMC is not installed, or it or PyTensor is too old.
    """
    _check_versions()
    from scanengine.pymc._model import accelerated

    return accelerated(model)


def _check_versions() -> None:
    for name, oldest in _OLDEST.items():
        try:
            found = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found = None
        if found is None or tuple(map(int, re.findall(r"\d+", found)[:2])) < oldest:
            wanted = ".".join(map(str, oldest))
            raise ImportError(
                f"scanengine.pymc needs {name} {wanted} or later, but found {found or 'none'}; "
                f'on Python 3.12 or later, run: pip install "{name}>={wanted}"'
            )
