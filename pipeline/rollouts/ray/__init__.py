"""Sampling and scoring on a Ray cluster. The run folder stays with the driver."""
