import copy
import dataclasses
import gzip
import pickle
import pickletools
import tomllib
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.graph.saving import Field, Struct
from scanengine.graph.sizes import FORMULAS
from scanengine.graph.walk import ancestors
from scanengine.ops import scan
from scanengine.ops.catalogue import all_ops
from scanengine.ops.control import Guard
from scanengine.ops.reduce import COMBINERS
from scanengine.ops.scalar_functions import FUNCTIONS
from scanengine.ops.scan import Scan
from scanengine.runtime import pickling
from scanengine.runtime.pickling import schema
from scanengine.shapecheck.faults import Code
from tests.numeric import assert_same, breadth_device  # noqa: F401
from tests.ops import test_rules

X = np.arange(8.0).reshape(4, 2) / 8


def again(thing, protocol=None):
    return pickle.loads(pickle.dumps(thing, protocol))


def sample():
    """A function that holds every op but those of `linear_algebra`, its shared variable and its stream."""
    x, at = T.tensor("x", shape=("T", None), dtype="float64"), T.lscalar("at")
    w, stream = se.shared(np.eye(2) / 2, "w"), se.RandomStream(1)

    def step(x_t, far, near):
        return se.grad_clip(T.tanh(near @ T.set_subtensor(w[[0, 1]], w) + far + x_t), -9, 9), se.until(
            x_t[0] > 0.4
        )

    h, _ = se.scan(step, x[at:], {"initial": x[:2], "taps": [-2, -1]}, name="mix")
    cost = se.ifelse(at < 2, T.logsumexp(T.concatenate([h[1:], x]).cumsum(0)), h[at, ::2].sum())
    outputs = {"cost": se.distributed.joined(cost, [w]), "noise": stream.uniform(size=2)}
    return se.function([x, at], outputs, updates={w: w - se.grad(cost, w)}), w, stream


def linear_algebra():
    x = T.dmatrix("x")
    cost = T.linalg.inv(T.linalg.cholesky(x.T @ x)).sum() + T.linalg.slogdet(x[:2])[1]
    cost += se.vmap(lambda row: se.associative_scan(T.multiply, row))(x).sum()
    cost += (T.top_k(x, 1).values * T.searchsorted(T.sort(x[0]), x)).sum()
    return se.function([x], se.grad(cost, x))


def variables():
    """What `sample` lacks: a number, the options of loops, and gradients that are still to be taken."""
    x, tenth = T.tensor("x", shape=("T", 2), dtype="float64"), T.constant(0.1, "tenth")

    def last(**options):
        return se.scan(lambda x_t, h: T.tanh(se.grad_clip(h, -0.5, 0.5) + x_t), x, x[0], **options)[0][-1]

    def nested(row, h):
        return se.ifelse(row[0] > 0.3, se.reduce(lambda e, h: h * e + 1, row, h)[0], h * tenth)

    costs = [last(), last(go_backwards=True), last(truncate_gradient=2), last(checkpoint=2)]
    costs += [se.reduce(nested, x, x[0])[0], se.distributed.all_sum(x[0] * se.disconnected_grad(x[1]))]
    return x, tenth, [cost.sum() for cost in costs]


def test_a_function_goes_on_from_where_it_was_saved(device):
    f, w, _ = sample()
    f(X, 0)
    g, its_w = again((f, w))
    before = w.get_value()
    got = list(g(X, 1).values())
    assert_same(w.get_value(), before)
    assert_same([*got, its_w.get_value()], [*f(X, 1).values(), w.get_value()])
    assert g.device == device


def test_linear_algebra_is_saved_with_its_gradients():
    f = linear_algebra()
    assert_same(again(f)(X), f(X))


def saved(name):
    """Files that releases wrote. Never write one again."""
    return pickle.loads(gzip.decompress(Path(__file__).with_name(f"{name}.pickle.gz").read_bytes()))


