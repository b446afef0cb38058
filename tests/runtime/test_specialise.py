import numpy as np

import scanengine as se
import scanengine.tensor as T
from scanengine.graph.sizes import as_atom
from scanengine.runtime.specialise import Specialiser
from tests.cells import assert_all_close, lstm_arrays, lstm_training


def test_a_new_length_never_compiles_again():
    f = lstm_training(lstm_arrays(1, 3, 4, 5))
    for steps in (5, 1, 0, 9):
        f(*lstm_arrays(steps, 3, 4, 5))
    assert f.stats.compiles == 1


def test_thirty_lengths_and_batches_compile_at_most_three_times():
    rng, first = np.random.default_rng(0), lstm_arrays(1, 1, 4, 5)
    f, reference = lstm_training(first), lstm_training(first, device="reference")
    for steps, batch in [(1, 1), *rng.integers(1, 12, size=(29, 2))]:
        arrays = lstm_arrays(steps, batch, 4, 5)
        assert_all_close(f(*arrays), reference(*arrays))
    assert f.stats.compiles <= 3


def test_the_members_of_a_vmap_are_specialised_like_any_batch_axis():
    x = T.matrix("x")
    mapped = se.vmap(lambda row: se.recur(lambda h, x: (h + x, None), row[0], row)[0])(x)
    members, steps = (as_atom(size) for size in x._value.shape)
    assumed = Specialiser([mapped._value]).assumptions_for({members: 3, steps: 5}).atoms
    assert assumed[members] == 3 and steps not in assumed


def test_sizes_that_coincide_once_are_not_taken_to_be_equal(device):
    a, b = T.matrix("a"), T.matrix("b")
    f = se.function([a, b], se.grad((a * b).sum(), [a, b]))
    for shapes in [((3, 3), (3, 3)), ((2, 4), (2, 4)), ((1, 4), (5, 1)), ((1, 1), (1, 1)), ((5, 2), (1, 2))]:
        x, y = (np.arange(np.prod(shape), dtype="f").reshape(shape) + 1 for shape in shapes)
        to_x, to_y = f(x, y)
        assert (to_x.shape, to_y.shape) == shapes
        assert (to_x * x).sum() == (to_y * y).sum() == (x * y).sum()
