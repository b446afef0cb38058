"""These tests need the `pymc` extra and pymc-extras, and so Python 3.12."""

import pytest

pytest.importorskip("pymc")
pytensor = pytest.importorskip("pytensor")


@pytest.fixture(autouse=True)
def _interpreted(request):
    """Numba takes many seconds to start, so only the tests that are about it use it."""
    with pytensor.config.change_flags(linker="numba" if "numba" in request.keywords else "py", cxx=""):
        yield
