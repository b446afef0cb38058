"""Linear algebra on small matrices, with the names of NumPy and SciPy."""

from scanengine.tensor._factors import SlogdetResult as SlogdetResult  # pickles name it here
from scanengine.tensor._factors import cho_solve, cholesky, det, inv, slogdet, solve, solve_triangular
from scanengine.tensor._matrices import block_diag
from scanengine.tensor._matrix_functions import expm, solve_discrete_lyapunov
from scanengine.tensor._norms import norm

__all__ = [
    "block_diag",
    "cho_solve",
    "cholesky",
    "det",
    "expm",
    "inv",
    "norm",
    "slogdet",
    "solve",
    "solve_discrete_lyapunov",
    "solve_triangular",
]
