import ast
import functools
import graphlib
import pkgutil
from importlib.util import resolve_name
from pathlib import Path

import pytest

import scanengine
import scanengine.nn
import scanengine.tensor
from scanengine import _frontend

ROOT = Path(scanengine.__file__).parent
LAYERS = [
    {"_startup"},
    {"_collector", "_config", "_dump", "_locks", "_world"},
    {"perform", "toolchain"},
    {"graph"},
    {"ops"},
    {"_graph_printer"},
    {"shapecheck"},
    {"tensor"},
    {"autodiff"},
    {"loops"},
    {"sampling"},
    {"passes"},
    {"lowering"},
    {"executor"},
    {"loopir"},
    {"cpu"},
    {"gpu"},
    {"runtime"},
    {"distributed"},
    {"_frontend"},
    {"nn", "pymc", "torch"},
    {"__init__"},
    {"_cli"},
    {"__main__"},
]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}


def dotted(node):
    """The names in ``a.b.c``, or none if that is not what `node` is."""
    if isinstance(node, ast.Attribute) and (head := dotted(node.value)):
        return [*head, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def names_used(source, package):
    """The full name of all that a module of `package` takes from scanengine, wherever and however it does."""
    nodes = list(ast.walk(ast.parse(source)))
    bound, used = {}, set()
    for node in nodes:
        match node:
            case ast.Import(aliases):
                used |= {alias.name for alias in aliases}
                for alias in aliases:
                    first = alias.name.partition(".")[0]
                    bound[alias.asname or first] = alias.name if alias.asname else first
            case ast.ImportFrom(module, aliases, level):
                module = resolve_name("." * level + (module or ""), package)
                used |= {f"{module}.{alias.name}" for alias in aliases}
            case ast.Call(callee, [ast.Constant(str(name)), *_]):
                if dotted(callee)[-1:] in (["import_module"], ["__import__"]):
                    used.add(resolve_name(name, package))
    for node in nodes:
        match node:
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]):
                node = ast.Attribute(owner, name)
        if (path := dotted(node)) and path[0] in bound:
            used.add(".".join([bound[path[0]], *path[1:]]))
    return {name for name in used if name.startswith("scanengine.")}


def uses():
    """Each file's part of the package, its path, and a name that it uses."""
    for path in ROOT.rglob("*.py"):
        inside = path.relative_to(ROOT)
        for name in names_used(path.read_text("utf-8"), ".".join(["scanengine", *inside.parts[:-1]])):
            yield inside.parts[0].removesuffix(".py"), str(inside), name


@functools.cache
def exports():
    """The part that each name of the top package is imported from."""
    names = names_used((ROOT / "__init__.py").read_text("utf-8"), "scanengine")
    return {name.split(".")[-1]: name.split(".")[1] for name in names}


def part_of(name):
    first = name.split(".")[1]
    return first if first in RANK else exports().get(first, "__init__")


@pytest.mark.parametrize(
    "source",
    [
        "import scanengine.runtime.function",
        "from scanengine.runtime.function import Function",
        "from scanengine import runtime",
        "from scanengine import function as compile",
        "from .. import jit",
        "from ..runtime import pickling",
        "import scanengine\nscanengine.function([])",
        "import scanengine as se\ndef late(): return se.jit",
        "import scanengine.tensor\nscanengine.runtime.jit.Jitted",
        "import scanengine\ngetattr(scanengine, 'function')",
        "def late():\n    from scanengine.runtime import pickling",
        "import importlib\nimportlib.import_module('scanengine.runtime.jit')",
    ],
)
def test_every_way_to_reach_another_part_is_seen(source):
    assert "runtime" in map(part_of, names_used(source, "scanengine.tensor"))


def test_imports_point_one_way():
    assert [(path, name) for part, path, name in uses() if RANK[part_of(name)] > RANK[part]] == []


def test_no_parts_form_a_circle():
    """Not even those of one layer."""
    graph = graphlib.TopologicalSorter()
    for part, _, name in uses():
        graph.add(part, *{part_of(name)} - {part})
    assert set(graph.static_order()) <= set(RANK)


def private_names_used_by(user):
    def is_public(name):
        _, first, *rest = name.split(".")
        return first in scanengine.__all__ and not any(each.startswith("_") for each in rest)

    return {name for part, _, name in uses() if part == user != part_of(name) and not is_public(name)}


def test_nn_uses_only_the_public_interface_and_pytrees():
    assert private_names_used_by("nn") == {"scanengine.tensor._pytrees"}


@pytest.mark.parametrize("front_end", ["pymc", "torch"])
def test_a_front_end_uses_only_the_public_interface_and_the_module_for_front_ends(front_end):
    assert private_names_used_by(front_end) <= {f"scanengine._frontend.{x}" for x in _frontend.__all__}


@pytest.mark.parametrize("package", [scanengine, scanengine.tensor, scanengine.nn])
def test_no_module_hides_a_public_function(package):
    modules = {module.name for module in pkgutil.iter_modules(package.__path__)}
    assert [name for name in modules & set(package.__all__) if callable(getattr(package, name))] == []


def test_nothing_in_the_package_knows_of_the_stand_in_driver():
    sources = [path for path in ROOT.rglob("*") if path.suffix in (".py", ".pyx", ".pxi", ".h", ".cuh")]
    assert [path for path in sources if "cudasim" in path.read_text().lower()] == []
