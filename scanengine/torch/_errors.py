"""The error for code that cannot be compiled faithfully."""

from __future__ import annotations

from scanengine._frontend import Origin, report


class CompileError(RuntimeError):
    """PyTorch code that cannot be compiled faithfully. The message has the line, and the way out."""


CompileError.__module__ = "scanengine.torch"


def refusal(what: str, origin: Origin, way_out: str) -> CompileError:
    last = origin.calls[-1].resolve() if origin.calls else origin.frame
    note = f"it happens in `{last.function}`, at {last.filename}:{last.line}"
    inside = [note] if last != origin.frame else []
    return CompileError(report(f"cannot compile {what}", origin, notes=inside, advice=way_out))
