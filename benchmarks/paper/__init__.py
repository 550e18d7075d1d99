"""The PSGD paper's experiments."""
