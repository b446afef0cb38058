"""`fit` on several ranks does what it does in one process."""

import functools
import warnings
from pathlib import Path

import numpy as np
import pytest

import scanengine as se
from scanengine import distributed, nn


class Tagger(nn.Module):
    def __init__(self):
        self.gru, self.head = nn.GRU(2, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x, lengths):
        return self.head(self.gru(x, lengths=lengths)[0])


def by_hand(loss, params):
    return [(x, x - 0.3 * slope) for x, slope in zip(params, se.grad(loss, params), strict=True)]


def fit_tagger(cuts=None, optimizer="adam", **options):
    """With `cuts` each rank has a shard of its own. The last batch has fewer samples than there are ranks."""
    random = np.random.default_rng(0)
    x = [random.normal(size=(n, 2)) for n in random.integers(0, 6, size=28)]
    y = [np.where(each[:, 1] > 1, -100, (each[:, 0] > 0) * 2) for each in x]
    if cuts and distributed.size() > 1:
        own = slice(*[0, *cuts, None][distributed.rank() :][:2])
        x, y = x[own], y[own]
    nn.manual_seed(distributed.rank())
    model = Tagger().double()
    options = {"epochs": 3, "batch_size": 5, "validation_split": 0.25, "verbose": False} | options
    history = nn.fit(
        model,
        x,
        y,
        loss=functools.partial(nn.cross_entropy, weight=np.array([1, 2, 5.0])),
        optimizer=by_hand if optimizer == "by hand" else functools.partial(nn.optim.adam, lr=0.05),
        metrics={"accuracy": lambda logits, labels: (logits.argmax(-1) == labels).mean()},
        **options,
    )
    return model.state_dict() | {name: row for name, row in history.items() if name != "seconds"}


def fit_each(cases):
    return [fit_tagger(**case) for case in cases]


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], rtol=1e-8, atol=1e-10, err_msg=name)


@pytest.fixture(autouse=True)
def _interpreted(_defaults):
    with se.config.change(device="reference"):
        yield


@pytest.mark.parametrize(
    ("count", "cases"),
    [
        (2, [{"optimizer": "by hand"}, {"cuts": [19]}]),
        (3, [{}, {"cuts": [2, 20], "shuffle": False, "patience": 1}]),
    ],
)
def test_the_weights_and_the_history_are_those_of_one_process(on_ranks, count, cases):
    alone = fit_each(cases)
    for results in on_ranks(count, fit_each, cases):
        for found, wanted in zip(results, alone, strict=True):
            assert_same(found, wanted)


def fit_lists():
    """The second shard's sequences happen to have one length."""
    x, y = (
        [[[1.0, 2.0]], [[3.0, 1.0]] * 3, [[0.0, 1.0]] * 2, [[2.0, 2.0]] * 2],
        [[1], [2, 0, 1], [0, 0], [1, 2]],
    )
    own = slice(2 * distributed.rank(), 2 * distributed.rank() + 2) if distributed.size() > 1 else slice(None)
    nn.manual_seed(0)
    options = {"loss": nn.cross_entropy, "optimizer": by_hand, "epochs": 2, "verbose": False}
    return nn.fit(Tagger().double(), x[own], y[own], **options)["loss"]


def test_every_shard_reads_its_lists_alike(on_ranks):
    np.testing.assert_allclose(on_ranks(2, fit_lists), [fit_lists()] * 2, rtol=1e-8)


@pytest.mark.slow
def test_compiled_ranks_do_the_same(on_ranks):
    for [found] in on_ranks(2, fit_each, [{"device": "cpu"}]):
        assert_same(found, fit_tagger())


def fit_two_epochs_aloud(folder):
    """The other ranks' path leads nowhere, as on a machine that shares no disk."""
    path = Path(folder, "run.safetensors" if distributed.rank() == 0 else "nowhere/run.safetensors")
    fit_tagger(epochs=1, checkpoint=path)
    fit_tagger(epochs=2, checkpoint=path, resume=True, verbose=True)


