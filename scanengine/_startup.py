"""Saying why the package cannot be imported."""

from __future__ import annotations

import hashlib
import importlib.util
import sys
from pathlib import Path
from typing import NoReturn

_EXECUTOR = "scanengine.perform"


def refuse(error: Exception) -> NoReturn:
    """Raise `error`. ``python -m scanengine`` has not started yet, so end that with one line here."""
    if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "scanengine":
        raise SystemExit(f"error: {error}")
    raise error from None


def source_digest(package: Path) -> str:
    """Of the executor's sources. ``setup.py`` builds it in."""
    digest = hashlib.sha256()
    for path in executor_sources(package):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def executor_sources(package: Path) -> list[Path]:
    patterns = ("perform.pyx", "*/*.pxi", "cpu/pool.h", "lowering/sizes.h")
    return [path for pattern in patterns for path in sorted(package.glob(pattern))]


def require_executor() -> None:
    """One that was built from other sources, as after ``git pull``, would misread its instructions."""
    package = Path(__file__).parent
    if importlib.util.find_spec(_EXECUTOR) is None:
        problem = "it is not built for this Python"
    elif (package / "perform.pyx").exists() and _built_digest() != source_digest(package):
        problem = "its executor was built from other sources than are there now"
    else:
        return
    refuse(
        ImportError(
            f"scanengine was found in {package.parent}, where {problem}; "
            "run `pip install .` there, or start Python in another folder"
        )
    )


def _built_digest() -> str | None:
    return getattr(importlib.import_module(_EXECUTOR), "SOURCE_DIGEST", None)
