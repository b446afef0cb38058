"""Each operator that the engine runs, against PyTorch's own, on data full of ties and kinks."""

import math

import pytest

from scanengine.torch import scan, wrap
from tests.pytorch.parity import observed, randn, tensors_of, torch

NAMES = {"F": torch.nn.functional, "aten": torch.ops.aten, "linalg": torch.linalg, "math": math}
pytestmark = pytest.mark.usefixtures("torch")

UNARY = """
    abs ceil cos cosh erf erfc exp exp2 expm1 floor relu sigmoid sign sgn sin sinh tan tanh trunc asinh atan
    neg round frac deg2rad rad2deg isnan isinf isposinf isneginf logical_not count_nonzero trace diag_embed
    tril triu
"""
ACTIVATIONS = """
    silu gelu logsigmoid leaky_relu elu selu celu hardtanh relu6 hardsigmoid hardswish hardshrink softshrink
    softplus softsign tanhshrink mish glu normalize
"""
POSITIVE = "digamma lgamma log log10 log1p log2 reciprocal rsqrt sqrt acosh special.erfcx special.log_ndtr"
BINARY = """
    add sub mul rsub maximum minimum max min logaddexp logaddexp2 eq ne lt le gt ge
    logical_and logical_or logical_xor
"""
REDUCTIONS = "sum mean prod amax amin max min argmax argmin any all"
RUNNING = "cumsum cumprod logcumsumexp softmax log_softmax sort argsort"
LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits"


def each(names, form):
    return map(form.format, names.split())


