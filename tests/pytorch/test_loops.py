"""Loops as people write them. Each must equal eager mode, and roll into loops of the lengths it names."""

import math

import pytest

import scanengine as se
from scanengine.torch import compile
from tests.pytorch.parity import assert_matches_eager, loops_in, randn, torch

nn, F = torch.nn, torch.nn.functional
STEPS = 24
LOOPS = {}
pytestmark = [pytest.mark.usefixtures("torch"), pytest.mark.filterwarnings("error")]


def rolls_into(*trips):
    def enter(fn):
        LOOPS[fn.__name__] = fn, list(trips)
        return fn

    return enter


# Each takes x: [STEPS, 2, 3] and w: [3, 3].


@rolls_into(STEPS)
def appended(x, w):
    h, hs = x.new_zeros(2, 3), []
    for row in x:
        h = torch.tanh(row + h @ w)
        hs.append(h)
    return torch.stack(hs, dim=1), h


@rolls_into(STEPS)
def written_into_a_buffer(x, w):
    x, h = x.transpose(0, 1), torch.zeros(2, 3, dtype=x.dtype)
    out = torch.empty_like(x)
    for t in range(x.shape[1]):
        h = x[:, t].sigmoid() * h + w[0]
        out[:, t] = h
    return out


@rolls_into(STEPS)
def backwards(x, w):
    h, hs = x[0] * 0, []
    for t in reversed(range(len(x))):
        h = x[t] + 0.9 * h @ w
        hs.insert(0, h)
    return torch.stack(hs)


@rolls_into(STEPS - 1)
def advantages(x, w):
    rewards, values = x[..., 0], x[..., 1] * w[0, 0]
    advantage, last = torch.zeros_like(rewards), 0
    for t in reversed(range(len(x))):
        following = 0.0 if t == len(x) - 1 else values[t + 1]
        advantage[t] = last = rewards[t] + 0.99 * following - values[t] + 0.95 * last
    return advantage


@rolls_into(STEPS - 4)
def reading_its_own_buffer(x, w):
    out = x.clone()
    for t in range(2, len(x)):
        out[t] = out[t] + 0.5 * out[t - 1].clone() @ w - 0.2 * out[t - 2]
    return out


@rolls_into(STEPS)
def seasonal(x, w):
    seasons, level = list(x[:7] * w[0]), x[0]
    for row in x:
        level = 0.5 * level + 0.5 * (row - seasons[-7])
        seasons.append(0.3 * (row - level) + 0.7 * seasons[-7])
    return torch.stack(seasons), level


@rolls_into(STEPS)
def changing_numbers(x, w):
    h = x[0]
    for t, row in enumerate(x):
        h = h * math.cos(t) + (row @ w) / (t + 1) + t + torch.tensor(t * 0.1) + torch.full((3,), t**2 / 500)
    return h


@rolls_into(STEPS)
def with_a_schedule(x, w):
    betas = torch.linspace(0.01, 0.2, STEPS, dtype=x.dtype)
    h, order = x[0], [(7 * t) % STEPS for t in range(STEPS)]
    for t, at in zip(torch.arange(STEPS), order, strict=True):
        h = (1 - betas[t]).sqrt() * h + float(betas[t]) * torch.sin(x[at] @ w)
    return h


@rolls_into(STEPS, 20)
def with_substeps(x, w):
    h, hs = x[0], []
    for row in x:
        drive = row @ w
        for k in range(20):
            h = h + 0.05 * (torch.tanh(h + drive) - h * (k / 20))
        hs.append(h)
    return torch.stack(hs)


@rolls_into(3, 8)
def truncated_in_chunks(x, w):
    h, hs = x[0], []
    for chunk in x.split(8):
        h = h.detach()
        for row in chunk:
            for _ in range(2):
                h = torch.tanh(row + h @ w) * 0.9 + 0.1
            hs.append(h)
    return torch.stack(hs)


@rolls_into(6)
def detached_now_and_then(x, w):
    h, total = x[0], torch.zeros((), dtype=x.dtype)
    for t in range(len(x)):
        if t % 4 == 0:
            h = h.detach()
        h = torch.tanh(x[t] + h @ w)
        total = total + h.square().mean()
    return total


