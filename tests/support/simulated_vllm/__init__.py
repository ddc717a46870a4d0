"""A simulated vLLM. docs/benchmarks.md says what it models."""
