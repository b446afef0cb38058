"""Any string is safe as a name."""

import pickle

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T

NAMES = {
    "empty": "",
    "control": "\0\n\x1b[2J",
    "surrogate": "\ud800",
    "format": "{0}{x}{ %s%",
    "quotes": "\"'\\ */",
    "keyword": "self",
    "long": "x" * 2**20,
}
DATA = np.ones((2, 3), "f")


def named(name):
    """A function in which everything has the name."""
    x, at = T.tensor(name, shape=(name, name + "'")), T.scalar("at", "int64")
    w = se.shared(np.ones(3, "f"), name)
    states, _ = se.scan(lambda row, h: h + row * w + x[at, 0], [x], [T.zeros(3)], name=name)
    states.name = name
    return states, se.function([x, at], {name: se.grad(states.sum(), w)}, updates={w: w}, name=name)


@pytest.fixture(params=NAMES)
def name(request):
    return NAMES[request.param]


def test_a_function_runs_is_explained_and_is_pickled(name, device):
    _, f = named(name)
    assert f(DATA, 0)[name].tolist() == [3, 3, 3]
    assert pickle.loads(pickle.dumps(f))(**{name: DATA, "at": 0})[name].tolist() == [3, 3, 3]
    assert name in f.explain(DATA, 0)


@pytest.mark.parametrize("verbosity", ["low", "high"])
def test_faults_are_still_reported(name, verbosity):
    with se.config.change(exception_verbosity=verbosity):
        states, f = named(name)
    with pytest.raises(se.ShapeError, match="4"):
        f(np.ones((2, 4), "f"), 0)
    with pytest.raises(se.ShapeError, match="7"):
        f(DATA, 7)
    with pytest.raises(se.MissingInputError):
        se.function([], states)


def test_the_graph_can_be_printed(name, tmp_path):
    with (tmp_path / "graph").open("w", encoding="utf-8") as file:
        se.debugprint(named(name)[1], file=file)
    assert "scan" in (tmp_path / "graph").read_text("utf-8")
