"""The benchmark of learning. `python -m benchmarks.learning --help` says how to run it."""
