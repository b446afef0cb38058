"""Products of matrices, and linear algebra."""

from __future__ import annotations

from typing import Any

import scanengine as se
import scanengine.tensor as T
from scanengine.torch._rules.rule import AtenRules, Promotion, is_literal, scaled

RULES = AtenRules(Promotion.NONE)
RULES.add("mm bmm mv dot vdot")(lambda a, b: a @ b)


@RULES.add("addmm baddbmm addmv")
def _add_product(bias: Any, a: Any, b: Any, *, beta: Any, alpha: Any) -> Any:
    return scaled(a @ b, alpha) if is_literal(beta, 0) else scaled(a @ b, alpha) + scaled(bias, beta)


@RULES.add("_trilinear", only_if=lambda *args: list(args[3:7]) == [[1, 3], [0], [1, 2], [2, 3]])
def _bilinear(x: Any, weight: Any, y: Any, *_: Any) -> Any:
    return T.einsum("bi,oij,bj->bo", x, weight, y)


# The factorisations and the codes of failure that these operators also return are for PyTorch's own use.


def _status(a: Any) -> Any:
    return T.zeros(a.shape[:-2], "int32")


def _pivots(a: Any) -> Any:
    return T.zeros(a.shape[:-1], "int32")


def _is_unambiguous(a: Any, b: Any, **_: Any) -> bool:
    """With one axis fewer than `a`, PyTorch takes `b` for vectors only if its shape is theirs."""
    return len(b.shape) != len(a.shape) - 1 or b.shape == a.shape[:-1]


@RULES.add("_linalg_solve_ex", only_if=_is_unambiguous, is_slower=True)
def _solve(a: Any, b: Any, *, left: bool, check_errors: bool) -> tuple[Any, ...]:
    if not left:
        x = T.linalg.solve(a.mT, b.mT).mT
    elif b.ndim == a.ndim - 1 and b.ndim > 1:
        x = T.linalg.solve(a, b[..., None])[..., 0]
    else:
        x = T.linalg.solve(a, b)
    return x, a, _pivots(a), _status(a)


def _cholesky(a: Any, *, upper: bool, check_errors: bool) -> tuple[Any, Any]:
    """It reads one triangle, and the gradient is symmetric."""
    half = T.triu(a) if upper else T.tril(a)
    read = se.disconnected_grad(half + half.mT - half * T.eye(a.shape[-1], dtype=a.dtype))
    symmetric = (a + a.mT) / 2
    factor = T.linalg.cholesky(read + (symmetric - se.disconnected_grad(symmetric)))
    return factor.mT if upper else factor, _status(a)


def _solve_triangular(a: Any, b: Any, *, upper: bool, left: bool, unitriangular: bool) -> Any:
    if not left:
        return _solve_triangular(a.mT, b.mT, upper=not upper, left=True, unitriangular=unitriangular).mT
    return T.linalg.solve_triangular(a, b, lower=not upper, unit_diagonal=unitriangular)


def _cholesky_solve(b: Any, factor: Any, upper: bool) -> Any:
    """PyTorch's gradient fills the triangle that it does not read, too."""
    factor = factor.mT if upper else factor
    whole = factor - se.disconnected_grad(factor - T.tril(factor))
    return T.linalg.solve(whole @ whole.mT, b)


RULES.add_all(
    {
        "linalg_inv_ex": lambda a, check_errors: (T.linalg.inv(a), _status(a)),
        "_linalg_slogdet": lambda a: (*T.linalg.slogdet(a), a, _pivots(a)),
        "_linalg_det": lambda a: (T.linalg.det(a), a, _pivots(a)),
        "linalg_cholesky_ex": _cholesky,
        "linalg_solve_triangular": _solve_triangular,
        "cholesky_solve": _cholesky_solve,
        "linalg_matrix_exp": lambda a: T.linalg.expm(a),
    },
    is_slower=True,
)
