"""Verifiers and judges, apart from any one environment."""
