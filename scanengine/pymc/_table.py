"""The table from PyTensor's ops to scanengine's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor import gradient
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.compile import builders, ops
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import math as scalar_math
from pytensor.scan.op import Scan
from pytensor.tensor import basic, extra_ops, math, special, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.linalg import constructors, inverse, summary
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.products import Expm, KroneckerProduct
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.linear_control import SolveBilinearDiscreteLyapunov
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.signal.conv import Convolve1d
from pytensor.tensor.sort import ArgSortOp, SortOp

import scanengine as se
import scanengine.tensor as T
from scanengine.pymc import _arrays as arrays
from scanengine.pymc import _control as control
from scanengine.pymc import _elementwise as elementwise
from scanengine.pymc._elementwise import linear, predicate, smooth, variadic
from scanengine.pymc._translate import Rule, Site, Table, Value, as_size, shape_of


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    """For an op that has no options."""
    return lambda site, *operands: function(*operands)


def _along(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda site, x: function(x.astype(site.dtype), axis=site.op.axis)


def _lapack(translate: Callable[..., Any]) -> Rule:
    return Rule(translate, is_lapack=True)


def _cholesky(site: Site, x: Value) -> Value:
    return T.linalg.cholesky(x) if site.op.lower else T.linalg.cholesky(x.T).T


def _solve(site: Site, a: Value, b: Value) -> Value:
    """As in LAPACK, only one triangle of a symmetric matrix is read, and only the band of a tridiagonal."""
    if site.op.assume_a in ("sym", "her", "pos"):
        # PyTensor rewrites "pos" to a Cholesky factor of the lower triangle, whatever `lower` says.
        lower = T.tril(a if site.op.lower or site.op.assume_a == "pos" else a.T)
        a = lower + T.tril(lower, -1).T
    elif site.op.assume_a == "tridiagonal":
        a = T.triu(T.tril(a, 1), -1)
    return T.linalg.solve(a, b)


def _solve_triangular(site: Site, a: Value, b: Value) -> Value:
    return T.linalg.solve_triangular(a, b, lower=site.op.lower, unit_diagonal=site.op.unit_diagonal)


def _cumulative(site: Site, x: Value) -> Value:
    return _along(T.cumsum if site.op.mode == "add" else T.cumprod)(site, x)


def _of_booleans(node: Apply) -> str | None:
    """PyTensor types their running sum as boolean, and computes it as integers."""
    return "of booleans" if node.inputs[0].dtype == "bool" else None


def _search_sorted(site: Site, x: Value, wanted: Value, *order: Value) -> Value:
    return T.searchsorted(T.take(x, *order) if order else x, wanted, site.op.side)


_same = _plain(lambda x: x)

TABLE = Table(
    {
        # Arithmetic.
        ps.Add: linear(variadic(T.add)),
        ps.Sub: linear(T.subtract),
        ps.Neg: linear(T.negative),
        ps.Mul: smooth(variadic(T.multiply)),
        ps.TrueDiv: smooth(T.divide),
        ps.Reciprocal: smooth(T.reciprocal),
        ps.Sqr: smooth(T.square),
        ps.Pow: smooth(T.power),
        ps.Abs: smooth(T.abs),
        ps.IntDiv: linear(T.floor_divide),
        ps.Mod: smooth(T.remainder),
        ps.Sign: linear(T.sign),
        ps.Floor: linear(T.floor),
        ps.Ceil: linear(T.ceil),
        ps.Trunc: linear(T.trunc),
        ps.RoundHalfToEven: linear(T.round),
        ps.RoundHalfAwayFromZero: linear(elementwise.round_away_from_zero),
        ps.Maximum: linear(variadic(elementwise.maximum)),
        ps.Minimum: linear(variadic(elementwise.minimum)),
        ps.Clip: linear(elementwise.clip),
        ps.Cast: linear(T.as_tensor),
        ps.Identity: _same,
        ps.Conj: _same,
        ps.Second: predicate(elementwise.fill),
        ps.Switch: elementwise.switch,
        # Smooth functions.
        ps.Exp: smooth(T.exp),
        ps.Exp2: smooth(T.exp2),
        ps.Expm1: smooth(T.expm1),
        ps.Log: smooth(T.log),
        ps.Log2: smooth(T.log2),
        ps.Log10: smooth(T.log10),
        ps.Log1p: smooth(T.log1p),
        ps.Sqrt: smooth(T.sqrt),
        ps.Sin: smooth(T.sin),
        ps.Cos: smooth(T.cos),
        ps.Tan: smooth(T.tan),
        ps.Sinh: smooth(T.sinh),
        ps.Cosh: smooth(T.cosh),
        ps.Tanh: smooth(T.tanh),
        ps.ArcSin: smooth(T.arcsin),
        ps.ArcCos: smooth(T.arccos),
        ps.ArcTan: smooth(T.arctan),
        ps.ArcTan2: smooth(T.arctan2),
        ps.ArcSinh: smooth(T.arcsinh),
        ps.ArcCosh: smooth(T.arccosh),
        ps.ArcTanh: smooth(T.arctanh),
        scalar_math.Sigmoid: smooth(T.sigmoid),
        scalar_math.Softplus: smooth(T.softplus),
        scalar_math.Log1mexp: smooth(T.log1mexp),
        scalar_math.Erf: smooth(T.erf),
        scalar_math.Erfc: smooth(T.erfc),
        scalar_math.Erfcx: smooth(T.erfcx),
        scalar_math.Erfinv: smooth(T.erfinv),
        scalar_math.Gamma: smooth(elementwise.gamma),
        scalar_math.GammaLn: smooth(T.gammaln),
        scalar_math.Psi: smooth(T.digamma),
        scalar_math.TriGamma: smooth(functools.partial(T.polygamma, 1)),
        scalar_math.PolyGamma: Rule(elementwise.polygamma, elementwise.varying_order),
        special.XLogY: smooth(T.xlogy),
        special.XLog1PY: smooth(T.xlog1py),
        special.LogAddExp: smooth(variadic(T.logaddexp)),
        # Comparisons and bits.
        ps.EQ: predicate(T.equal),
        ps.NEQ: predicate(T.not_equal),
        ps.LT: predicate(T.less),
        ps.LE: predicate(T.less_equal),
        ps.GT: predicate(T.greater),
        ps.GE: predicate(T.greater_equal),
        ps.IsNan: predicate(T.isnan),
        ps.IsInf: predicate(T.isinf),
        ps.AND: linear(variadic(T.bitwise_and)),
        ps.OR: linear(variadic(T.bitwise_or)),
        ps.XOR: linear(variadic(T.bitwise_xor)),
        ps.Invert: linear(T.invert),
        # Reductions.
        math.Sum: arrays.reduction(T.sum),
        math.Prod: arrays.reduction(T.prod),
        math.All: arrays.reduction(T.all),
        math.Any: arrays.reduction(T.any),
        math.Max: arrays.extremum(T.max),
        math.Min: arrays.extremum(T.min),
        math.Argmax: arrays.argmax,
        special.Softmax: _along(T.softmax),
        special.LogSoftmax: _along(T.log_softmax),
        special.LogSumExp: _along(T.logsumexp),
        extra_ops.CumOp: Rule(_cumulative, _of_booleans),
        # Order.
        SortOp: _along(T.sort),
        ArgSortOp: lambda site, x: T.argsort(x, site.op.axis),
        extra_ops.SearchsortedOp: _search_sorted,
        # Shapes.
        Shape: _plain(shape_of),
        Shape_i: lambda site, x: shape_of(x)[site.op.i],
        SpecifyShape: arrays.specify_shape,
        Reshape: Rule(lambda site, x, sizes: T.reshape(x, arrays.sizes(sizes)), takes_shapes=True),
        JoinDims: arrays.join_dims,
        SplitDims: arrays.split_dims,
        DimShuffle: lambda site, x: T.as_tensor(x).dimshuffle(site.op.new_order),
        basic.ScalarFromTensor: _same,
        basic.TensorFromScalar: _same,
        # Making, joining and parting.
        basic.Alloc: lambda site, x, *sizes: T.broadcast_to(x, [as_size(n) for n in sizes]),
        basic.AllocEmpty: lambda site, *sizes: T.zeros([as_size(n) for n in sizes], site.dtype),
        basic.ARange: lambda site, start, stop, step: T.arange(start, stop, step, site.dtype),
        basic.Eye: lambda site, n, m, k: T.eye(as_size(n), as_size(m), as_size(k), site.dtype),
        basic.MakeVector: arrays.make_vector,
        basic.Join: lambda site, *parts: T.concatenate(parts, site.op.axis),
        basic.Split: arrays.split,
        basic.ExtractDiag: lambda site, x: T.diagonal(x, site.op.offset, site.op.axis1, site.op.axis2),
        extra_ops.Repeat: lambda site, x, counts: T.repeat(x, counts, site.op.axis),
        extra_ops.FillDiagonal: arrays.fill_diagonal,
        # Indexing.
        basic.Nonzero: arrays.nonzero,
        subtensor.Subtensor: Rule(arrays.subtensor, takes_shapes=True),
        subtensor.AdvancedSubtensor: arrays.subtensor,
        subtensor.IncSubtensor: arrays.inc_subtensor,
        subtensor.AdvancedIncSubtensor: arrays.inc_subtensor,
        # Linear algebra.
        math.Dot: _plain(T.dot),
        Convolve1d: arrays.convolve,
        KroneckerProduct: _plain(T.kron),
        constructors.BlockDiagonal: _plain(T.linalg.block_diag),
        SolveTriangular: _lapack(_solve_triangular),
        CholeskySolve: _lapack(lambda site, factor, b: T.linalg.cho_solve((factor, site.op.lower), b)),
        Cholesky: _lapack(_cholesky),
        Solve: _lapack(_solve),
        SolveBilinearDiscreteLyapunov: _lapack(_plain(T.linalg.solve_discrete_lyapunov)),
        Expm: _lapack(_plain(T.linalg.expm)),
        summary.Det: _lapack(_plain(T.linalg.det)),
        inverse.MatrixInverse: _lapack(_plain(T.linalg.inv)),
        summary.SLogDet: _lapack(lambda site, x: list(T.linalg.slogdet(x))),
        # Control.
        Scan: Rule(control.scan, control.differentiated, is_composite=True),
        Blockwise: Rule(control.blockwise, is_composite=True),
        builders.OpFromGraph: Rule(control.call, control.own_gradient, is_composite=True),
        IfElse: control.if_else,
        CheckAndRaise: control.check,
        CheckParameterValue: control.check_parameters,
        # Annotations.
        ops.ViewOp: _same,
        ops.DeepCopyOp: _same,
        SpecifyAssumptions: _same,
        gradient.ZeroGrad: _plain(se.disconnected_grad),
        gradient.DisconnectedGrad: _plain(se.disconnected_grad),
        gradient.GradClip: lambda site, x: se.grad_clip(
            x, site.op.clip_lower_bound, site.op.clip_upper_bound
        ),
    }
)
