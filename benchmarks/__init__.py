"""Run one from the project's folder, as `python -m benchmarks.activations`."""
