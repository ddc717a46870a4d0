"""How busy rollmill keeps simulated GPUs. docs/benchmarks.md has the method."""
