"""CUDA tensors. These need a real GPU, and a build of PyTorch for it."""

import pytest

from scanengine.torch import scan
from tests.pytorch import test_loops, test_under_torch_compile
from tests.pytorch.parity import assert_matches_eager, randn, torch

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU"),
]


@pytest.mark.parametrize("name", test_loops.LOOPS)
def test_a_compiled_loop_equals_eager_mode(name):
    with torch.device("cuda"):
        assert_matches_eager(
            test_loops.LOOPS[name][0], randn(test_loops.STEPS, 2, 3), randn(3, 3) / 3, tolerance=1e-7
        )


@pytest.mark.parametrize("kind", [test_loops.Stacked, test_loops.Decoder, test_loops.Normalised])
def test_a_compiled_module_equals_eager_mode(kind):
    assert_matches_eager(kind().double().cuda(), randn(8, 2, 3).cuda(), calls=2, tolerance=1e-7)


@pytest.mark.parametrize("entry", test_under_torch_compile.ENTRY_POINTS)
def test_training_on_a_side_stream_under_autocast_and_inductor(entry):
    nets = test_under_torch_compile
    ours, theirs = torch.compile(nets.Net(nets.ENTRY_POINTS[entry]()).cuda()), nets.Net(nets.looped).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda", dtype=torch.bfloat16):
        x = torch.randn(7, 2, 3, device="cuda")
        torch.testing.assert_close(nets.step(ours, x), nets.step(theirs, x), rtol=0.05, atol=0.2)


def test_dropout_has_the_gradient_of_its_own_masks():
    x = torch.ones(20, 30, device="cuda", requires_grad=True)
    total, kept = scan(
        lambda total, row: (total + (kept := torch.dropout(row, 0.5, True)), kept), x[0] * 0, x
    )
    torch.testing.assert_close(torch.autograd.grad(total.sum(), x)[0], kept)
