import pytest

import scanengine as se
from scanengine.runtime.function import Function


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with se.config.change(device="reference"):
        yield torch


@pytest.fixture
def runs(monkeypatch):
    """The inputs and the results of each program that the engine runs."""
    seen, execute = [], Function._execute

    def watched(self, program, arrays, dims):
        seen.append((arrays, results := execute(self, program, arrays, dims)))
        return results

    monkeypatch.setattr(Function, "_execute", watched)
    return seen
