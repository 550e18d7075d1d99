"""Symplectic and variance-reduced optimizers for JAX, as Optax gradient transformations."""

from symoptax import geometry, kinetic
from symoptax._clipping import clip_by_norm
from symoptax._descent import psgd, svrg_cm
from symoptax._full_gradient import full_gradient
from symoptax._integrators import esgd, rgd, sg_symp, sg_symp_adapt, sg_symp_adv, sg_symp_warm
from symoptax._minimize.result import MinimizeResult, Status
from symoptax._minimize.solver import minimize
from symoptax._momentum import MomentumState, symplectic_momentum
from symoptax._schedules import sqrt_decay
from symoptax._svrg import SvrgState, refresh, svrg

__all__ = [
    "MomentumState",
    "SvrgState",
    "clip_by_norm",
    "esgd",
    "full_gradient",
    "geometry",
    "kinetic",
    "psgd", "minimize", "MinimizeResult", "Status",
    "refresh",
    "rgd",
    "sg_symp",
    "sg_symp_adapt",
    "sg_symp_adv",
    "sg_symp_warm",
    "sqrt_decay",
    "svrg",
    "svrg_cm",
    "symplectic_momentum",
]
