"""Linear algebra on small matrices, with NumPy's names."""

from scanengine.tensor._factors import SlogdetResult as SlogdetResult  # pickles name it here
from scanengine.tensor._factors import cholesky, inv, slogdet, solve
from scanengine.tensor._norms import norm

__all__ = ["cholesky", "inv", "norm", "slogdet", "solve"]
