import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, signal, special, stats

import scanengine as se
from tests.numeric import assert_close, draw, numeric_grads

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def lines_of(capsys):
    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def figures(lines):
    return [float(line.split()[-1]) for line in lines]


def test_the_kalman_filter_reproduces_the_published_variances(lines_of, device):
    fit, observation, level = figures(lines_of("kalman.py"))
    assert fit == pytest.approx(-632.5456, abs=1e-4)
    assert observation == pytest.approx(15099, abs=1)
    assert level == pytest.approx(1469.1, abs=0.2)


def test_the_hmm_recovers_the_model_that_it_sampled(lines_of):
    _, six, keep, decoded = figures(lines_of("hmm.py"))
    assert six == pytest.approx(0.7, abs=0.04)
    assert keep == pytest.approx(0.95, abs=0.02)
    assert decoded > 0.85


def test_the_decoder_finishes_each_saying_and_stops(lines_of):
    assert lines_of("greedy_decoder.py") == ["look before you leap.", "haste makes waste.", "time flies."]


@pytest.fixture
def example():
    return lambda name: SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def test_the_garch_fit_and_its_errors_are_those_of_scipy_by_differences(example):
    garch = example("garch")
    returns = garch.simulate(4000)

    def fit(parameters):
        omega, alpha, beta, df = parameters
        later, _ = signal.lfilter(
            [1], [1, -beta], omega + alpha * returns[:-1] ** 2, zi=[beta * returns.var()]
        )
        return stats.t.logpdf(returns, df, scale=np.sqrt(np.r_[returns.var(), later] * (df - 2) / df)).sum()

    found, errors = garch.estimate(returns)
    best = optimize.minimize(lambda x: -fit(x), [*garch.TRUTH.values()], method="Nelder-Mead", tol=1e-7)
    hessian = [
        numeric_grads(lambda x, at=at: numeric_grads(fit, x, eps=1e-4)[0][at], found, eps=1e-4)[0]
        for at in range(4)
    ]
    assert_allclose(found, best.x, rtol=1e-4)
    assert_allclose(errors, np.sqrt(np.diag(np.linalg.inv(np.negative(hessian)))), rtol=1e-2)
    assert (abs(found - [*garch.TRUTH.values()]) < 3 * errors).all()


def test_the_particle_filter_agrees_with_the_exact_one(example):
    model = example("particle_filter")
    flow, h, q = model.read_flow(), model.OBSERVATION_VARIANCE, model.LEVEL_VARIANCE
    levels, doubt = [flow[0]], h
    for observed in flow[1:]:
        gain = (doubt + q) / (doubt + q + h)
        levels, doubt = [*levels, levels[-1] + gain * (observed - levels[-1])], gain * h
    fits, found = model.filters(flow)
    assert len(set(fits)) == model.FILTERS
    assert fits.mean() == pytest.approx(-632.5456, abs=0.3)
    assert_allclose(found.mean(0), levels[1:], atol=8)  # the level itself is uncertain by 64


def test_beam_search_finds_what_python_lists_do(example):
    model = example("beam_search")
    weights = model.new_weights()

    def extensions(score, text, h):
        if text[-1] == model.END:
            return [(score, [*text, model.END], h)]
        h = np.tanh(weights["embedding"][text[-1]] + h @ weights["hidden"])
        gains = special.log_softmax(h @ weights["output"])
        return [(score + gain, [*text, token], h) for token, gain in enumerate(gains)]

    prompts = np.arange(model.TOKENS)
    for prompt, text, score in zip(prompts, *model.decode_all(weights, prompts, 5), strict=True):
        beams = [(0, [prompt], np.zeros(model.WIDTH))]
        for _ in range(model.LONGEST):
            beams = sorted((new for old in beams for new in extensions(*old)), key=lambda x: -x[0])[:5]
        assert (score, [prompt, *text]) == (pytest.approx(beams[0][0]), beams[0][1])


def test_the_spiking_network_learns_by_the_gradient_that_is_derived_by_hand(example, capsys):
    model, rng = example("spiking"), np.random.default_rng(2)
    weights, (spikes, labels) = model.new_weights(rng), model.samples(rng, 64)
    voltage, excesses = 0, []
    for arriving in spikes.swapaxes(0, 1):
        voltage = model.LEAK * voltage + arriving @ weights["in"]
        excesses.append(voltage - 1)
        voltage = voltage - (voltage > 1)
    rates = np.mean(np.greater(excesses, 0), 0)
    to_logits = (special.softmax(rates @ weights["out"], 1) - np.eye(model.CLASSES)[labels]) / len(labels)
    to_voltage, to_weights = 0, 0
    for t in reversed(range(model.STEPS)):
        to_fired = to_logits @ weights["out"].T / model.STEPS - to_voltage
        to_voltage = to_voltage + to_fired / (1 + model.SHARPNESS * abs(excesses[t])) ** 2
        to_weights, to_voltage = to_weights + spikes[:, t].T @ to_voltage, model.LEAK * to_voltage

    gradient, _ = model.gradient_and_accuracy(weights, spikes, labels)
    assert_close([gradient["in"], gradient["out"]], [to_weights, rates.T @ to_logits], 1e-12)
    model.main()
    assert figures([capsys.readouterr().out]) > [0.95]


def test_the_mamba_block_computes_what_numpy_does_in_a_loop(example):
    with se.config.change(floatX="float64"):
        block = example("mamba").MambaBlock(4)
    p, [x] = block.state_dict(), draw(0, (2, 6, 4))
    normed = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * p["norm.weight"]
    u, gate = np.split(normed @ p["widen.weight"].T, 2, -1)
    padded = np.pad(u, [(0, 0), (2, 0), (0, 0)])
    u = p["filter.bias"] + sum(padded[:, k : k + 6] * p["filter.weight"][:, 0, k] for k in range(3))
    u, h, ys = u * special.expit(u), 0, []
    for u_t in u.swapaxes(0, 1):
        pace, write, read = np.split(u_t @ p["select.weight"].T, [2, 6], -1)
        delta = np.logaddexp(0, pace @ p["pace.weight"].T + p["pace.bias"])[..., None]
        h = np.exp(-delta * np.exp(p["log_decay"])) * h + delta * u_t[..., None] * write[:, None]
        ys.append(np.einsum("bdn,bn->bd", h, read) + p["skip"] * u_t)
    assert_close(
        [block(x)], [x + (np.stack(ys, 1) * gate * special.expit(gate)) @ p["narrow.weight"].T], 1e-12
    )


@pytest.mark.slow
def test_the_mamba_block_learns_to_recall_the_marked_token(lines_of):
    assert figures(lines_of("mamba.py")) > [0.95]
