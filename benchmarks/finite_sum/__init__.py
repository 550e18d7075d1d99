"""Time to fit a finite sum to high accuracy, beside other solvers."""