@pytest.mark.parametrize("name", ["version-1", "version-2", "version-3"])
def test_an_old_file_of_the_sample_still_opens(name, device):
    """The first is from before the sample had a sum over ranks."""
    f, w, stream = saved(name)
    fresh, fresh_w, fresh_stream = sample()
    assert_same([*f(X, 1).values(), w.get_value()], [*fresh(X, 1).values(), fresh_w.get_value()])
    assert stream.normal().eval() == fresh_stream.normal().eval()
    with pytest.raises(IndexError, match=r"test_pickling\.py"):
        f(X, 3)


@pytest.mark.parametrize("name", ["version-1-variables", "version-2-variables", "version-3-variables"])
def test_an_old_file_of_variables_can_still_be_differentiated(name, device):
    def results(x, tenth, costs):
        return se.function([x], [tenth * x, *costs, *(se.grad(cost, x) for cost in costs)])(X)

    assert_same(results(*saved(name)), results(*variables()))


def test_an_old_file_of_linear_algebra_still_opens():
    assert_same(saved("version-3-linear-algebra")(X), linear_algebra()(X))


@pytest.mark.parametrize("name", ["version-1", "version-2"])
def test_an_old_file_gets_the_flags_that_origins_stood_for(name):
    def flags(f):
        nodes = ancestors(f._traced.roots)
        return [(node.op.is_gradient, node.origin.backward) for node in nodes if isinstance(node.op, Scan)]

    assert set(flags(saved(name)[0])) == set(flags(sample()[0])) == {(False, False), (True, True)}


def test_the_custom_derivatives_of_an_old_file_keep_their_rules():
    f, w, _ = saved("version-2")
    x, at, cost = (T.TensorVariable(each) for each in (*f._traced.arguments, f._traced.outputs[0]))
    slope, before = se.grad(cost, w), w.get_value()
    got = se.function([x, at], slope)(X, 1)
    f(X, 1)
    assert_same(got, before - w.get_value())
    with pytest.raises(ValueError, match="cannot be differentiated again"):
        se.grad(slope.sum(), w)


def test_every_op_has_a_tag_of_its_own_and_a_place_in_a_sample():
    tagged = {struct.kind for struct in schema.OPS.values()}
    assert set(all_ops()) - {Guard} == tagged
    roots = (*sample()[0]._traced.roots, *linear_algebra()._traced.roots)
    roots += tuple(test_rules.sample(name)[0] for name in test_rules.SAMPLES)
    assert {type(node.op) for node in ancestors(roots, bodies=True)} == tagged


@pytest.mark.parametrize(("table", "section"), [(schema.OPS, "ops"), (schema.RECORDS, "records")])
def test_released_tags_and_fields_are_kept(table, section):
    released = tomllib.loads(Path(__file__).with_name("tags.toml").read_text())[section]
    assert set(table) == set(released)
    for tag, fields in released.items():
        assert list(table[tag].fields)[: len(fields)] == fields
        assert not any(field.is_required for field in list(table[tag].fields.values())[len(fields) :])


def test_no_attribute_is_left_out_by_accident():
    parts = [x for x in vars(scan).values() if isinstance(x, Struct)]
    for struct in (*schema.OPS.values(), *schema.RECORDS.values(), *parts):
        attributes = {*getattr(struct.kind, "_fields", ())}
        if dataclasses.is_dataclass(struct.kind):
            attributes = {field.name for field in dataclasses.fields(struct.kind)}
        assert attributes <= {*struct.unsaved, *(field.keyword for field in struct.fields.values())}


def test_the_names_that_files_hold_are_kept():
    functions = """cast where add subtract multiply divide negative floor_divide remainder power absolute sign
    maximum minimum floor ceil trunc rint exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh
    tanh arcsin arccos arctan arcsinh arccosh arctanh arctan2 hypot erf erfc sigmoid softplus equal not_equal
    less less_equal and or xor invert left_shift right_shift"""
    assert set(functions.split()) <= set(FUNCTIONS)
    assert {"min", "max", "floor_divide", "less", "differ", "select", "stretched", "broadcast"} <= {*FORMULAS}
    assert {"sum", "prod", "max", "min"} <= set(COMBINERS)
    assert {"F001", *(f"S{number:03}" for number in range(1, 20))} <= {code.value for code in Code}