# x and y are [3, 4], i holds three indices below 3, and a is positive definite.
EXPRESSIONS = [
    *each(UNARY, "torch.{0}(x)"),
    *each(ACTIVATIONS, "F.{0}(x)"),
    *each(POSITIVE, "torch.{0}(x.abs() + 1.5)"),
    *each("acos asin atanh erfinv", "torch.{0}(x / 7)"),
    *each(BINARY, "torch.{0}(x, y)"),
    *each("div atan2 hypot fmod remainder", "torch.{0}(x, y + 0.25)"),
    *each(REDUCTIONS, "torch.{0}(x, 1), torch.{0}(x, 0, keepdim=True), torch.{0}(x)"),
    *each("var std var_mean std_mean", "torch.{0}(x, 1), torch.{0}(x, 0, correction=0, keepdim=True)"),
    *each(RUNNING, "torch.{0}(x, 1)"),
    *each(LOSSES, "F.{0}(x, y), F.{0}(x, y, reduction='none')"),
    "torch.heaviside(x.detach(), y.detach()), x.logsumexp(1), x.logsumexp((0, 1), keepdim=True)",
    "x.detach() // 0.75, torch.div(x, 0.75, rounding_mode='trunc')",
    "torch.div(x, 0.75, rounding_mode='floor')",
    "(i - 4) // 3, (i - 4) % 3, torch.fmod(i - 4, 3), torch.div(i - 4, 3, rounding_mode='trunc'), i / 2",
    "i ** 2",
    "i & 1, i | 4, i ^ 1, ~i, i << 1, i >> 1, (x > 0) & (y > 0), ~(x > 0), (x > 0) + (y > 0), (x > 0) * 2.5",
    "x ** 2, x ** 3, x ** 0, x ** 1, x.abs().add(1) ** (-0.5), x.abs().add(1) ** 0.3, 2 ** x",
    "x.abs().add(1) ** y",
    "x.float() * y[0, 0], x.float() == 0.5, x.float() / 5 == 0.1, i > 0.5, (x > 0).sum(), x.half().double()",
    "x.int(), x.bool(), x.round(decimals=1), torch.add(x, y, alpha=0.3), torch.sub(x, 2, alpha=3)",
    "x.clamp(-1, 1), x.clamp(min=0), x.clamp_min(0), x.clamp_max(1), x.clamp(1, -1)",
    "x.clamp(y, y + 1), x.clamp_min(y), x.clamp_max(y), x.clamp(y + 1, y), x.clamp(min=y)",
    "torch.addcmul(x, x, y, value=0.3), torch.addcdiv(x, x, y + 0.25), x.lerp(y, 0.3), x.lerp(y, x)",
    "torch.xlogy(x, y.abs() + 1), torch.special.xlog1py(x, y.abs()), torch.logit(x / 7 + 0.5)",
    "torch.logit(x, 0.1)",
    "F.gelu(x, approximate='tanh'), F.softplus(x, 2, 1), F.threshold(x, 0.5, 3), F.prelu(x, y[0])",
    "F.elu(x, 0.3)",
    "torch.where(x > 0, x, 0.3), torch.where(x > y, x, y.float()), x.masked_fill(y > 0, -math.inf).exp()",
    "x.masked_fill(y > 0, y[0, 0]), torch.nan_to_num(x.masked_fill(y > 0, math.nan), 2.0)",
    "(x.detach() / 0).nan_to_num()",
    "aten.tanh_backward(x, y), aten.sigmoid_backward(x, y), aten.threshold_backward(x, y, 0)",
    "x.norm(), (x * 0).norm(dim=1), x.norm(1, 1), x.norm(3, 0), x.norm(math.inf, 1), (x * 0).std(1)",
    "F.cosine_similarity(x, y), torch.aminmax(x.detach(), dim=1)",
    "aten._safe_softmax(x.masked_fill(y < 3, -math.inf), 1)",
    "x.sort(1, descending=True), x.sort(dim=0, stable=True), (x + a[0, 0] * torch.arange(4) / 99).topk(2)",
    "(x + torch.arange(4) / 99).topk(2, largest=False), x[0, 0].sum(0), x[0, 0].cumsum(0), x.sum((0, 1))",
    "x.flip(1), x.repeat(2, 1, 2), x.roll(1, 1), x.roll(2), x.diagonal(1), x.unfold(1, 2, 1), x[:, ::2]",
    "x.T",
    "x.expand(2, 3, 4), x.reshape(2, -1), torch.stack([x, y], -1)",
    "torch.cat([x, y.float(), torch.zeros(0)], 1)",
    "x[i], x[:, i], x[i, i], x[i - 3], x[i[0]], x.index_select(1, i), x.take(i), x.gather(1, i[:2, None])",
    "x.index_add(0, i, y, alpha=2), x.index_copy(0, torch.arange(3).flip(0), y), x.index_fill(1, i, 2.5)",
    "x.scatter(1, i[:, None], y[:, :1]), x.scatter(1, i[:, None], 2)",
    "x.scatter_add(0, i[:, None].expand(3, 4), y)",
    "x.index_put((i, i), y[0, :3], accumulate=True), x.index_put((y > 0,), x[0, 0])",
    "x.index_put((i > 0,), x[0, 0], True)",
    "x.select_scatter(y[0], 0, 1), x.slice_scatter(y[:, :2], 1, 0, 4, 2), x.diagonal_scatter(y[0, :2], -1)",
    "F.pad(x, (1, -1, 0, 2), value=0.3), F.pad(x, (1, 2), 'reflect'), F.pad(x, (2, 1), 'replicate')",
    "F.pad(x[None], (1, 2, 1, 0), 'reflect'), F.pad(x[None], (2, 1, 0, 1), 'replicate')",
    "F.pad(x, (2, 1), 'circular')",
    "F.embedding(i, x), F.embedding(i, x, padding_idx=2), F.one_hot(i, 5), torch.eye(3, 4) + x",
    "torch.arange(1, 9, 2) + x",
    "F.cross_entropy(x, i)",
    "F.cross_entropy(x, i, y[0].detach().abs() + 1, ignore_index=0, label_smoothing=0.1)",
    "x @ y.T, x @ y[0], x[0] @ y[0], x[None] @ y.T[None], torch.addmm(a, x, y.T, beta=0.3, alpha=2)",
    "torch.addmv(a[0], x, y[0])",
    "torch.baddbmm(a, x[None], y.T[None], beta=0), torch.addr(x, a[0], y[0]), torch.outer(x[0], y[0])",
    "torch.kron(x, y)",
    "F.bilinear(x, y, x[:2, :, None] * y[0], x[0, :2]), linalg.cross(a, a.T.exp()), torch.block_diag(x, a)",
    "torch.einsum('ij,kj', x, y)",
    "linalg.solve(a, x), linalg.solve(a, x[:, 0]), linalg.solve(a, x.T, left=False)",
    "linalg.solve(torch.stack([a, 2 * a]), x.T[:2])",
    "linalg.inv(a), linalg.slogdet(a), linalg.det(a), linalg.matrix_exp(a / 99)",
    "linalg.cholesky(a), linalg.cholesky(a + x[:, :3].triu(1)), linalg.cholesky(a, upper=True)",
    "linalg.solve_triangular(a, x, upper=True)",
    "linalg.solve_triangular(a, x.T, upper=False, left=False, unitriangular=True)",
    "torch.cholesky_solve(x, linalg.cholesky(a)), torch.cholesky_solve(x, a.triu(), upper=True)",
    "F.layer_norm(x, (4,), y[0], y[1]), F.layer_norm(x, (3, 4)), F.rms_norm(x, (4,), y[0])",
    "aten._fused_rms_norm(x, [4], y[0], 0.1)[0]",
    "F.batch_norm(x, None, None, y[0], y[1], True)",
    "F.batch_norm(x, y[0].detach(), y[1].detach().abs() + 1, y[0], y[1])",
    "F.group_norm(x, 2, y[0], y[1]), F.instance_norm(x[None]), torch._weight_norm(x + 0.1, y[:, :1], 0)",
    "F.conv1d(x[None], y[:, None, :2], y[:, 0], padding=1, groups=3)",
    "F.conv1d(x[None], y[None, :, :2], dilation=2)",
    "F.conv2d(x[None, None], y[None, None, :2, :3], stride=(1, 2), padding=(1, 0))",
    "F.max_pool2d(x[None], 2, return_indices=True), F.max_pool2d(x[None, None], (2, 3), 1, 1)",
    "F.avg_pool2d(x[None], 2), F.avg_pool2d(x[None], (3, 2), 1, 1), F.max_pool1d(x, 2)",
    "F.binary_cross_entropy(x.clamp(0, 1), y.detach().sigmoid())",
    "F.binary_cross_entropy(x.sigmoid(), y.sigmoid())",
    "torch.fmax(x, y), torch.fmin(x, y), torch.cdist(x, y), torch.cdist(x, x, 1)",
    "torch.searchsorted(x[2].sort()[0], y), torch.searchsorted(x[2].sort()[0], y, right=True)",
    "x + torch.linspace(0, 1, 4) + torch.arange(0, 1, 0.25)",
    "x.index_put((i,), y), x.index_copy(0, i, y), x.scatter(1, i.expand(3, 3), y[:, :3])",
    "F.pixel_shuffle(x.T[..., None], 2), F.pixel_unshuffle(x[None, :2], 2)",
    "F.scaled_dot_product_attention(x[None, None], y[None, None], x[None, None], is_causal=True)",
]


