"""Kinetic energies for `symplectic_momentum`. Any of them keeps a step conformal symplectic."""

from symoptax._kinetic import Kinetic, newtonian, relativistic
from symoptax._kronecker import kronecker
from symoptax._routing import Route, routes

__all__ = ["Kinetic", "Route", "kronecker", "newtonian", "relativistic", "routes"]
