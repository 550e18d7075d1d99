"""What every study shares: `search` tunes, `timing` times, `store` saves, and the rest report."""
