import ast
import pkgutil
from pathlib import Path

import pytest

import scanengine
import scanengine.nn
import scanengine.tensor

ROOT = Path(scanengine.__file__).parent
LAYERS = [
    {"_startup"},
    {"_config", "_locks", "_world"},
    {"perform"},
    {"graph"},
    {"ops"},
    {"shapecheck"},
    {"tensor"},
    {"autodiff"},
    {"loops"},
    {"sampling"},
    {"passes"},
    {"lowering"},
    {"cpu"},
    {"gpu"},
    {"runtime"},
    {"distributed"},
    {"__init__"},
    {"nn", "torch"},
    {"_cli"},
    {"__main__"},
]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def imports_within_the_package():
    for path in ROOT.rglob("*.py"):
        part = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for module in imported_modules(path):
            if module.startswith("scanengine."):
                yield part, path, module


def test_imports_point_one_way():
    upward = [
        (path.name, module)
        for part, path, module in imports_within_the_package()
        if RANK[module.split(".")[1]] > RANK[part] and part != "__init__"
    ]
    assert upward == [("_variable.py", "scanengine.runtime.pickling")]  # made late, when one is pickled


def test_nn_uses_only_the_public_interface():
    used = {module for part, _, module in imports_within_the_package() if part == "nn"}
    assert {module for module in used if not module.startswith("scanengine.nn")} <= {"scanengine.tensor"}


@pytest.mark.parametrize("package", [scanengine, scanengine.tensor, scanengine.nn])
def test_no_module_hides_a_public_function(package):
    modules = {module.name for module in pkgutil.iter_modules(package.__path__)}
    assert [name for name in modules & set(package.__all__) if callable(getattr(package, name))] == []


def test_nothing_in_the_package_knows_of_the_stand_in_driver():
    sources = [path for path in ROOT.rglob("*") if path.suffix in (".py", ".pyx", ".pxi", ".h", ".cuh")]
    assert [path for path in sources if "cudasim" in path.read_text().lower()] == []
