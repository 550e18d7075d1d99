"""Symplectic and variance-reduced optimizers for JAX, as Optax gradient transformations."""

from symoptax import geometry, kinetic
from symoptax._dynamics.momentum import MomentumState, symplectic_momentum
from symoptax._dynamics.schedules import sqrt_decay
from symoptax._dynamics.step_sizes import step_sizes, with_step_sizes
from symoptax._gradients.clipping import clip_by_norm, normalize_by_running_norm
from symoptax._gradients.full_gradient import full_gradient
from symoptax._gradients.jacobian import residual_jacobian
from symoptax._gradients.svrg import SvrgState, refresh, svrg
from symoptax._minimize.result import MinimizeResult, Status
from symoptax._minimize.solver import minimize
from symoptax._optimizers.descent import psgd, svrg_cm
from symoptax._optimizers.integrators import (
    esgd,
    rgd,
    sg_symp,
    sg_symp_adapt,
    sg_symp_adv,
    sg_symp_warm,
)
from symoptax._optimizers.ksgd import ksgd
from symoptax._optimizers.spring import spring
from symoptax._optimizers.upgrade import upgrade_state

__all__ = [
    "MinimizeResult",
    "MomentumState",
    "Status",
    "SvrgState",
    "clip_by_norm",
    "esgd",
    "full_gradient",
    "geometry",
    "kinetic",
    "ksgd",
    "minimize",
    "normalize_by_running_norm",
    "psgd",
    "refresh",
    "residual_jacobian",
    "rgd",
    "sg_symp",
    "sg_symp_adapt",
    "sg_symp_adv",
    "sg_symp_warm",
    "spring",
    "sqrt_decay",
    "step_sizes",
    "svrg",
    "svrg_cm",
    "symplectic_momentum",
    "upgrade_state",
    "with_step_sizes",
]
