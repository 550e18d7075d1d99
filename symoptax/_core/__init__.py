"""Argument checks, the input guard, tree arithmetic and running statistics."""
