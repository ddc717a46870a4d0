"""Judges: models that compare or mark answers."""
