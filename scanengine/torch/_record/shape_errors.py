"""PyTorch's own complaints about shapes, met while recording, as the engine's errors."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import scanengine as se
from scanengine._frontend import Code, ShapeIndexError, report
from scanengine.torch._sites import CallSite, iterations_after

_ABOUT_SHAPES = re.compile(r"size|shape|dimension|out of (range|bounds)|must be a (\dD|matrix)|\d-?D\b", re.I)
_PRODUCTS = {"matmul", "rmatmul", "mm", "mv", "dot", "bmm", "linear", "addmm", "baddbmm", "einsum"}
_CODES = {
    **dict.fromkeys(_PRODUCTS, Code.INNER_SIZES),
    **dict.fromkeys(["view", "reshape", "view_as", "reshape_as", "unflatten"], Code.RESHAPE),
    **dict.fromkeys(["cat", "concat", "concatenate", "stack", "hstack", "vstack"], Code.JOIN),
    **dict.fromkeys(["setitem", "copy", "expand", "expand_as"], Code.FIT),
}


def shape_error(error: Exception, func: Any, args: Any, history: Sequence[CallSite]) -> se.ShapeError | None:
    """For `error`, which the last call of `history` raised. None if it is about something else."""
    text = str(error).partition("\n")[0]
    if not (isinstance(error, RuntimeError | IndexError | ValueError) and _ABOUT_SHAPES.search(text)):
        return None
    name = getattr(func, "__name__", "an operation").strip("_")
    tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
    shapes = tuple(tuple(x.shape) for x in tensors)
    if name == "linear":  # which multiplies by the transpose, and then adds
        shapes = (shapes[0], shapes[1][::-1])
    is_index = "out of range" in text or "out of bounds" in text
    code = Code.INDEX if is_index else _CODES.get(name, Code.BROADCAST if "match" in text else Code.RANK)
    shown = list(map(str, dict.fromkeys(shapes) if len(shapes) > 3 else shapes))
    listed = (" x " if name in _PRODUCTS else " and ").join(shown)
    what = "an index is out of range" if is_index else "dimension mismatch"
    origin, steps = history[-1].origin, iterations_after(history)
    loops = [(step.number, step.loop.resolve()) for step in steps]
    where = [
        f"step {number} in the loop at {os.path.basename(at.filename)}:{at.line}" for number, at in loops
    ]
    message = report(f"[{code.value}] {what} in {name}: {listed}", origin, where, [f"PyTorch says: {text}"])
    kind = ShapeIndexError if is_index else se.ShapeError
    return kind(message, code.value, "build", tuple(x.number for x in steps), shapes, origin.user_frames())
