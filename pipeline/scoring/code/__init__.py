"""Runs a model's Python program against tests, in a sandbox."""
