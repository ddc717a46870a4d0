"""Measurement on held-out tasks."""
