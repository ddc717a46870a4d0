"""Environments: each makes tasks and scores replies, and does nothing else."""
