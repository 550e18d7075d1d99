"""The solvers. Each offers variants, and each variant maps a budget to the weights it finds."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse
from sklearn import linear_model

import symoptax
from benchmarks.finite_sum.problems import Problem

Variants = Iterator[tuple[str, Callable[[int], Any]]]


def minimize(problem: Problem, data: tuple) -> Variants:
    """Untuned. The budget only tightens the tolerance."""
    solve = functools.partial(symoptax.minimize, problem.loss, problem.start, data)
    yield "untuned", lambda budget: solve(tol=0.7**budget).params


def minimize_to_the_end(problem: Problem, data: tuple) -> Variants:
    """Untuned, and left to stop by itself, well past the target."""
    yield "default tol", lambda _: symoptax.minimize(problem.loss, problem.start, data).params


@functools.partial(jax.jit, static_argnums=0)
def _lbfgs(problem: Problem, data: tuple, iterations: int) -> jax.Array:
    optimizer = optax.lbfgs()

    def loss(w: jax.Array) -> jax.Array:
        return problem.loss(w, data)

    def step(_: int, carry: tuple) -> tuple:
        w, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(w, state=state)
        updates, state = optimizer.update(grad, state, w, value=value, grad=grad, value_fn=loss)
        return w + updates, state

    w = jnp.asarray(problem.start)
    return jax.lax.fori_loop(0, iterations, step, (w, optimizer.init(w)))[0]


def lbfgs(problem: Problem, data: tuple) -> Variants:
    """`optax.lbfgs`, compiled into one loop."""
    yield "default", functools.partial(_lbfgs, problem, data)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _epochs(
    problem: Problem, reduced: bool, size: int, data: tuple, rate: float, epochs: int
) -> jax.Array:
    """Plain SVRG, or Adam with a linear decay, on contiguous slices at random offsets."""
    n, w = len(problem.y), jnp.asarray(problem.start)
    steps = n // size
    optimizer = optax.with_extra_args_support(
        optax.adam(lambda t: rate * (1 - t / (epochs * steps)))
    )
    if reduced:
        optimizer = symoptax.svrg(optax.sgd(rate))

    def step(carry: tuple, offset: jax.Array) -> tuple:
        w, state = carry
        batch = [jax.lax.dynamic_slice_in_dim(part, offset, size) for part in data]
        value_fn = functools.partial(problem.loss, batch=batch)
        updates, state = optimizer.update(jax.grad(value_fn)(w), state, w, value_fn=value_fn)
        return (w + updates, state), None

    def epoch(number: int, carry: tuple) -> tuple:
        w, state = carry
        if reduced:
            state = symoptax.refresh(state, w, jax.grad(problem.loss)(w, data))
        offsets = jax.random.randint(jax.random.key(number), (steps,), 0, n - size + 1)
        return jax.lax.scan(step, (w, state), offsets)[0]

    return jax.lax.fori_loop(0, epochs, epoch, (w, optimizer.init(w)))[0]


def adam(problem: Problem, data: tuple) -> Variants:
    """Tuned over the rate and the batch size."""
    for size, rate in itertools.product((len(problem.y), 256), (3, 10, 30, 1, 0.3, 0.03, 0.003)):
        yield (
            f"batch {size}, rate {rate}",
            functools.partial(_epochs, problem, False, size, data, rate),
        )


def _svrg_grid(problem: Problem) -> Iterator[tuple[int, float]]:
    scales = 2.5, 24, 8, 48, 96, 192, 384, 12, 4, 1.2  # The likeliest first, to cut the rest short.
    squared_norm = float(np.mean(np.sum(problem.x**2, 1)))
    return itertools.product((16, 64, 4, 256), (scale / squared_norm for scale in scales))


def svrg(problem: Problem, data: tuple) -> Variants:
    """Without momentum, tuned over the rate and the batch size."""
    for size, rate in _svrg_grid(problem):
        solve = functools.partial(_epochs, problem, True, size, data, rate)
        yield f"batch {size}, rate {rate:.2g}", solve


def nemos(problem: Problem, data: tuple) -> Variants:
    """The SVRG of nemos, over the same grid."""
    from nemos.solvers import SVRG

    @functools.partial(jax.jit, static_argnums=0)
    def solve(size: int, data: tuple, rate: float, epochs: int) -> jax.Array:
        def epoch(number: int, w: jax.Array) -> jax.Array:
            # It compiles for each `maxiter`, so it is run for the fewest epochs, again and again.
            options = {"key": jax.random.key(number), "stepsize": rate, "batch_size": size}
            solver = SVRG(lambda w, *batch: problem.loss(w, batch), maxiter=2, tol=0.0, **options)
            return solver.run(w, *data).params

        return jax.lax.fori_loop(0, epochs, epoch, jnp.asarray(problem.start))

    for size, rate in _svrg_grid(problem):
        yield f"batch {size}, rate {rate:.2g}", functools.partial(solve, size, data, rate)


def _estimator_variants(problem: Problem, make: Callable[[int], Any]) -> Variants:
    """A scikit-learn style estimator on each input format. None of them has the robust loss."""
    formats = {"float32": problem.x, "float64": problem.x.astype(np.float64)}
    if np.mean(problem.x != 0) < 0.3:
        formats = {f"sparse {k}": scipy.sparse.csr_matrix(x) for k, x in formats.items()} | formats

    def fit(x: Any, budget: int) -> np.ndarray:
        weights = np.squeeze(make(budget).fit(x, problem.y.astype(x.dtype)).coef_)
        return weights if weights.shape == problem.start.shape else weights.T

    if problem.kind != "robust":
        yield from ((name, functools.partial(fit, x)) for name, x in formats.items())


def cyanure(problem: Problem, data: tuple) -> Variants:
    """Its own choice of solver, and the quasi-Newton and accelerated MISO."""
    from cyanure.estimators import Classifier, Regression

    def make(solver: str, budget: int) -> Any:
        options = {"lambda_1": problem.l2, "solver": solver, "max_iter": budget, "tol": 1e-12}
        options |= {"fit_intercept": False, "verbose": False, "duality_gap_interval": budget + 1}
        if problem.kind == "squares":
            return Regression(**options)
        return Classifier(
            "logistic" if problem.kind == "logistic" else "multiclass-logistic", **options
        )

    for solver in ("auto", "qning-miso", "catalyst-miso"):
        for name, fit in _estimator_variants(problem, functools.partial(make, solver)):
            yield f"{solver}, {name}", fit


def _scikit_learn(for_classes: str, for_squares: str, problem: Problem, data: tuple) -> Variants:
    penalty = problem.l2 * len(problem.y)

    def make(budget: int) -> Any:
        options = {"fit_intercept": False, "max_iter": budget, "tol": 1e-12, "random_state": 0}
        if problem.kind == "squares":
            return linear_model.Ridge(penalty, solver=for_squares, **options)
        return linear_model.LogisticRegression(C=1 / penalty, solver=for_classes, **options)

    return _estimator_variants(problem, make)


OURS = {"minimize": minimize, "minimize, default tol": minimize_to_the_end}
PEERS = {
    "optax.lbfgs": lbfgs,
    "Adam": adam,
    "plain SVRG": svrg,
    "nemos SVRG": nemos,
    "cyanure": cyanure,
    "sklearn SAGA": functools.partial(_scikit_learn, "saga", "saga"),
    "sklearn L-BFGS or CG": functools.partial(_scikit_learn, "lbfgs", "sparse_cg"),
}
SECOND_ORDER = {
    "sklearn Newton-Cholesky": functools.partial(_scikit_learn, "newton-cholesky", "cholesky")
}
