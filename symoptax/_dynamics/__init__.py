"""Flows, momentum, kinetic energies and schedules."""
