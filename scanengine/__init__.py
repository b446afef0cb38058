"""An engine for recurrences: write one step in array code, and it is checked, differentiated and compiled.

The public interface is the ``__all__`` of this package, and of ``tensor``, ``nn``, ``distributed``,
``torch`` and ``pymc``. The other subpackages are the compiler, and may change in any release.
"""

import importlib as _importlib
import typing as _typing

from scanengine import tensor
from scanengine._config import config
from scanengine.autodiff.custom_vjp import custom_vjp
from scanengine.autodiff.functional import grad, value_and_grad
from scanengine.autodiff.gradients import disconnected_grad, grad_clip
from scanengine.autodiff.linear_maps import hessian, jacobian, pushforward
from scanengine.gpu.arrays import DeviceArray
from scanengine.loops.associative import associative_scan
from scanengine.loops.branches import ifelse
from scanengine.loops.folds import foldl, foldr, map, reduce
from scanengine.loops.mapping import vmap
from scanengine.loops.protocol import until
from scanengine.loops.recurrence import recur
from scanengine.loops.repetition import while_loop
from scanengine.loops.scan import scan
from scanengine.runtime.debugprint import debugprint
from scanengine.runtime.function import function
from scanengine.runtime.jit import jit
from scanengine.runtime.pickling import reduce_variable as _reduce_variable
from scanengine.runtime.watching import Watched
from scanengine.sampling.stream import RandomStream
from scanengine.shapecheck.errors import MissingInputError, ShapeError
from scanengine.tensor._services import services as _services
from scanengine.tensor._shared import SharedVariable, shared

if _typing.TYPE_CHECKING:
    from scanengine import distributed, nn

__version__ = "0.1.0"

_services.function = function
_services.reduce_variable = _reduce_variable

__all__ = [
    "DeviceArray",
    "MissingInputError",
    "RandomStream",
    "ShapeError",
    "SharedVariable",
    "Watched",
    "associative_scan",
    "config",
    "custom_vjp",
    "debugprint",
    "disconnected_grad",
    "distributed",
    "foldl",
    "foldr",
    "function",
    "grad",
    "grad_clip",
    "hessian",
    "ifelse",
    "jacobian",
    "jit",
    "map",
    "nn",
    "pushforward",
    "recur",
    "reduce",
    "scan",
    "shared",
    "tensor",
    "until",
    "value_and_grad",
    "vmap",
    "while_loop",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> _typing.Any:
    if name not in ("distributed", "nn", "pymc"):  # which other programs should not wait for
        raise AttributeError(f"module 'scanengine' has no attribute {name!r}")
    return _importlib.import_module(f"scanengine.{name}")
