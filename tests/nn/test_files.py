import os
import pickle
import resource
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_equal

import scanengine as se
import scanengine.tensor as T
from scanengine import nn

VERSION_1 = Path(__file__).parent / "data" / "version-1.safetensors"
"""Two epochs of `fit_line`. Every release must load it, so it is never written again."""
X = np.linspace(-1, 1, 8, dtype="float32")[:, None]


def fit_line(model, **options):
    def optimizer(loss, params):
        return nn.optim.adam(loss, params, 0.1)

    options = {"batch_size": 4, "seed": 1, "patience": 5, "verbose": False, **options}
    return nn.fit(model, X, 2 * X + 1, loss=nn.mse_loss, optimizer=optimizer, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_a_version_1_checkpoint_loads_and_resumes(path):
    model = nn.Linear(1, 1)
    nn.load(model, VERSION_1)
    assert_allclose(model([[0.0], [1.0]]), [[-0.0677488], [0.5790588]], rtol=1e-6)
    path.write_bytes(VERSION_1.read_bytes())
    history = fit_line(nn.Linear(1, 1), epochs=3, checkpoint=path, resume=True)
    assert_allclose(history["loss"], [3.144374, 2.519771, 1.730725], rtol=1e-5)


def test_every_dtype_and_rank_survives(path):
    def build(number):
        model = nn.Module()
        model.gru, model.count, model.none = (
            nn.GRU(2, 3).half(),
            se.shared(number),
            se.shared(np.ones((0, 2))),
        )
        return model

    saved, loaded = build(7), build(0)
    nn.save(saved, str(path))
    nn.load(loaded, str(path))
    assert_equal(loaded.state_dict(), saved.state_dict())
    assert os.listdir(path.parent) == [path.name]


def test_pytorch_loads_a_saved_model(torch, path):
    from safetensors.torch import load_file

    ours, theirs = nn.LSTM(2, 3), torch.nn.LSTM(2, 3)
    nn.save(ours, path)
    theirs.load_state_dict(load_file(path))
    assert_allclose(ours(np.ones((4, 2)))[0], theirs(torch.ones(4, 2))[0].detach())


def test_a_loop_of_ones_own_resumes_with_its_optimiser(path):
    def build():
        model = nn.Linear(1, 1)
        loss = nn.mse_loss(model(T.constant(X)), X)
        updates = nn.optim.rmsprop(loss, model.parameters(), momentum=0.9)
        return model, updates, se.function([], loss, updates=updates)

    model, updates, step = build()
    step()
    nn.save(model, path, optimizer=updates)
    other, other_updates, other_step = build()
    nn.load(other, path, optimizer=other_updates)
    assert [other_step() for _ in range(3)] == [step() for _ in range(3)]

    nn.save(nn.Linear(1, 1), path)
    before = model.state_dict()
    with pytest.raises(ValueError, match="the optimiser: 'step' is missing"):
        nn.load(model, path, optimizer=updates)
    assert_equal(model.state_dict(), before)


def test_a_file_that_is_cut_anywhere_is_refused(path):
    nn.save(model := nn.Linear(2, 2), path)
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"model\.safetensors: it is truncated"):
            nn.load(model, path)


def test_a_change_to_any_byte_is_refused(path):
    nn.save(model := nn.Linear(2, 2), path)
    data = path.read_bytes()
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(ValueError, match="cannot load"):
            nn.load(model, path)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (pickle.dumps({"weight": [1.0]}), "a pickle"),
        (b"PK\x03\x04" + bytes(40), r"a zip archive.*load_state_dict\(torch.load"),
        (b'settings{"weight": 1}', "not a safetensors file"),
        (b"weight,bias\n1,2\n", "not a safetensors file"),
        (
            safetensors.numpy.save({"weight": np.ones(1)}),
            r"not a checkpoint of scanengine.*'bias' is missing",
        ),
        (safetensors.numpy.save({"weight": np.ones(1)}, {"scanengine.version": "2"}), "format version 2"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_foreign_file_is_refused_with_the_reason(path, data, reason):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=reason):
        nn.load(nn.Linear(1, 1), path)


def test_another_models_file_names_the_tensor(path):
    nn.save(nn.Linear(2, 3), path)
    with pytest.raises(ValueError, match=r"'weight' has the shape \(3, 2\)"):
        nn.load(nn.Linear(4, 3), path)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    nn.save(nn.Linear(2, 3), path)
    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        nn.save(nn.Linear(2, 3), path)
    assert path.read_bytes() == old
    assert os.listdir(path.parent) == [path.name]


def test_a_save_that_runs_out_of_room_names_the_file_and_leaves_the_old_one(path):
    nn.save(nn.Linear(2, 3), path)
    old, large, limits = path.read_bytes(), nn.Linear(1024, 1024), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*model\.safetensors"):
            nn.save(large, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == old
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("target", ["missing/model", "file/model", "folder", "loop"])
def test_a_path_that_cannot_be_saved_to_is_named_and_left_alone(tmp_path, target):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    before = {each: each.lstat().st_ino for each in tmp_path.iterdir()}
    with pytest.raises(OSError) as caught:
        nn.save(nn.Linear(1, 1), tmp_path / target)
    assert caught.value.filename == str(tmp_path / target)
    assert {each: each.lstat().st_ino for each in tmp_path.iterdir()} == before


def test_a_save_goes_through_a_link_and_keeps_who_may_read_the_file(path):
    path.touch()
    path.chmod(0o640)
    owner = (1234, 5678) if os.geteuid() == 0 else (path.stat().st_uid, path.stat().st_gid)
    os.chown(path, *owner)
    (link := path.with_name("latest")).symlink_to(path.name)
    nn.save(saved := nn.Linear(2, 3), link)
    nn.load(loaded := nn.Linear(2, 3), path)
    assert_equal(loaded.state_dict(), saved.state_dict())
    assert link.is_symlink()
    assert (path.stat().st_uid, path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)) == (*owner, 0o640)


def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        nn.save(model := nn.Linear(2, 3), path)
        assert_equal(safetensors.numpy.load(pipe.read()), model.state_dict())
    assert path.is_fifo()


def test_a_foreign_file_is_refused_without_being_read_to_its_end(path):
    os.mkfifo(path)
    with path.open("r+b", buffering=0) as endless:
        endless.write(safetensors.numpy.save({"weight": np.ones(1)}))
        with pytest.raises(ValueError, match="not a checkpoint of scanengine"):
            nn.load(nn.Linear(1, 1), path)


def test_a_file_whose_last_tensor_does_not_fit_changes_nothing(path):
    nn.save(nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4)), path)
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 5))
    before = model.state_dict()
    with pytest.raises(ValueError, match="nothing was loaded"):
        nn.load(model, path)
    assert_equal(model.state_dict(), before)


def test_any_string_survives_as_the_name_of_a_tensor(path):
    names = ["", "\0\n", '{0}"\\', "é\ud83d\ude00\\n", "__metadata__", "best/", "optimizer/step", '/"best/"']

    def build(first):
        model = nn.Module()
        for number, name in enumerate(names, first):
            setattr(model, name, se.shared(np.float32(number)))
        loss = sum(each**2 for each in model.parameters())
        updates = nn.optim.adam(loss, model.parameters())
        return model, updates, se.function([], loss, updates=updates, device="reference")

    (saved, updates, step), (loaded, other_updates, other_step) = build(1), build(100)
    step()
    nn.save(saved, path, optimizer=updates)
    nn.load(loaded, path, optimizer=other_updates)
    assert list(loaded.state_dict()) == names
    assert [other_step() for _ in range(3)] == [step() for _ in range(3)]
