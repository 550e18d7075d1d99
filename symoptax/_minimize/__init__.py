"""The finite-sum solver. `solver` is its public face, and `newton` its loop."""
