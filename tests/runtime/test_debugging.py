"""The debug modes: high verbosity, strict_dims, check_finite, profile, debugprint, the optimiser."""

import inspect
import io
import re

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T


def this_line():
    return inspect.currentframe().f_back.f_lineno


def message_of(kind, action, *args):
    with pytest.raises(kind) as caught:
        action(*args)
    return str(caught.value)


def section(message, title):
    """The lines under the one heading that starts with `title`."""
    [body] = [part.splitlines()[1:] for part in message.split("\n\n")[1:] if part.startswith(title)]
    return [line.strip() for line in body]


@pytest.fixture
def on_the_reference(_defaults):
    with se.config.change(device="reference"):
        yield


# High verbosity.


def walker(*, by_floats):
    """At step 2 it cuts two elements where three are needed."""
    x, hops = T.matrix("x"), T.vector("hops", "float32" if by_floats else "int64")
    w = se.shared(np.arange(12, dtype="float32").reshape(6, 2), name="w")

    def step(x_t, hop, at, h):
        y = T.dot(x_t + h, w[at : at + 3, 0])
        return at + hop.astype("int64"), h + T.minimum(y, 10)

    (_, hs), _ = se.scan(step, [x, hops], [T.zeros((), "int64"), T.zeros(3)], name="walk")
    return se.function([x, hops], hs), (np.ones((4, 3), "float32"), [1, 3, 0, 0])


@pytest.mark.parametrize("by_floats", [False, True])
def test_high_verbosity_adds_the_operands_the_step_and_the_storage(by_floats, device):
    f, args = walker(by_floats=by_floats)
    brief = message_of(se.ShapeError, f, *args)
    with se.config.change(exception_verbosity="high"):
        message = message_of(se.ShapeError, f, *args)
    assert message.startswith(brief + "\n\n") and "\n\n" not in brief
    created = section(message, "created at")
    assert created[-1] == "y = T.dot(x_t + h, w[at : at + 3, 0])"
    assert any("pluggy" in line for line in created)
    assert section(message, "operands") == [
        "`x_t + h`: float32, shape (3,), strides (4,), values [17.0, 17.0, 17.0]",
        "`w[at : at + 3, 0]`: float32, shape (2,), strides (8,), values [8.0, 10.0]",
    ]
    assert [line.split(" at ")[0] for line in section(message, "the result is used by")] == [
        "`T.minimum(y, 10)`"
    ]
    assert any(re.match(r"--> .* = matmul", line) for line in section(message, "the step of scan `walk`"))
    storage = section(message, "storage map")
    assert [line.split()[:6] for line in storage if line.startswith("w ")] == [
        ["w", "float32", "(6,", "2)", "48", "bytes"]
    ]
    assert storage[0] == f"arguments: {64 if by_floats else 80} bytes in 2 arrays"
    assert any(line.startswith("buffers:") for line in storage) == by_floats
    assert by_floats or (storage[-1], f.stats.launches) == ("total: 128 bytes in 3 arrays", 0)


def test_verbosity_is_kept_from_when_the_function_was_made(on_the_reference):
    with se.config.change(exception_verbosity="high"):
        f, args = walker(by_floats=False)
    assert "\nstorage map:" in message_of(se.ShapeError, f, *args)
    assert "\nstorage map:" in message_of(se.ShapeError, f, args[0][0], args[1])


def test_high_verbosity_replays_nested_loops(on_the_reference):
    ids = T.matrix("ids", "int64")

    def outer(row, total):
        sums, _ = se.scan(lambda i, h: h + (h * T.ones(2))[i], [row], [total])
        return sums[-1]

    f = se.function([ids], se.scan(outer, [ids], [T.ones(())])[0])
    with se.config.change(exception_verbosity="high"):
        message = message_of(se.ShapeError, f, [[0, 1, 0], [1, 0, 2]])
    assert section(message, "operands")[0].endswith("values [32.0, 32.0]")


