"""The finite-sum solver. `solver` checks the input, and `loops` runs what `tuning` chooses."""
