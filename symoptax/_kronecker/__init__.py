"""KSGD's mass: how leaves are viewed and stacked, and how their factors are fitted."""