def test_high_verbosity_while_building_shows_the_graph_so_far():
    x, w = T.tensor("x", shape=("B", 4)), se.shared(np.ones((5, 3), "float32"), name="w")
    with se.config.change(exception_verbosity="high"):
        message = message_of(se.ShapeError, T.dot, T.tanh(x), w)
    assert section(message, "operands")[0] == "operand 1: float32, shape (B, 4), not computed"
    assert section(message, "operands")[1].startswith(
        "`w`: float32, shape (5, 3), strides (12, 4), values [1.0,"
    )
    assert section(message, "the graph so far")[-1] == "--> gemm(%1, w)"
    assert section(message, "storage map")[-1] == "total: 60 bytes in 1 array"


def test_out_of_memory_is_reported_at_its_line(device):
    n, calls = T.scalar("n", "int64"), se.shared(0, name="calls")
    huge, line = T.exp(T.ones((n, n), "float32")), this_line()
    f = se.function([n], huge, updates={calls: calls + 1})
    with pytest.raises(MemoryError) as caught:
        f(2**28)
    assert type(caught.value) is MemoryError
    assert f"on {device}: cannot allocate {2**58:,} bytes (256.0 PiB)" in str(caught.value)
    assert f"test_debugging.py:{line}" in str(caught.value) and "storage map" not in str(caught.value)
    with se.config.change(exception_verbosity="high"):
        message = message_of(MemoryError, f, 2**28)
    assert any(f"{2**58:,} bytes  test_debugging.py:{line}" in row for row in section(message, "storage map"))
    assert any(row.startswith("-->") for row in section(message, "the graph"))
    assert (f(2).shape, calls.get_value()) == ((2, 2), 1)


# strict_dims.

NAMED = {"h": ("B", "H"), "mask": ("B",), "w": ("H", "B"), "x": ("T", "B", "I"), "y": ("S", "B")}


def named():
    return {name: T.tensor(name, shape=shape) for name, shape in NAMED.items()}


EQUATIONS = {
    "broadcast": lambda h, mask, **_: h * mask,
    "product": lambda h, w, **_: h @ w.T,
    "join": lambda h, w, **_: T.concatenate([h, w]),
    "state": lambda h, **_: se.scan(lambda s: s.T, None, [h], n_steps=2)[0],
    "fill": lambda h, mask, **_: T.set_subtensor(h[0], mask),
    "sequences": lambda x, y, **_: se.scan(lambda a, b: a.sum() + b.sum(), [x, y])[0],
    "branch": lambda h, mask, **_: se.ifelse(h.sum() > 99, h * mask, h),
    "after a free dim": lambda h, mask, **_: (h + T.zeros_like(h[0] + h[0])) * mask,
}


@pytest.mark.parametrize("equation", EQUATIONS.values(), ids=EQUATIONS)
def test_strict_dims_refuses_names_that_only_happen_to_agree(equation, on_the_reference):
    inputs = named()
    result = equation(**inputs)
    lenient = se.function(list(inputs.values()), result, on_unused_input="ignore")
    lenient(*(np.ones((3,) * len(shape), "float32") for shape in NAMED.values()))
    with se.config.change(strict_dims=True):
        with pytest.raises(se.ShapeError) as when_made:
            se.function(list(inputs.values()), result, on_unused_input="ignore")
        with pytest.raises(se.ShapeError) as when_built:
            equation(**inputs)
    for error in (when_made.value, when_built.value):
        assert (error.code, error.phase) == ("S018", "build")


def test_strict_dims_allows_one_name_no_name_and_a_renaming(on_the_reference):
    with se.config.change(strict_dims=True):
        h, mask, free = T.tensor("h", shape=("B", "H")), T.tensor("mask", shape=("B",)), T.vector("free")
        result = h * mask[:, None] + free + T.specify_shape(mask, (h.shape[1],))
        f = se.function([h, mask, free], result)
    np.testing.assert_array_equal(f([[1, 1], [1, 1]], [2, 3], [10, 20]), [[14, 25], [15, 26]])


