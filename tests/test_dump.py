"""``config.dump_dir``."""

import pickle

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.passes.pipeline import PIPELINES, REQUIRED

X = np.ones((4, 20), "float32")


def recurrence(name="x"):
    x = T.matrix(name)
    states = se.recur(lambda h, row: (T.tanh(h + row),) * 2, T.zeros_like(x[0]), x)[1]
    return se.function([x], [states, se.grad(states.sum(), x)], name=name)


def stages(parent):
    """The name and the text of each file of the only compilation."""
    [folder] = parent.iterdir()
    return [(path.name.partition("-")[2], path.read_text("utf-8")) for path in sorted(folder.iterdir())]


def test_a_compilation_writes_every_stage_in_order(device, tmp_path):
    with se.config.change(dump_dir=tmp_path / "new" / "folder"):
        f = recurrence()
    f(X)
    written = stages(tmp_path / "new" / "folder")
    passes = REQUIRED if device == "reference" else PIPELINES["fast_run"]
    graphs = ["graph.txt", *(f"{each.__name__}.txt" for each in passes)]
    source = {"cpu": "library0.c", "cuda": "kernels.cu"}.get(device)
    assert [name for name, _ in written] == graphs + (["kernels.txt", "loops.txt", source] if source else [])
    assert [name for name, text in written if "tanh" not in text] == []


def test_each_compilation_has_a_folder_and_a_later_call_writes_nothing(tmp_path):
    with se.config.change(dump_dir=tmp_path):
        f = recurrence()
    f(X)
    f(X)
    recurrence()(X)
    f(X[:, :3])
    assert sorted(path.name[:8] for path in tmp_path.iterdir()) == ["000-cpu-", "001-cpu-"]


def test_a_users_name_is_in_the_graph_but_in_no_code_or_file_name(compiled_device, tmp_path):
    with se.config.change(dump_dir=tmp_path):
        recurrence("../mine */ \ud800")(X)
    written = dict(stages(tmp_path))
    assert "../mine */ \\ud800" in written["graph.txt"]
    assert [name for name, text in written.items() if "mine" in text and not name.endswith(".txt")] == []
    assert list(tmp_path.rglob("*mine*")) == []


def test_a_pickle_dumps_where_the_process_that_loads_it_says(tmp_path):
    with se.config.change(dump_dir=tmp_path / "of-the-writer"):
        saved = pickle.dumps(recurrence())
    assert b"of-the-writer" not in saved
    pickle.loads(saved)(X)
    with se.config.change(dump_dir=tmp_path / "of-the-reader"):
        pickle.loads(saved)(X)
    assert [path.name for path in tmp_path.iterdir()] == ["of-the-reader"]


@pytest.mark.parametrize("value", ["", 3, True])
def test_the_setting_is_a_folder_or_none(value):
    with pytest.raises(ValueError, match="the path of a folder, or None"):
        se.config.dump_dir = value
