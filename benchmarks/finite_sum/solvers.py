"""The solvers. Each offers variants, and a variant maps an effort to the fits that it finds.

An effort of 1, 2, 3, ... tightens a tolerance or raises a limit on iterations. A fit is a tree like
`Problem.start`, and there is one for each value of `Problem.l2`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax
import scipy.optimize
import scipy.sparse
from sklearn import linear_model

import symoptax
from benchmarks.finite_sum.problems import Problem

Fits = list[dict[str, Any]]
Variants = Iterator[tuple[str, Callable[[int], Fits]]]
_NO_LIMIT = 100_000
_MOST_FOR_NEWTON = 2000  # Parameters.


def _iterations(effort: int) -> int:
    return max(effort, round(1.2**effort))


def _tolerance(effort: int) -> float:
    return 0.4**effort


def _along_the_path(problem: Problem, fit: Callable[[Any, float], Any]) -> Fits:
    """Calls `fit(start, l2)`, each time from the last fit."""
    return list(itertools.accumulate(problem.l2, fit, initial=problem.start))[1:]


def _minimize(problem: Problem, **options: Any) -> Fits:
    """From the arrays that the peers get."""
    data = (problem.x, problem.y)
    data = jax.device_put(data) if len(problem.l2) > 1 else data
    solve = functools.partial(symoptax.minimize, problem.loss, data=data, l1=problem.l1, **options)
    return _along_the_path(problem, lambda start, l2: solve(start, args=(l2,)).params)


def minimize(problem: Problem) -> Variants:
    """Left to stop by itself, well past the target."""
    yield "defaults", lambda _: _minimize(problem)


def minimize_to_the_target(problem: Problem) -> Variants:
    """Stopped at the target, as the peers are."""
    yield "epochs", lambda effort: _minimize(problem, max_epochs=_iterations(effort))


@functools.partial(jax.jit, static_argnums=0)
def _compiled_minimize(problem: Problem, params: Any, data: tuple, l2: float) -> Any:
    return symoptax.minimize(problem.loss, params, data, args=(l2,), l1=problem.l1).params


def minimize_under_jit(problem: Problem) -> Variants:
    """Compiled whole, on data that is on the device already, and left to stop by itself."""

    def fit(data: tuple, _: int) -> Fits:
        return _along_the_path(
            problem, lambda start, l2: _compiled_minimize(problem, start, data, l2)
        )

    if not scipy.sparse.issparse(problem.x):  # That cannot be an argument of `jit`.
        yield "defaults", functools.partial(fit, jax.device_put((problem.x, problem.y)))


def _standardised(x: Any, fit: Callable[[Any], Fits]) -> Fits:
    mean, scale = x.mean(0, dtype=float).astype(x.dtype), x.std(0)
    fits = fit((x - mean) / scale)
    return [{"w": f["w"] / scale, "b": f["b"] - (f["w"] / scale) @ mean} for f in fits]


def _in_each_format(problem: Problem, name: str, fit: Callable[[int, Any], Fits]) -> Variants:
    """Float32 and float64, sparse where that may help, and a raw table standardised too.

    Only standardising is timed, since it is part of the method.
    """
    x = problem.x
    layouts = {"": x}
    if not scipy.sparse.issparse(x) and np.mean(x[:1000] != 0) < 0.3:
        layouts["sparse "] = scipy.sparse.csr_matrix(x)
    for (layout, x), dtype in itertools.product(layouts.items(), ("float32", "float64")):
        x = x.astype(dtype, copy=False)
        yield f"{name}, {layout}{dtype}", lambda effort, x=x: fit(effort, x)
        if problem.intercept and not layout:
            yield (
                f"{name}, standardised {dtype}",
                lambda effort, x=x: _standardised(x, functools.partial(fit, effort)),
            )


def _estimator(problem: Problem, name: str, make: Callable[[int, float], Any]) -> Variants:
    """Fits `make(effort, l2)` along the path, from the last fit where the estimator can."""

    def fit(effort: int, x: Any) -> Fits:
        fits, model, y = [], make(effort, problem.l2[0]), problem.y.astype(x.dtype)
        for l2 in problem.l2:
            if fits:
                model.set_params(**make(effort, l2).get_params(deep=False))
            weights = np.array(model.fit(x, y).coef_).squeeze()
            fits.append({"w": weights if weights.shape == problem.start["w"].shape else weights.T})
            if problem.intercept:
                fits[-1]["b"] = np.squeeze(model.intercept_)
        return fits

    return _in_each_format(problem, name, fit)


def _few_parameters(problem: Problem) -> bool:
    return problem.start["w"].size <= _MOST_FOR_NEWTON


def _scikit_learn(solver: str, problem: Problem) -> Variants:
    def make(effort: int, l2: float) -> Any:
        options = {
            "fit_intercept": problem.intercept,
            "tol": _tolerance(effort),
            "max_iter": _NO_LIMIT,
        }
        if problem.kind == "poisson":
            return linear_model.PoissonRegressor(alpha=l2, solver=solver, **options)
        if solver == "coordinate descent":
            return linear_model.Lasso(problem.l1, precompute=_few_parameters(problem), **options)
        if problem.kind == "squares":
            return linear_model.Ridge(l2 * len(problem.y), solver=solver, **options)
        strength = (l2 + problem.l1) * len(problem.y)
        return linear_model.LogisticRegression(
            C=1 / strength if strength else np.inf,
            l1_ratio=float(problem.l1 > 0),
            solver=solver.removesuffix(" dual"),
            dual=solver.endswith("dual"),
            warm_start=True,
            random_state=0,
            **options,
        )

    return _estimator(problem, solver, make)


def newton_cholesky(problem: Problem) -> Variants:
    """scikit-learn's, and for least squares its direct solver."""
    if (
        problem.kind in ("squares", "logistic", "softmax", "poisson")
        and not problem.l1
        and _few_parameters(problem)
    ):
        yield from _scikit_learn(
            "cholesky" if problem.kind == "squares" else "newton-cholesky", problem
        )