@rolls_into(STEPS, STEPS)
def forward_then_backward(x, w):
    h, filtered = x[0], []
    for row in x:
        filtered.append(h := torch.tanh(row + h @ w))
    smoothed = []
    for each in reversed(filtered):
        smoothed.append(h := 0.5 * h + each)
    return torch.stack(smoothed[::-1])


@rolls_into(*[STEPS - 1] * 3)
def warped(x, w):
    cost = (x[:, 0] @ w @ x[:, 1].T).square()
    table = torch.full((STEPS + 1, STEPS + 1), 1e3, dtype=x.dtype)
    table[0, 0] = 0
    for i in range(1, STEPS + 1):
        for j in range(1, STEPS + 1):
            before = torch.stack([table[i - 1, j], table[i, j - 1], table[i - 1, j - 1]])
            table[i, j] = cost[i - 1, j - 1] - torch.logsumexp(-before, 0)
    return table[-1, -1]


@rolls_into(STEPS)
def sliding_its_own_forecasts(x, w):
    window, forecasts = x[:3].permute(1, 2, 0), []
    for _ in range(STEPS):
        y = torch.tanh(window @ w[:, :1])
        forecasts.append(y)
        window = torch.cat([window[..., 1:], y], dim=-1)
    return torch.cat(forecasts, dim=-1)


@rolls_into(STEPS - 2)
def growing_its_own_output(x, w):
    out = x[:2]
    for _ in range(STEPS):
        out = torch.cat([out, torch.tanh(out[-1] @ w - out[-2])[None]])
    return out


@rolls_into(STEPS)
def greedy(x, w):
    token, scores, tokens = torch.zeros(2, dtype=torch.long), [], []
    for row in x:
        logits = F.log_softmax(F.embedding(token, w) + row + F.one_hot(token, 3), dim=-1)
        best, token = logits.max(dim=-1)
        scores.append(best)
        tokens.append(token)
    return torch.stack(scores), torch.stack(tokens)


@rolls_into(STEPS - 1, STEPS - 1)
def viterbi(x, w):
    score, pointers = x[0, 0], []
    for t in range(1, len(x)):
        score, best = (score[:, None] + w + x[t, 0]).max(0)
        pointers.append(best)
    path = [score.argmax()]
    for best in reversed(pointers):
        path.append(best[path[-1]])
    return score.max(), torch.stack(path[::-1])


@rolls_into(STEPS)
def in_place(x, w):
    h, out = torch.zeros(2, 3, dtype=x.dtype), torch.zeros_like(x)
    for t in range(len(x)):
        h *= 0.9
        h[:, :2] += (x[t] @ w)[:, 1:]
        h.T[2].add_(x[t, :, 0], alpha=2)
        out[t] += h
        h[h > 1] = 0
    return out, h


@rolls_into(STEPS)
def written_into_its_argument(x, w):
    h = torch.zeros(2, 3, dtype=x.dtype)
    for t in range(len(x)):
        h = torch.sin(h @ w + x[t])
        x[t] = h
    return x[3:]


@rolls_into(STEPS)
def straight_through(x, w):
    h = x[0]
    for row in x:
        h = row + h @ w
        with torch.no_grad():
            h.clamp_(-1, 1)
            scale = h.abs().mean()
        h = h * scale + (h.round() - h).detach()
    return h


@rolls_into(STEPS - 2)
def over_a_window(x, w):
    h = x[0]
    for t in range(len(x) - 2):
        h = 0.5 * h + (x[t : t + 3] * w[:, None]).sum(0)
    return h


@rolls_into(STEPS // 4)
def over_chunks(x, w):
    h, out = x[0], torch.zeros_like(x)
    for start in range(0, len(x), 4):
        out[start : start + 4] = y = x[start : start + 4].cumsum(0) + h @ w
        h = y[-1].tanh()
    return out


@rolls_into(STEPS - 2)
def attending_to_the_past(x, w):
    h = x[0]
    for t in range(2, len(x)):
        weights = (x[:t] * (h @ w)).sum(-1, keepdim=True).softmax(0)
        h = (weights * x[:t]).sum(0)
    return h


@rolls_into(STEPS)
def kalman(x, w):
    mean, covariance, total = x[0, 0], torch.eye(3, dtype=x.dtype), x.new_zeros(())
    for y in x[:, 0]:
        mean, covariance = w @ mean, w @ covariance @ w.T + torch.eye(3)
        spread, error = covariance + torch.eye(3), y - mean
        gain = torch.linalg.solve(spread, covariance).T
        total = total + error @ torch.linalg.inv(spread) @ error + torch.logdet(spread)
        mean, covariance = mean + gain @ error, covariance - gain @ covariance
    return total


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, width):
        ctx.save_for_backward(v)
        ctx.width = width
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, g):
        return g / (1 + ctx.width * ctx.saved_tensors[0].abs()) ** 2, None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, g):
        return -g.clamp(-0.1, 0.1)