def arguments():
    grid = torch.tensor([[0, 1, 1, -3], [3, -0.5, 0, 0.5], [-1, 6, 2, 2]], dtype=torch.float64)
    other = torch.tensor([[0, 1, -1, 2], [3, 0.5, 1, -0.5], [-2, -1, 1, 2]], dtype=torch.float64)
    root = randn(3, 3)
    return grid, other, torch.tensor([2, 0, 2]), root @ root.T + 9 * torch.eye(3)


@pytest.mark.parametrize("first", range(0, len(EXPRESSIONS), 12))
def test_an_operator_has_pytorchs_values_and_gradients(first):
    for expression in EXPRESSIONS[first : first + 12]:
        assert_same_in_a_step(expression)


def assert_same_in_a_step(expression):
    fn = eval(f"lambda x, y, i, a: [{expression}]", {"torch": torch, **NAMES})

    def in_a_step(*args):
        return [
            y[0] for y in scan(lambda _, row: (None, tensors_of(fn(*row))), None, [x[None] for x in args])[1]
        ]

    args = arguments()
    (got, _, slopes), (expected, _, their_slopes) = observed(in_a_step, args), observed(fn, args)
    options = {"rtol": 1e-6, "atol": 1e-6, "equal_nan": True, "msg": lambda text: f"{expression}\n{text}"}
    torch.testing.assert_close([got, slopes], [expected, their_slopes], **options)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_fused_cells_of_a_gpu_equal_the_plain_ones(kind):
    from scanengine.torch._rules import RULES

    cell, x, h, c = (
        getattr(torch.nn, f"{kind.upper()}Cell")(3, 4).double(),
        randn(2, 3),
        randn(2, 4),
        randn(2, 4),
    )
    given = x @ cell.weight_ih.T, h @ cell.weight_hh.T, c if kind == "lstm" else h, cell.bias_ih, cell.bias_hh
    *got, _ = wrap(RULES[f"_thnn_fused_{kind}_cell"].lower)(*given)
    torch.testing.assert_close(got, cell(x, (h, c)) if kind == "lstm" else [cell(x, h)])
