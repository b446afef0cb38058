"""A value is computed where it would be copied to, if that is safe."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T


@pytest.mark.parametrize("reads_base", ["never", "in the loop", "afterwards"])
def test_a_loop_stacks_into_a_slice_only_of_an_array_that_nothing_else_reads(compiled_device, reads_base):
    def model(x):
        base = T.exp(x)

        def step(h, t):
            return (h := h / 2 + (base[t + 1] if reads_base == "in the loop" else x[t])), -h

        updated = base.at[2:6].set(se.recur(step, x[0], T.arange(4))[1])
        return updated + base[::-1] if reads_base == "afterwards" else updated * 2

    x = np.linspace(0, 1, 8 * 70).reshape(8, 70)
    np.testing.assert_allclose(se.jit(model)(x), se.jit(model, device="reference")(x), rtol=1e-12)
