import pytest

import scanengine as se
from scanengine.runtime.function import Function

pytorch = pytest.importorskip("torch")


@pytest.fixture
def torch():
    pytorch.manual_seed(0)
    with se.config.change(device="reference"):
        yield pytorch


@pytest.fixture
def runs(monkeypatch):
    """The inputs and the results of each program that the engine runs."""
    seen, execute = [], Function._execute

    def watched(self, program, arrays, dims):
        seen.append((arrays, results := execute(self, program, arrays, dims)))
        return results

    monkeypatch.setattr(Function, "_execute", watched)
    return seen
