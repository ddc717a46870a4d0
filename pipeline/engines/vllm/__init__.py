"""The `vllm` engine: servers that rollmill starts, or that the user runs."""
