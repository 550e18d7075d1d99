"""Models, data and experiments shared by the demo, benchmarks and notebooks."""
