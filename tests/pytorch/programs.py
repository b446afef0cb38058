"""Random PyTorch loops, as source. ``python -m tests.pytorch.programs FIRST COUNT [DEVICE]`` tries many."""

import random
import sys
import textwrap
import warnings
from collections import Counter

import scanengine as se
from scanengine.torch import CompileError
from tests.pytorch.parity import assert_matches_eager, loops_in, observed, randn, torch


class Skewed(torch.autograd.Function):
    """Its backward is not its derivative, so that to ignore it shows."""

    @staticmethod
    def forward(ctx, x, k):
        ctx.save_for_backward(x, y := x.tanh())
        ctx.k = k
        return y

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return g * (ctx.k + y) / (1 + x * x), None


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(0.5))
        return x

    @staticmethod
    def backward(ctx, g):
        return 2 * g.flip(0)


CARRIES = ["a", "b", "c"]
ROWS = ["x[t]", "x[t]", "x[-1 - t]", "x[(3 * t) % n]", "x[max(t - 1, 0)]", "x[t // 2]", "rows[t]", "x[1]"]
PAST = [
    "out[t - 1]",
    "out[t - 2]",
    "out[t]",
    "ys[-1]",
    "ys[-2]",
    "ys[-6]",
    "grown[-1]",
    "before[t]",
    "grown.mean(0)",
    "torch.stack(ys).mean(0)",
    "wide[t].mean(-1)",
    "before[-1 - t]",
]
NUMBERS = [
    "0.7",
    "2",
    "t",
    "(t / 9)",
    "(1 / (t + 1))",
    "(t % 2)",
    "(0.9**t)",
    "torch.tensor(t / 5)",
    "(k / 3)",
]
UNARY = [
    "{}.sin()",
    "{}.tanh()",
    "({} @ w)",
    "{}.T",
    "{}.flip(0)",
    "{}.detach()",
    "{}.clone()",
    "{}.view(9).view(3, 3)",
    "{}[1].expand(3, 3)",
    "{}.roll(t, 1)",
    "{}.softmax(-1)",
    "Skewed.apply({}, 0.5 + t / 7)",
    "Doubled.apply({} + 0)",
    "torch.cat([{}[:, 1:], w[:, :1]], 1)",
]
WRITES = [
    "{c} += {e}",
    "{c}.mul_({n})",
    "{c}[0] = {e}[1]",
    "{c}[t % 3, 1:] = {e}[0, :2]",
    "{c}[:, 1] += {e}[2]",
    "{c}.T[1].copy_({e}[0])",
    "{c}.diagonal().add_({e}[0])",
    "{c}.view(-1)[::2] = {n}",
    "{c}.detach()[1] = {e}[0]",
    "{c}.detach().mul_(0.5)",
    "{c}[{e} > 0.3] = 0.25",
    "with torch.no_grad(): {c}.clamp_(-0.5, 0.5)",
    "out[t] = {e}",
    "out[t] = {e}",
    "out[t] += {e}",
    "out[t, :, 1] = {e}[0]",
    "out[-1 - t, :2] -= {e}[1:]",
    "out.transpose(0, 1)[0, t] = {e}[2]",
    "x[t] = {e}",
    "view = {c}[1:]",
    "view.add_({e}[:2])",
    "total = total + (view * {e}[0]).sum()",
    "total = total + out.mean()",
    "grown = torch.cat([grown, {e}[None]])",
    "ys.append({e})",
    "ys.append({c})",
    "{c}, {d} = {d}, {c}",
]
SHRUNK = [
    "(torch.stack(tall, 1) @ w.view(9, 1).expand(3, len(tall), 9, 1))",
    "torch.stack(tall).sin().sum(-1)",
]
CONDITIONS = ["t == 0", "t > 0", "t == n - 1", "t < n - 2", "t % 2", "t % 3 == 0", "t == 4", "t >= n // 2"]
ORDERS = ["range(n)", "range(n)", "reversed(range(n))", "range(1, n)", "range(0, n, 2)"]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def expression(self, depth=2):
        kind = self.random.random() if depth else 1
        if kind < 0.35:
            return self.pick(UNARY).format(self.expression(depth - 1))
        if kind < 0.65:
            return f"({self.expression(depth - 1)} {self.pick('+-*')} {self.expression(depth - 1)})"
        if kind < 0.7:
            other = self.pick([*CARRIES, "w", "rows[t]"])
            return f"({self.pick(CARRIES)} if {self.pick(CONDITIONS)} else {other})"
        if kind < 0.8:
            return f"({self.expression(depth - 1)} {self.pick('+*')} {self.pick(NUMBERS)})"
        leaf = self.pick(self.pick([CARRIES, CARRIES, ROWS, PAST]))
        # Eager mode refuses a gradient if what it has saved is written later.
        return f"{leaf}.clone()" if self.random.random() < 0.7 else leaf

    def statement(self, depth):
        kind, (c, d) = self.random.random(), self.random.sample(CARRIES, 2)
        if kind < 0.15 and depth:
            return f"if {self.pick(CONDITIONS)}:\n{self.block(1, 2, 0)}"
        if kind < 0.25 and depth:
            return f"for k in range({self.pick([2, 3, 14])}):\n{self.block(1, 3, depth - 1)}"
        if kind < 0.55:
            return (
                f"{c} = {self.expression()}.sin(){self.pick([' + 0', ' + 0', '.detach()', ' * 0.9 + ' + c])}"
            )
        return self.pick(WRITES).format(
            c=c, d=d, e=f"({self.expression(1)}.cos() + 0)", n=self.pick(NUMBERS[:2])
        )

    def block(self, least, most, depth):
        lines = (self.statement(depth) for _ in range(self.random.randint(least, most)))
        return textwrap.indent("\n".join(lines), "    ")

    def loop(self):
        end = "    ys.append(a + b)\n    tall.append((c + 0)[..., None] * w.view(9))\n"
        return f"for t in {self.pick(ORDERS)}:\n{self.block(2, 6, 1)}\n{end}"

    def source(self):
        body = f"""
n, k, rows, total = len(x), 0, (x + 0).sin().unbind(0), w.sum()
a, b, c = x[0] + 0, torch.zeros_like(w), w.clone()
out, view, grown = {self.pick(["torch.zeros_like(x)", "(x + 0).cos() + 0"])}, c[1:], x[:1] + 0
ys, before = [w + at for at in range(6)], x.exp()
wide, tall = ((x + 0)[..., None] * w[0].repeat(2)).sin(), []
{self.loop()}"""
        if self.random.random() < 0.3:
            body += f"before = (ys * 2)[-n:]\n{self.loop()}"
        joined = self.pick(
            ["torch.stack(ys)", "torch.cat(ys[::-1], 1)", "ys[-1]", "torch.stack(ys[7::2], 2)"]
        )
        others = self.random.sample(["a", "b", "c", "out", "view", "grown", "total", self.pick(SHRUNK)], 5)
        return "def program(x, w):" + textwrap.indent(f"{body}return {joined}, {', '.join(others)}", "    ")


def verdict(seed):
    """How it went, or an AssertionError with the source."""
    source, scope = Writer(seed).source(), dict(globals())
    exec(source, scope)
    torch.manual_seed(seed)
    args = randn(9 + seed % 5, 3, 3) / 2, randn(3, 3) / 2
    try:
        observed(scope["program"], args)
    except RuntimeError:
        return "not valid"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            fast = assert_matches_eager(scope["program"], *args, calls=2, tolerance=1e-7)
            return "rolled" if loops_in(fast, *args) else "not rolled"
    except CompileError:
        return "refused"
    except Exception as error:
        raise AssertionError(f"seed {seed}:\n{source}\n{error!r}") from error


if __name__ == "__main__":
    first, count, se.config.device = int(sys.argv[1]), int(sys.argv[2]), [*sys.argv, "reference"][3]
    verdicts = Counter()
    for seed in range(first, first + count):
        try:
            verdicts[verdict(seed)] += 1
        except AssertionError as failure:
            verdicts["failed"] += 1
            print(failure)
    print(dict(verdicts))
    sys.exit(verdicts["failed"] > 0)
