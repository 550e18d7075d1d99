"""Al-Baali's self-scaled Broyden method, as Urbán, Stefanou and Pons (2025) use it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

_ROUND = 500  # Steps between new points. The inverse Hessian H carries over.


def _scalings(b: jax.Array, h: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """τ and φ, from b = s·H⁻¹s/y·s and h = y·Hy/y·s."""
    a = b * h - 1
    rho = jnp.minimum(1, h * (1 - jnp.sqrt(jnp.abs(a) / (1 + a))))
    theta = jnp.maximum((rho - 1) / a, jnp.minimum(1 / rho, (1 - b) / b))
    sigma = 1 + a * theta
    shrink, root = jnp.minimum(1, 1 / b), jnp.abs(sigma) ** (1 / (1 - size))
    tau = jnp.where(
        theta > 0, shrink * jnp.minimum(root, 1 / theta), jnp.minimum(shrink * root, sigma)
    )
    return tau, (1 - theta) / sigma


def minimize(loss_of_round: Callable, x: jax.Array, steps: jax.typing.ArrayLike) -> jax.Array:
    """H ← (H - Hy⊗Hy/y·Hy + φ·(y·Hy)·v⊗v)/τ + s⊗s/y·s, with v = s/y·s - Hy/y·Hy."""
    search = optax.scale_by_zoom_linesearch(20, initial_guess_strategy="one")

    def one_round(index: jax.Array, carry: tuple) -> tuple:
        (x, inverse), loss = carry, loss_of_round(index)

        def step(_: jax.Array, carry: tuple) -> tuple:
            x, inverse, value, grad, newton = carry
            s, found = search.update(
                -newton, search.init(x), x, value=value, grad=grad, value_fn=loss
            )
            image = inverse @ found.grad  # The one product with H that a step needs.
            y, hy = found.grad - grad, image - newton
            ys, yhy = y @ s, y @ hy
            tau, phi = _scalings(-found.learning_rate * (s @ grad) / ys, yhy / ys, len(x))
            vectors = jnp.stack([hy, s / ys - hy / yhy, s])
            weights = jnp.stack([-1 / (tau * yhy), phi * yhy / tau, 1 / ys])
            usable = (ys > 0) & (yhy > 0) & (tau > 0) & jnp.isfinite(weights @ vectors).all()
            vectors, weights = optax.tree.where(usable, (vectors, weights), (0 * s[None], 0))
            tau = jnp.where(usable, tau, 1)
            outers = (jnp.outer(w * v, v) for w, v in zip(weights, vectors, strict=True))
            newton = image / tau + weights * (vectors @ found.grad) @ vectors
            moved = x + s, sum(outers, inverse / tau), found.value, found.grad, newton
            # A search that fails restarts from the identity.
            restarted = x, jnp.eye(len(x)), value, grad, grad
            return optax.tree.where(found.value <= value, moved, restarted)

        value, grad = jax.value_and_grad(loss)(x)
        length = jnp.minimum(_ROUND, steps - index * _ROUND)
        return jax.lax.fori_loop(0, length, step, (x, inverse, value, grad, inverse @ grad))[:2]

    return jax.lax.fori_loop(0, -(-steps // _ROUND), one_round, (x, jnp.eye(len(x))))[0]
