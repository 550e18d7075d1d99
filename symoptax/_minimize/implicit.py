"""Derivatives of a minimum, from the condition that holds there and not from the way to it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from symoptax._core.trees import Tree
from symoptax._minimize.backend import Operator, standard_arithmetic
from symoptax._minimize.conjugate_gradients import conjugate_gradients
from symoptax._minimize.fitting import Mass, fit_mass
from symoptax._minimize.inputs import Template
from symoptax._minimize.objective import Objective
from symoptax._minimize.plan import plan
from symoptax._minimize.problem import Problem

_MAX_STEPS = 2000  # Twice a run's default epochs, which reduce the error at about the same rate.


def _solve(mass: Mass, eps: float, product: Operator, b: jax.Array) -> jax.Array:
    """Solves Hv = b to a relative error of eps^¾, as the minimum was found, or gives NaN."""
    tolerance = eps**1.5 * (b @ mass.solve(b))
    last = conjugate_gradients(
        product, mass.solve, b, lambda last: (last.error > tolerance) & (last.steps < _MAX_STEPS)
    )
    return jnp.where(last.error <= tolerance, last.solution, jnp.nan)


def _closure_converted(objective: Objective, x: jax.Array) -> Objective:
    """The same loss of x, with all that it closes over among its arguments."""
    loss, closed_over = jax.closure_convert(lambda x, o: o.loss(x, o.data), x, objective)

    def loss_fn(x: jax.Array, data: Tree, others: Objective, closed_over: list) -> jax.Array:
        return loss(x, dataclasses.replace(others, data=data), *closed_over)

    args = dataclasses.replace(objective, data=None), closed_over
    return dataclasses.replace(objective, template=Template.of(x), args=args, loss_fn=loss_fn)


def _on_face(x: jax.Array, problem: Problem) -> tuple[jax.Array, jax.Array]:
    """The whole objective and its gradient, for as long as no coordinate changes its sign."""
    value, grad = jax.value_and_grad(problem.objective.loss)(x, problem.objective.data)
    if problem.region is None:
        return value, grad
    penalty_grad = problem.region.l1 * jnp.sign(x)
    return value + penalty_grad @ x, grad + penalty_grad


@jax.custom_jvp
def _minimum(x: jax.Array, loss: jax.Array, problem: Problem) -> tuple[jax.Array, jax.Array]:
    """The identity on a minimum and its loss, which `_derivative` ties to the problem."""
    return x, loss


def _push_forward(function: Callable, primals: Tree, tangents: Tree) -> Tree:
    """`jax.jvp` by reverse mode twice, since sparse products and `odeint` have no forward mode."""
    leaves, structure = jax.tree.flatten(primals)
    changes = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if not _is_zero(t)}

    def of_moving(moving: dict[int, jax.Array]) -> Tree:
        return function(
            *jax.tree.unflatten(structure, [moving.get(i, x) for i, x in enumerate(leaves)])
        )

    output, pullback = jax.vjp(of_moving, {i: leaves[i] for i in changes})
    return jax.vjp(pullback, output)[1]((changes,))[0]


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero)


def _tangent_at_bounds(x: jax.Array, problem: Problem, d_problem: Problem) -> jax.Array:
    """A coordinate that is at a bound moves with it. The others get 0."""
    dx, region, d_region = jnp.zeros_like(x), problem.region, d_problem.region
    if region and d_region:
        for bound, d_bound in (region.high, d_region.high), (region.low, d_region.low):
            dx = dx if _is_zero(d_bound) else jnp.where(x == bound, d_bound, dx)
    return dx


def _preconditioner(x: jax.Array, problem: Problem) -> Mass:
    """The best mass at x, on the interior coordinates."""
    x, problem = jax.lax.stop_gradient((x, problem))
    point, free = problem.at(x), problem.interior(x) if problem.region else None
    fit = fit_mass(problem, plan(problem.objective, x)[-1], point, start=point)
    # With no gradient to follow, this drops the directions that the loss does not determine.
    return fit.mass.restrict(jnp.zeros_like(x), free, fit.dispersion, problem.objective.eps)


@functools.partial(_minimum.defjvp, symbolic_zeros=True)
@standard_arithmetic()
def _derivative(primals: tuple, tangents: tuple) -> tuple:
    """The gradient g stays zero on the interior coordinates, so there H·dx = -dg."""
    (*_, problem), (*_, d_problem) = primals, tangents
    x, loss = _minimum(*primals)
    interior, dx_at_bounds = problem.interior(x), _tangent_at_bounds(x, problem, d_problem)
    d_loss, d_grad = _push_forward(_on_face, (x, problem), (dx_at_bounds, d_problem))
    _, hessian_times = jax.vjp(lambda x: _on_face(x, problem)[1], x)
    dx_interior = jax.lax.custom_linear_solve(
        lambda v: interior * hessian_times(interior * v)[0],
        -(interior * d_grad),
        functools.partial(_solve, _preconditioner(x, problem), problem.objective.eps),
        symmetric=True,
    )
    return (x, loss), (dx_at_bounds + dx_interior, d_loss)


def differentiable(problem: Problem, x: jax.Array, loss: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same minimum and loss, with their derivatives in all that the problem depends on.

    Unlike with `lax.custom_root`, no second derivative is traced until a derivative is asked for.
    """
    return _minimum(x, loss, problem._replace(objective=_closure_converted(problem.objective, x)))
