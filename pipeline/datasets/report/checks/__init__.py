"""Finds what went wrong or looks suspect."""
