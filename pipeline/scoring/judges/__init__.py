"""Judges: models that compare or mark answers, and the figures that say how far to trust them."""
