"""Structured output: the schema of `env.schema`, and the fields that a reply gives for it."""
