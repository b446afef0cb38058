import pytest

from scanengine.loopir import ir
from scanengine.loopir.builder import call, cast
from scanengine.loopir.vector_forms import use_vector_forms
from tests.loopir.handmade import FLOAT, after, buffer, entry, lines, loop


@pytest.mark.parametrize(
    ("is_vector", "dtype", "function"),
    [(True, "float32", "vector_power"), (False, "float32", "power"), (True, "int32", "power")],
)
def test_only_a_power_of_floats_in_a_vector_loop_changes(is_vector, dtype, function):
    x = buffer(64, dtype=dtype)

    def body(at):
        yield ir.Let(power := ir.Var(x.dtype), call("power", ir.Load(x, at), ir.Load(x, at)))
        yield ir.Store(x, at, power)

    changed = after(use_vector_forms, entry(loop(64, body, is_vector=is_vector)))
    assert lines(changed)[1] == f"  v0 = {function}(b0[i0], b0[i0])"


@pytest.mark.parametrize(("dtype", "function"), [("int64", "vector_float64"), ("int32", "float64")])
def test_only_a_conversion_of_int64_changes(dtype, function):
    x = buffer(64, dtype=dtype)
    converting = loop(64, lambda at: [ir.Let(ir.Var(FLOAT), cast(ir.Load(x, at), FLOAT))], is_vector=True)
    assert lines(after(use_vector_forms, entry(converting)))[1] == f"  v0 = {function}(b0[i0])"
