"""Derivatives of a minimum, from the condition that holds there and not from the way to it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from symoptax._core.trees import Tree
from symoptax._minimize.backend import own_arithmetic
from symoptax._minimize.fitting import Mass, fit_mass
from symoptax._minimize.inputs import Template
from symoptax._minimize.objective import Objective
from symoptax._minimize.plan import plan
from symoptax._minimize.problem import Problem

_MOST_STEPS = 2000


class _Iterate(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    size: jax.Array


def _conjugate_gradients(mass: Mass, eps: float, product: Callable, b: jax.Array) -> jax.Array:
    """Solves Hv = b, or gives NaN.

    Unlike `jax.scipy.sparse.linalg.cg` it measures the residual by the mass, so that columns of
    any scale count alike, and it does not pass off an unfinished solve as the answer.
    """

    def step(old: _Iterate) -> _Iterate:
        image = product(old.direction)
        length = old.size / (old.direction @ image)
        residual = old.residual - length * image
        velocity = mass.velocity(residual)
        size = residual @ velocity
        direction = velocity + size / old.size * old.direction
        return _Iterate(
            old.count + 1, old.solution + length * old.direction, residual, direction, size
        )

    velocity = mass.velocity(b)
    first = _Iterate(jnp.int32(0), jnp.zeros_like(b), b, velocity, b @ velocity)
    enough = eps**1.5 * first.size
    last = jax.lax.while_loop(lambda i: (i.size > enough) & (i.count < _MOST_STEPS), step, first)
    return jnp.where(last.size <= enough, last.solution, jnp.nan)


def _hoisted(objective: Objective, x: jax.Array) -> Objective:
    """The same loss of x, with all that it closes over among its arguments."""
    loss, closed_over = jax.closure_convert(lambda x, o: o.loss(x, o.data), x, objective)

    def loss_fn(x: jax.Array, data: Tree, rest: Objective, closed_over: list) -> jax.Array:
        return loss(x, dataclasses.replace(rest, data=data), *closed_over)

    args = dataclasses.replace(objective, data=None), closed_over
    return dataclasses.replace(objective, template=Template.of(x), args=args, loss_fn=loss_fn)


def _on_face(x: jax.Array, problem: Problem) -> tuple[jax.Array, jax.Array]:
    """The whole objective and its gradient, for as long as no coordinate changes its sign."""
    value, grad = jax.value_and_grad(problem.objective.loss)(x, problem.objective.data)
    if problem.region is None:
        return value, grad
    pull = problem.region.l1 * jnp.sign(x)
    return value + pull @ x, grad + pull


@jax.custom_jvp
def _minimum(x: jax.Array, loss: jax.Array, problem: Problem) -> tuple[jax.Array, jax.Array]:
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


@functools.partial(_minimum.defjvp, symbolic_zeros=True)
@own_arithmetic()
def _derivative(primals: tuple, tangents: tuple) -> tuple:
    """The gradient g stays zero on the free coordinates, so there H·dx = -dg."""
    (x, loss), problem, change = _minimum(*primals), primals[2], tangents[2]
    region, eps = problem.region, problem.objective.eps
    free, held = jnp.ones(len(x), bool), jnp.zeros_like(x)
    if region:
        free = region.between_kinks(x)
        for bound, move in (region.high, change.region.high), (region.low, change.region.low):
            held = held if _is_zero(move) else jnp.where(x == bound, move, held)
    d_loss, d_grad = _push_forward(_on_face, (x, problem), (held, change))
    pullback = jax.vjp(lambda x: _on_face(x, problem)[1], x)[1]

    at, fixed = jax.lax.stop_gradient((x, problem))
    point = fixed.at(at)
    _, mass, unit = fit_mass(fixed, plan(fixed, at)[-1], point, point)
    # With no slope to follow, this drops the directions that the loss does not determine.
    mass = mass.focus(0 * at, free if region else None, unit, eps)
    dx = jax.lax.custom_linear_solve(
        lambda v: free * pullback(free * v)[0],
        -(free * d_grad),
        functools.partial(_conjugate_gradients, mass, eps),
        symmetric=True,
    )
    return (x, loss), (held + dx, d_loss)


def differentiable(problem: Problem, x: jax.Array, loss: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same minimum and loss, with their derivatives in all that the problem depends on.

    Unlike with `lax.custom_root`, no second derivative is traced until a derivative is asked for.
    """
    return _minimum(x, loss, problem._replace(objective=_hoisted(problem.objective, x)))
