"""Fit a GARCH(1, 1) model with Student-t noise to made-up returns, and give standard errors.

    variance[t] = omega + alpha * returns[t - 1] ** 2 + beta * variance[t - 1]

The errors come from the Hessian of the log-likelihood, which goes through the loop twice.
"""

import numpy as np

import scanengine as se
import scanengine.tensor as T

TRUTH = {"omega": 0.05, "alpha": 0.1, "beta": 0.85, "df": 6.0}


@se.jit
def simulate(count: int) -> T.TensorVariable:
    omega, alpha, beta, df = TRUTH.values()

    def step(variance: T.TensorVariable, noise: T.TensorVariable) -> tuple:
        change = T.sqrt(variance * (df - 2) / df) * noise
        return omega + alpha * change**2 + beta * variance, change

    return se.recur(step, 1.0, se.RandomStream(0).standard_t(df, count, "float64"))[1]


def log_likelihood(parameters: T.TensorVariable, returns: T.TensorVariable) -> T.TensorVariable:
    omega, alpha, beta, df = T.specify_shape(parameters, [4])
    _, variances = se.recur(lambda v, r: (omega + alpha * r**2 + beta * v, v), returns.var(), returns)
    spread = (df - 2) * variances
    constant = T.gammaln((df + 1) / 2) - T.gammaln(df / 2)
    return (constant - T.log(T.pi * spread) / 2 - (df + 1) / 2 * T.log1p(returns**2 / spread)).sum()


@se.jit
def newton_step(parameters: T.TensorVariable, returns: T.TensorVariable) -> tuple:
    """Better parameters, the best of several step lengths, and the standard errors at the old ones."""
    fit = log_likelihood(parameters, returns)
    covariance = T.linalg.inv(-se.hessian(fit, parameters))
    trials = parameters + 0.5 ** T.arange(8)[:, None] * (covariance @ se.grad(fit, parameters))
    fits = se.vmap(log_likelihood, in_axes=(0, None))(trials, returns)
    return trials[T.nan_to_num(fits, nan=-T.inf).argmax()], T.sqrt(T.diag(covariance))


def estimate(returns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    parameters = np.array([0.1 * returns.var(), 0.1, 0.8, 5])
    for _ in range(12):
        parameters, errors = newton_step(parameters, returns)
    return parameters, errors


def main() -> None:
    for (name, truth), value, error in zip(TRUTH.items(), *estimate(simulate(4000)), strict=True):
        print(f"{name:5} {value:.4f} +- {error:.4f}, made with {truth}")


if __name__ == "__main__":
    main()