def test_a_class_can_be_renamed_and_gain_a_field_with_no_new_version():
    Then = namedtuple("Then", "axis")
    Now = namedtuple("Now", "along exclusive")
    then = Struct(Then, {"axis": Field("axis")})
    now = Struct(Now, {"axis": Field("along"), "exclusive": Field("exclusive", default=False)})
    assert now.read(then.write(Then(1), None)) == Now(along=1, exclusive=False)
    assert now.read(now.write(Now(1, True), None)) == Now(along=1, exclusive=True)
    with pytest.raises(ValueError, match=r"'exclusive'.*upgrade"):
        then.read(now.write(Now(1, True), None))
    with pytest.raises(ValueError, match=r"damaged.*'axis'"):
        now.read({})


@pytest.mark.parametrize(("table", "tag"), [(schema.OPS, "transpose"), (schema.RECORDS, "dim")])
def test_a_tag_of_a_later_release_is_refused(monkeypatch, table, tag):
    data = pickle.dumps(T.matrix().T)
    monkeypatch.delitem(table, tag)
    with pytest.raises(ValueError, match=rf"'{tag}'.*upgrade"):
        pickle.loads(data)


def test_a_graph_names_nothing_of_the_engine_but_its_loader():
    operations = pickletools.genops(pickle.dumps(sample()[0]._traced, 2))
    names = {argument for code, argument, _ in operations if code.name == "GLOBAL"}
    assert {name for name in names if "scanengine" in name} == {"scanengine.runtime.pickling load"}


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "VERSION", pickling.VERSION + 1)
        data = pickle.dumps(T.vector())
    with pytest.raises(ValueError, match="upgrade"):
        pickle.loads(data)


def test_faults_are_reported_as_before():
    a, b = T.vector("a"), T.vector("b")
    f = se.function([a, b], [se.map(lambda i: a[i], T.arange(3))[0], a @ b])
    for arguments in (([1, 2], [1, 2]), ([1, 2, 3], [1, 2])):
        reports = []
        for each in (f, again(f)):
            with pytest.raises(se.ShapeError) as caught:
                each(*arguments)
            reports.append(str(caught.value))
        assert reports[0] == reports[1]


@pytest.mark.parametrize("duplicate", [again, lambda thing: again(thing, 2), copy.deepcopy])
def test_variables_keep_what_they_share(duplicate):
    x, w = T.vector("x"), se.shared(np.float32([1, 2]), "w")
    w.role = "weight"
    h, _ = se.scan(lambda h: h * w, outputs_info=x, n_steps=2)
    cost, size, x, its_w, tenth = duplicate([h[-1].sum(), x.shape[0], x, w, T.constant(0.1)])
    assert (type(its_w), its_w.name, its_w.role) == (se.SharedVariable, "w", "weight")
    its_w.set_value([3, 4])
    got = se.function([x], [se.grad(cost, its_w), cost / size, tenth * np.float64(1)])([1, 1])
    assert_same(got, [np.float32([6, 8]), np.float32(12.5), 0.1])
    assert w.get_value().tolist() == [1, 2]


def test_two_functions_in_one_pickle_share_their_variable():
    count = se.shared(0)
    tick, read = again([se.function([], updates={count: count + 1}), se.function([], count)])
    tick()
    assert (read(), count.get_value()) == (1, 0)


def test_a_stream_goes_on_with_the_same_draws():
    stream = se.RandomStream(3)
    stream.uniform().eval()
    f, g = (se.function([], each.normal(size=2)) for each in (again(stream), stream))
    assert_same([f(), f()], [g(), g()])


@pytest.mark.filterwarnings("ignore:a Python loop has unrolled")
def test_deep_graphs_and_deep_sizes_need_no_recursion():
    x, n = T.lvector(), T.lscalar()
    y, size = x, n
    for _ in range(400):
        y, size = -y, size // (n + 1) + n
    assert_same(again(se.function([x, n], [y, T.arange(size)]))([1, 2], 2), [[1, 2], [0, 1]])