spike = Spike.apply


@rolls_into(STEPS)
def with_functions(x, w):
    v, spikes = Reversed.apply(x[0]), []
    for t, row in enumerate(x):
        v = 0.9 * Reversed.apply(v) + row @ w
        spikes.append(fired := spike(v - 1, 1 + t / 10))
        v = v - fired
    return spike(torch.stack(spikes).sum(0) - 2, 1)


@rolls_into(STEPS)
def among_other_operations(x, w):
    x = torch.fft.irfft(torch.fft.rfft(x, dim=0) * 0.5, dim=0)
    h, hs = x[0], []
    for row in x:
        hs.append(h := torch.tanh(row + h @ w))
    return F.max_pool1d(torch.stack(hs, -1), 2).median(-1).values


@rolls_into(STEPS)
def with_an_invariant_that_only_pytorch_has(x, w):
    h = x[0]
    for row in x:
        h = torch.tanh(row + h @ torch.linalg.qr(w)[0] * torch.linspace(0, 1, 3))
    return h


@rolls_into(STEPS - 2)
def attending_to_its_own_outputs(x, w):
    keys, values, y = [], x[:1], x[0]
    for _ in range(STEPS):
        keys.append(y @ w)
        weights = (torch.stack(keys) * y).sum(-1, keepdim=True).softmax(0)
        y = (weights * values).sum(0).tanh() + y / 2
        values = torch.cat([values, y[None]])
    return values


@rolls_into(STEPS - 4)
def substituting_forward(x, w):
    a = (x[:, 0] @ w @ x[:, 1].T).tril(-1) / 9
    for i in range(1, STEPS):
        a[i, :i] = a[i, :i] + (a[i, :, None].clone() * a[:, :i].clone()).sum(0)
    return a


@rolls_into(STEPS)
def selective(x, w):
    x, a, h, hs = x.transpose(0, 1).repeat(1, 1, 2), w.repeat(2, 2), x.new_zeros(2, 6, 6), []
    decay, drive = torch.exp(-x[..., None].square() * a.abs()), x[..., None] * (x @ a)[:, :, None] * 0.5
    for t in range(STEPS):
        hs.append(h := decay[:, t] * h + drive[:, t])
    return torch.stack(hs, 1) @ (x @ a).sin()[..., None]


@rolls_into(STEPS)
def selective_backwards(x, w):
    x, a, h, hs = x.repeat(1, 1, 2), w.repeat(2, 2), x.new_zeros(2, 6, 6), []
    drive = x[..., None].expand(-1, -1, -1, 6) * a
    for t in reversed(range(STEPS)):
        hs.append(h := 0.9 * h + drive[t])
    return (torch.stack(hs, 2).tanh() * (x @ a).transpose(0, 1)[:, None]).mean(-1), h


@rolls_into(STEPS)
def linear_recurrent_unit(x, w):
    pole, drive = torch.exp(-w[0].exp() + 1j * w[1]), x.to(torch.complex128) @ torch.complex(w, w.T)
    h, hs = torch.zeros_like(drive[0]), []
    for t in range(STEPS):
        hs.append(h := pole * h + drive[t])
    return (torch.stack(hs) @ (w * (1 - 2j))).real, torch.view_as_real(h.sqrt())


@rolls_into(STEPS)
def rotating(x, w):
    h, total = torch.complex(x[0], x[1]), x.new_zeros(())
    for t, row in enumerate(x):
        h = (h * torch.polar(row.sigmoid(), row) - row) / (2 + h.conj() * 0.1j) + complex(0.1, t / 9)
        h = h @ torch.view_as_complex(w[..., None].repeat(1, 1, 2)) / 2 + (1j * h.imag).exp().mean(0)
        total = total + (h * (row > 0)).abs().sum() + (row - h.flip(0).detach()).imag[0, 0]
    return total


