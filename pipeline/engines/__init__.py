"""Engines: the ways to sample from a model, behind the interface in base.py."""