@pytest.mark.parametrize(("when_built", "when_made"), [(True, False), (False, True)])
def test_strict_dims_refuses_sequences_of_unequal_length(when_built, when_made, on_the_reference):
    a, b = T.vector("a"), T.vector("b")
    with se.config.change(strict_dims=when_built):
        sums, _ = se.scan(T.add, [a, b])
    with se.config.change(strict_dims=when_made):
        f = se.function([a, b], sums)
    assert f([1, 2], [3, 4]).tolist() == [4, 6]
    assert "[S017]" in message_of(se.ShapeError, f, [1, 2, 3], [3, 4])


# check_finite.


def checked(*args, **kwargs):
    with se.config.change(check_finite=True):
        return se.function(*args, **kwargs)


def test_check_finite_names_the_line_and_step_of_the_first_nan(device):
    x, calls, lines = T.matrix("x"), se.shared(0), []

    def step(x_t, h):
        drive = T.log(x_t)
        lines.append(this_line() - 1)
        return T.sqrt(h + drive)

    hs, _ = se.scan(step, [x], [T.ones(2)], name="rnn")
    f = checked([x], hs, updates={calls: calls + 1})
    message = message_of(FloatingPointError, f, [[1, 2], [3, 4], [5, -6], [-7, 8]])
    assert "`T.log(x_t)` made a NaN" in message
    assert f"test_debugging.py:{lines[0]}, step 2 of 4 in scan `rnn`; in the forward pass" in message
    assert "`T.log(x_t)` made an infinity" in message_of(
        FloatingPointError, f, [[1, 2], [3, 4], [5, 6], [0, 8]]
    )
    assert "`T.sqrt(h + drive)` made a NaN" in message_of(
        FloatingPointError, f, [[1, 2], [1e-9, 4], [-5, 6], [7, 8]]
    )
    assert calls.get_value() == 0
    np.testing.assert_allclose(f(np.ones((4, 2), "float32")), 1)
    assert np.isnan(f([[1, 1], [np.nan, np.inf], [1, 1], [1, 1]])).sum() == 3


@pytest.mark.parametrize(
    "options", [{}, {"truncate_gradient": 4}, {"checkpoint": 2}, {"go_backwards": True}], ids=str
)
def test_check_finite_names_the_forward_step_in_a_backward_pass(options, on_the_reference):
    x = T.vector("x")
    hs, _ = se.scan(lambda x_t, h: h + T.sqrt(x_t), [x], [T.zeros(())], name="rnn", **options)
    message = message_of(FloatingPointError, checked([x], se.grad(hs.sum(), x)), [1, 1, 1, 1, 1, 0, 1])
    step = 1 if options.get("go_backwards") else 5
    assert "the gradient of `T.sqrt(x_t)` made an infinity" in message
    assert f"step {step} of 7 in scan `rnn`; in the backward pass" in message


def test_check_finite_is_silent_about_infinities_given_or_deliberate(on_the_reference):
    x = T.matrix("x")
    masked = T.where(x > 5, -np.inf, x)
    cost = T.logsumexp(masked, axis=1)[0] + T.log_softmax(x[0])[0] + T.logaddexp(x, x)[0, 0] + x.max()
    outputs = [cost, se.grad(cost, x), T.logsumexp(x[:, :0], axis=1), T.softmax(x[:1]), x * 2]
    data = np.float32([[1, -np.inf, 9], [-np.inf] * 3, [3e38 / 2, -3e38 / 2, 0]])
    plain = se.function([x], outputs)(data)
    for found, expected in zip(checked([x], outputs)(data), plain, strict=True):
        np.testing.assert_array_equal(found, expected)


