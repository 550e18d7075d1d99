"""`minimize` itself: it checks the arguments, picks the method, and runs it eagerly or compiled."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import threadpoolctl

from symoptax._core import arguments
from symoptax._core.arguments import Scalar
from symoptax._core.trees import Tree
from symoptax._gradients.full_gradient import count_examples
from symoptax._minimize import inputs
from symoptax._minimize.backend import Array, is_traced, namespace, standard_arithmetic
from symoptax._minimize.implicit import differentiable
from symoptax._minimize.inputs import Template
from symoptax._minimize.newton import descend
from symoptax._minimize.objective import Objective, is_sparse
from symoptax._minimize.problem import Problem
from symoptax._minimize.progress_bar import ProgressBar
from symoptax._minimize.region import Point, make_region
from symoptax._minimize.result import MinimizeResult, Status
from symoptax._minimize.run import Run, Settings, subgrad_norm
from symoptax._minimize.svrg_loops import InnerLoop, run_svrg
from symoptax._minimize.traps import leave_plateau

_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


class _Options(NamedTuple):
    """What a compiled solver is specific to. `rounded_away` says that float32 lost a column."""

    inner: InnerLoop | None
    max_epochs: int
    random_iterate: bool
    progress: bool
    rounded_away: bool


@jax.jit
def _flatten(template: Template) -> jax.Array:
    return inputs.to_vector(template.arrays)


@jax.jit
def _unflatten(template: Template, result: MinimizeResult) -> MinimizeResult:
    params, drawn = jax.tree.map(template.arrays_at, (result.params, result.random_iterate))
    return result._replace(params=params, random_iterate=drawn)


def _settings(options: _Options, tol: Scalar | None, key: jax.Array | None, x: Array) -> Settings:
    draws = None
    if key is not None and options.random_iterate:
        unused_key = jax.random.fold_in(key, options.max_epochs)  # The epochs fold in less.
        draws = namespace(x).asarray(
            jax.random.uniform(unused_key, (options.max_epochs,), jnp.float32)
        )
    return Settings(options.max_epochs, tol, draws, ProgressBar() if options.progress else None)


def _solve(
    problem: Problem, start: Point, options: _Options, tol: Scalar | None, key: jax.Array | None
) -> MinimizeResult:
    """The result, with parameters as vectors."""
    if key is None and (options.inner or options.random_iterate):
        key = jax.random.key(0)
    start, settings = leave_plateau(problem, start), _settings(options, tol, key, start.x)
    run: Run = (
        run_svrg(problem, start, settings, options.inner, key)
        if options.inner
        else descend(problem, start, settings)
    )
    if settings.bar:
        settings.bar.close(run.status == Status.CONVERGED.value)
    status = run.status
    if options.rounded_away and tol is None:
        at_rest = (status == Status.CONVERGED.value) | (status == Status.STALLED.value)
        status = namespace(start.x).where(at_rest, np.int32(Status.IMPRECISE), status)
    return MinimizeResult(
        params=run.best.x,
        loss=run.best.loss,
        grad_norm=subgrad_norm(run.best),
        epochs=run.epochs,
        converged=status == Status.CONVERGED.value,
        status=status,
        history=run.history,
        random_iterate=run.random_iterate if options.random_iterate else None,
    )


@functools.partial(jax.jit, static_argnames="options")
def _solve_traced(
    problem: Problem, x: Array, options: _Options, tol: Scalar | None, key: jax.Array | None
) -> MinimizeResult:
    with standard_arithmetic():
        fixed, x, tol = jax.lax.stop_gradient((problem, x, tol))
        result = _solve(fixed, fixed.at(fixed.within_bounds(x)), options, tol, key)
        x, loss = differentiable(problem, result.params, result.loss)
    return result._replace(params=x, loss=loss)


def _dispatch(
    problem: Problem, x: Array, options: _Options, tol: Scalar | None, key: jax.Array | None
) -> MinimizeResult:
    """Drives the epochs from Python if it can, which leaves little to compile."""
    if not is_traced((problem, x, tol, key)):
        first = problem.within_bounds(np.asarray(x))
        evaluated = problem.objective.value_and_grad(first)
        if not is_traced(evaluated):  # The loss may close over a traced value.
            # After each product, the idle threads of BLAS would spin on the cores that XLA needs.
            with np.errstate(all="ignore"), _thread_pools().limit(limits=1, user_api="blas"):
                return _solve(problem, problem.point(first, evaluated), options, tol, key)
    return _solve_traced(problem, x, options, tol, key)


def minimize(
    loss_fn: Callable[..., jax.Array],
    params: optax.Params,
    data: Tree,
    *,
    args: tuple = (),
    l1: Any = 0.0,
    bounds: tuple[Any, Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    inner_steps: int | None = None,
    max_epochs: int = 1000,
    tol: jax.typing.ArrayLike | None = None,
    key: jax.Array | None = None,
    random_iterate: bool = False,
    progress: bool = False,
) -> MinimizeResult:
    """Minimises a smooth loss on a data set to high accuracy, with no tuning.

    It takes quasi-Newton steps on the whole data, preconditioned by the Hessian of a sample
    of the rows. Columns may have any scale and offset. It works under `jit` and `vmap`, and the
    solution can be differentiated in `args`, `data`, `l1` and `bounds`. A run that fails does not
    raise, so check `converged` and `message`.

    Args:
        loss_fn: `loss_fn(params, data, *args)`: a mean, a sum or any other pure function of the
            rows. Pass the same function again to reuse what was compiled.
        params: The starting point, any pytree. Floating arrays and Python numbers are optimised.
        data: A pytree of arrays, DataFrames, Series, lists or SciPy sparse matrices, with one row
            per example. The loss receives arrays, and for a sparse matrix an x that offers `x @ w`.
        args: Further arrays for `loss_fn`. New values need no new compilation.
        l1: Adds `Σ l1·|θ|` to the loss, and gives exact zeros. A number, or a tree like `params`
            or a prefix of one.
        bounds: A pair `(low, high)`, each of the same form as `l1`. None stands for no bound.
        optimizer: An Optax optimizer to run inside `svrg` in place of the automatic method, with
            no tuning and no going back. `optax.sgd(rate, momentum)` gives the paper's SVRG-CM.
        batch_size: The rows in a step of `optimizer`: a few dozen on a CPU, and 1,024 elsewhere.
        inner_steps: The steps of `optimizer` in an epoch. By default, one pass over the data.
        max_epochs: The most epochs. Each is one step of the automatic method, or one snapshot.
        tol: Stop once the norm of the gradient is at most this. By default, stop at a minimum.
        key: Draws the batches of `optimizer`, and the random iterate.
        random_iterate: Whether to also return the uniformly random iterate of the paper's bound.
        progress: Whether to show a progress bar.

    Returns:
        A `MinimizeResult`.

    Examples:
        >>> import jax.numpy as jnp, numpy as np, symoptax
        >>> x = np.random.default_rng(0).normal(size=(1000, 3))
        >>> y = x @ [2.0, -3.0, 0.0]
        >>> def loss(w, batch):
        ...     x, y = batch
        ...     return jnp.mean((x @ w - y) ** 2)
        >>> result = symoptax.minimize(loss, np.zeros(3), (x, y), l1=0.001)
        >>> print(result.converged, *(f"{w:.2f}" for w in result.params), result.params[2] == 0)
        True 2.00 -3.00 0.00 True
    """
    if not isinstance(args, tuple):
        raise TypeError(f"`args` must be a tuple, as in `args=(value,)`, but is {args!r}.")
    data, rounded_away = inputs.to_arrays("data", data, lists_are_columns=True)
    size = count_examples(data, is_leaf=is_sparse)
    if not size:
        raise ValueError("`data` is empty: its leading axis has length 0.")
    template = Template.of(params)
    x = _flatten(template)
    args, _ = inputs.to_arrays("args", args)
    objective = Objective(template, data, args, loss_fn, size, template.eps)
    problem = Problem(objective, make_region(l1, bounds, template, x.dtype))
    if problem.region and optimizer is not None:
        raise ValueError("`l1` and `bounds` need the automatic method. Pass no `optimizer`.")
    if batch_size is not None:
        batch_size = arguments.positive_integer("batch_size", batch_size)
    if inner_steps is not None:
        inner_steps = arguments.positive_integer("inner_steps", inner_steps)
    options = _Options(
        inner=None if optimizer is None else InnerLoop.of(optimizer, size, batch_size, inner_steps),
        max_epochs=arguments.positive_integer("max_epochs", max_epochs),
        random_iterate=random_iterate,
        progress=progress,
        rounded_away=rounded_away,
    )
    tolerance = None if tol is None else arguments.number("tol", tol)
    result = _unflatten(template, _dispatch(problem, x, options, tolerance, key))
    drawn = template.rebuild(result.random_iterate) if random_iterate else None
    return result._replace(params=template.rebuild(result.params), random_iterate=drawn)
