"""Kinetic energies for `symplectic_momentum`. Any of them keeps a step conformal symplectic."""

from symoptax._dynamics.kinetic import Kinetic, newtonian, relativistic
from symoptax._kronecker.energy import kronecker
from symoptax._kronecker.routing import Route, routes

__all__ = ["Kinetic", "Route", "kronecker", "newtonian", "relativistic", "routes"]
