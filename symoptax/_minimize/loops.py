"""SVRG's two loops: an epoch of cheap steps, and then a snapshot."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from symoptax._core import trees
from symoptax._core.arguments import Scalar
from symoptax._core.trees import Tree
from symoptax._gradients.svrg import refresh, svrg
from symoptax._minimize import tuning
from symoptax._minimize.finite_sum import FiniteSum
from symoptax._minimize.mass import Mass, fit_mass, unit_mass
from symoptax._minimize.result import History, Status

_FAILURES_ALLOWED = 8
_FIRST_STAGE = 4
_SLOW_PACE = -0.7  # Log of the factor by which the squared gradient falls in an epoch.


class Snapshot(NamedTuple):
    """A point, with the loss and gradient over all the data."""

    x: jax.Array
    loss: jax.Array
    grad: jax.Array

    @property
    def finite(self) -> jax.Array:
        return jnp.isfinite(self.loss) & jnp.isfinite(self.grad + self.x).all()

    @property
    def grad_norm(self) -> jax.Array:
        return jnp.linalg.norm(self.grad)


class Tuner(NamedTuple):
    """What the automatic method carries between epochs. A stage is the life of one mass."""

    secants: tuning.Secants
    trust: jax.Array
    failures: jax.Array
    pace: jax.Array


class Run(NamedTuple):
    """The state between epochs. `status` is MAX_EPOCHS for as long as nothing else ends the run."""

    epochs: jax.Array
    status: jax.Array
    best: Snapshot
    history: History
    curvature: tuning.Curvature
    random_iterate: jax.Array
    epochs_kept: jax.Array


@dataclasses.dataclass(frozen=True)
class Loops:
    """The fixed settings of one solve."""

    problem: FiniteSum
    batch_size: int
    steps: int
    max_epochs: int
    tol: Scalar | None
    key: jax.Array
    progress: bool

    def _snapshot(self, x: jax.Array) -> Snapshot:
        return Snapshot(x, *self.problem.value_and_grad(x))

    def _noise(self, run: Run) -> jax.Array:
        """An epoch's random integers, in one draw, since each draw is slow to compile."""
        shape = (3, max(self.batch_size, tuning.GROUPS) + 1)
        bits = jax.random.bits(jax.random.fold_in(self.key, run.epochs), shape, jnp.uint32)
        return (bits >> 2).astype(jnp.int32)

    def _running(self, run: Run) -> jax.Array:
        return (run.status == Status.MAX_EPOCHS.value) & (run.epochs < self.max_epochs)

    def start(self, x: jax.Array) -> Run:
        first = self._snapshot(x)
        blank = jnp.full(self.max_epochs + 1, jnp.nan, x.dtype)
        history = History(blank.at[0].set(first.loss), blank.at[0].set(first.grad_norm))
        done = ~first.grad.any() if self.tol is None else first.grad_norm <= self.tol
        status = _first_of((~first.finite, Status.BAD_START), (done, Status.CONVERGED))
        zero = jnp.zeros((), jnp.int32)
        return Run(
            zero, status, first, history, tuning.Curvature(x, x[0], x[0], jnp.array(True)), x, zero
        )

    def _measure(
        self, run: Run, at: Snapshot, mass: Mass, restart: jax.Array, noise: jax.Array
    ) -> Run:
        size = min(self.problem.size, max(self.batch_size // tuning.GROUPS, 4))
        groups = self.problem.batches(size, noise[1])
        return run._replace(
            curvature=tuning.measure_curvature(
                run.curvature, restart, self.problem, at.x, at.grad, mass, groups, size
            )
        )

    def _inner_loop(
        self,
        optimizer: optax.GradientTransformationExtraArgs,
        state: optax.OptState,
        to_tree: Callable[[jax.Array], Tree],
        snapshot: Snapshot,
        x: jax.Array,
        noise: jax.Array,
    ) -> tuple[Snapshot, optax.OptState, jax.Array]:
        """Returns the next snapshot, the optimizer's state, and one iterate at random."""
        batches = self.problem.batches(self.batch_size, noise[0])

        def step(index: jax.Array, carry: tuple) -> tuple:
            params, state, drawn = carry
            drawn = optax.tree.where(index == noise[2, 0] % self.steps, params, drawn)

            def value_fn(params: Tree) -> jax.Array:
                return self.problem.loss(trees.real_coordinates(params)[0], batch)

            batch = batches(index)
            value, grads = trees.value_and_descent_gradient(value_fn, params)
            updates, state = optimizer.update(grads, state, params, value=value, value_fn=value_fn)
            return optax.apply_updates(params, updates), state, drawn

        carry = to_tree(x), refresh(state, to_tree(snapshot.x), to_tree(snapshot.grad)), to_tree(x)
        params, state, drawn = jax.lax.fori_loop(0, self.steps, step, carry)
        x, drawn = (trees.real_coordinates(tree)[0] for tree in (params, drawn))
        return self._snapshot(x), state, drawn

    def _converged(self, run: Run, at: Snapshot, mass: Mass) -> jax.Array:
        if self.tol is not None:
            return at.grad_norm <= self.tol
        eps = float(jnp.finfo(at.x.dtype).eps)
        gain = trees.inner(at.grad, mass.velocity(at.grad)) / run.curvature.largest
        # What a gradient step would gain, against what rounding x can lose, and against the loss.
        rounding = eps**2 * run.curvature.largest * mass.squared_length(at.x)
        negligible = eps**1.5 * jnp.abs(at.loss) + eps**3 * jnp.abs(run.history.loss[0])
        return jnp.isfinite(rounding) & (gain <= rounding + negligible)

    def _record(
        self, run: Run, new: Snapshot, kept: jax.Array, drawn: jax.Array, noise: jax.Array
    ) -> Run:
        epochs, epochs_kept = run.epochs + 1, run.epochs_kept + kept.astype(jnp.int32)
        if self.progress:
            line = "epoch {:4d}  loss {:.8g}  gradient norm {:.3g}"
            jax.debug.print(line, epochs, new.loss, new.grad_norm)
        replaces = kept & (noise[2, 1] % jnp.maximum(epochs_kept, 1) == 0)  # Reservoir sampling.
        return run._replace(
            epochs=epochs,
            history=History(
                run.history.loss.at[epochs].set(new.loss),
                run.history.grad_norm.at[epochs].set(new.grad_norm),
            ),
            random_iterate=jnp.where(replaces, drawn, run.random_iterate),
            epochs_kept=epochs_kept,
        )

    def follow(
        self, run: Run, inner: optax.GradientTransformation, to_tree: Callable[[jax.Array], Tree]
    ) -> Run:
        """The paper's loops, around the caller's optimizer."""
        optimizer, mass = svrg(inner), unit_mass(self.problem, run.best.x)

        def epoch(carry: tuple[Run, Snapshot, optax.OptState]) -> tuple:
            run, old, state = carry
            noise = self._noise(run)
            if self.tol is None:
                run = self._measure(run, old, mass, jnp.array(False), noise)
            new, state, drawn = self._inner_loop(optimizer, state, to_tree, old, old.x, noise)
            run = self._record(run, new, new.finite, drawn, noise)
            improved = _improves(new, run.best)
            # A diverging run can have a gradient that is small beside its loss.
            converged = self._converged(run, new, mass) & (improved | (self.tol is not None))
            status = _first_of((~new.finite, Status.DIVERGED), (converged, Status.CONVERGED))
            best = optax.tree.where(improved | (converged & new.finite), new, run.best)
            return run._replace(status=status, best=best), new, state

        carry = run, run.best, optimizer.init(to_tree(run.best.x))
        return jax.lax.while_loop(lambda carry: self._running(carry[0]), epoch, carry)[0]

    def _tuned_epoch(self, mass: Mass, begun: jax.Array, carry: tuple[Run, Tuner]) -> tuple:
        run, tuner = carry
        old, noise = run.best, self._noise(run)
        run = self._measure(run, old, mass, run.epochs == begun, noise)
        batch_noise = 1 / self.batch_size - 1 / self.problem.size
        optimizer = svrg(
            tuning.heavy_ball(run.curvature, tuner.trust, mass, batch_noise, self.steps)
        )
        x = old.x + tuner.secants.extrapolation(old.grad)
        new, _, drawn = self._inner_loop(optimizer, optimizer.init(x), lambda x: x, old, x, noise)

        kept = _improves(new, old)
        run = self._record(run, new, kept, drawn, noise)
        best = optax.tree.where(kept, new, old)
        move, change = new.x - old.x, new.grad - old.grad
        # A step too short to change the slope, or even x, must grow.
        timid = jnp.where(
            kept, 4 * trees.inner(move, change) < -trees.inner(move, old.grad), ~move.any()
        )
        failures = jnp.where(kept, 0, tuner.failures + 1)
        growth = jnp.where(timid, 10.0, jnp.where(kept, 1.5, 0.4 ** failures.astype(x.dtype)))
        before, after = (trees.inner(g, mass.velocity(g)) for g in (old.grad, best.grad))
        tuner = Tuner(
            optax.tree.where(kept, tuner.secants.add(move, change), tuning.Secants.empty(x)),
            jnp.minimum(1, tuner.trust * growth),
            failures,
            0.7 * tuner.pace + 0.3 * jnp.log(after / before),
        )
        status = _first_of(
            (self._converged(run, best, mass), Status.CONVERGED),
            (failures >= _FAILURES_ALLOWED, Status.STALLED),
        )
        return run._replace(status=status, best=best), tuner

    def tune(self, run: Run) -> Run:
        """The automatic method. It pays for a mass only once progress without one is slow."""
        x = run.best.x

        def stage(carry: tuple[Run, Tuner, Mass]) -> tuple[Run, Tuner, Mass]:
            run, tuner, mass = carry
            begun = run.epochs

            def refit() -> Mass:
                batches = self.problem.batches(self.batch_size, self._noise(run)[2])
                count = self.problem.size // self.batch_size
                key = jax.random.fold_in(self.key, self.max_epochs + begun)
                return fit_mass(mass, self.problem, run.best.x, batches, count, key)

            def continues(carry: tuple[Run, Tuner]) -> jax.Array:
                young = carry[0].epochs < 2 * begun + _FIRST_STAGE
                return self._running(carry[0]) & (young | (carry[1].pace < _SLOW_PACE))

            fitted = jax.lax.cond(begun > 0, refit, lambda: mass)
            epoch = functools.partial(self._tuned_epoch, fitted, begun)
            return *jax.lax.while_loop(continues, epoch, (run, tuner)), fitted

        tuner = Tuner(
            tuning.Secants.empty(x), jnp.ones_like(x[0]), run.epochs, jnp.zeros_like(x[0])
        )
        carry = run, tuner, unit_mass(self.problem, x)
        return jax.lax.while_loop(lambda carry: self._running(carry[0]), stage, carry)[0]


def _improves(new: Snapshot, old: Snapshot) -> jax.Array:
    """Whether the loss fell. Where rounding hides the change, the gradients still show it."""
    eps = float(jnp.finfo(old.x.dtype).eps)
    rise = new.loss - old.loss
    by_trapezoid = trees.inner(new.x - old.x, new.grad + old.grad)
    hidden = jnp.abs(rise) <= 16 * eps * jnp.abs(old.loss)
    return new.finite & (jnp.where(hidden, by_trapezoid, rise) < 0)


def _first_of(*cases: tuple[jax.Array, Status]) -> jax.Array:
    conditions, codes = zip(*cases, strict=True)
    return jnp.select(conditions, [jnp.int32(c) for c in codes], jnp.int32(Status.MAX_EPOCHS))
