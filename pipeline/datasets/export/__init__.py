"""Stored rollouts in the shapes that other trainers read."""
