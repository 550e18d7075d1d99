"""Kinetic energies for `symplectic_momentum`. Any of them keeps a step conformal symplectic."""

from symoptax._kinetic import Kinetic, newtonian, relativistic

__all__ = ["Kinetic", "newtonian", "relativistic"]