def scikit_learn(problem: Problem) -> Variants:
    """Its other solvers."""
    smooth = {"squares": ["sparse_cg"], "poisson": ["lbfgs"]}
    smooth |= dict.fromkeys(("logistic", "softmax"), ("newton-cg", "lbfgs", "saga"))
    with_l1 = {"squares": ["coordinate descent"], "logistic": ["saga"]}
    for solver in (with_l1 if problem.l1 else smooth).get(problem.kind, ()):
        if solver != "saga" or not problem.intercept:  # It takes minutes on a raw table.
            yield from _scikit_learn(solver, problem)


def liblinear(problem: Problem) -> Variants:
    """Through scikit-learn. It would penalise an intercept. Its dual is for rows of small norm."""
    if problem.kind == "logistic" and not problem.intercept:
        if scipy.sparse.issparse(problem.x) or problem.x.shape[1] > problem.x.shape[0]:
            yield from _scikit_learn("liblinear dual", problem)
        yield from _scikit_learn("liblinear", problem)


def glum(problem: Problem) -> Variants:
    """Its own choice of solver."""
    from glum import GeneralizedLinearRegressor

    families = {"squares": "normal", "logistic": "binomial", "poisson": "poisson"}

    def make(effort: int, l2: float) -> Any:
        return GeneralizedLinearRegressor(
            family=families[problem.kind],
            alpha=float(l2 + problem.l1),
            l1_ratio=float(problem.l1 > 0),
            fit_intercept=problem.intercept,
            gradient_tol=_tolerance(effort),
            warm_start=True,
        )

    if problem.kind in families and _few_parameters(problem):
        yield from _estimator(problem, "auto", make)


def skglm(problem: Problem) -> Variants:
    """Its lasso and its L1 logistic regression."""
    from skglm import Lasso, SparseLogisticRegression

    def make(effort: int, _: float) -> Any:
        estimator = Lasso if problem.kind == "squares" else SparseLogisticRegression
        return estimator(alpha=problem.l1, tol=_tolerance(effort), fit_intercept=False)

    if problem.l1:
        yield from _estimator(
            dataclasses.replace(problem, x=np.asfortranarray(problem.x)), "default", make
        )


def cyanure(problem: Problem) -> Variants:
    """Its own choice of solver, and the quasi-Newton and accelerated MISO. It needs a penalty."""
    from cyanure.estimators import Classifier, Regression

    def make(solver: str, effort: int, l2: float) -> Any:
        options = {
            "penalty": "l1" if problem.l1 else "l2",
            "lambda_1": l2 + problem.l1,
            "tol": 1e-12,
        }
        options |= {"max_iter": _iterations(effort), "duality_gap_interval": _NO_LIMIT}
        options |= {"solver": solver, "fit_intercept": False, "verbose": False, "warm_start": True}
        if problem.kind == "squares":
            return Regression(**options)
        return Classifier(
            "logistic" if problem.kind == "logistic" else "multiclass-logistic", **options
        )

    if problem.kind in ("squares", "logistic", "softmax") and not problem.intercept:
        for solver in ("auto", "qning-miso", "catalyst-miso"):
            yield from _estimator(problem, solver, functools.partial(make, solver))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _optax_lbfgs(
    problem: Problem, memory: int, data: tuple, iterations: int, params: Any, l2: float
) -> Any:
    optimizer = optax.lbfgs(memory_size=memory)
    loss = functools.partial(problem.loss, batch=data, l2=l2)

    def step(_: int, carry: tuple) -> tuple:
        params, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=loss
        )
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, iterations, step, (params, optimizer.init(params)))[0]


def optax_lbfgs(problem: Problem) -> Variants:
    """Compiled into one loop, with a memory of 10 or 100, on data that is on the device already."""
    if problem.l1 or scipy.sparse.issparse(problem.x):
        return
    data = jax.device_put((problem.x, problem.y))

    def fit(memory: int, effort: int, x: jax.Array = data[0]) -> Fits:
        solve = functools.partial(_optax_lbfgs, problem, memory, (x, data[1]), _iterations(effort))
        return _along_the_path(problem, solve)

    def standardised(memory: int, effort: int) -> Fits:
        return _standardised(data[0], functools.partial(fit, memory, effort))

    for memory in (100, 10):
        if problem.intercept:
            yield f"memory {memory}, standardised", functools.partial(standardised, memory)
        else:
            yield f"memory {memory}", functools.partial(fit, memory)


OURS = {
    "minimize": minimize,
    "minimize, to the target": minimize_to_the_target,
    "minimize, under jit": minimize_under_jit,
}
PEERS = {
    "Newton-Cholesky": newton_cholesky,
    "optax.lbfgs": optax_lbfgs,
    "scikit-learn": scikit_learn,
    "liblinear": liblinear,
    "glum": glum,
    "skglm": skglm,
    "cyanure": cyanure,
}
