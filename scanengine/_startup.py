"""Saying why the package cannot be imported."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import NoReturn


def refuse(error: Exception) -> NoReturn:
    """Raise `error`. ``python -m scanengine`` has not started yet, so end that with one line here."""
    if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "scanengine":
        raise SystemExit(f"error: {error}")
    raise error from None


def require_executor() -> None:
    if importlib.util.find_spec("scanengine.perform") is None:
        refuse(
            ImportError(
                f"scanengine was found in {Path(__file__).parents[1]}, where it is not built for this "
                "Python; run `pip install .` there, or start Python in another folder"
            )
        )
