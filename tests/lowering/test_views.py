import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from scanengine.lowering.views import IotaSource, View, row_major


def elements(view):
    grid = np.indices(view.shape, dtype=int)
    return view.offset + np.tensordot(np.array(view.strides, int), grid, 1)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.data())
def test_a_reshaped_view_has_the_same_elements_and_exists_whenever_numpy_needs_no_copy(data):
    shape = tuple(data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4)))
    array = np.arange(np.prod(shape)).reshape(shape)
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))[
        :: data.draw(st.sampled_from([1, 2, -1]))
    ]
    view = View(IotaSource(), int(array.flat[0]), array.shape, tuple(stride // 8 for stride in array.strides))
    wanted, rest = [], array.size
    while rest > 1:
        wanted.append(data.draw(st.sampled_from([n for n in range(1, rest + 1) if rest % n == 0][::-1])))
        rest //= wanted[-1]
    reshaped = view.reshaped(tuple(wanted))
    assert (reshaped is not None) == np.shares_memory(array.reshape(wanted), array)
    if reshaped is not None:
        np.testing.assert_array_equal(elements(reshaped), array.reshape(wanted))


def test_only_views_that_blas_can_take_are_ascending():
    dense = View(IotaSource(), 0, (4, 5), row_major((4, 5)))
    assert dense.is_ascending and dense.transposed((1, 0)).is_ascending
    assert not dense.repeated((4, 5), (1, 0)).is_ascending
    assert not View(IotaSource(), 15, (4, 5), (-5, 1)).is_ascending
