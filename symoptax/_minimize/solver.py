"""The public face of the finite-sum solver."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from symoptax._core import arguments, trees
from symoptax._core.arguments import Scalar
from symoptax._core.trees import Tree
from symoptax._gradients.full_gradient import count_examples, scalar_loss
from symoptax._minimize.finite_sum import FiniteSum
from symoptax._minimize.loops import Loops
from symoptax._minimize.result import MinimizeResult, Status

_FEWEST_STEPS = 16


@functools.partial(jax.jit, static_argnums=range(7))
def _solve(
    loss_fn: Callable[..., jax.Array],
    optimizer: optax.GradientTransformation | None,
    batch_size: int,
    steps: int,
    max_epochs: int,
    random_iterate: bool,
    progress: bool,
    params: optax.Params,
    data: Tree,
    args: tuple,
    tol: Scalar | None,
    key: jax.Array | None,
) -> MinimizeResult:
    x, to_tree = trees.real_coordinates(params)
    if not x.size:
        raise ValueError("`params` has no floating-point leaf to optimise. Convert it to floats.")
    whole = jax.tree.map(lambda leaf: trees.widen(leaf) if trees.can_train(leaf) else leaf, params)

    def to_params(x: jax.Array) -> optax.Params:
        return trees.overlay(to_tree(x), whole)

    @jax.jit  # Traced once per batch shape.
    def loss(x: jax.Array, batch: Tree) -> jax.Array:
        return scalar_loss(loss_fn(to_params(x), batch, *args)).astype(x.dtype)

    key = jax.random.key(0) if key is None else key
    loops = Loops(FiniteSum(loss, data), batch_size, steps, max_epochs, tol, key, progress)
    run = loops.start(x)
    run = loops.tune(run) if optimizer is None else loops.follow(run, optimizer, to_tree)
    return MinimizeResult(
        params=to_params(run.best.x),
        loss=run.best.loss,
        grad_norm=run.best.grad_norm,
        epochs=run.epochs,
        converged=jnp.equal(run.status, Status.CONVERGED.value),
        status=run.status,
        history=run.history,
        random_iterate=to_params(run.random_iterate) if random_iterate else None,
    )


def minimize(
    loss_fn: Callable[..., jax.Array],
    params: optax.Params,
    data: Tree,
    *,
    args: tuple = (),
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    inner_steps: int | None = None,
    max_epochs: int = 300,
    tol: jax.typing.ArrayLike | None = None,
    key: jax.Array | None = None,
    random_iterate: bool = False,
    progress: bool = False,
) -> MinimizeResult:
    """Minimises a mean over examples to high accuracy, by SVRG with momentum.

    It needs no tuning: it sets the step and momentum from Hessian-vector products, takes back any
    epoch that raised the loss, and fits a mass matrix if progress is slow. It works under `jit`
    and `vmap`. A run that fails does not raise, so check `converged` and `message`.

    Args:
        loss_fn: `loss_fn(params, batch, *args)`: the mean loss of a batch, plus any regulariser.
            It must be pure. Pass the same function again to reuse the compiled solver.
        params: The starting point, any pytree of arrays. Only floating leaves are optimised.
        data: A pytree of arrays with one row per example. It is neither shuffled nor copied.
        args: Further arrays for `loss_fn`. New values need no new compilation.
        optimizer: An Optax optimizer to run inside `svrg` in place of the automatic one, with no
            tuning and no going back. `optax.sgd(rate, momentum)` gives the paper's algorithm.
        batch_size: By default a few dozen, which suits a CPU. Accelerators want more.
        inner_steps: The steps between snapshots. By default, one pass over the data.
        max_epochs: The most snapshots to take after the first.
        tol: Stop once the norm of the full gradient is at most this. By default, stop once it is
            so small that a gradient step would change the loss or the parameters by less than
            rounding does, a test that does not depend on the scale of either.
        key: Draws the batches. The same key gives the same result.
        random_iterate: Whether to also return the uniformly random iterate of the paper's bound.
        progress: Whether to print a line for each epoch.

    Examples:
        >>> import jax.numpy as jnp, numpy as np, symoptax
        >>> x = np.random.default_rng(0).normal(size=(1000, 2))
        >>> y = x @ [2.0, -3.0]
        >>> def loss(w, batch):
        ...     x, y = batch
        ...     return jnp.mean((x @ w - y) ** 2)
        >>> result = symoptax.minimize(loss, np.zeros(2), (x, y))
        >>> print(result.converged, *(f"{w:.3f}" for w in result.params))
        True 2.000 -3.000
    """
    examples = count_examples(data)
    if not examples:
        raise ValueError("`data` is empty: its leading axis has length 0.")
    if not isinstance(args, tuple):
        raise TypeError(f"`args` must be a tuple, as in `args=(value,)`, but is {args!r}.")
    if batch_size is None:
        # Small batches need the fewest epochs. Below about 48 rows, a step's overhead dominates.
        batch_size = min(math.isqrt(examples), max(48, round(1.5 * examples ** (1 / 3))))
    batch_size = min(examples, arguments.positive_integer("batch_size", batch_size))
    if inner_steps is None:
        inner_steps = max(_FEWEST_STEPS, examples // batch_size)
    return _solve(
        loss_fn,
        optimizer,
        batch_size,
        arguments.positive_integer("inner_steps", inner_steps),
        arguments.positive_integer("max_epochs", max_epochs),
        random_iterate,
        progress,
        params,
        data,
        args,
        None if tol is None else arguments.number("tol", tol),
        key,
    )
