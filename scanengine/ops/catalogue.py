"""Finding every primitive, so that a new one need not be listed anywhere."""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil

from scanengine import ops
from scanengine.graph.node import Op


def all_ops() -> list[type[Op]]:
    """The ops of this package. They are dataclasses, and the bases that only share rules are not."""
    names = [module.name for module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}.")]
    found = (item for name in names for item in vars(importlib.import_module(name)).values())
    classes = dict.fromkeys(item for item in found if isinstance(item, type) and issubclass(item, Op))
    return [kind for kind in classes if dataclasses.is_dataclass(kind)]
