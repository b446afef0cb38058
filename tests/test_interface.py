"""interface.txt lists all that is public. A line may be added on purpose, but what it says must keep working.

To write it anew: python tests/test_interface.py > tests/interface.txt
"""

import importlib
import inspect
from pathlib import Path

import pytest

import scanengine as se
from scanengine.nn.optim._base import Optimizer
from scanengine.runtime.function import Function, Stats
from scanengine.runtime.jit import Jitted
from scanengine.runtime.profile import LineTime, Profile
from scanengine.tensor._variable import SymbolicShape

PACKAGES = ["", ".tensor", ".tensor.linalg", ".nn", ".nn.init", ".nn.optim", ".distributed"]
RETURNED = [Function, Jitted, LineTime, Optimizer, Profile, Stats, SymbolicShape, type(se.config)]
"""Classes that users meet without naming them."""


def arguments_of(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def members_of(title, kind):
    """Its own, and those from bases that are not listed themselves."""
    hidden = [base for base in kind.__mro__[1:] if base.__module__.startswith("scanengine")]
    bases = [base for base in hidden if base not in (se.nn.Module, se.tensor.TensorVariable)]
    names = {name for base in (kind, *bases) for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(name for name in names if not name.startswith("_")):
        yield f"{title}.{name}{arguments_of(getattr(kind, name, None))}"


def interface():
    for path in [*PACKAGES, ".torch", ".pymc"]:
        module = importlib.import_module(f"scanengine{path}")
        for name in sorted(module.__all__):
            item = getattr(module, name)
            yield f"se{path}.{name}{arguments_of(item)}"
            yield from members_of(f"se{path}.{name}", item) if isinstance(item, type) else ()
    for kind in RETURNED:
        yield from members_of(kind.__name__, kind)


def test_the_public_interface_changes_only_on_purpose():
    assert list(interface()) == Path(__file__).with_name("interface.txt").read_text("utf-8").splitlines()


@pytest.mark.parametrize("path", PACKAGES)
def test_a_package_shows_no_name_that_it_does_not_list(path):
    module = importlib.import_module(f"scanengine{path}")
    shown = {name for name in dir(module) if not name.startswith("_")}
    assert shown - {"SlogdetResult"} == set(module.__all__)


if __name__ == "__main__":
    print(*interface(), sep="\n")