BIG = 3e38
SPOILERS = {
    "beside a NaN that was given": (T.log, [np.nan, -1], "a NaN"),
    "beside an infinity that was given": (T.exp, [-np.inf, 1000], "an infinity"),
    "from infinities": (lambda x: x - x, [np.inf, 1], "a NaN"),
    "sum": (T.sum, [BIG, BIG], "an infinity"),
    "running sum": (T.cumsum, [BIG, BIG], "an infinity"),
    "product": (lambda x: x @ x, [1e20, 1], "an infinity"),
    "cast": (lambda x: x.astype("float16"), [1e6, 1], "an infinity"),
    "scatter": (lambda x: T.inc_subtensor(x[[0, 0]], x), [BIG, BIG], "an infinity"),
    "softmax of nothing": (T.softmax, [-np.inf, -np.inf], "a NaN"),
    "squashed later": (lambda x: T.tanh(1 / x), [0, 1], "an infinity"),
    "branch taken": (lambda x: se.ifelse(x[0] < 0, T.log(x), x), [-1, 1], "a NaN"),
    "branch not taken": (lambda x: se.ifelse(x[0] > 0, T.log(x), x), [-1, 1], None),
    "NaN passed along": (lambda x: T.exp(x) @ x + x.sum(), [np.nan, 1], None),
    "overflow inside softmax": (T.softmax, [BIG, -BIG], None),
    "inside a draw": (lambda x: se.RandomStream(0).binomial(50, x), [0, 1], None),
    "inside a solver": (lambda x: T.linalg.cholesky(T.diag(x)), [1, -1], "a NaN"),
    "stable softplus": (lambda x: se.grad(T.softplus(x).sum(), x), [1e30, -1e30], None),
}


@pytest.mark.parametrize(("operation", "data", "made"), SPOILERS.values(), ids=SPOILERS)
def test_check_finite_fires_exactly_where_a_number_is_spoiled(operation, data, made, on_the_reference):
    x = T.vector("x")
    f = checked([x], operation(x))
    if made:
        assert f"made {made}" in message_of(FloatingPointError, f, data)
    else:
        np.testing.assert_array_equal(f(data), se.function([x], operation(x))(data))


def test_check_finite_in_nested_loops_and_updates(on_the_reference):
    x, total = T.matrix("x"), se.shared(np.float32(0))
    ys, _ = se.map(lambda row: se.map(T.log, [row], name="inner")[0], [x], name="outer")
    f = checked([x], updates={total: total / ys.sum()})
    message = message_of(FloatingPointError, f, [[1, 2, 3], [4, 5, -6]])
    assert "step 1 of 2 in scan `outer`, step 2 of 3 in scan `inner`" in message
    assert "`total / ys.sum()` made a NaN" in message_of(FloatingPointError, f, [[1, 1]])


def test_check_finite_waits_for_the_guard_of_a_size(device):
    x = T.vector("x")
    f = checked([x], T.log(x[: T.argmax(x)] * T.ones(3)))
    assert "[S001]" in message_of(se.ShapeError, f, [-1, -1, 2, 0])


# profile.


def test_profile_gives_time_by_line(device):
    x, w, lines = T.matrix("x"), se.shared(np.eye(32, dtype="float32")), []

    def step(x_t, h):
        lines.append(this_line() + 1)
        return T.tanh(x_t + h @ w)

    hs, _ = se.scan(step, [x], [T.zeros(32)])
    with se.config.change(profile=True):
        f = se.function([x], se.grad(hs[-1].sum(), w))
    data = np.ones((20, 32), "float32")
    f(data)
    first = f.profile.seconds
    f(data)
    [line] = [each for each in f.profile.lines if each.line == lines[0]]
    assert (line.filename, line.source) == (__file__, "return T.tanh(x_t + h @ w)")
    assert line.forward > 0 and line.backward > 0
    assert f.profile.calls == 2 and f.profile.seconds > first > 0
    assert re.search(rf"% .* test_debugging.py:{lines[0]} +return T.tanh", str(f.profile))
    assert [each.seconds for each in f.profile.lines] == sorted(
        (each.seconds for each in f.profile.lines), reverse=True
    )
    f.profile.reset()
    assert (f.profile.calls, f.profile.lines) == (0, [])
    assert se.function([x], x).profile is None


# debugprint.