def test_rank_0_alone_prints_and_saves_and_a_run_resumes_on_any_number_of_ranks(launch, tmp_path):
    job = launch(2, fit_two_epochs_aloud, tmp_path)
    assert job.returncode == 0, job.stderr
    assert [line.split()[0] for line in job.stdout.splitlines()] == ["epoch", "1", "2"]
    assert_same(fit_tagger(checkpoint=tmp_path / "run.safetensors", resume=True), fit_tagger())


def draw_dropout_masks():
    class Noise(nn.Module):
        def __init__(self):
            self.scale, self.dropout = se.shared(np.zeros(64)), nn.Dropout(0.5)

        def forward(self, x):
            return self.dropout(x) * self.scale

    nn.manual_seed(0)
    model, ones, descend = Noise(), np.ones((2, 64)), functools.partial(nn.optim.sgd, lr=64)
    nn.fit(
        model, ones, ones, loss=lambda output, y: -output.mean(), optimizer=descend, epochs=1, verbose=False
    )
    return set(model.scale.get_value().tolist())


def test_each_rank_draws_its_own_dropout(on_ranks):
    assert on_ranks(2, draw_dropout_masks) == [{0, 1, 2}] * 2  # equal masks would give no 1


def fit_line(loss, learns_scale=False, **options):
    """The last batch has one sample, so one rank has none."""
    x = np.random.default_rng(0).normal(size=(11, 2))
    nn.manual_seed(0)
    model, scale = nn.Linear(2, 1).double(), se.shared(np.float64(1 + learns_scale * distributed.rank()))
    history = nn.fit(
        model,
        x,
        x[:, :1],
        loss=lambda output, y: loss((scale * output - y) ** 2),
        optimizer=lambda loss, params: by_hand(0.1 * loss, params + [scale] * learns_scale),
        **{"epochs": 2, "batch_size": 5, "verbose": False} | options,
    )
    return model.state_dict() | {"scale": scale.get_value(), "loss": history["loss"]}


def fit_unusual_losses():
    exact = [
        fit_line(lambda errors: errors.mean(), learns_scale=True),
        fit_line(lambda errors: distributed.all_sum(errors.sum())),
        fit_line(lambda errors: distributed.average(errors.mean(), errors.shape[0]) ** 0.5),
    ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit_line(lambda errors: errors.mean(1).sum(), metrics={"worst": lambda output, y: output.max()})
    return exact, [(each.filename, str(each.message).split()[1]) for each in caught]


def test_a_loss_that_is_no_mean_over_the_samples_is_exact_if_it_sums_over_ranks_and_else_warns(on_ranks):
    alone, unwarned = fit_unusual_losses()
    assert not unwarned
    for exact, warned in on_ranks(2, fit_unusual_losses, PYTHONWARNINGS="error"):
        for found, wanted in zip(exact, alone, strict=True):
            assert_same(found, wanted)
        assert warned == [(__file__, "loss"), (__file__, "worst")]


def fit_with_faults():
    def fail_on_rank_1(history):
        assert distributed.rank() != 1, "the callback has failed"

    caught = []
    for options in (
        {"batch_size": 5 + distributed.rank()},
        {"batch_size": -distributed.rank() or 5},
        {"callback": fail_on_rank_1},
        {"checkpoint": "nowhere/run.safetensors"},
    ):
        with pytest.raises((ValueError, AssertionError, OSError)) as error:
            fit_tagger(**options)
        caught.append(str(error.value))
    return caught, fit_tagger()


def test_a_fault_on_one_rank_is_raised_on_all_and_they_can_go_on(on_ranks):
    for (unlike, negative, callback, folder), afterwards in on_ranks(2, fit_with_faults):
        assert "batch_size is 5 on rank 0, but 6 on rank 1" in unlike
        assert "batch_size must be at least 1, not -1" in negative
        assert "the callback has failed" in callback
        assert "nowhere" in folder
        assert_same(afterwards, fit_tagger())