@rolls_into(STEPS)
def with_a_distribution(x, w):
    mean, covariance, total = x[0, 0], torch.eye(3, dtype=x.dtype), x.new_zeros(())
    for row in x:
        mean, covariance = w @ mean + row[1], w @ covariance @ w.T + torch.eye(3)
        total = total + torch.distributions.MultivariateNormal(mean, covariance).log_prob(row[0])
    return total


@pytest.mark.parametrize("name", ["selective", "selective_backwards"])
def test_the_large_arrays_round_a_loop_are_never_made(name):
    fast = compile(LOOPS[name][0])
    fast(randn(STEPS, 2, 3), randn(3, 3))
    [plan] = fast._plans.values()
    made = [y for part in plan.parts for each in getattr(part, "statements", [part]) for y in each.results]
    assert max(math.prod(y.shape) for y in made) < STEPS * 2 * 6 * 6


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_rolled_and_equals_eager_mode(name):
    (fn, trips), args = LOOPS[name], (randn(STEPS, 2, 3), randn(3, 3) / 3)
    assert loops_in(assert_matches_eager(fn, *args), *args) == trips


@pytest.mark.parametrize("name", ["in_place", "with_functions", "changing_numbers", "truncated_in_chunks"])
def test_generated_code_equals_eager_mode(name):
    with se.config.change(device="cpu"):
        assert_matches_eager(LOOPS[name][0], randn(STEPS, 2, 3), randn(3, 3) / 3, calls=2)


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([nn.LSTMCell(3, 3), nn.LSTMCell(3, 3), nn.LSTMCell(3, 3)])
        self.last, self.norm = nn.GRUCell(3, 3), nn.LayerNorm(3)

    def forward(self, x):
        states, h, out = [(x.new_zeros(2, 3),) * 2] * 3, x.new_zeros(2, 3), []
        for row in x.unbind(0):
            for at, cell in enumerate(self.cells):
                states[at] = cell(row, states[at])
                row = states[at][0]
            h = self.norm(self.last(row, h))
            out.append(h.unsqueeze(1))
        return torch.cat(out, 1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.attention = nn.LSTM(3, 3, batch_first=True), nn.MultiheadAttention(3, 1)

    def forward(self, x):
        y, state, out = x[0], (x.new_zeros(1, 2, 3),) * 2, []
        for _ in range(len(x)):
            y, state = self.rnn(y[:, None], state)
            y = self.attention(y.transpose(0, 1), x, x, need_weights=False)[0][0]
            out.append(y)
        return torch.stack(out)


class Normalised(nn.Module):
    """It leaves tensors in a buffer, in an attribute and in a list."""

    def __init__(self):
        super().__init__()
        self.norm, self.into = nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.h, self.extremes = None, [None, None]

    def forward(self, x):
        self.h = x.new_zeros(2, 3) if self.h is None else self.h.detach()
        for row in x:
            self.h = nn.Tanh()(self.norm(self.into(row) + self.h))
        self.extremes[1] = self.h.max()
        return self.h


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates, self.norm = nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4)

    def forward(self, x):
        h = x.new_zeros(1, 2, 2, 3)
        for frame in x[:, None, None]:
            gate, new = self.norm(self.gates(torch.cat([frame, h], 1))).chunk(2, 1)
            h = torch.lerp(h, new.tanh(), gate.sigmoid())
        return h


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(randn(3, 3) / 3 for _ in range(4))

    def forward(self, x):
        for w in self.weights:
            x = appended(x, w)[0].transpose(0, 1)
        return x


@pytest.mark.parametrize(
    ("kind", "loops"), [(Stacked, 1), (Decoder, 1), (Normalised, 1), (Convolutional, 1), (Layers, 4)]
)
def test_a_module_is_rolled_and_equals_eager_mode(kind, loops):
    x = randn(8, 2, 3)
    assert loops_in(assert_matches_eager(kind().double(), x, calls=3, tolerance=1e-7), x) == [8] * loops


@pytest.mark.parametrize("constant", ["h + row", "torch.complex(row, row)", "h.conj() * 1", "h.abs()"])
def test_complex_arithmetic_under_no_grad_has_no_gradient(constant):
    without_gradient = torch.no_grad()(eval(f"lambda h, row: {constant}"))

    def run(x):
        h = torch.complex(x[0], x[1])
        for row in x:
            h = h * without_gradient(h, row) * 0.3 + row
        return h.abs()

    assert loops_in(assert_matches_eager(run, x := randn(6, 2)), x)
