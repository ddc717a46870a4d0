"""Engines: three ways to get answers from a model, behind one interface."""
