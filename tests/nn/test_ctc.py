import numpy as np
import pytest
from numpy.testing import assert_allclose

import scanengine as se
import scanengine.tensor as T
from scanengine import nn

TARGETS = np.array([[1, 2, 2, 3], [3, 1, -7, 99], [1, 1, 1, 0], [0, 0, 0, 0]])
LENGTHS = [7, 5, 4, 3], [4, 2, 3, 0]  # the third input is too short
JOINED = np.array([1, 2, 2, 3, 3, 1, 1, 1, 1])


def compare(torch, logits, targets, lengths, **options):
    leaf = torch.tensor(logits, requires_grad=True)
    theirs = [torch.tensor(x) for x in (targets, *lengths)]
    expected = torch.nn.functional.ctc_loss(leaf.log_softmax(-1), *theirs, **options)
    expected.sin().sum().backward()

    def loss(logits, *rest):
        losses = nn.ctc_loss(T.log_softmax(logits), *rest, **options)
        return losses, se.grad(T.sin(losses).sum(), logits)

    value, gradient = se.jit(loss)(logits, targets, *map(np.array, lengths))
    assert_allclose(value, expected.detach().numpy(), atol=1e-12, strict=True)
    assert_allclose(gradient, leaf.grad, atol=1e-12)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("targets", [TARGETS, JOINED], ids=["padded", "joined"])
def test_ctc_loss_matches_pytorch(torch, rng, targets, reduction):
    compare(torch, rng.normal(size=(7, 4, 5)), targets, LENGTHS, reduction=reduction, zero_infinity=True)


def test_one_sequence_and_another_blank(torch, rng, device):
    compare(torch, rng.normal(size=(6, 3)), np.array([0, 0, 1]), (6, 3), blank=2, reduction="none")


def test_padding_may_hold_nan_and_an_impossible_target_costs_infinity(rng):
    x = np.log(rng.dirichlet(np.ones(5), (7, 4)))
    padded = np.where(np.arange(7)[:, None, None] < np.array(LENGTHS[0])[:, None], x, np.nan)
    losses = nn.ctc_loss(padded, TARGETS, *map(tuple, LENGTHS), reduction="none")
    assert_allclose(losses, nn.ctc_loss(x, JOINED, *LENGTHS, reduction="none"))
    assert np.isinf(losses).tolist() == [False, False, True, False]
    assert np.isfinite(se.jit(se.grad(lambda x: nn.ctc_loss(x, TARGETS, *LENGTHS)))(padded)).all()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"log_probs": np.zeros(7)}, se.ShapeError, "log_probs is"),
        ({"input_lengths": [8, 1, 1, 1]}, se.ShapeError, "input length 8 is out of range"),
        ({"target_lengths": [1, 1]}, se.ShapeError, "one for each sequence"),
        ({"target_lengths": [4, 4, 1, 1]}, se.ShapeError, "target -7 is out of range"),
        ({"targets": JOINED[:-1]}, se.ShapeError, "must be 9 for the sum of target_lengths"),
        ({"targets": TARGETS * 1.0}, TypeError, "targets must be integers"),
        ({"blank": 5}, se.ShapeError, "5 is out of range"),
    ],
)
def test_misuse(change, error, words):
    given = dict(zip(["input_lengths", "target_lengths"], LENGTHS, strict=True))
    with pytest.raises(error, match=words):
        nn.ctc_loss(**{"log_probs": np.zeros((7, 4, 5)), "targets": TARGETS, **given, **change})
