"""Telling a program how wide the device is, so that the sizes which follow from that become known."""

from __future__ import annotations

from scanengine.graph.walk import ancestors
from scanengine.ops.leaves import Lanes, from_size
from scanengine.passes.rewrite import PassTarget, Roots, rewrite


def count_lanes(roots: Roots, target: PassTarget) -> Roots:
    if not any(isinstance(node.op, Lanes) for node in ancestors(roots)):
        return roots
    return rewrite(roots, lambda node: from_size(target.lanes) if isinstance(node.op, Lanes) else None)