def test_debugprint_indents_nested_loops():
    x = T.tensor("x", shape=("T", 3))

    def outer(row):
        sums, _ = se.scan(lambda v, s: (s + v, se.until(s > 1)), [row], [T.zeros(())], name="inner")
        return sums[-1]

    text = se.debugprint(se.map(outer, [x], name="outer")[0], file="str", origins=False)
    assert text.splitlines() == [
        "x: float32[T, 3] = input",
        "scan `outer`, T steps:",
        "    x.2: float32[3] = row of x",
        "    scan `inner`, at most 3 steps:",
        "        x.3: float32[] = row of x.2",
        "        s: float32[] = state, at first 0.0",
        "        %1: float32[] = add(s, x.3)",
        "        %2: bool[] = less(1.0, s)",
        "        next s = %1",
        "        until %2",
        "    %3: int64[] = steps run",
        "    %4: float32[%3] = every %1",
        "    %5: float32[] = gather(%4, -1)",
        "%6: float32[T] = every %5",
        "return %6",
    ]


def test_debugprint_takes_lists_dicts_functions_and_files(capsys):
    x, w = T.vector("x"), se.shared(np.float32(2), name="w")
    y, line = T.exp(x), this_line()
    assert se.debugprint([y, x]) is None
    printed = capsys.readouterr().out
    assert re.search(rf"%1: float32\[\?1\] = exp\(x\) +# test_debugging.py:{line}\nreturn %1, x\n$", printed)
    se.debugprint({"y": y, "x": x}, file=(file := io.StringIO()))
    assert file.getvalue() == printed
    f = se.function([x], y, updates={w: w * w})
    assert se.debugprint(f, file="str").endswith("update w = %2\nreturn %1")
    with pytest.raises(TypeError, match="debugprint takes variables"):
        se.debugprint(3)


def test_debugprint_of_a_jit_function_is_its_last_trace():
    f = se.jit(T.exp, device="reference")
    with pytest.raises(ValueError, match="until it has been called"):
        se.debugprint(f)
    f(np.ones(2))
    assert "%1: float64[?1] = exp(" in se.debugprint(f, file="str")


def test_debugprint_of_a_deep_graph():
    y = T.vector("x")
    for _ in range(1500):
        y = T.exp(y)
    assert len(se.debugprint(y, file="str").splitlines()) == 1502


# The optimiser's levels, and explain.


def embedding_rnn(**settings):
    ids = T.matrix("ids", "int64")
    random = np.random.default_rng(0)
    table, w, u = (se.shared(random.uniform(-1, 1, shape)) for shape in [(5, 4), (4, 6), (6, 6)])

    def step(id_t, h):
        h = T.tanh(table[id_t] @ w + h @ u)
        return h + table[T.argmax(h[0])].sum() * 1e-3

    hs, _ = se.scan(step, [ids], [T.zeros((ids.shape[1], 6), "float64")], name="rnn")
    with se.config.change(**settings):
        return se.function([ids], [hs, se.grad(hs[-1].sum(), w)])


def outcome(f, ids):
    try:
        return f(ids)
    except se.ShapeError as error:
        return error.phase, error.steps, error.shapes, error.origin[-1].lineno, str(error).splitlines()[0]


@pytest.mark.parametrize("optimizer", ["fast_run", "fast_compile", "None"])
def test_every_optimizer_gives_the_same_values_and_errors(optimizer, compiled_device):
    oracle, f = embedding_rnn(device="reference"), embedding_rnn(optimizer=optimizer)
    outcomes = {}
    for first in range(7):
        for second in range(5):
            ids = [[second, 1], [first, 2], [0, 3]]
            expected, found = outcome(oracle, ids), outcome(f, ids)
            outcomes[expected[0] if isinstance(expected, tuple) else "values"] = ids
            if isinstance(expected, tuple):
                assert found == expected
            else:
                np.testing.assert_allclose(
                    np.concatenate(found, None), np.concatenate(expected, None), 1e-9, 1e-12
                )
    assert set(outcomes) == {"values", "preflight", "runtime"}


def test_explain_tells_the_checks_the_loops_and_the_buffers(compiled_device):
    f = embedding_rnn()
    text = f.explain(np.zeros((3, 2), "int64"))
    assert text.startswith(f"<function on {compiled_device}>\nchecks: ")
    assert "1 on integers, 1 by guards" in text
    assert "`rnn`" in text and "hoisted" in text and "buffers" in text
    assert f.stats.launches == 0
    assert "[S004]" in message_of(se.ShapeError, f.explain, np.full((3, 2), 9))
