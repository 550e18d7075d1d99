"""What is done to a gradient first: clipping, normalising and variance reduction."""
